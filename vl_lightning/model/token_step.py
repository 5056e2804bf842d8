"""One further token of each slot. The step has fixed shapes and never waits for the device, so it can be replayed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal, cast

import torch
from torch import Tensor

from vl_lightning.families import stages
from vl_lightning.families.backbone import Backbone
from vl_lightning.families.passes import Attention, Fuse, Stage
from vl_lightning.families.token_layers import TokenLayer
from vl_lightning.model import memory
from vl_lightning.model.lean import compute_dtype

log = logging.getLogger("vl_lightning")
# On a CPU, merging takes about as long as this many steps, and most answers are shorter.
_STEPS_BEFORE_MERGING = {"cpu": 16}
_STEPS_BEFORE_RECORDING = 4
_STEPS_BEFORE_COMPILING = 2000  # by then sampling has taken about as long as compiling will


@dataclass
class Slots:
    """All that a step reads and writes. It is the layers' `token_pass`."""

    ids: Tensor  # (slots,)
    positions: Tensor  # (axes, slots)
    attentions: dict[int, Attention]
    states: dict[int, tuple[Tensor, ...]]


@dataclass
class Speedups:
    """What a network has learned about its device, from one sampling to the next."""

    compile: bool | Literal["auto"] = "auto"
    steps: int = 0
    errors: dict[str, float | None] = field(default_factory=dict)
    """For `compiled` and `graph`: the last relative difference from the eager step, or None if it is not used."""

    def may_use(self, name: str) -> bool:
        return self.errors.get(name, 0.0) is not None


def _as_it_is(stage: Stage) -> Stage:
    return stage


class TokenStep:
    """For one set of weights. It never changes them: LoRA is merged into copies."""

    def __init__(self, backbone: Backbone, speedups: Speedups, is_sharded: bool) -> None:
        self._backbone = backbone
        self._speedups = speedups
        self._is_sharded = is_sharded
        self._dtype = compute_dtype(backbone.language.embed_tokens.weight)
        self._layers: list[TokenLayer] | None = None
        self._steps = 0
        self._run: Callable[[], Tensor] | None = None
        self._plan: tuple[bool, bool] = (False, False)

    def forget_shapes(self) -> None:
        self._run = None

    def __call__(self, slots: Slots) -> Tensor:
        """(slots, hidden). Until `forget_shapes`, every call must have the same tensors."""
        device = slots.ids.device
        if self._steps == 0 and not self._is_sharded:
            self._layers = self._backbone.token_layers(self._dtype)
        if self._steps == _STEPS_BEFORE_MERGING.get(device.type, 0):
            self._merge(device)
        plan = (self._compiles(device), self._records(device))
        if self._run is None or plan != self._plan:
            self._run = self._fastest(slots, *plan)
            self._plan = (self._compiles(device), self._records(device))
        self._steps += 1
        self._speedups.steps += 1
        return self._run()

    def _compiles(self, device: torch.device) -> bool:
        wanted = self._speedups.compile
        if wanted == "auto":
            wanted = device.type == "cuda" and self._speedups.steps >= _STEPS_BEFORE_COMPILING
        return bool(wanted and self._layers) and self._speedups.may_use("compiled")

    def _records(self, device: torch.device) -> bool:
        is_due = self._steps >= _STEPS_BEFORE_RECORDING
        return can_record(device) and is_due and not self._is_sharded and self._speedups.may_use("graph")

    def _merge(self, device: torch.device) -> None:
        values = sum(layer.values for layer in self._layers or [])
        if self._layers and values * self._dtype.itemsize <= memory.USABLE / 3 * memory.free_bytes(device):
            self._layers = [layer.merged(self._dtype) for layer in self._layers]
            self._run = None

    def _hidden(self, slots: Slots, fuse: Fuse = _as_it_is) -> Tensor:
        backbone = self._backbone
        embeddings = backbone.language.embed_tokens(slots.ids[None])
        if self._layers is None:
            return backbone.hidden(embeddings, slots.positions, token_pass=slots)[0]
        cos, sin = backbone.rotation(embeddings, slots.positions)
        sin = stages.signed(sin)
        hidden = embeddings[0]
        for layer in self._layers:
            hidden = layer(fuse, hidden, cos, sin, slots)
        return backbone.language.norm(hidden)

    def _fastest(self, slots: Slots, compiles: bool, records: bool) -> Callable[[], Tensor]:
        """Each faster form must first give the eager step's result, on this device and these very inputs."""
        run: Callable[[], Tensor] = partial(self._hidden, slots)
        if not (compiles or records):
            return run
        states = [item for of_layer in slots.states.values() for item in of_layer]
        before = [item.clone() for item in states]

        def tried(step: Callable[[], Tensor]) -> Tensor:
            """A step may be repeated: it writes the same keys again, and its recurrent states are put back."""
            try:
                return step().float().clone()
            finally:
                for item, value in zip(states, before, strict=True):
                    item.copy_(value)

        expected = tried(run)

        def trusted(name: str, make: Callable[[], Callable[[], Tensor]]) -> Callable[[], Tensor] | None:
            try:
                faster = make()
                error = float((tried(faster) - expected).norm() / expected.norm())
                if not error <= (1e-3 if self._dtype == torch.float32 else 0.1):
                    raise ValueError(f"its results differ from the eager step's by {error:.1e}")
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # compilers raise anything
                reason = (str(failure).strip().splitlines() or [type(failure).__name__])[0][:200]
                log.warning(f"Sampling goes on without its {name} step: {reason}")
                self._speedups.errors[name] = None
                return None
            self._speedups.errors[name] = error
            return faster

        if compiles:
            run = trusted("compiled", lambda: partial(self._hidden, slots, cast(Fuse, _compiled))) or run
        if records:
            run = trusted("graph", lambda: record(run, tried)) or run
        return run


@cache
def _compiled(stage: Callable[..., Any]) -> Callable[..., Any]:
    """One graph for all layers. A size becomes dynamic once it has changed."""
    graph = torch.compile(stage, fullgraph=True)

    def call(*inputs: Any) -> Any:
        with torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=256):
            return graph(*inputs)

    return call


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def record(step: Callable[[], Tensor], tried: Callable[[Callable[[], Tensor]], Tensor]) -> Callable[[], Tensor]:
    """As a CUDA graph. A step that waits for the device, as some experts' do, raises before the recording begins."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        tried(step)
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a loader's thread may be pinning memory
        hidden = step()

    def replay() -> Tensor:
        graph.replay()
        return hidden

    return replay
