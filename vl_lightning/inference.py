"""Ask a trained model, with the preprocessing of its training."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import PIL.Image
import PIL.ImageOps
import torch
from transformers import PreTrainedModel

from vl_lightning.batching.packing import Packer
from vl_lightning.checkpoint.weights import find_model
from vl_lightning.data.containers.held import as_stored
from vl_lightning.data.encoding import Encoder
from vl_lightning.data.layouts import RowReader
from vl_lightning.data.layouts.templates import value_at
from vl_lightning.data.row import Row
from vl_lightning.errors import UserError, did_you_mean, require
from vl_lightning.metrics.predictions import prediction_record
from vl_lightning.model.network import Network
from vl_lightning.model.sampling import Request
from vl_lightning.options import Generation, LoRA, Source, as_options
from vl_lightning.pack import moved
from vl_lightning.templates import Templates
from vl_lightning.tuning.adapter import Description
from vl_lightning.tuning.loading import load_base
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.spec import ModelSpec
from vl_lightning.tuning.switching import SwitchedAdapter, Undo, select_lora

Location = str | os.PathLike[str]
Picture = Location | bytes | PIL.Image.Image


@runtime_checkable
class Live(Protocol):
    """A VLModule."""

    def for_asking(self) -> tuple[Network, Tuning, torch.dtype, Description]: ...

    def return_to_device(self) -> None: ...


class Answer(str):
    truncated = False
    """Whether it was cut off at `max_new_tokens`."""


@dataclass
class _Voice:
    """An adapter, with its own tokenizer, media sizes, templates and generation settings."""

    adapter: SwitchedAdapter | None
    encoder: Encoder
    description: Description

    def templates(self, source: str | None, has_system: bool) -> Templates:
        stored = self.description.templates
        templates = Templates.of_source(stored, source) if source else Templates.common_to(stored)
        systems = [Templates.of_source(stored, name).system for name in stored]
        require(
            has_system or templates.system is not None or source or not (systems and all(systems)),
            f"The run's sources have different system turns. Give one, or name a source: {', '.join(stored)}.",
        )
        return templates

    def read(self, record: dict[str, Any], templates: Templates) -> Row:
        """As validation would."""
        columns = {ours: theirs for ours, theirs in templates.columns.items() if value_at(record, theirs) is not None}
        source = templates.as_fallback().under(Source("row", columns=columns))
        heads = [head.target for head in self.encoder.heads.values()]
        knows_captions = self.description.settings.get("text_is_caption", False)
        return RowReader(source, None, False, heads, predicting=True, knows_captions=knows_captions)(record)


def load(
    path: Location | Mapping[str, Location] | Live,
    *,
    base: Location | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    trust_heads: bool = False,
) -> "Assistant":
    """Loads a run's result, an adapter, a checkpoint or a whole model; or several adapters of one base, by name.

    Args:
        path: A folder or Hub id, or {name: folder or Hub id}. The first is switched on. Or a VLModule, which is then
            asked as it is at each moment, with no second copy of its weights.
        base: The base model, if it is not where the adapter says.
        device: Null: a GPU if there is one.
        dtype: Null: bfloat16 on a GPU that has it, else float32.
        trust_heads: Import the head classes that the adapter names. That runs their code.
    """
    if isinstance(path, Live):
        require(not (base or device or dtype), "A live module keeps its own base, device and dtype. Give none.")
        return _LiveAssistant(path)
    paths = dict(path) if isinstance(path, Mapping) else {"default": path}
    require(paths, "load() needs at least one adapter.")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    tunings = {name: _tuning(item, base, trust_heads) for name, item in paths.items()}  # mistakes show before loading
    first = next(iter(tunings.values()))
    first.spec.require_trained_base()
    assistant = Assistant(first, device, dtype or (torch.bfloat16 if has_bf16 else torch.float32))
    for name, tuning in tunings.items():
        assistant._add(name, tuning)
    return assistant.use(next(iter(tunings)))


class Assistant:
    """One base model and the adapters on it. `load` makes it."""

    def __init__(self, first: Tuning, device: torch.device, dtype: torch.dtype) -> None:
        spec = first.spec
        self._spec = spec
        self._quantization = first.quantization
        self._dtype = dtype
        model = load_base(spec, dtype, device, first.quantization)
        self._network = Network(model if first.is_quantized else model.to(device), spec.family, {}).eval()
        if dtype == torch.float16:
            self._network.tower.use_fp32()
        self._voices: dict[str | None, _Voice] = {}
        self._undo: list[Undo] = []
        self.active: str | None = None
        """The name of the adapter that is on."""

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model, as the active adapter makes it."""
        return self._network.model

    @property
    def names(self) -> list[str]:
        return [name for name in self._voices if name is not None]

    def add(self, name: str, path: Location, *, trust_heads: bool = False) -> "Assistant":
        """Puts another adapter on the same base."""
        active = self.active
        self._add(name, _tuning(path, self._spec.name, trust_heads))
        return self.use(active)

    def use(self, name: str | None) -> "Assistant":
        """Switches to the adapter of that name, or with None to the bare base."""
        if name is None and None not in self._voices:
            bare = ModelSpec(self._spec.name, None, self._spec.config_overrides, self._spec.random_weights)
            self._add(None, _tuning_of(bare, trust_heads=False))
        require(name in self._voices, f"No adapter is named {name!r}.{did_you_mean(str(name), self.names)}")
        self._switch_off()
        adapter = self._voices[name].adapter
        self._undo = adapter.switch_on() if adapter else []
        self.active = name
        return self

    def ask(
        self,
        question: str | None = None,
        images: Picture | Sequence[Picture] = (),
        video: Location | Sequence[Picture] | None = None,
        system: str | None = None,
        *,
        source: str | None = None,
        **generation: Any,
    ) -> Answer:
        """The answer as text. It is asked with the system turn and prompt of the run's validation rows.

        Args:
            question: It fills the prompt's field. None asks the prompt itself.
            video: A file or a list of frames.
            system: Takes the place of the run's. "" is none.
            source: Which of the run's sources to ask as, if their templates differ.
            generation: The fields of `Generation`.
        """
        line = self.line_for(question, images, video, system, source, generation)
        require(
            line["prediction"] is not None,
            "This adapter trained its heads alone, and writes no text. Call predict(row).",
        )
        answer = Answer(line["prediction"])
        answer.truncated = line.get("truncated", False)
        if answer.truncated and "max_new_tokens" not in generation:
            warnings.warn("The answer was cut off. Pass a higher max_new_tokens.", stacklevel=2)
        return answer

    def line_for(
        self,
        question: str | None,
        images: Picture | Sequence[Picture],
        video: Location | Sequence[Picture] | None,
        system: str | None,
        source: str | None,
        generation: Mapping[str, Any],
    ) -> dict[str, Any]:
        """What `predict` gives, for the arguments of `ask`."""
        voice = self._voices[self.active]
        templates = voice.templates(source, has_system=system is not None)
        require(question is not None or templates.prompt or images or video, "Give a question.")
        record: dict[str, Any] = {} if question is None else templates.record_for(question)
        if system is not None:
            templates = replace(templates, system=None)
        if system:
            record["system"] = system
        if pictures := (list(images) if isinstance(images, list | tuple) else [images]):
            record["images"] = pictures
        if video is not None:
            record["videos"] = [video]
        return self._answer(voice.read(as_stored(record), replace(templates, columns={})), generation)

    def predict(self, row: Mapping[str, Any], *, source: str | None = None, **generation: Any) -> dict[str, Any]:
        """Takes a row in any layout, and gives what predictions.jsonl would: prediction, and any boxes and heads."""
        voice = self._voices[self.active]
        templates = voice.templates(source, has_system="system" in row or "messages" in row)
        return self._answer(voice.read(as_stored(row), templates), generation)

    @torch.no_grad()
    def _answer(self, row: Row, generation: Mapping[str, Any]) -> dict[str, Any]:
        voice = self._voices[self.active]
        encoder = voice.encoder
        options = as_options(
            Generation, voice.description.settings.get("generation", {}) | dict(generation), "generation"
        )
        sample = encoder.to_answer(encoder.encode(row, predicting=True), predicting=True, generation=options)
        packer = Packer(encoder.frontend, False, encoder.head_tokens, with_frames=True, with_prompts=encoder.token_loss)
        pack = packer.pack([sample], {item.key: (item.load(), False) for item in sample.media})
        network = self._network
        device = self.model.device
        pack = moved(pack, device)
        was_training = network.training
        answer = None
        of_heads = {}
        try:
            with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32, cache_enabled=False):
                network.eval()
                if encoder.token_loss:
                    seeds = [[int(torch.randint(1 << 62, ())) if options.temperature else 0]]
                    request = Request(encoder.vocabulary, options, seeds, options.answers)
                    [[[first, *others]]] = network.sample([pack], None, request, keep=True)
                    answer = first._replace(others=others)
                if network.heads:
                    by_head = network(pack=pack, predict=True, with_hidden=False).head_predictions
                    of_heads = {name: values[0] for name, values in by_head.items()}
        finally:
            network.train(was_training)
        assert sample.exchange is not None
        return prediction_record(sample.exchange, answer, of_heads)

    def _switch_off(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _add(self, name: str | None, tuning: Tuning) -> None:
        spec = tuning.spec
        require(name not in self._voices, f"There is an adapter named {name!r} already.")
        if name is not None:
            require(
                spec.digest == self._spec.digest and spec.has_trained_base,
                f"The adapter {name!r} belongs to another base than {self._spec.name}. Load it by itself.",
            )
            require(
                tuning.quantization == self._quantization,
                f"The adapter {name!r} was trained with another quantization than the first. Load it by itself.",
            )
        self._switch_off()
        adapter = SwitchedAdapter(self._network, tuning, f"adapter{len(self._voices)}")
        select_lora(self.model, [])
        self._voices[name] = _voice(adapter, tuning, spec.inherited)


class _LiveAssistant(Assistant):
    def __init__(self, module: Live) -> None:
        network, tuning, dtype, description = module.for_asking()
        self._module = module
        self._network = network
        self._dtype = dtype
        self._undo = []
        self._voices = {"default": _voice(None, tuning, description)}
        self.active = "default"

    def _answer(self, row: Row, generation: Mapping[str, Any]) -> dict[str, Any]:
        self._module.return_to_device()
        return super()._answer(row, generation)

    def add(self, name: str, path: Location, *, trust_heads: bool = False) -> Assistant:
        raise UserError("A live module takes no other adapter. Load the adapters from their folders.")

    def use(self, name: str | None) -> Assistant:
        require(name == self.active, "A live module has only its own weights. Load the others from their folders.")
        return self


def _voice(adapter: SwitchedAdapter | None, tuning: Tuning, description: Description) -> _Voice:
    writes_text = description.settings.get("token_loss_weight", 1) > 0
    frontend = tuning.spec.frontend
    encoder = Encoder(tuning.processor(), frontend, tuning.heads, writes_text, preprocessing=tuning.preprocessing)
    return _Voice(adapter, encoder, description)


def _tuning(path: Location, base: Location | None, trust_heads: bool) -> Tuning:
    named_base = find_model(os.fspath(base)) if base else None
    return _tuning_of(ModelSpec(find_model(os.fspath(path)), named_base, base_key="base"), trust_heads)


def _tuning_of(spec: ModelSpec, trust_heads: bool) -> Tuning:
    return Tuning(spec, LoRA(), [], [], {}, None, trust_heads)
