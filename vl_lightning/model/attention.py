"""Attention over a pack: each segment sees its shared prefix and itself. No L x L mask exists."""

import inspect
from functools import lru_cache
from itertools import groupby
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig

from vl_lightning.errors import require
from vl_lightning.families.passes import PackPass
from vl_lightning.pack import Visibility

_NAME = "vl_lightning_packed"
_QUERY_BLOCK = 256
# FlashAttention takes fewer key heads in any case. Newer releases of torch want to be told.
_FEWER_KEY_HEADS: dict[str, Any] = dict.fromkeys({"enable_gqa"} & set(inspect.signature(varlen_attn).parameters), True)


def register_packed_attention() -> str:
    """Returns its name among transformers' attention implementations."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and nearly every pack has one
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])  # for calls without a pack
    return _NAME


def require_within_window(config: PretrainedConfig, tokens: int, what: str) -> None:
    """Packed attention has no sliding window, so it is exact only for rows that such a window covers whole."""
    text = config.text_config
    window = getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"]
    if window and "sliding_attention" in kinds and getattr(text, "use_sliding_window", True):
        require(
            tokens <= window,
            f"{what} has {tokens:,} tokens, and this model attends within a sliding window of {window:,}. Rows longer "
            f"than the window are not supported: set data.max_length to {window} or less.",
        )


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """(1, heads, L, size) each -> (1, L, heads, size). Without a pack this is stock SDPA."""
    if "picture_bounds" in kwargs:
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        return picture_attention(query, key, value, kwargs["picture_bounds"], kwargs["scaling"])[None], None
    if not kwargs.keys() & {"pack_pass", "token_pass"}:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
    # The norms and rotation before this point may have promoted queries and keys to fp32.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    scale = kwargs["scaling"]
    dropout = kwargs.get("dropout", 0.0)
    if "token_pass" in kwargs:
        return kwargs["token_pass"].attentions[module.layer_idx](query, key, value, scale)[None], None
    pack_pass: PackPass = kwargs["pack_pass"]
    layer = cast(int, module.layer_idx)
    visibility = pack_pass.pack.visibility
    if pack_pass.kept:
        pack_pass.kept.keys_and_values[layer] = key, value
    if pack_pass.past:
        earlier_keys, earlier_values = pack_pass.past.keys_and_values(layer).to(value.dtype)
        key = torch.cat([earlier_keys, key])
        value = torch.cat([earlier_values, value])
        visibility = pack_pass.past.visibility
    return packed_attention(query, key, value, visibility, scale, dropout)[None], None


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, scale: float, dropout: float
) -> Tensor:
    """(L, heads, size) each -> (L, heads, size). Keys and values may have fewer heads."""
    if visibility.has_shared:
        key = key.index_select(0, visibility.visible)
        value = value.index_select(0, visibility.visible)
    unshared = [segment.length for segment in visibility.segments]
    rows = visibility.row_lengths
    if has_varlen_kernel(query) and not dropout:
        # FlashAttention aligns its causal mask at the bottom right, which is what a shared prefix needs.
        bounds = (visibility.own_bounds, visibility.row_bounds, max(unshared), max(rows))
        return varlen_attn(query, key, value, *bounds, scale=scale, window_size=(-1, 0), **_FEWER_KEY_HEADS)  # type: ignore[return-value]
    outputs = []
    for states in zip(query.split(unshared), key.split(rows), value.split(rows), strict=True):
        outputs += _row_attention(*(state.transpose(0, 1)[None] for state in states), scale=scale, dropout_p=dropout)
    outputs = [output.squeeze(0).transpose(0, 1) for output in outputs]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def picture_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> Tensor:
    """(patches, heads, size) each -> the same. Patches see their own image, time step or window, between `bounds`."""
    lengths = bounds.diff().tolist()
    if has_varlen_kernel(query):
        starts = bounds.to(query.device, torch.int32, non_blocking=True)
        most = max(lengths)
        # This window hides nothing. With none, torch would choose cuDNN, whatever `enable_cudnn_sdp` says.
        return varlen_attn(query, key, value, starts, starts, most, most, scale=scale, window_size=(most, most))  # type: ignore[return-value]
    runs = [(length, length * len(list(same))) for length, same in groupby(lengths)]  # equal neighbours form a batch
    outputs = []
    for (length, _), *states in zip(
        runs, *(x.split([size for _, size in runs]) for x in (query, key, value)), strict=True
    ):
        q, k, v = (state.unflatten(0, (-1, length)).transpose(1, 2) for state in states)
        outputs.append(F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def has_varlen_kernel(query: Tensor) -> bool:
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    fits = query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return query.is_cuda and is_half and fits and torch.cuda.get_device_capability(query.device)[0] >= 8


def _row_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> list[Tensor]:
    """(1, heads, tokens, size) each. The queries are the last of the keys' tokens."""
    if query.is_cuda:  # there only FlashAttention takes fewer key heads; the fallback would build all scores
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    options["enable_gqa"] = key.shape[1] != query.shape[1]
    seen = key.shape[2] - query.shape[2]
    if not seen:
        return [F.scaled_dot_product_attention(query, key, value, is_causal=True, **options)]
    outputs = []
    for block in query.split(_QUERY_BLOCK, dim=2):
        seen += block.shape[2]
        mask = _causal_strip(1 << seen.bit_length(), query.dtype, query.device)[-block.shape[2] :, -seen:]
        if query.is_cuda:  # its kernels need aligned memory
            mask = mask.clone(memory_format=torch.contiguous_format)
        outputs.append(F.scaled_dot_product_attention(block, key[:, :, :seen], value[:, :, :seen], mask, **options))
    return outputs


@lru_cache(maxsize=16)
def _causal_strip(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every bottom-right corner of this strip is a causal mask, so all blocks and layers share it."""
    with torch.inference_mode(False):
        return torch.full((_QUERY_BLOCK, width), -torch.inf, dtype=dtype, device=device).triu(width - _QUERY_BLOCK + 1)
