"""All that can be known about a model without loading its weights."""

import copy
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers import (
    CONFIG_MAPPING,
    AddedToken,
    AutoConfig,
    AutoProcessor,
    PretrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from vl_lightning.errors import UserError, did_you_mean, require, require_extra
from vl_lightning.families.registry import family_as_trained
from vl_lightning.files import read_json
from vl_lightning.hub import model_folder
from vl_lightning.tuning.adapter import DESCRIPTION, Adapter, Description, read_description
from vl_lightning.tuning.bases import base_digest, base_fingerprint, nearby_base, pinned_revision
from vl_lightning.tuning.embedders import is_embedder
from vl_lightning.tuning.template_defaults import without_defaults


class ModelSpec:
    """A base model's config, family and processor, and the adapter to start from, if `name_or_path` is one."""

    def __init__(
        self,
        name_or_path: str,
        base: str | None = None,
        config_overrides: dict[str, Any] | None = None,
        random_weights: bool = False,
        revision: str | None = None,
        base_key: str = "model.base",
        key: str = "model.name_or_path",
    ) -> None:
        self._base_key = base_key
        self._key = key
        self.merged_from: list[Path] = []
        """For the merge of an adapter: the folders that it was made from."""
        require(
            not (revision and Path(name_or_path).expanduser().is_dir()),
            f"model.revision is for a Hub id, and {name_or_path} is a folder. Remove it.",
        )
        folder = model_folder(name_or_path, key, revision=revision)
        self.adapter = None
        if Adapter.is_at(folder):
            self.adapter = Adapter.open(model_folder(name_or_path, key, True, folder.name))
            trained_on = self.adapter.description
            name_or_path = base or nearby_base(self.adapter) or trained_on.base
            revision = pinned_revision(self.adapter) if name_or_path == trained_on.base else None
            require(name_or_path, f"The adapter in {folder} does not name its base model. Give it as {base_key}.")
            folder = model_folder(
                name_or_path, f"The base model of {folder} ({base_key} names another)", False, revision
            )
        else:
            require(base is None, f"{base_key} is only for an adapter, and {name_or_path} is none. Remove it.")
        self.inherited = self.adapter.description if self.adapter else Description()
        """How the adapter was trained; a merged model of ours has this too."""
        if not self.adapter and (folder / DESCRIPTION).is_file():
            self.inherited = replace(read_description(folder / DESCRIPTION), config_overrides={})
        self.folder = folder
        self.name = str(folder) if Path(name_or_path).expanduser().is_dir() else name_or_path
        self.revision = None if self.name == str(folder) else folder.name
        """The commit of a base on the Hub. All its files come from that one."""
        self.config_overrides = config_overrides or self.inherited.config_overrides
        self.random_weights = random_weights or self.inherited.random_weights

        require(
            (folder / "config.json").is_file(),
            f"{key}: {folder} has no config.json. Give a model's folder, or a run's adapter/ folder.",
        )
        self._stored_config = read_json(folder / "config.json")
        self.family = family_as_trained(self._stored_config.get("model_type"), self.name, self.inherited.family)
        if self.family.needs_transformers and self._stored_config["model_type"] not in CONFIG_MAPPING:
            wanted = f"transformers {self.family.needs_transformers} or later"
            raise UserError(f"{self.name} needs {wanted}, and this is {transformers.__version__}. Upgrade it.")
        self.stored_quantization = _stored_quantization(self._stored_config, self.name)
        self.config = self._read_config()
        if is_embedder(folder, self.config) and self.inherited == Description():
            self.inherited = Description(settings={"embeds": True})
        self.frontend = self.family.frontend(self.config)
        require(
            "sliding_attention" not in (getattr(self.config.text_config, "layer_types", None) or []),
            f"{self.name} uses sliding-window attention, which packs do not support.",
        )

    def new_config(self) -> PretrainedConfig:
        """A copy, as a model writes into its config."""
        return copy.deepcopy(self.config)

    def _read_config(self) -> PretrainedConfig:
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            if not self.config_overrides:
                return config
            values = _overridden(config.to_dict(), self.config_overrides, "model.config_overrides")
            text = values["text_config"]
            if len(text.get("layer_types") or []) != text["num_hidden_layers"]:
                text.pop("layer_types", None)  # the config derives it again for the new depth
            return type(config).from_dict(values)
        except UserError:
            raise
        except Exception as error:  # configs validate their fields with error classes of their own
            raise UserError(f"The config of {self.name} is not valid: {error}") from error

    @cached_property
    def _folder_with_weights(self) -> Path:
        return model_folder(self.name, self._key, True, self.revision)

    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        files = sorted(self._folder_with_weights.glob("model*.safetensors"))
        require(
            files,
            f"{self.name} has no model*.safetensors files (pickled weights are not read). "
            "To train its architecture from random weights, set model.random_weights to true.",
        )
        return files

    @property
    def weights_folder(self) -> Path:
        """The adapter's, or that of a whole model."""
        return self.adapter.folder if self.adapter else self.folder

    @cached_property
    def fingerprint(self) -> str:
        return base_fingerprint(self._stored_config, self.config_overrides, self._weights_on_disk())

    @cached_property
    def digest(self) -> str:
        return base_digest(self._stored_config, self.config_overrides, self._weights_on_disk())

    def _weights_on_disk(self) -> list[Path]:
        return [] if self.random_weights else self.weight_files()

    @property
    def has_trained_base(self) -> bool:
        """Whether this is the base that the adapter was trained on, as far as the adapter tells."""
        if self.inherited.base_digest:
            return self.inherited.base_digest == self.digest
        return self.inherited.base_fingerprint in ("", self.fingerprint)

    def require_trained_base(self) -> None:
        require(
            self.has_trained_base,
            f"{self.name} is not the base that {self.weights_folder} was trained on: its weights or config have "
            f"changed, so the answers would be others. Give the base as it was, with {self._base_key}.",
        )

    def processor(self, new_tokens: list[str], path: str | None = None) -> ProcessorMixin:
        """The processor at `path`, else the adapter's own, else the base's, with `new_tokens` added."""
        folder = self.weights_folder
        if path or not (folder / "processor_config.json").is_file():
            path = path or self.inherited.preprocessing.get("processor_path")
            folder = model_folder(path, "data.processor_path") if path else self.folder
        try:
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            tokenizer = processor.tokenizer
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise UserError(
                f"No processor can be loaded from {folder} ({str(error).splitlines()[0]}). "
                "Set data.processor_path to a Hub id or folder that has one."
            ) from error
        require(
            tokenizer.convert_tokens_to_ids(self.frontend.markers.image) == self.frontend.image_id,
            f"The tokenizer in {folder} does not belong to {self.name}: their image tokens differ. "
            "Set data.processor_path to the model's own processor.",
        )
        self.add_tokens(tokenizer, new_tokens)
        for part in (processor, tokenizer):
            part.chat_template = without_defaults(part.chat_template)
        return processor

    def add_tokens(self, tokenizer: PreTrainedTokenizerBase, tokens: list[str]) -> None:
        """Not as special tokens, which stock code leaves out of an answer. Those of a chat's structure stay so."""
        of_user = [token for token in tokens if not re.fullmatch(f"<{self.frontend.markers.structure}", token)]
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in of_user])


def _stored_quantization(config: dict[str, Any], name: str) -> str | None:
    """nf4 or int8 for a base that bitsandbytes has saved. The other kinds need kernels that have no backward pass."""
    stored = config.get("quantization_config")
    if not stored:
        return None
    method = stored.get("quant_method", "bitsandbytes") if isinstance(stored, dict) else stored
    require(
        method == "bitsandbytes",
        f"{name} is stored quantized ({method}), which cannot be trained. Give the unquantized model as "
        "model.name_or_path; to save memory, set model.quantization to nf4.",
    )
    require_extra("bitsandbytes", f"{name}, which is stored quantized,")
    return "int8" if stored.get("load_in_8bit") else "nf4"


def _overridden(values: dict[str, Any], overrides: dict[str, Any], key: str) -> dict[str, Any]:
    values = copy.deepcopy(values)
    for dotted, value in overrides.items():
        name, _, rest = dotted.partition(".")
        value = {rest: value} if rest else value
        require(name in values, f"{key}.{name} is not in the model's config.{did_you_mean(name, values)}")
        nested = isinstance(value, dict) and isinstance(values[name], dict)
        values[name] = _overridden(values[name], value, f"{key}.{name}") if nested else value
    return values
