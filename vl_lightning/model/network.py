"""Pack -> hidden states -> log-probabilities and the heads' results; or prompts -> samples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vl_lightning.batching.feature_cache import FeatureCache
from vl_lightning.families.backbone import wrap_forward
from vl_lightning.families.family import Family
from vl_lightning.families.passes import PackPass
from vl_lightning.heads.base import Head
from vl_lightning.heads.runner import Heads
from vl_lightning.model.attention import register_packed_attention, require_within_window
from vl_lightning.model.blocks import Blocks
from vl_lightning.model.decoding import Prompts
from vl_lightning.model.last_layer import LastLayerPruning
from vl_lightning.model.lean import make_lean
from vl_lightning.model.log_probs import LogProbs, Reader
from vl_lightning.model.sampling import Request, Sampler
from vl_lightning.model.token_rows import TokenRows, replace_rows
from vl_lightning.model.token_step import Speedups
from vl_lightning.model.tower import Tower
from vl_lightning.pack import Generated, Pack, Visibility


class Outputs(NamedTuple):
    """A tuple, because sharding strategies look for the tensors in what a module returns."""

    log_probs: Tensor  # (labels,)
    correct: Tensor  # (labels,)
    head_losses: dict[str, Tensor]  # (rows,) each
    router_losses: Tensor | None  # (rows,)
    head_predictions: dict[str, list[Any]]
    states: Tensor  # (labels, hidden): those that the labels are predicted from
    vectors: Tensor  # (rows, hidden): of each row's last token
    hidden: Tensor  # (L, hidden): all final states. (0, hidden) if the pass was told that nothing reads them
    of_logits: Tensor | None = None  # (labels,): what the pass's reader has made of the logits


class Network(nn.Module):
    """The transformers model, with LoRA in place, and all that trains beside it."""

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        heads: Mapping[str, Head],
        input_rows: TokenRows | None = None,
        output_rows: TokenRows | None = None,
        router_loss: bool = False,
        sharded: bool = False,
        dropout: bool = True,
    ) -> None:
        super().__init__()
        self.model = model
        self.backbone = family.backbone(model)
        self.heads = Heads(heads)
        self.log_probs = LogProbs(model.lm_head.weight)
        self.input_rows = input_rows
        self.output_rows = output_rows
        self.tower = Tower(self.backbone, family.frontend(model.config), sharded)
        self._router_logits: list[Tensor] | None = None
        self.prunes_last_layer = not router_loss
        pruning = LastLayerPruning(self.backbone)  # within the block, so that recomputing it prunes alike
        self.speedups = Speedups()
        self.blocks = Blocks(self.backbone)
        if not dropout:
            _remove_lora_dropout(model)
        make_lean(self.backbone)
        self.backbone.accept_packs(register_packed_attention())
        if input_rows:
            replace_rows(model, input_rows, output_rows)
        pruning.wrap_projections()
        for router in self.backbone.routers() if router_loss else []:
            wrap_forward(router, self._record_router)

    def forward(
        self,
        *,
        pack: Pack,
        cache: FeatureCache | None = None,
        predict: bool = False,
        temperature: float = 1.0,
        keep: bool = False,
        with_hidden: bool = True,
        reader: Reader | None = None,
    ) -> Outputs:
        """With `keep`, the pack gets its vision features, for a later pass."""
        self._router_logits = []
        hidden = self.final_states(pack, cache, keep, is_pruned=self.prunes_last_layer and not with_hidden)
        router_logits = self._router_logits
        self._router_logits = None
        router_losses = None
        if router_logits:
            top_k = self.model.config.text_config.num_experts_per_tok
            router_losses = _balancing_losses(router_logits, pack.visibility, top_k)[: len(pack.rows)]

        new_rows = (self.output_rows(), self.output_rows.ids) if self.output_rows else ()
        before_labels = hidden.index_select(0, pack.label_positions)
        log_probs, correct, *read = self.log_probs(
            before_labels, pack.label_ids, *new_rows, temperature=temperature, reader=reader
        )
        head_losses = {}
        predictions = {}
        if self.heads:
            padded_losses, predictions = self.heads(hidden, rows=pack.rows, predict=predict)
            head_losses = dict(zip(self.heads, padded_losses[:, :-1], strict=True))
        vectors = hidden.index_select(0, pack.last_positions)
        whole = hidden if with_hidden else hidden.new_zeros(0, hidden.shape[1])
        return Outputs(
            log_probs, correct, head_losses, router_losses, predictions, before_labels, vectors, whole, *read
        )

    def final_states(self, pack: Pack, cache: FeatureCache | None, keep: bool, is_pruned: bool) -> Tensor:
        """(L, hidden). If `is_pruned`, only those at `pack.read_positions` are right."""
        require_within_window(self.model.config, max(pack.visibility.row_lengths), "A row")
        embeddings, deeper = self._embedded(pack, self.tower(pack, cache, keep))
        pack_pass = PackPass(pack, deeper, is_pruned=is_pruned)
        return self.backbone.hidden(embeddings, pack.positions, pack_pass=pack_pass)[0]

    def nothing(self, device: torch.device) -> Outputs:
        """Those of a pack without rows, without a pass."""
        values = torch.zeros(0, device=device)
        states = torch.zeros(0, self.model.config.text_config.hidden_size, device=device)
        return Outputs(values, values, {}, None, {}, states, states, states)

    @torch.no_grad()
    def sample(
        self, packs: Sequence[Pack], cache: FeatureCache | None, request: Request, keep: bool
    ) -> list[list[list[Generated]]]:
        """By pack, row (in the order of their `place`s) and copy. With `keep`, the packs get their vision features."""
        if not packs:
            return []
        asked = [pack.prompts or pack for pack in packs]
        longest = max(length for pack in asked for length in pack.visibility.row_lengths) + request.options.longest
        require_within_window(self.model.config, longest, "A prompt with max_new_tokens")
        sampler = Sampler(self.backbone, self.speedups, request, packs[0].input_ids.device)
        return sampler.answers(asked, lambda number: self.prompts(packs[number], cache, keep))

    def advance(self, sampler: Sampler, tokens: int) -> None:
        """Through the network, since FSDP gathers its outer weights only within its own methods."""
        sampler.advance(tokens)

    def prompts(self, pack: Pack, cache: FeatureCache | None, keep: bool) -> Prompts:
        asked = pack.prompts or pack
        return Prompts(asked, *self._embedded(asked, self.tower(pack, cache, keep)))

    def _embedded(self, pack: Pack, features: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """(1, L, hidden), and the features that go into later layers."""
        embeddings = self.backbone.language.embed_tokens(pack.input_ids[None])
        deeper: list[Tensor] = []
        if features is not None:
            first, *deeper = features.index_select(1, pack.media_sources)
            embeddings = embeddings.index_copy(1, pack.media_positions, first[None].to(embeddings.dtype))
        return embeddings, deeper

    def _record_router(self, forward: Callable[..., Any], *args: Any) -> Any:
        output = forward(*args)
        if self._router_logits is not None:
            self._router_logits.append(output[0])
        return output


def _remove_lora_dropout(model: PreTrainedModel) -> None:
    for module in model.modules():
        for name in list(getattr(module, "lora_dropout", ())):
            module.lora_dropout[name] = nn.Identity()


def _balancing_losses(router_logits: list[Tensor], visibility: Visibility, top_k: int) -> Tensor:
    """The stock load-balancing loss of each row alone, so that it does not depend on the packing."""
    probabilities = torch.stack(router_logits).float().softmax(dim=-1)  # (layers, L, experts)
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k, dim=-1).indices, 1.0)
    both = torch.stack([probabilities.mean(dim=0), chosen.mean(dim=0)], dim=1)[visibility.visible]
    means = torch.stack([row.mean(dim=0) for row in both.split(visibility.row_lengths)])  # (rows, 2, experts)
    return (means[:, 0] * means[:, 1]).sum(dim=-1) * probabilities.shape[-1]
