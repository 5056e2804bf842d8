"""Compiles blocks, and trusts each kind of block only once it has agreed with the eager one on this device."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from vl_lightning.families import int8
from vl_lightning.families.backbone import Backbone
from vl_lightning.families.passes import Staged
from vl_lightning.families.projection import sum_of_products

log = logging.getLogger("vl_lightning")
_MATMULS = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    sum_of_products._opoverload,
    int8.matmul._opoverload,
]


class Fusion:
    """`skipped` blocks run eagerly."""

    def __init__(self, backbone: Backbone, skipped: set[nn.Module]) -> None:
        self._stages = {block: backbone.staged(block) for block in backbone.blocks if block not in skipped}
        self._kinds = {block: _kind(block) for block in self._stages}
        self.verdicts: dict[tuple[Any, ...], float | None] = {}
        """By kind: the compiled block's largest relative error, or None if it is not used."""

    def trusted(
        self, block: nn.Module, eager: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[..., Tensor] | None:
        """The compiled block, as a function of `args`."""
        staged = self._stages.get(block)
        if staged is None:
            return None
        hidden = args[0]
        kind = (*self._kinds[block], torch.is_grad_enabled())
        seed = torch.randint(1 << 31, (hidden.shape[:-1].numel(),), device=hidden.device)
        if kind not in self.verdicts:
            try:
                self.verdicts[kind] = _compare(block, eager, staged, seed, args, kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers raise anything
                reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
                log.warning(f"model.compile: each {kind[0]} runs uncompiled, as compiling failed: {reason}")
                self.verdicts[kind] = None
        return None if self.verdicts[kind] is None else partial(_run, staged, compiled, block, seed, kwargs)


def _run(staged: Staged, fuse: Any, block: nn.Module, seed: Tensor, kwargs: dict[str, Any], *args: Any) -> Tensor:
    if torch.is_grad_enabled() and not args[0].requires_grad:  # or the first block would need graphs of its own
        args = (args[0].detach().requires_grad_(), *args[1:])
    return staged(fuse, block, seed, *args, **kwargs)


@cache
def compiled(stage: Callable[..., Any]) -> Callable[..., Any]:
    """One graph for like blocks and all lengths. It keeps only the results of matmuls for backward."""

    def lean(*args: Any) -> Any:
        contexts = partial(create_selective_checkpoint_contexts, _MATMULS)
        return checkpoint(stage, *args, use_reentrant=False, context_fn=contexts)

    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # it warns of any policy
    graph = torch.compile(lean, fullgraph=True)

    def call(block: nn.Module, *inputs: Tensor) -> Any:
        # Views would tie the graph to the strides of what they are views of.
        inputs = tuple(torch.ops.aten._unsafe_view(item.contiguous(), item.shape) for item in inputs)
        for item in inputs:
            torch._dynamo.maybe_mark_dynamic(item, 0)
        with torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=256, automatic_dynamic_shapes=False):
            return graph(block, *inputs)

    return call


def _kind(block: nn.Module) -> tuple[Any, ...]:
    parameters = [(name, tuple(item.shape), item.requires_grad) for name, item in block.named_parameters()]
    return type(block).__name__, *parameters


def _compare(
    block: nn.Module,
    eager: Callable[..., Tensor],
    staged: Staged,
    seed: Tensor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> float:
    """Two pairs, as the eager block would draw other dropout masks: it and the stages, and those and their graphs."""
    plain, fused = (partial(_run, staged, fuse, block, seed, kwargs) for fuse in (lambda stage: stage, compiled))
    device = seed.device
    dropouts = [module for module in block.modules() if isinstance(module, nn.Dropout)]
    with torch.random.fork_rng([device] if device.type == "cuda" else []), _with_lora_at_work(block):
        errors = [_error(block, fused, plain, args)]
        try:
            for dropout in dropouts:
                dropout.eval()
            errors.append(_error(block, plain, partial(eager, **kwargs), args))
        finally:
            for dropout in dropouts:
                dropout.train()
    is_exact = args[0].dtype == torch.float32 and not torch.is_autocast_enabled(device.type)
    if not all(error <= (1e-3 if is_exact else 0.1) for error in errors):
        raise ValueError(f"its results differ from the eager block's by {max(errors):.1e}")
    return max(errors)


def _error(block: nn.Module, actual: Callable[..., Tensor], expected: Callable[..., Tensor], args: Any) -> float:
    """The largest relative difference in the block's update, its input's gradient and its parameters' gradient."""
    direction = torch.randn_like(args[0])
    results = []
    trained = [item for item in block.parameters() if item.requires_grad]
    for function in (actual, expected):
        hidden = args[0].detach().requires_grad_(torch.is_grad_enabled())
        output = function(hidden, *args[1:])
        results.append([(output.float() - hidden).detach()])
        if torch.is_grad_enabled():
            of_input, *others = torch.autograd.grad(output, [hidden, *trained], direction, materialize_grads=True)
            results[-1] += [of_input, *([torch.cat([item.flatten() for item in others])] if others else [])]
    pairs = zip(*results, strict=True)
    return float(
        torch.stack([(a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-12) for a, b in pairs]).max()
    )


@contextmanager
def _with_lora_at_work(block: nn.Module) -> Iterator[None]:
    """B starts at zero, which would hide a fault in most of the LoRA path."""
    matrices = [(item.data, item.detach().clone()) for name, item in block.named_parameters() if ".lora_B." in name]
    try:
        for matrix, _ in matrices:
            matrix.normal_(std=0.02)
        torch.clear_autocast_cache()
        yield
    finally:
        for matrix, value in matrices:
            matrix.copy_(value)
        torch.clear_autocast_cache()
