"""The LightningModule."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torchmetrics import Metric
from transformers import PreTrainedModel

from vl_lightning.batching.pace import run_seed
from vl_lightning.checkpoint.weights import find_model
from vl_lightning.configured import configured
from vl_lightning.datamodule import DataNeeds, VLDataModule
from vl_lightning.errors import UserError, require, require_choice, require_extra
from vl_lightning.export.folder import merged_base
from vl_lightning.files import seed_of
from vl_lightning.heads.base import Head
from vl_lightning.heads.runner import describe_heads, make_heads
from vl_lightning.metrics import Scorer
from vl_lightning.model.network import Network, Outputs
from vl_lightning.objectives import SFT, Objective, Teacher, Term, Terms
from vl_lightning.options import (
    PARTS,
    Generation,
    GivenGeneration,
    LoRA,
    Optimizer,
    Scheduler,
    as_options,
    as_plain,
    given_generation,
)
from vl_lightning.pack import Batch, upload
from vl_lightning.run_folder import RunFolder
from vl_lightning.strategies.frozen import FrozenModel
from vl_lightning.strategies.placement import Placement, placement_of
from vl_lightning.training.arguments import stored_arguments, subclass_arguments
from vl_lightning.training.building import Builder
from vl_lightning.training.embedding import embedding_lines
from vl_lightning.training.loop_state import coming_checkpoint
from vl_lightning.training.needs import data_needs
from vl_lightning.training.network_setup import load_subclass_tensors
from vl_lightning.training.predictions import pack_lines
from vl_lightning.training.preflight import check_callbacks
from vl_lightning.training.row_scores import PackResult, pack_loss, zero_loss
from vl_lightning.training.settings import Settings
from vl_lightning.training.stage import Stage
from vl_lightning.training.step import Step
from vl_lightning.training.tally import Tally
from vl_lightning.training.trained import Trained
from vl_lightning.tuning.adapter import OWN_PREFIX, Description
from vl_lightning.tuning.optim import make_optimizer, optimizer_class
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.schedule import FollowsSchedule
from vl_lightning.tuning.spec import ModelSpec
from vl_lightning.tuning.teacher_plan import TeacherPlan


class VLModule(LightningModule):
    """Qwen-VL or SmolVLM with PEFT, trained on packs.

    Args:
        name_or_path: A Hub id or folder: a base model, or a run, adapter or checkpoint to continue.
        lora: The adapters. Null: no LoRA; with nothing else set to train, the whole model trains.
        train: Parts to train in full: vision, merger, language, embeddings.
        new_tokens: Tokens to add. Only their embedding rows train.
        heads: Task heads by name, each as {class_path, init_args}.
        optimizer: The optimizer and the rate of each group.
        scheduler: The learning-rate schedule.
        activation_checkpointing: Recompute blocks in backward. auto: as many as the device's memory needs.
        quantization: Quantize the frozen language model (QLoRA).
        generation: How answers are generated. What is not given is, outside training, as the weights were validated.
        metrics: Scores of generated answers: exact_match, caseless_match, vqa_accuracy, anls, cer, rouge_l,
            number, relaxed_accuracy, choice, valid_json, json_f1, box_accuracy[@IoU], box_f1[@IoU], box_iou,
            point_in_box, r1@IoU, miou, a Judge, or a torchmetrics class as a path or {class_path, init_args, name}.
        score_untuned: Validate once before the first step, and log that as step 0.
        token_loss_weight: Scales the token loss. 0 turns it off, for training heads alone.
        router_loss_weight: Adds this much of a mixture-of-experts router's load-balancing loss.
        merge_adapter: Merge the adapter in `name_or_path` into its base, and train a new one on that.
        base: The base of the adapter in `name_or_path`, if it is not where the adapter says.
        trust_heads: Import the head classes that the adapter in `name_or_path` names.
        config_overrides: Values to change in the model's config, such as {text_config: {num_hidden_layers: 4}}.
        random_weights: Build the model from its config alone, to try out a cluster.
        objective: What to minimise: SFT, DPO, KTO, GRPO, Distill, Contrastive or your own,
            Null: SFT.
        predictions_path: Where `predict` and `test` write their predictions. Null: in the run's folder.
        compile: Compile the blocks, one at a time. auto: on a GPU, for a run that is long enough to gain.
        revision: The branch, tag or commit of a Hub id. Null: the newest, or on a resume the run's own.
    """

    network: Network
    data: VLDataModule
    """That of the last fit, validation, test or prediction."""

    def __init__(
        self,
        name_or_path: str,
        lora: LoRA | None = LoRA(),  # noqa: B008 (the option groups are frozen)
        train: list[str] = [],  # noqa: B006 (copied, and shown in --help)
        new_tokens: list[str] = [],  # noqa: B006
        heads: dict[str, Head] = {},  # noqa: B006
        optimizer: Optimizer = Optimizer(),  # noqa: B008
        scheduler: Scheduler = Scheduler(),  # noqa: B008
        activation_checkpointing: bool | Literal["auto"] = "auto",
        quantization: Literal["nf4", "int8"] | None = None,
        generation: GivenGeneration = None,
        metrics: list[str | dict[str, Any]] = [],  # noqa: B006
        score_untuned: bool = False,
        token_loss_weight: float = 1.0,
        router_loss_weight: float = 0.0,
        merge_adapter: bool = False,
        base: str | None = None,
        trust_heads: bool = False,
        config_overrides: dict[str, Any] = {},  # noqa: B006
        random_weights: bool = False,
        objective: Objective | None = None,
        predictions_path: str | None = None,
        compile: bool | Literal["auto"] = "auto",
        revision: str | None = None,
    ) -> None:
        super().__init__()
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        require(compile in (True, False, "auto"), "model.compile must be auto, true or false.")
        for part in train:
            require_choice("model.train", part, PARTS)
        require(
            not isinstance(new_tokens, str) and all(isinstance(token, str) and token.strip() for token in new_tokens),
            "model.new_tokens must be a list of tokens, none of them blank.",
        )
        require(
            activation_checkpointing in (True, False, "auto"),
            "model.activation_checkpointing must be auto, true or false.",
        )
        require(min(token_loss_weight, router_loss_weight) >= 0, "The loss weights of `model` must be 0 or more.")
        if quantization is not None:
            require_choice("model.quantization", quantization, ("nf4", "int8"))
            require_extra("bitsandbytes", "model.quantization")
        self.name_or_path = str(name_or_path)
        self.merge_adapter = merge_adapter
        self.settings = Settings(
            configured(Objective, objective or SFT(), "model.objective"),
            as_options(Optimizer, optimizer, "model.optimizer"),
            as_options(Scheduler, scheduler, "model.scheduler"),
            given_generation(generation),
            Scorer(list(metrics)),
            activation_checkpointing,
            score_untuned,
            token_loss_weight,
            router_loss_weight,
            predictions_path and str(predictions_path),
            compile,
        )
        self._base = base and str(base)
        self._spec_arguments = (dict(config_overrides), random_weights, revision)
        lora = None if lora is None else as_options(LoRA, lora, "model.lora")
        made_heads = make_heads(heads)
        self._tuning_arguments = (lora, list(train), list(new_tokens), made_heads)
        self._quantization = quantization
        self._trust_heads = trust_heads
        optimizer_class(self.settings.optimizer)  # raises now what would show only after the weights have loaded
        settled = self.settings.stored(Generation(**self.settings.generation))
        settled["metrics"] = self.settings.scorer.stored
        self.save_hyperparameters(as_plain(arguments | settled | {"lora": lora, "heads": describe_heads(made_heads)}))
        self._arguments = {"metrics": self.hparams["metrics"], "score_untuned": score_untuned}
        self._arguments |= subclass_arguments(inspect.currentframe(), VLModule, known=arguments)
        self.coming_checkpoint: Path | None = None
        """The one that the Trainer is about to load."""
        self.tally = Tally()
        self._builder = Builder()
        self._stage: Stage | None = None
        self._last_fit: Stage | None = None
        self._served: Tuning | None = None
        """`tuning` with the pixel limits of the last data."""
        self._waiting_weights: Mapping[str, Tensor] | None = None
        self._is_restoring = False

    @cached_property
    def _named_spec(self) -> ModelSpec:
        return ModelSpec(find_model(self.name_or_path), self._base and find_model(self._base), *self._spec_arguments)

    @cached_property
    def spec(self) -> ModelSpec:
        if not self.merge_adapter:
            return self._named_spec
        return merged_base(self._named_spec, RunFolder(self.trainer.default_root_dir).base)

    @cached_property
    def tuning(self) -> Tuning:
        quantization = self._quantization or self._named_spec.inherited.quantization
        tuning = Tuning(self.spec, *self._tuning_arguments, quantization, self._trust_heads)
        learns = self.settings.token_loss_weight or tuning.heads
        require(learns, "model.token_loss_weight is 0, and there is no head to train.")
        return tuning

    @cached_property
    def _teacher_plan(self) -> TeacherPlan | None:
        teacher = self.settings.objective.teacher
        if not isinstance(teacher, Teacher):
            return None
        base = teacher.base and find_model(teacher.base)
        return TeacherPlan(teacher, find_model(teacher.path), base, self.tuning, self._trust_heads)

    @property
    def teacher(self) -> FrozenModel | None:
        """Once it is loaded."""
        return self._builder.teacher

    @cached_property
    def trained(self) -> Trained:
        return Trained(self, self.spec)

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model, with LoRA in place."""
        return self.network.model

    @property
    def lr(self) -> float:
        """`optimizer.lr`, under the name that Lightning's Tuner sets."""
        return self.settings.optimizer.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self.settings = replace(self.settings, optimizer=replace(self.settings.optimizer, lr=float(value)))
        self.hparams["optimizer"]["lr"] = float(value)

    @property
    def placement(self) -> Placement:
        return placement_of(self.trainer.strategy)

    @property
    def scores(self) -> dict[str, float]:
        """Of the last validation or test."""
        return self.tally.scores

    def data_needs(self, is_fit: bool, is_predicting: bool = False) -> DataNeeds:
        teacher = None if is_predicting else self._teacher_plan
        return data_needs(self.settings, self.tuning, teacher, self.trained, is_fit, self._run_so_far())

    def _run_so_far(self) -> Path | bool:
        """The checkpoint that is about to load, or whether this Trainer has trained this module already."""
        goes_on = self._last_fit is not None and self._last_fit.trainer is self._trainer and self.global_step > 0
        return self.coming_checkpoint or goes_on

    def for_asking(self) -> tuple[Network, Tuning, torch.dtype, Description]:
        """What `load` needs of a live module."""
        require(hasattr(self, "network"), "This module has no weights until a Trainer has run it. Use load(folder).")
        require(not self._builder.is_sharded, "A sharded module cannot be asked. Load its adapter's folder.")
        description = self.trained.description
        settings = description.settings | {
            "generation": description.settings.get("generation", {}) | self.settings.generation,
            "token_loss_weight": min(self.settings.token_loss_weight, description.settings.get("token_loss_weight", 1)),
        }
        return self.network, self._served or self.tuning, self._builder.dtype, replace(description, settings=settings)

    def return_to_device(self) -> None:
        """Lightning moves the weights to the host when a stage ends."""
        if self.device.type == "cpu":
            self.to(self._builder.placement.strategy.root_device)

    def configure_callbacks(self) -> list[Callback]:
        """Lightning calls this first, for each fit, validation, test or prediction."""
        trainer = self.trainer
        placement_of(trainer.strategy)  # refuses a strategy that cannot work, before it starts
        check_callbacks(trainer)
        data = getattr(trainer, "datamodule", None)
        if not isinstance(data, VLDataModule):
            raise UserError(
                "A VLModule takes its data from a VLDataModule, which packs the rows itself. In place of a DataLoader, "
                "write: trainer.fit(module, VLDataModule(train=loader.dataset))"
            )
        self.data = data
        self.coming_checkpoint = coming_checkpoint(trainer)
        if not (self._base and trainer.state.fn == "fit"):  # one may train on from another base, by naming it
            self.spec.require_trained_base()
        data.serve(self.data_needs(trainer.state.fn == "fit", trainer.state.fn == "predict"))
        self._stage = Stage(trainer, self.settings, data, self.trained, self._run_so_far())
        self.tally = self._stage.tally
        if trainer.state.fn == "fit":
            self._last_fit = self._stage
        return self._stage.callbacks()

    @property
    def stage(self) -> Stage:
        assert self._stage is not None, "A Trainer has to run this module first."
        return self._stage

    def setup(self, stage: str) -> None:
        self._served = self.data.needs.tuning
        self.stage.begin(self._arguments)

    def configure_model(self) -> None:
        self._builder.provide(self, self.data.needs, self.trained, self.settings, self.stage.goes_on)
        if self._waiting_weights:
            self.load_state_dict(self._waiting_weights)

    def configure_optimizers(self) -> Any:
        may_fuse = self.trainer.strategy.root_device.type in ("cpu", "cuda")
        tensors = self.trained.tensors()
        of_subclass = [tensor for name, tensor in tensors.items() if name.startswith(OWN_PREFIX)]
        optimizer = make_optimizer(self.network, self.settings.optimizer, may_fuse, of_subclass)
        scheduler = FollowsSchedule(optimizer, lambda step: self.stage.rates.schedule.factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def forward(self, **inputs: Any) -> Any:
        """The stock model's forward pass, on what its processor gives."""
        return self.model(**inputs)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """{"loss": the pack's loss}. Lightning averages that over a step's packs and ranks."""
        trainer = self.trainer
        packs = trainer.accumulate_grad_batches
        slot = batch_idx % packs
        if slot == 0:
            self.tally.packs.clear()  # `lr_find` runs without the callback that takes them
        self._step.prepare(batch)
        if self._is_idle(batch):
            # In a step's last slot DDP waits for every gradient, and the optimizer needs some.
            owes_gradients = slot == packs - 1 and (trainer.world_size > 1 or not self.tally.packs)
            return {"loss": zero_loss(self.parameters() if owes_gradients else (), self.device)}
        # Dropout is a function of the position in the run, so a resumed run needs no stored generator.
        torch.manual_seed(seed_of(run_seed(), trainer.global_step, slot, self.global_rank))
        return {"loss": pack_loss(self._scored(batch)) * (packs * trainer.world_size)}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch)

    def predict_step(self, batch: Batch, batch_idx: int) -> list[dict[str, Any]]:
        self._step.prepare(batch)
        if self.data.needs.embeds:
            return embedding_lines(batch.pack, self._step.outputs(batch).vectors, self.data.dataset("predict"))
        of_heads = self._step.outputs(batch).head_predictions if self.tuning.heads else {}
        return pack_lines(batch, of_heads, self.data.dataset("predict"))

    def terms(self, batch: Batch, outputs: Outputs) -> Terms:
        """The objective's, the heads' and the router's. A subclass may add its own."""
        settings = self.settings
        rows = batch.pack.rows
        terms = {}
        for name, term in self._step.objective_terms(batch, outputs).items():
            terms[name] = replace(term, weight=term.weight * settings.token_loss_weight)
        for place, (name, head) in enumerate(self.tuning.heads.items()):
            counts = [name in row.targets for row in rows]
            losses = outputs.head_losses[name]
            terms[f"{name}/loss"] = Term(losses, counts, batch.step.targets[place], head.weight, worst=losses)
        if outputs.router_losses is not None:
            counts = [row.variant == 0 for row in rows]
            losses = outputs.router_losses * upload(torch.tensor(counts), self.device)
            terms["router_loss"] = Term(losses, counts, batch.step.groups, settings.router_loss_weight)
        return terms

    @property
    def _has_own_terms(self) -> bool:
        return getattr(self.terms, "__func__", None) is not VLModule.terms

    @property
    def _step(self) -> Step:
        return self.stage.step(self._builder.reference)

    def _is_idle(self, batch: Batch) -> bool:
        """An empty pack runs only to keep ranks in step: sharded ones, or those whose `terms` may log together."""
        keeps_step = self.placement.shards_optimizer or self._has_own_terms and self.trainer.world_size > 1
        return not batch.pack.rows and not keeps_step

    def _evaluate(self, batch: Batch) -> None:
        self._step.prepare(batch)
        if not self._is_idle(batch):
            self._scored(batch)

    def _scored(self, batch: Batch) -> Terms:
        """The tally is given the terms, for the log."""
        outputs = self._step.outputs(batch, with_hidden=self._has_own_terms)
        terms = self.terms(batch, outputs)
        self.tally.packs.append(PackResult(batch, terms, outputs.head_predictions))
        return terms

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """As Lightning's, with a pack's rows as the batch size. The value also goes to metrics.csv."""
        rows = kwargs.get("batch_size") or self.tally.rows_in_batch
        kwargs["batch_size"] = max(rows, 1)
        super().log(name, value, *args, **kwargs)
        if self._trainer:
            value = value._forward_cache if isinstance(value, Metric) else value
            values = self.tally.logged.setdefault(name, [])
            if value is not None and not self.trainer.evaluating:
                values.append((value.detach() if isinstance(value, Tensor) else value, rows))

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Only what trains, whole, under the adapter's names. With several ranks all call this, and rank 0 gets it."""
        return self.trained.gathered(self._builder.placement)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        self._waiting_weights = None if hasattr(self, "network") else state_dict
        if self._waiting_weights is not None:
            return
        where = self.trainer.ckpt_path if self._is_restoring else "The state"
        self.trained.load(state_dict, self._builder.placement, where)
        if not self._is_restoring:
            self.trained.forget_origin(self._builder.placement)
        self._is_restoring = False

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._last_fit is None:
            raise UserError("Checkpoints come from training. Call trainer.fit before saving one.")
        self._last_fit.continuation.save(self.trainer, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._is_restoring = True
        self.coming_checkpoint = None
        self.stage.take_up(checkpoint, self._builder.reference_start)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device | None = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """A checkpoint, adapter or run, with the settings of its training and its weights loaded. `kwargs` win.

        Every tensor must fit and nothing is unpickled, whatever `strict` and `weights_only` say.
        """
        require(isinstance(map_location, str | torch.device | None), "map_location must be one device, such as 'cpu'.")
        path = find_model(str(checkpoint_path))
        module = cls(name_or_path=path, **stored_arguments(path, cls, kwargs))
        module.spec.require_trained_base()
        placement = Placement(SingleDeviceStrategy(torch.device(map_location or "cpu")))
        module._builder.build_alone(module, module.tuning, module.trained, module.settings, placement)
        load_subclass_tensors(module, module.trained, module.spec, placement)
        return module.to(placement.strategy.root_device)
