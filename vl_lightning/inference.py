"""Ask a trained model, with the preprocessing of its training."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import PIL.Image
import PIL.ImageOps
import torch
from transformers import PreTrainedModel

from vl_lightning.batching.packing import Packer
from vl_lightning.data.containers.held import as_stored
from vl_lightning.data.encoding import Encoder
from vl_lightning.data.layouts import RowReader
from vl_lightning.errors import UserError, did_you_mean, require
from vl_lightning.metrics.predictions import prediction_record
from vl_lightning.model.network import Network
from vl_lightning.model.sampling import Request, Vocabulary
from vl_lightning.options import Generation, LoRA, Source, as_options
from vl_lightning.pack import moved
from vl_lightning.tuning.loading import load_base
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.spec import ModelSpec
from vl_lightning.tuning.switching import SwitchedAdapter, Undo, select_lora

Location = str | os.PathLike[str]
Picture = Location | bytes | PIL.Image.Image


@runtime_checkable
class Live(Protocol):
    """A VLModule."""

    def for_asking(self) -> tuple[Network, Tuning, torch.dtype, dict[str, Any]]: ...


@dataclass
class _Voice:
    """An adapter, with its own tokenizer, media sizes and generation settings."""

    adapter: SwitchedAdapter | None
    reader: RowReader
    encoder: Encoder
    generation: dict[str, Any]
    writes_text: bool


def load(
    path: Location | Mapping[str, Location] | Live,
    *,
    base: Location | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    trust_heads: bool = False,
) -> "Assistant":
    """Loads an adapter, a checkpoint or a whole model; or several adapters of one base, by name.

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
        return _LiveAssistant(*path.for_asking())
    paths = dict(path) if isinstance(path, Mapping) else {"default": path}
    require(paths, "load() needs at least one adapter.")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    tunings = {name: _tuning(item, base, trust_heads) for name, item in paths.items()}  # mistakes show before loading
    assistant = Assistant(
        next(iter(tunings.values())), device, dtype or (torch.bfloat16 if has_bf16 else torch.float32)
    )
    for name, tuning in tunings.items():
        assistant._add(name, tuning)
    return assistant.use(next(iter(tunings)))


class Assistant:
    """One base model and the adapters on it. `load` makes it."""

    def __init__(self, first: Tuning, device: torch.device, dtype: torch.dtype) -> None:
        spec = first.spec
        self._spec, self._quantization, self._dtype = spec, first.quantization, dtype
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
        self._undo, self.active = adapter.switch_on() if adapter else [], name
        return self

    def ask(
        self,
        question: str,
        images: Picture | Sequence[Picture] = (),
        video: Location | Sequence[Picture] | None = None,
        system: str | None = None,
        **generation: Any,
    ) -> str:
        """The answer as text. `video` is a file or a list of frames; `generation` takes the fields of `Generation`."""
        answer = self.predict(chat_record(question, images, video, system), **generation)["prediction"]
        require(answer is not None, "This adapter trained its heads alone, and writes no text. Call predict(row).")
        return answer

    __call__ = ask

    @torch.no_grad()
    def predict(self, row: Mapping[str, Any], **generation: Any) -> dict[str, Any]:
        """Takes a row in any layout, and gives what predictions.jsonl would: prediction, and any boxes and heads."""
        voice = self._voices[self.active]
        options, encoder = as_options(Generation, voice.generation | generation, "generation"), voice.encoder
        parsed = voice.reader(as_stored(row))
        sample = encoder.to_answer(encoder.encode(parsed, predicting=True), predicting=True, generation=options)
        packer = Packer(encoder.frontend, False, encoder.head_tokens, with_frames=True, with_prompts=voice.writes_text)
        pack = packer.pack([(0, sample)], {item.key: (item.load(), False) for item in sample.media})
        network, device, answer, of_heads = self._network, self.model.device, None, {}
        pack, was_training = moved(pack, device), network.training
        try:
            with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32, cache_enabled=False):
                network.eval()
                if voice.writes_text:
                    seeds = [[int(torch.randint(1 << 62, ())) if options.temperature else 0]]
                    request = Request(Vocabulary(encoder.chat.tokenizer, encoder.frontend.markers), options, seeds)
                    [[[answer]]] = network.sample([pack], None, request, keep=True)
                if network.heads:
                    of_heads = {name: own[0] for name, own in network(pack=pack, predict=True).head_predictions.items()}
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
            trained_on = spec.inherited.base_fingerprint if self.names else ""
            require(
                spec.fingerprint == self._spec.fingerprint and trained_on in ("", self._spec.fingerprint),
                f"The adapter {name!r} belongs to another base than {self._spec.name}. Load it by itself.",
            )
            require(
                tuning.quantization == self._quantization,
                f"The adapter {name!r} was trained with another quantization than the first. Load it by itself.",
            )
        self._switch_off()
        adapter = SwitchedAdapter(self._network, tuning, f"adapter{len(self._voices)}")
        select_lora(self.model, [])
        self._voices[name] = _voice(adapter, tuning, spec.inherited.settings)


class _LiveAssistant(Assistant):
    def __init__(self, network: Network, tuning: Tuning, dtype: torch.dtype, settings: dict[str, Any]) -> None:
        self._network, self._dtype, self._undo = network, dtype, []
        self._voices, self.active = {"default": _voice(None, tuning, settings)}, "default"

    def add(self, name: str, path: Location, *, trust_heads: bool = False) -> Assistant:
        raise UserError("A live module takes no other adapter. Load the adapters from their folders.")

    def use(self, name: str | None) -> Assistant:
        require(name == self.active, "A live module has only its own weights. Load the others from their folders.")
        return self


def chat_record(
    question: str, images: Picture | Sequence[Picture], video: Location | Sequence[Picture] | None, system: str | None
) -> dict[str, Any]:
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
    record: dict[str, Any] = {"messages": turns}
    if pictures := (list(images) if isinstance(images, list | tuple) else [images]):
        record["images"] = pictures
    if video is not None:
        record["videos"] = [video]
    return record


def _voice(adapter: SwitchedAdapter | None, tuning: Tuning, settings: dict[str, Any]) -> _Voice:
    writes_text = settings.get("token_loss_weight", 1) > 0
    encoder = Encoder(tuning.processor(), tuning.spec.frontend, tuning.heads, writes_text)
    heads, knows_captions = [head.target for head in tuning.heads.values()], settings.get("text_is_caption", False)
    reader = RowReader(Source("row"), None, False, heads, predicting=True, knows_captions=knows_captions)
    return _Voice(adapter, reader, encoder, settings.get("generation", {}), writes_text)


def _tuning(path: Location, base: Location | None, trust_heads: bool) -> Tuning:
    return _tuning_of(ModelSpec(os.fspath(path), os.fspath(base) if base else None), trust_heads)


def _tuning_of(spec: ModelSpec, trust_heads: bool) -> Tuning:
    return Tuning(spec, LoRA(), [], [], {}, None, trust_heads)
