"""bitsandbytes' int8 layers in compiled blocks.

Their forward changes the layer, and its shapes depend on the data. So it runs as one operator, which is not traced.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def is_int8(layer: nn.Module) -> bool:
    return hasattr(layer, "init_8bit_state")


def settle(layer: Any) -> None:
    """Does now what the layer's first call would: a graph must find the codes and scales in `state`."""
    layer.init_8bit_state = partial(_share_state, layer)
    if layer.weight.CB is not None:
        layer.init_8bit_state()


def _share_state(layer: Any) -> None:
    """The weight keeps its scales. On a CPU, PEFT's DoRA makes it anew in each pass, and this is called again."""
    layer.state.CB = layer.weight.CB
    layer.state.SCB = layer.weight.SCB
    layer.weight.CB = None


def linear(layer: Any, x: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return matmul(x, layer.state.CB, layer.state.SCB, bias, layer.state.threshold)


def dequantized(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """(out, in), and each row's largest magnitude."""
    return (codes * (scales[:, None] / 127)).to(dtype)


@torch.library.custom_op("vl_lightning::int8_matmul", mutates_args=())
def matmul(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
    import bitsandbytes

    state = bitsandbytes.MatmulLtState()
    state.CB = codes
    state.SCB = scales
    state.has_fp16_weights = False
    with torch.no_grad():
        return bitsandbytes.matmul(x, codes, state=state, threshold=threshold, bias=bias).to(x.dtype)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales = ctx.saved_tensors
    grad_bias = grad.sum(0) if ctx.needs_input_grad[3] else None
    return grad @ dequantized(codes, scales, grad.dtype), None, None, grad_bias, None


matmul.register_fake(lambda x, codes, *_: x.new_empty(x.shape[0], codes.shape[0]))
matmul.register_autograd(_backward, setup_context=_keep)
