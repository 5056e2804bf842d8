"""Whether flash-linear-attention's kernels can be trusted on this machine."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor


def is_used(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("fla") is not None


def known_fault(device: torch.device) -> str | None:
    """https://github.com/fla-org/flash-linear-attention/issues/640. From 0.5 it has another kernel, in TileLang."""
    if not is_used(device) or torch.version.hip or torch.cuda.get_device_capability(device)[0] != 9:
        return None
    import fla
    import triton

    if not Version("3.4") <= Version(triton.__version__) < Version("3.7.1"):
        return None
    if Version(fla.__version__) >= Version("0.5") and find_spec("tilelang"):
        return None
    return (
        f"flash-linear-attention {fla.__version__} with Triton {triton.__version__} computes wrong gradients on this "
        "kind of GPU (Hopper). Run `pip install --upgrade flash-linear-attention tilelang`, or install a torch that "
        "comes with Triton 3.7.1 or later."
    )


def largest_error(device: torch.device, dtype: torch.dtype, heads: int = 16, size: int = 128) -> float:
    """Of the kernels' outputs, states and gradients, relative to the torch path's in fp32. The sizes are Qwen3.5's."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    length = 150  # two chunks and a part of one
    sequences = [drawn(1, length, heads, size).to(dtype) for _ in range(3)]
    sequences.append(F.logsigmoid(drawn(1, length, heads) + 3))
    sequences.append(drawn(1, length, heads).sigmoid().to(dtype))
    state = drawn(1, heads, size, size)
    directions = [drawn(1, length, heads, size), drawn(1, heads, size, size)]

    def with_gradients(rule: Callable[..., Sequence[Tensor]], inputs: list[Tensor]) -> list[Tensor]:
        inputs = [item.detach().requires_grad_() for item in inputs]
        results = [item.float() for item in rule(*inputs)]
        return [*results, *torch.autograd.grad(results, inputs, directions)]

    inputs = [*sequences, state]
    actual = with_gradients(partial(call, chunk_gated_delta_rule), inputs)
    expected = with_gradients(plain_rule, [item.float() for item in inputs])
    of_one_token = [*(item[:, :1] for item in sequences), state]
    actual += call(fused_recurrent_gated_delta_rule, *of_one_token)
    expected += plain_rule(*(item.float() for item in of_one_token))
    errors = [(ours.float() - exact).norm() / exact.norm() for ours, exact in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max().detach())


def plain_rule(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The gated delta rule, a token at a time. transformers' own functions would call the kernels."""
    *sequences, state = inputs  # (batch, length, heads, ...) each, and (batch, heads, key size, value size)
    outputs = []
    for query, key, value, decay, strength in zip(*(item.unbind(1) for item in sequences), strict=True):
        query = F.normalize(query, dim=-1) * query.shape[-1] ** -0.5
        key = F.normalize(key, dim=-1)
        state = state * decay.exp()[..., None, None]
        correction = (value - (key[..., None] * state).sum(-2)) * strength[..., None]
        state = state + key[..., None] * correction[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs, dim=1), state


def call(rule: Callable[..., Any], *inputs: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value, decay, strength, state = inputs
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(query, key, value, g=decay, beta=strength, **options)
