"""The LightningModule."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torchmetrics import Metric
from transformers import PreTrainedModel

from vl_lightning.batching.pace import run_seed
from vl_lightning.checkpoint.io import SNAPSHOT
from vl_lightning.configured import configured
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.datamodule import DataNeeds, VLDataModule
from vl_lightning.errors import UserError, require, require_choice, require_extra
from vl_lightning.export.folder import merged_base
from vl_lightning.files import digest, seed_of
from vl_lightning.heads.base import Head
from vl_lightning.heads.runner import describe_heads, make_heads
from vl_lightning.metrics import Scorer
from vl_lightning.model.network import Network, Outputs
from vl_lightning.objectives import SFT, Objective, Scored, Term, Terms
from vl_lightning.options import PARTS, Generation, LoRA, Optimizer, Scheduler, as_options, as_plain
from vl_lightning.pack import Batch, upload
from vl_lightning.run_folder import RunFolder
from vl_lightning.strategies.placement import Placement, placement_of
from vl_lightning.strategies.reference import Reference
from vl_lightning.training import resume
from vl_lightning.training.averaging import Averaging
from vl_lightning.training.checkpointer import Checkpointer
from vl_lightning.training.evaluation import Evaluator
from vl_lightning.training.policy import RunPolicy
from vl_lightning.training.predictions import PredictionWriter, prediction_records
from vl_lightning.training.preflight import base_dtype, check_callbacks, check_setup
from vl_lightning.training.result import ResultWriter
from vl_lightning.training.row_scores import PackResult, pack_loss
from vl_lightning.training.run import Run, RunCallback, Settings, Weights
from vl_lightning.training.startup import Startup
from vl_lightning.training.step_log import StepLog
from vl_lightning.training.trainer_settings import TrainerSettings
from vl_lightning.tuning.assembly import assemble, load_start, load_tensors, own_state, stored_tensors, trainable
from vl_lightning.tuning.loading import seeded_on_the_host
from vl_lightning.tuning.optim import make_optimizer, optimizer_class
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.schedule import FollowsSchedule
from vl_lightning.tuning.spec import ModelSpec

Kind = TypeVar("Kind", bound=Callback)


class VLModule(LightningModule):
    """Qwen-VL or SmolVLM with PEFT, trained on packs.

    Args:
        name_or_path: A Hub id or folder: a base model, or an adapter or checkpoint to continue.
        lora: The adapters. Null: no LoRA; with nothing else set to train, the whole model trains.
        train: Parts to train in full: vision, merger, language, embeddings.
        new_tokens: Tokens to add. Only their embedding rows train.
        heads: Task heads by name, each as {class_path, init_args}.
        optimizer: The optimizer and the rate of each group.
        scheduler: The learning-rate schedule.
        activation_checkpointing: Recompute blocks in backward. auto: as many as the device's memory needs.
        quantization: Quantize the frozen language model (QLoRA).
        generation: How answers are generated.
        metrics: Scores of generated answers: exact_match, caseless_match, vqa_accuracy, anls, cer, rouge_l,
            number, choice, valid_json, json_f1, box_accuracy[@IoU], box_f1[@IoU], box_iou, r1@IoU, miou, or a
            torchmetrics class as a path or {class_path, init_args, name}.
        score_untuned: Validate once before the first step, and log that as step 0.
        token_loss_weight: Scales the token loss. 0 turns it off, for training heads alone.
        router_loss_weight: Adds this much of a mixture-of-experts router's load-balancing loss.
        merge_adapter: Merge the adapter in `name_or_path` into its base, and train a new one on that.
        base: The base of the adapter in `name_or_path`, if it is not where the adapter says.
        trust_heads: Import the head classes that the adapter in `name_or_path` names.
        config_overrides: Values to change in the model's config, such as {text_config: {num_hidden_layers: 4}}.
        random_weights: Build the model from its config alone, to try out a cluster.
        objective: What to minimise: SFT, DPO, GRPO or your own, as {class_path, init_args}. Null: SFT.
        predictions_path: Where `predict` and `test` write their predictions. Null: in the run's folder.
        compile: Compile the blocks, one at a time. auto: on a GPU, for a run that is long enough to gain.
        revision: The branch, tag or commit of a Hub id. Null: the newest, or on a resume the run's own.
    """

    network: Network
    run: Run
    _precision: str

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
        generation: Generation = Generation(),  # noqa: B008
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
        self.name_or_path, self.merge_adapter = str(name_or_path), merge_adapter
        self.settings = Settings(
            configured(Objective, objective or SFT(), "model.objective"),
            as_options(Optimizer, optimizer, "model.optimizer"),
            as_options(Scheduler, scheduler, "model.scheduler"),
            as_options(Generation, generation, "model.generation"),
            Scorer(list(metrics)),
            activation_checkpointing,
            score_untuned,
            token_loss_weight,
            router_loss_weight,
            predictions_path and str(predictions_path),
            compile,
        )
        self._spec_arguments = (base and str(base), dict(config_overrides), random_weights, revision)
        lora = None if lora is None else as_options(LoRA, lora, "model.lora")
        made_heads = make_heads(heads)
        self._tuning_arguments = (lora, list(train), list(new_tokens), made_heads, quantization, trust_heads)
        optimizer_class(self.settings.optimizer)  # raises now what would show only after the weights have loaded
        settled = self.settings.stored() | {"lora": lora, "heads": describe_heads(made_heads)}
        self.save_hyperparameters(as_plain(arguments | settled))
        self._reference: Reference | None = None
        self._last_fit: Run | None = None
        self._waiting_weights: Mapping[str, Tensor] | None = None

    @cached_property
    def spec(self) -> ModelSpec:
        spec = ModelSpec(self.name_or_path, *self._spec_arguments)
        return merged_base(spec, RunFolder(self.trainer.default_root_dir).merged_base) if self.merge_adapter else spec

    @cached_property
    def tuning(self) -> Tuning:
        tuning = Tuning(self.spec, *self._tuning_arguments)
        learns = self.settings.token_loss_weight or tuning.heads
        require(learns, "model.token_loss_weight is 0, and there is no head to train.")
        return tuning

    @cached_property
    def split_rule(self) -> int:
        """That of the run which trained these weights, so that `val_fraction` holds out the rows that it did."""
        return self.spec.inherited.split_rule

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
    def data(self) -> VLDataModule:
        return self.run.data

    @property
    def scores(self) -> dict[str, float]:
        """Of the last validation or test."""
        return self.run.scores if hasattr(self, "run") else {}

    def data_needs(self, given: Preprocessing) -> DataNeeds:
        """All that a data module must know. Settings that it leaves open are those that these weights trained with."""
        inherited = self.spec.inherited
        trained_with = vars(self._last_fit.tuning.preprocessing) if self._last_fit else inherited.preprocessing
        if (preprocessing := given.over(trained_with)) != self.tuning.preprocessing:
            self.tuning = self.tuning.with_preprocessing(preprocessing)
        token_loss = self.settings.token_loss_weight > 0
        objective = self.settings.objective
        generating = {"val", "test"} if self.settings.scorer.names or objective.takes == "prompts" else set()
        if token_loss and inherited.settings.get("token_loss_weight", 1) > 0:
            generating.add("predict")
        generation = dict.fromkeys(generating, self.settings.generation)
        thinking = self.settings.generation.thinking
        return DataNeeds(
            self.tuning, token_loss, generation, self._knows_captions(), self.split_rule, objective, thinking
        )

    def for_asking(self) -> tuple[Network, Tuning, torch.dtype, dict[str, Any]]:
        """What `load` needs of a live module."""
        require(hasattr(self, "network"), "This module has no weights until a Trainer has run it. Use load(folder).")
        require(not self.run.placement.shards_weights, "A sharded module cannot be asked. Load its adapter's folder.")
        settings = self.settings.stored() | {"text_is_caption": self._knows_captions()}
        return self.network, self.tuning, base_dtype(self.run.trainer), settings

    def _knows_captions(self) -> bool:
        inherited = self.spec.inherited.settings
        return self._last_fit.knows_captions if self._last_fit else inherited.get("text_is_caption", False)

    def features_key(self) -> str | None:
        """Stands for the weights and arithmetic that make the vision features. None if the tower trains."""
        if not self.network.tower.is_frozen:
            return None
        arithmetic = (self.trainer.precision, self.trainer.strategy.root_device.type, torch.__version__)
        return digest(self.network.tower.fingerprint(self.placement.gather), arithmetic, self.placement.autocasts)

    def configure_callbacks(self) -> list[Callback]:
        placement_of(self.trainer.strategy)  # refuses a strategy that cannot work, before it starts
        check_callbacks(self.trainer)
        given = self.trainer.callbacks  # type: ignore[attr-defined]
        given[:] = [Averaging(item) if isinstance(item, WeightAveraging) else item for item in given]
        kinds = (TrainerSettings, Startup, resume.Continuation, StepLog, Evaluator, PredictionWriter, ResultWriter)
        return [kind() for kind in kinds]

    def new_run(self, stage: str, data: object) -> Run:
        if not isinstance(data, VLDataModule):
            raise UserError(
                "A VLModule takes its data from a VLDataModule, which packs the rows itself. In place of a DataLoader, "
                "write: trainer.fit(module, VLDataModule(train=loader.dataset))"
            )
        options = [checkpointer.options for checkpointer in self._callbacks(Checkpointer)]
        weights = self.run.origin if hasattr(self, "run") else self._stored_weights()
        paths = [Path(self.name_or_path).expanduser(), self.spec.folder]
        return Run(self.trainer, stage, self.settings, self.tuning, data, next(iter(options), None), weights, paths)

    def _stored_weights(self) -> Weights:
        spec, step = self.spec, self.spec.inherited.step
        if not (spec.adapter or step):
            return Weights(f"the base model {spec.name}, with no training", 0)
        name = f"the trained weights in {self.name_or_path}" + f" (step {step})" * bool(step)
        return Weights(name, step, spec.adapter.folder if spec.adapter else spec.folder)

    def setup(self, stage: str) -> None:
        self.run = run = self.new_run(stage, getattr(self.trainer, "datamodule", None))
        check_setup(run)
        run.skips.announce()
        if stage == "fit":
            self._last_fit = run
        for callback in self._callbacks(RunCallback):
            callback.begin(run)

    def _callbacks(self, kind: type[Kind]) -> list[Kind]:
        return [item for item in self.trainer.callbacks if isinstance(item, kind)]  # type: ignore[attr-defined]

    def configure_model(self) -> None:
        if hasattr(self, "network"):
            require(
                self.trainer.precision == self._precision,
                f"This module was loaded for precision {self._precision}. Give the Trainer that precision, or make "
                "a new VLModule from the adapter's folder.",
            )
            return
        self._precision = self.trainer.precision
        tuning, placement, dtype = self.tuning, self.placement, base_dtype(self.trainer)
        model = placement.load(self.spec, dtype, tuning.quantization)
        with seeded_on_the_host(run_seed(), self.trainer.strategy.root_device):  # one start, whatever the hardware
            options = {"router_loss": self.settings.router_loss_weight > 0, "sharded": placement.shards_weights}
            self.network = assemble(model, tuning, placement.gather, **options)
        if dtype == torch.float16 and not placement.shards_optimizer:
            self.network.tower.use_fp32()
        placement.place(self.network, dtype)
        load_start(self.network, tuning, placement.gather, placement.scatter)
        if self.settings.objective.uses_reference:
            self._reference = Reference(self.network, placement)
        if self._waiting_weights:
            self.load_state_dict(self._waiting_weights)

    def configure_optimizers(self) -> Any:
        may_fuse = self.trainer.strategy.root_device.type in ("cpu", "cuda")
        own = list(trainable(own_state(self, self.network)).values())
        optimizer = make_optimizer(self.network, self.settings.optimizer, may_fuse, own)
        scheduler = FollowsSchedule(optimizer, lambda step: self.run.schedule.factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def forward(self, **inputs: Any) -> Any:
        """The stock model's forward pass, on what its processor gives."""
        return self.model(**inputs)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """{"loss": the pack's loss}. Lightning averages that over a step's packs and ranks."""
        trainer = self.trainer
        packs = trainer.accumulate_grad_batches
        if batch_idx % packs == 0:
            self.run.packs.clear()  # `lr_find` runs without the callback that takes them
        self._prepare(batch, "train")
        # Dropout is a function of the position in the run, so a resumed run needs no stored generator.
        torch.manual_seed(seed_of(run_seed(), trainer.global_step, batch_idx % packs, self.global_rank))
        return {"loss": pack_loss(self._scored(batch, "train")) * (packs * trainer.world_size)}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._prepare(batch, "val")
        self._scored(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._prepare(batch, "test")
        self._scored(batch, "test")

    def predict_step(self, batch: Batch, batch_idx: int) -> list[dict[str, Any]]:
        self._prepare(batch, "predict")
        of_heads = self._outputs(batch, "predict").head_predictions if self.tuning.heads else {}
        return prediction_records(batch, of_heads, self.data.dataset("predict"))

    def terms(self, batch: Batch, outputs: Outputs) -> Terms:
        """The objective's, the heads' and the router's. A subclass may add its own."""
        settings, step, rows = self.settings, batch.step, batch.pack.rows
        own = settings.objective.loss(Scored(batch.pack, outputs.log_probs, outputs.correct), step)
        terms = {name: replace(term, weight=term.weight * settings.token_loss_weight) for name, term in own.items()}
        for place, (name, head) in enumerate(self.tuning.heads.items()):
            counts = [name in row.targets for row in rows]
            terms[f"{name}/loss"] = Term(outputs.head_losses[name], counts, step.targets[place], head.weight)
        if outputs.router_losses is not None:
            counts = [row.variant == 0 for row in rows]
            losses = outputs.router_losses * upload(torch.tensor(counts), self.device)
            terms["router_loss"] = Term(losses, counts, step.rows, settings.router_loss_weight)
        return terms

    def _prepare(self, batch: Batch, split: str) -> None:
        group, batch.group = batch.group, []
        if group:
            RunPolicy(self.run, split, self._reference).prepare(group)

    def _outputs(self, batch: Batch, split: str) -> Outputs:
        cache, temperature = self.data.feature_caches[split], self.settings.objective.temperature
        return self.network(pack=batch.pack, cache=cache, predict=split != "train", temperature=temperature)

    def _scored(self, batch: Batch, split: str) -> Terms:
        """The run is given the terms for its log."""
        outputs = self._outputs(batch, split)
        terms = self.terms(batch, outputs)
        self.run.packs.append(PackResult(batch, terms, outputs.head_predictions))
        return terms

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """As Lightning's, with a pack's rows as the batch size. The value also goes to metrics.csv."""
        rows = kwargs.get("batch_size") or (self.run.rows_in_batch if hasattr(self, "run") else 1)
        kwargs["batch_size"] = max(rows, 1)
        super().log(name, value, *args, **kwargs)
        if self._trainer and hasattr(self, "run"):
            value = value._forward_cache if isinstance(value, Metric) else value
            values = self.run.logged.setdefault(name, [])
            if value is not None and not self.trainer.evaluating:
                values.append((value.detach() if isinstance(value, Tensor) else value, rows))

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Only what trains, whole, under the adapter's names. With several ranks all call this, and rank 0 gets it."""
        return self.run.weights()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        self._waiting_weights = None if hasattr(self, "network") else state_dict
        if self._waiting_weights is None:
            tensors = stored_tensors(self.network) | own_state(self, self.network)
            load_tensors(tensors, state_dict, self.placement.scatter, self.trainer.ckpt_path or "The state")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._last_fit is None:
            raise UserError("Checkpoints come from training. Call trainer.fit before saving one.")
        resume.add_snapshot(self._last_fit, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        rule = checkpoint[SNAPSHOT].description.split_rule
        if rule != self.split_rule:  # Lightning sets the data up before it reads this
            self.split_rule, stage = rule, self.run.stage
            for callback in self._callbacks(TrainerSettings):
                callback.restore()
            self.data.setup(stage)
            self.setup(stage)
        resume.accept_snapshot(self.run, checkpoint)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, **kwargs: Any) -> "VLModule":  # type: ignore[override]
        """A checkpoint is an adapter folder, so this is the constructor."""
        return cls(checkpoint_path, **kwargs)
