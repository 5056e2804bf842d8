"""How a run's weights were asked in validation, in the forms that other programs take."""

import re
from functools import cached_property
from typing import Any

import numpy as np
from transformers import ProcessorMixin
from transformers.utils.chat_template_utils import render_jinja_template

from vl_lightning.data.layouts.templates import field_names
from vl_lightning.data.vocabulary import Vocabulary
from vl_lightning.heads.runner import saved_heads
from vl_lightning.options import Generation, as_options
from vl_lightning.templates import Templates
from vl_lightning.tuning.adapter import Description
from vl_lightning.tuning.spec import ModelSpec
from vl_lightning.tuning.template_defaults import with_defaults

_MEDIA_TAG = re.compile(r"(?:\r?\n)?<(image|video)>(?:\r?\n)?")  # layouts drop one line break on each side
_URLS = {"image": "data:image/png;base64,...", "video": "data:video/mp4;base64,..."}
_NO_WIDTH = "\u200b"


class Asking:
    """`processor` has the run's tokens and sizes, and the model's own chat template."""

    def __init__(self, spec: ModelSpec, description: Description, processor: ProcessorMixin) -> None:
        self.processor = processor
        stored = description.settings.get("generation", {})
        self.generation = as_options(Generation, stored, f"{spec.weights_folder}: generation")
        objective = description.settings.get("objective", {})
        is_ours = str(objective.get("class_path")).startswith("vl_lightning.")
        self._rolled_out_with = objective["init_args"] if is_ours else {}
        self._description = description
        self._markers = spec.frontend.markers
        self._vocabulary = Vocabulary(processor.tokenizer, self._markers)
        self._base_rows = spec.frontend.vocab_size
        self._structure = re.compile(f"<({self._markers.structure})")
        template = processor.chat_template or processor.tokenizer.chat_template
        self._template = template if isinstance(template, str) else ""
        sources = [Templates.of_source(description.templates, name) for name in description.templates]
        self._sources = sources or [Templates()]

    @property
    def writes_text(self) -> bool:
        """A run may train heads or embeddings alone."""
        settings = self._description.settings
        return settings.get("token_loss_weight", 1) > 0 and not settings.get("embeds")

    @property
    def default_system(self) -> str | None:
        """The system turn, if it is the same for every row."""
        system = Templates.common_to(self._description.templates).system
        return None if field_names(system) else system

    @cached_property
    def chat_template(self) -> str:
        """Empty if the model has none."""
        if not (self._template and self.writes_text):
            return self._template
        system = self.default_system and self._as_text(self.default_system)
        return with_defaults(self._template, system, self.generation.thinking)

    @property
    def can_think(self) -> bool:
        return "enable_thinking" in self._template

    @cached_property
    def reasons(self) -> bool:
        """Whether an answer begins inside its reasoning. Some templates cannot turn that off."""
        if "<think>" not in self._template:
            return False
        [prompt], _ = render_jinja_template(
            [[{"role": "user", "content": "x"}]],
            chat_template=self._template,
            add_generation_prompt=True,
            enable_thinking=self.generation.thinking,
        )
        return prompt.rstrip().endswith("<think>")

    @property
    def banned(self) -> list[int]:
        """The ids that sampling never draws. A greedy answer may have any."""
        if not self.generation.temperature:
            return []
        rows = max(self._base_rows, len(self.processor.tokenizer))
        return np.flatnonzero(self._vocabulary.banned(rows)).tolist()

    def generation_config(self) -> dict[str, Any]:
        """Every setting is given, because each program has defaults of its own, and the published configs sample."""
        options = self.generation
        config = {
            "max_new_tokens": options.longest,
            "do_sample": options.temperature > 0,
            "temperature": float(options.temperature),  # servers read this, and not do_sample
            "top_p": float(options.top_p),
            "top_k": options.top_k,
            "min_p": 0.0,
            "repetition_penalty": float(options.repetition_penalty),
            "eos_token_id": self._vocabulary.ends,
            "pad_token_id": self._vocabulary.ends[-1],
            "skip_special_tokens": False,  # for vLLM: some models write their boxes with them
            "use_cache": True,
        }
        return config | ({"suppress_tokens": self.banned} if self.banned else {})

    def requests(self, model: str) -> list[dict[str, Any]]:
        """In OpenAI's protocol: one for each way in which the sources ask."""
        options = self.generation
        settings: dict[str, Any] = {"max_tokens": options.longest, "temperature": options.temperature}
        if options.top_p < 1:
            settings["top_p"] = options.top_p
        if options.stop:
            settings["stop"] = list(options.stop)
        if options.schema is not None:
            named = {"name": "answer", "schema": options.schema}
            settings["response_format"] = {"type": "json_schema", "json_schema": named}
        ways = dict.fromkeys((source.system, source.prompt) for source in self._sources)
        return [{"model": model, "messages": self._messages(*way), **settings} for way in ways]

    def notes(self) -> list[str]:
        notes = []
        if not self.default_system and any(source.system for source in self._sources):
            notes.append("The system turn differs between rows, so the chat template has none. Send it each time.")
        texts = [f"{source.system} {_MEDIA_TAG.sub('', source.prompt or '')}" for source in self._sources]
        if found := self._structure.search(" ".join(texts)):
            notes.append(
                f"Training read {found[0]} as text, and a server would take it for a control token. So it has a "
                "zero-width space here, which training's had not."
            )
        if self._description.new_tokens and self._description.heads.keys() - self._built_in_heads.keys():
            notes.append("If your heads have `tokens`, put them at the end of the question, as training did.")
        if self._rolled_out_with.get("tools") or self._rolled_out_with.get("environment"):
            notes.append("It was validated as an agent. Your client must offer its tools, and run its turns.")
        return notes

    def _messages(self, system: str | None, prompt: str | None) -> list[dict[str, Any]]:
        heads = saved_heads(self._built_in_heads, trusted=False)
        question = prompt or "{question}"
        question += "".join(token for head in heads.values() for token in head.tokens if token not in question)
        pieces = _MEDIA_TAG.split(question if _MEDIA_TAG.search(question) else f"<image>{question}")
        content: list[dict[str, Any]] = []
        for place, piece in enumerate(pieces):
            if place % 2:
                content.append({"type": f"{piece}_url", f"{piece}_url": {"url": _URLS[piece]}})
            elif piece:
                content.append({"type": "text", "text": self._as_text(piece)})
        first = [{"role": "system", "content": self._as_text(system)}] if system else []
        return [*first, {"role": "user", "content": content}]

    @property
    def _built_in_heads(self) -> dict[str, Any]:
        """Any other class would have to be imported."""
        heads = self._description.heads.items()
        return {name: head for name, head in heads if str(head.get("class_path")).startswith("vl_lightning.heads.")}

    def _as_text(self, text: str) -> str:
        """Servers tokenize a whole chat at once, so the tokens of its structure must be broken up to stay text."""
        return self._structure.sub(rf"<{_NO_WIDTH}\1", text)
