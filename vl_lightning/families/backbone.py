"""A model family's model side: where its parts are, and how a pack goes through them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from vl_lightning.families.passes import PackPass, Staged, TokenPass
from vl_lightning.families.token_layers import NotPlain, TokenLayer
from vl_lightning.pack import Grid

OUTPUT_MATRIX = "lm_head"


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *settings: Any) -> None:
    """Calls become wrapper(*settings, stock forward, ...). Hooks would not do: DeepSpeed's setup clears them."""
    module.forward = partial(wrapper, *settings, module.forward)


class Backbone(ABC):
    """A view of a transformers model. It has no state of its own."""

    tower: PreTrainedModel
    tower_blocks: list[nn.Module]
    mergers: list[nn.Module]
    """They turn the tower's states into the language model's: one for each level of the features."""
    plain_norms = True
    """RMSNorm multiplies by its weight, and not by 1 + weight."""
    packs_attention = True
    """Whether the language model's attention can run over a whole pack."""
    expert_weights: tuple[str, ...] = ()
    """The fused parameters of routed experts, by the ends of their names."""
    small_layers: tuple[str, ...] = ()
    """Linear layers with this in their names get LoRA only when the user names them."""

    def __init__(self, model: PreTrainedModel, language_name: str) -> None:
        self.model = model
        self.language = model.get_submodule(language_name)
        self.input_matrix = f"{language_name}.embed_tokens"

    @abstractmethod
    def accept_packs(self, attention: str) -> None:
        """Changes this one model so that it takes a `pack_pass`. Calls without one give what they gave before."""

    @abstractmethod
    def features(self, patches: Tensor, grids: list[Grid], merged: bool) -> Tensor:
        """(patches, values) -> (levels, tokens, width): the mergers' outputs, or else their inputs."""

    @abstractmethod
    def merge(self, inputs: Tensor) -> Tensor:
        """The rest of `features`, from the mergers' inputs on."""

    @abstractmethod
    def hidden(self, embeddings: Tensor, positions: Tensor, **passing: PackPass | TokenPass) -> Tensor:
        """(1, L, hidden) and (axes, L) -> the language model's final states, (1, L, hidden)."""

    def padded_hidden(
        self, embeddings: Tensor, input_ids: Tensor, positions: Tensor, mask: Tensor, cache: Cache
    ) -> Tensor:
        """Likewise for rows that are padded on the left. Only a family without `packs_attention` needs it."""
        raise NotImplementedError

    def staged(self, block: nn.Module) -> Staged | None:
        """The block in a form that compiles. None if there is none."""
        return None

    def token_layers(self, dtype: torch.dtype) -> list[TokenLayer] | None:
        """The decoder layers with their present weights, for sampling. None: the stock ones must run."""
        try:
            return [self.token_layer(block).cast(dtype) for block in self.language.layers]
        except NotPlain:
            return None

    def token_layer(self, block: nn.Module) -> TokenLayer:
        """Raises NotPlain for a kind of layer that has no such form."""
        raise NotPlain

    def rotation(self, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """(1, L, hidden) and (axes, L) -> the (L, rotated size) cosines and sines, for `token_layers`."""
        cos, sin = self.language.rotary_emb(embeddings, positions[:, None] if len(positions) > 1 else positions)
        return cos[0], sin[0]

    def state_values(self) -> int:
        """The size of one sample's recurrent states, in all layers."""
        return 0

    def feature_width(self, merged: bool) -> int:
        """Of what `features` gives."""
        linears = [module for module in self.mergers[0].modules() if isinstance(module, nn.Linear)]
        return self.language.config.hidden_size if merged else linears[0].in_features

    def idle_modules(self) -> set[nn.Module]:
        """Those that get no gradient."""
        return set()

    def routers(self) -> list[nn.Module]:
        """The first output of each is its logits."""
        return []

    def kept_bytes(self, block: nn.Module, value_bytes: int) -> int:
        """What a block's experts and recurrence keep for backward, for each token."""
        return 0

    @property
    def blocks(self) -> list[nn.Module]:
        """The units of sharding and of activation checkpointing."""
        return [*self.tower_blocks, *self.language.layers]

    def part_modules(self) -> dict[str, dict[str, nn.Module]]:
        """By part: the outermost modules that make it up, by name. Freezing, LoRA, rates and saving all read this."""
        embeddings = [self.language.embed_tokens, self.model.lm_head]
        members = {
            "vision": [module for module in _outermost(self.tower) if module not in self.mergers],
            "merger": self.mergers,
            "language": [module for module in _outermost(self.language) if module not in embeddings],
            "embeddings": embeddings,
        }
        names = {module: name for name, module in self.model.named_modules()}
        return {part: {names[module]: module for module in modules} for part, modules in members.items()}

    def parameter_parts(self) -> dict[nn.Parameter, str]:
        return {
            parameter: part
            for part, modules in self.part_modules().items()
            for module in modules.values()
            for parameter in module.parameters()
        }


def _outermost(parent: nn.Module) -> list[nn.Module]:
    modules = [item for child in parent.children() for item in (child if isinstance(child, nn.ModuleList) else [child])]
    return [module for module in modules if next(module.parameters(), None) is not None]
