"""Gives a module its network: the base, what trains in it, the weights to start from, and a reference."""

from pathlib import Path

import torch
from lightning.pytorch import LightningModule

from vl_lightning.batching.pace import run_seed
from vl_lightning.checkpoint.optimizer_state import to_host
from vl_lightning.data_needs import DataNeeds
from vl_lightning.errors import require
from vl_lightning.strategies.frozen import FrozenModel
from vl_lightning.strategies.placement import Placement, placement_of
from vl_lightning.strategies.reference import Reference
from vl_lightning.training.precision import BASE_DTYPES
from vl_lightning.training.reference_start import present_reference, reference_of_run, starting_adapter
from vl_lightning.training.settings import Settings
from vl_lightning.training.trained import Trained
from vl_lightning.tuning.assembly import assemble, load_start
from vl_lightning.tuning.loading import load_base, seeded_on_the_host
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.teacher_plan import TeacherPlan


class Builder:
    placement: Placement

    def __init__(self) -> None:
        self.reference: Reference | None = None
        self.reference_start: Path | None = None
        """The adapter that the reference is. None for a base."""
        self._precision = "32-true"
        self._is_provisional = False

    @property
    def dtype(self) -> torch.dtype:
        return BASE_DTYPES[self._precision]

    @property
    def is_sharded(self) -> bool:
        return self.placement.shards_weights

    @property
    def teacher(self) -> FrozenModel | None:
        return self.reference if isinstance(self.reference, FrozenModel) else None

    def build_alone(
        self, module: LightningModule, tuning: Tuning, trained: Trained, settings: Settings, placement: Placement
    ) -> None:
        """Without a Trainer. One that needs the weights in another form loads them again."""
        self.placement = placement
        self._is_provisional = True
        self._build(module, tuning, trained, settings, with_reference=False, teacher_plan=None)

    def provide(
        self, module: LightningModule, needs: DataNeeds, trained: Trained, settings: Settings, goes_on: bool
    ) -> None:
        """For the Trainer's present stage. `goes_on`: it is a fit that continues a run."""
        trainer = module.trainer
        tuning = needs.tuning
        placement = placement_of(trainer.strategy)
        is_fit = trainer.state.fn == "fit"
        needs_reference = settings.objective.uses_reference and trainer.state.fn != "predict" and not needs.teacher
        # Weights that were trained against a reference are scored against that one, and not against themselves.
        needs_that_of_run = needs_reference and not is_fit and "uses_reference" in tuning.spec.inherited.settings
        values = None
        if hasattr(module, "network"):
            is_other_form = trainer.precision != self._precision or placement.shards_optimizer
            has_teacher = self.teacher and self.teacher.device == placement.strategy.root_device
            lacks_reference = needs_that_of_run and not self.reference or needs.teacher and not has_teacher
            if self._is_provisional and is_other_form or lacks_reference:
                values = {name: to_host(self.placement.gather(item)) for name, item in trained.tensors().items()}
                del module.network
            else:
                require(
                    trainer.precision == self._precision,
                    f"This module was loaded for precision {self._precision}. Give the Trainer that precision, or "
                    "make a new VLModule from the adapter's folder.",
                )
        self.placement = placement
        self._precision = trainer.precision
        self._is_provisional = False
        if not hasattr(module, "network"):
            self._build(module, tuning, trained, settings, needs_that_of_run, needs.teacher)
        if values:
            trained.load(values, placement, "The module")
        if goes_on:
            trained.return_to_last_step(placement)
        elif is_fit:
            trained.last_step = None
        if needs_reference and (self.reference is None or is_fit and not goes_on):
            self.reference = present_reference(trained.network, placement)
            self.reference_start = tuning.spec.adapter.folder if tuning.spec.adapter else None

    def _build(
        self,
        module: LightningModule,
        tuning: Tuning,
        trained: Trained,
        settings: Settings,
        with_reference: bool,
        teacher_plan: TeacherPlan | None,
    ) -> None:
        placement = self.placement
        self.reference = None
        if teacher_plan and not teacher_plan.shares_base:
            self.reference = self._second_model(teacher_plan)
        model = placement.load(tuning.spec, self.dtype, tuning.quantization)
        if teacher_plan and teacher_plan.shares_base:
            self.reference = FrozenModel(model, placement)
        with seeded_on_the_host(run_seed(), placement.strategy.root_device):  # one start, whatever the hardware
            options = {
                "router_loss": settings.router_loss_weight > 0,
                "sharded": placement.shards_weights,
                "dropout": settings.objective.uses_dropout,
            }
            module.network = network = assemble(model, tuning, placement.gather, **options)
        network.speedups.compile = settings.compile
        if self.dtype == torch.float16 and not placement.shards_optimizer:
            network.tower.use_fp32()
        if teacher_plan and self.teacher:
            self.teacher.borrow()
            with seeded_on_the_host(0, placement.strategy.root_device):  # it draws values that it then replaces
                self.teacher.finish(teacher_plan.tuning, self.dtype)
        placement.place(network, self.dtype)
        if with_reference:
            self.reference = reference_of_run(network, tuning, placement)
            self.reference_start = starting_adapter(tuning.spec)
        load_start(network, tuning, placement.gather, placement.scatter)
        trained.tensors()  # notes what is set to train, before anything can freeze it

    def _second_model(self, plan: TeacherPlan) -> FrozenModel:
        """Before the student's base: ZeRO-3 then shards whatever loads, and cannot do so with quantized weights."""
        if plan.tuning.is_quantized:
            base = load_base(plan.spec, self.dtype, self.placement.strategy.root_device, plan.quantization)
        else:
            base = self.placement.load(plan.spec, self.dtype, None)
        teacher = FrozenModel(base, self.placement)
        teacher.take()
        return teacher
