"""One base model, the adapters on it, and the ways to ask them."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, overload

import torch
from transformers import PreTrainedModel

from vl_lightning.checkpoint.weights import find_model
from vl_lightning.data.containers.held import HeldTable
from vl_lightning.data.row import Row
from vl_lightning.errors import did_you_mean, require
from vl_lightning.inference.acting import Acting
from vl_lightning.inference.answering import Line, answered, inferring, naming_row
from vl_lightning.inference.embedding import NO_TEXT, embedded, embedding_lines, item_rows
from vl_lightning.inference.voice import Location, Picture, Voice
from vl_lightning.model.network import Network
from vl_lightning.options import LoRA
from vl_lightning.rewards.finding import Named
from vl_lightning.rollouts.agent import USUAL_TIMEOUT
from vl_lightning.rollouts.environment import GivenEnvironment
from vl_lightning.tuning.loading import load_base
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.spec import ModelSpec
from vl_lightning.tuning.switching import SwitchedAdapter, Undo, select_lora


class Answer(str):
    truncated = False
    """Whether it was cut off at `max_new_tokens`."""
    confidence = 0.0
    """How likely it is to be right."""
    calibrated = False
    """If not, `confidence` is the model's raw probability."""
    turns: Sequence[dict[str, str]] = ()
    ending: str | None = None
    """Of an agent: what it wrote and was shown, and why it stopped."""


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
        self._voices: dict[str | None, Voice] = {}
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
        self._add(name, tuning_at(path, self._spec.name, trust_heads))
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
        tools: Sequence[Named] | None = None,
        environment: GivenEnvironment | None = None,
        max_turns: int | None = None,
        call_timeout: float = USUAL_TIMEOUT,
        **generation: Any,
    ) -> Answer:
        """The answer as text. It is asked with the system turn and prompt of the run's validation rows.

        Args:
            question: It fills the prompt's field. None asks the prompt itself.
            video: A file or a list of frames.
            system: Takes the place of the run's. "" is none.
            source: Which of the run's sources to ask as, if their templates differ.
            tools: Functions that the model may call. None: the built-in ones that it was trained with.
            environment: What it acts in, as GRPO takes it.
            max_turns: The most turns of the model. None: as in training.
            call_timeout: Seconds for one call of a tool or the environment.
            generation: The fields of `Generation`.
        """
        acting = Acting(tools, environment, max_turns, call_timeout)
        line = self.line_for(question, images, video, system, source, generation, acting)
        require(
            line["prediction"] is not None,
            "This adapter trained its heads alone, and writes no text. Call predict(row).",
        )
        require("failure" not in line, line.get("failure", ""))  # a bare text would hide it
        answer = Answer(line["prediction"])
        answer.truncated = line.get("truncated", False)
        answer.confidence = line["confidence"]
        answer.calibrated = line["calibrated"]
        answer.turns = line.get("turns", ())
        answer.ending = line.get("ending")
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
        acting: Acting,
    ) -> Line:
        """What `predict` gives, for the arguments of `ask`."""
        require(not self._voice.embeds, NO_TEXT)
        row = self._voice.row_of_question(question, images, video, system, source, acting.columns())
        return self._lines([row], generation, acting, is_list=False)[0]

    @overload
    def predict(self, row: Mapping[str, Any], **options: Any) -> Line: ...

    @overload
    def predict(self, row: Iterable[Mapping[str, Any]], **options: Any) -> list[Line]: ...

    def predict(
        self,
        row: Mapping[str, Any] | Iterable[Mapping[str, Any]],
        *,
        source: str | None = None,
        tools: Sequence[Named] | None = None,
        environment: GivenEnvironment | None = None,
        max_turns: int | None = None,
        call_timeout: float = USUAL_TIMEOUT,
        **generation: Any,
    ) -> Line | list[Line]:
        """Takes a row in any layout, and gives what predictions.jsonl would: prediction, confidence, and more.

        A list of rows, or a dataset, is computed in batches, and gives a list in the same order. The options are
        those of `ask`.
        """
        acting = Acting(tools, environment, max_turns, call_timeout)
        read = partial(self._voice.row_of_record, source=source, of_environment=acting.columns())
        if isinstance(row, Mapping):
            return self._lines([read(row)], generation, acting, is_list=False)[0]
        require(
            isinstance(row, Iterable) and not isinstance(row, str | bytes),
            f"predict takes a row as a dict, or a list of them, not a {type(row).__name__}. For a question, call ask.",
        )
        table = HeldTable(row if hasattr(row, "with_format") else list(row), "rows")  # type: ignore[arg-type]
        rows = []
        for place in range(len(table)):
            with naming_row(place):
                rows.append(read(table.record(place)))
        return self._lines(rows, generation, acting, is_list=True)

    def embed(
        self,
        items: Iterable[Any],
        query: bool = False,
        *,
        instruction: str | None = None,
        size: int | None = None,
        source: str | None = None,
    ) -> torch.Tensor:
        """(items, width): vectors of unit length, in float32 on the host.

        Args:
            items: Each is a text, a picture, or {"text", "image", "video"}.
            query: They are queries, and get the instruction of the run's validation rows.
            instruction: Takes its place, or that of the documents'.
            size: Only so many leading values, again of unit length.
            source: Which of the run's sources the queries are of, if their instructions differ.
        """
        rows = item_rows(self._voice, items, query, instruction, source)
        with self._inferring():
            return embedded(self._network, self._voice, rows, size)

    @property
    def _voice(self) -> Voice:
        return self._voices[self.active]

    def _inferring(self) -> AbstractContextManager[None]:
        return inferring(self._network, self._dtype)

    def _lines(self, rows: Sequence[Row], generation: Mapping[str, Any], acting: Acting, is_list: bool) -> list[Line]:
        """A bad row shows before any is computed."""
        if self._voice.embeds:
            require(not generation and acting == Acting(), NO_TEXT)
            with self._inferring():
                return embedding_lines(self._network, self._voice, rows, is_list)
        encoder = self._voice.encoder
        options = self._voice.generation(generation)
        rollouts = acting.rollouts(self._voice)
        samples = []
        for place, row in enumerate(rows):
            with naming_row(place if is_list else None):
                if rollouts and rollouts.agent:
                    rollouts.agent.require_usable(row)
                sample = encoder.encode(row, predicting=True)
                samples.append(encoder.to_answer(sample, predicting=True, generation=options))
        with self._inferring():
            return answered(self._network, self._voice, samples, options, rollouts, is_list)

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
        self._voices[name] = Voice.of(adapter, tuning, spec.inherited)


def tuning_at(path: Location, base: Location | None, trust_heads: bool) -> Tuning:
    named_base = find_model(os.fspath(base)) if base else None
    return _tuning_of(ModelSpec(find_model(os.fspath(path)), named_base, base_key="base"), trust_heads)


def _tuning_of(spec: ModelSpec, trust_heads: bool) -> Tuning:
    return Tuning(spec, LoRA(), [], [], {}, None, trust_heads)
