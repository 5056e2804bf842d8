"""What is to be trained on which base: settled and checked before any weights load."""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import ProcessorMixin

from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.errors import require
from vl_lightning.families.registry import describe_family
from vl_lightning.files import file_digest
from vl_lightning.heads.base import Head
from vl_lightning.heads.runner import describe_heads, saved_heads
from vl_lightning.options import PARTS, LoRA
from vl_lightning.run_folder import RunFolder
from vl_lightning.tuning.adapter import HEAD_PREFIX, HEADS, WEIGHTS, Description, read_tensors
from vl_lightning.tuning.bases import path_from_run
from vl_lightning.tuning.loading import skeleton
from vl_lightning.tuning.spec import ModelSpec
from vl_lightning.tuning.targets import Targets, find_targets


class Tuning:
    """An adapter to continue brings its own LoRA shape, heads and tokens; the arguments add to them."""

    def __init__(
        self,
        spec: ModelSpec,
        lora: LoRA | None,
        train: list[str],
        new_tokens: list[str],
        heads: Mapping[str, Head],
        quantization: str | None,
        trust_heads: bool,
    ) -> None:
        self.spec = spec
        self.lora = lora
        inherited = spec.inherited
        self.preprocessing = Preprocessing().over(inherited.preprocessing)
        others = {name: head for name, head in inherited.heads.items() if name not in heads}
        self.heads = saved_heads(others, trust_heads) | dict(heads)
        head_tokens = [token for head in self.heads.values() for token in head.tokens]
        self.tokens = list(dict.fromkeys([*inherited.new_tokens, *new_tokens, *head_tokens]))
        nothing_else = not (lora or train or self.heads or self.tokens or spec.adapter)
        self.train = list(PARTS) if nothing_else else train
        self.quantization = quantization or inherited.quantization or None
        self.is_quantized = bool(self.quantization or spec.stored_quantization)
        if lora and lora.experts:
            require(spec.family.moe, f"model.lora.experts is set, but {spec.name} has no experts.")
        if self.is_quantized:
            require(not spec.random_weights, "model.quantization needs stored weights, not model.random_weights.")
            require(
                "language" not in self.train,
                "Quantized weights cannot train in full. Use LoRA on the language part, or remove model.quantization.",
            )
        if spec.adapter:
            self._require_same_lora()

    def with_preprocessing(self, preprocessing: Preprocessing) -> "Tuning":
        changed = copy.copy(self)
        changed.preprocessing = preprocessing
        vars(changed).pop("_processor_and_pieces", None)
        return changed

    def processor(self) -> ProcessorMixin:
        """Loaded on first use: synthetic and preset rows need none."""
        return self._processor_and_pieces[0]

    @property
    def token_pieces(self) -> dict[int, list[int]]:
        """For each of `tokens`, by its id: the ids that its text had before."""
        return self._processor_and_pieces[1] if self.tokens else {}

    @cached_property
    def _processor_and_pieces(self) -> tuple[ProcessorMixin, dict[int, list[int]]]:
        processor = self.spec.processor([], self.preprocessing.processor_path)
        self.spec.frontend.configure(processor, self.preprocessing)
        tokenizer = processor.tokenizer
        pieces = [tokenizer.encode(token, add_special_tokens=False) for token in self.tokens]
        self.spec.add_tokens(tokenizer, self.tokens)
        ids = dict(zip(self.tokens, tokenizer.convert_tokens_to_ids(self.tokens), strict=True))
        require(
            all(ids[token] == number for token, number in self.spec.inherited.new_tokens.items()),
            "The adapter's new tokens get other ids from this tokenizer. Use the processor that it was trained with.",
        )
        return processor, dict(zip(ids.values(), pieces, strict=True))

    @cached_property
    def targets(self) -> Targets:
        return find_targets(skeleton(self.spec), self.lora, self.train, list(self.token_pieces), self.spec.adapter)

    def start_tensors(self) -> dict[str, Tensor]:
        """The adapter's weights, or the heads of a merged model."""
        if self.spec.adapter:
            return self.spec.adapter.tensors()
        stored = read_tensors(self.spec.folder / HEADS) if self.spec.inherited.heads else {}
        return {HEAD_PREFIX + name: tensor for name, tensor in stored.items()}

    def description(self, run: RunFolder, settings: dict[str, Any]) -> Description:
        """What follows from the model and what trains in it. `settings` are the run's others."""
        spec = self.spec
        inherited = spec.inherited.settings if spec.adapter else {}
        lora = inherited.get("lora") if spec.adapter else self.lora and asdict(self.lora)
        tuned = {"lora": lora, "train": sorted({*inherited.get("train", []), *self.train})}
        pinned = {"base_revision": spec.revision} if spec.revision else {}
        return Description(
            base=spec.name,
            base_nearby="" if spec.revision else path_from_run(spec.folder, run),
            base_fingerprint=spec.fingerprint,
            base_digest=spec.digest,
            base_is_quantized=bool(spec.stored_quantization),
            family=describe_family(spec.family),
            config_overrides=spec.config_overrides,
            random_weights=spec.random_weights,
            quantization=self.quantization or "",
            new_tokens=dict(zip(self.tokens, self.token_pieces, strict=True)),
            heads=describe_heads(self.heads),
            preprocessing=asdict(self.preprocessing),
            settings=tuned | settings | pinned,
        )

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        adapter = self.spec.adapter
        return {
            "the base model (model.name_or_path)": self.spec.fingerprint,
            "the base model's weights (model.name_or_path)": self.spec.digest,
            "the adapter to start from (model.name_or_path)": adapter and file_digest(adapter.folder / WEIGHTS),
            "model.lora": "set" if self.lora else "null",
            **{f"model.lora.{key}": value for key, value in (asdict(self.lora) if self.lora else {}).items()},
            "model.train": sorted(self.train),
            "model.new_tokens": self.tokens,
            "model.heads": describe_heads(self.heads),
            "model.quantization": self.quantization,
        }

    def _require_same_lora(self) -> None:
        assert self.spec.adapter is not None
        config = self.spec.adapter.peft_config
        stored = self.spec.inherited.settings.get("lora")
        if self.lora == LoRA() or not (self.lora or config):
            return
        if config and not stored:
            keys = {
                "r": "r",
                "alpha": "lora_alpha",
                "dropout": "lora_dropout",
                "dora": "use_dora",
                "rslora": "use_rslora",
            }
            stored = asdict(LoRA()) | {ours: config[theirs] for ours, theirs in keys.items() if theirs in config}
        given = asdict(self.lora) if self.lora else {}
        default = asdict(LoRA())
        differing = [key for key, value in given.items() if stored and value not in (stored.get(key), default[key])]
        require(
            self.lora and config and not differing,
            f"model.lora{''.join(f'.{key}' for key in differing[:1])} differs from the adapter in "
            f"{self.spec.adapter.folder}. Leave model.lora unset to continue that adapter, or set "
            "model.merge_adapter to true to merge it and train anew.",
        )
