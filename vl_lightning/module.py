"""The LightningModule."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor
from transformers import PreTrainedModel

from vl_lightning.batching.pace import run_seed
from vl_lightning.checkpoint.io import SNAPSHOT
from vl_lightning.configured import configured
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.datamodule import DataNeeds, VLDataModule
from vl_lightning.errors import UserError, require, require_choice, require_extra
from vl_lightning.export.folder import merged_base
from vl_lightning.files import digest
from vl_lightning.heads.base import Head
from vl_lightning.heads.runner import describe_heads, make_heads
from vl_lightning.metrics import Scorer
from vl_lightning.model.generation import Answerer
from vl_lightning.model.network import Network, Outputs
from vl_lightning.objectives import SFT, Objective, Scored, Term, Terms
from vl_lightning.options import PARTS, Generation, LoRA, Optimizer, Scheduler, as_options
from vl_lightning.pack import Batch
from vl_lightning.run_folder import RunFolder
from vl_lightning.strategies.placement import Placement, placement_of
from vl_lightning.training import resume
from vl_lightning.training.checkpointer import Checkpointer
from vl_lightning.training.evaluation import Evaluator
from vl_lightning.training.predictions import PredictionWriter, prediction_records
from vl_lightning.training.preflight import base_dtype, check_setup
from vl_lightning.training.result import ResultWriter
from vl_lightning.training.row_scores import PackResult, pack_loss
from vl_lightning.training.run import Run, RunCallback, Settings, Weights
from vl_lightning.training.startup import Startup
from vl_lightning.training.step_log import StepLog
from vl_lightning.training.trainer_settings import TrainerSettings
from vl_lightning.tuning.assembly import assemble, load_start, load_tensors, stored_tensors
from vl_lightning.tuning.optim import make_optimizer, optimizer_class
from vl_lightning.tuning.plan import Tuning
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
            valid_json, json_f1, box_accuracy[@IoU], box_f1[@IoU], r1@IoU, miou, or a torchmetrics class as a path
            or {class_path, init_args, name}.
        score_untuned: Validate once before the first step, and log that as step 0.
        token_loss_weight: Scales the token loss. 0 turns it off, for training heads alone.
        router_loss_weight: Adds this much of a mixture-of-experts router's load-balancing loss.
        merge_adapter: Merge the adapter in `name_or_path` into its base, and train a new one on that.
        base: The base of the adapter in `name_or_path`, if it is not where the adapter says.
        trust_heads: Import the head classes that the adapter in `name_or_path` names.
        config_overrides: Values to change in the model's config, such as {text_config: {num_hidden_layers: 4}}.
        random_weights: Build the model from its config alone, to try out a cluster.
        objective: What to minimise, as {class_path, init_args}. Null: SFT.
        predictions_path: Where `predict` and `test` write their predictions. Null: in the run's folder.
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
    ) -> None:
        super().__init__()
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
        )
        self._spec_arguments = (base and str(base), dict(config_overrides), random_weights)
        lora = None if lora is None else as_options(LoRA, lora, "model.lora")
        made_heads = make_heads(heads)
        self._tuning_arguments = (lora, list(train), list(new_tokens), made_heads, quantization, trust_heads)
        # These three raise now what would otherwise show only after the weights have loaded.
        describe_heads(made_heads)
        self.settings.stored()
        optimizer_class(self.settings.optimizer)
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
        generating = {"val", "test"} if self.settings.scorer.names else set()
        if token_loss and inherited.settings.get("token_loss_weight", 1) > 0:
            generating.add("predict")
        captions = self._last_fit.knows_captions if self._last_fit else inherited.settings.get("text_is_caption", False)
        generation = dict.fromkeys(generating, self.settings.generation)
        return DataNeeds(self.tuning, token_loss, generation, captions, self.split_rule)

    def features_key(self) -> str | None:
        """Stands for the weights and arithmetic that make the vision features. None if the tower trains."""
        if not self.network.tower.is_frozen:
            return None
        arithmetic = (self.trainer.precision, self.trainer.strategy.root_device.type, torch.__version__)
        return digest(self.network.tower.fingerprint(self.placement.gather), arithmetic, self.placement.autocasts)

    def configure_callbacks(self) -> list[Callback]:
        placement_of(self.trainer.strategy)  # refuses a strategy that cannot work, before it starts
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
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(run_seed())  # the same start on every rank and under every strategy
            options = {"router_loss": self.settings.router_loss_weight > 0, "sharded": placement.shards_weights}
            self.network = assemble(model, tuning, placement.gather, **options)
        placement.place(self.network, dtype)
        load_start(self.network, tuning, placement.gather, placement.scatter)
        if self._waiting_weights:
            self.load_state_dict(self._waiting_weights)

    def configure_optimizers(self) -> Any:
        trainer = self.trainer
        # A fused step unscales by itself, so Lightning's mixed precision will not clip for it, even in bf16,
        # and an fp16 gradient could not be measured.
        clips_in_mixed = trainer.gradient_clip_val and trainer.precision != "32-true" and self.placement.autocasts
        may_fuse = (
            not clips_in_mixed
            and trainer.precision != "16-mixed"
            and trainer.strategy.root_device.type in ("cpu", "cuda")
        )
        optimizer = make_optimizer(self.network, self.settings.optimizer, may_fuse)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.run.schedule.factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def forward(self, **inputs: Any) -> Any:
        """The stock model's forward pass, on what its processor gives."""
        return self.model(**inputs)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        trainer = self.trainer
        packs = trainer.accumulate_grad_batches
        # Dropout is a function of the position in the run, so a resumed run needs no stored generator.
        torch.manual_seed(int(digest(run_seed(), trainer.global_step, batch_idx % packs, self.global_rank)[:15], 16))
        terms = self._terms(batch, self._outputs(batch, "train"))
        # This is a share of the whole step's loss. Lightning will average it over packs and ranks, not add it.
        return {"loss": pack_loss(terms) * (packs * trainer.world_size)}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._terms(batch, self._outputs(batch, "val"))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._terms(batch, self._outputs(batch, "test"))

    def predict_step(self, batch: Batch, batch_idx: int) -> list[dict[str, Any]]:
        return prediction_records(batch.pack, self._outputs(batch, "predict"), self.data.dataset("predict"))

    def _outputs(self, batch: Batch, split: str) -> Outputs:
        answerer = None
        if batch.pack.prompts:
            tokenizer, markers = self.tuning.processor().tokenizer, self.spec.frontend.markers
            answerer = Answerer(tokenizer, markers, self.settings.generation, synced=self.placement.shards_weights)
        cache = self.data.feature_caches[split]
        return self.network(
            pack=batch.pack, cache=cache, losses=split != "predict", predict=split != "train", answerer=answerer
        )

    def _terms(self, batch: Batch, outputs: Outputs) -> Terms:
        """The objective's, the heads' and the router's. The run is given them for its log."""
        settings, step, rows = self.settings, batch.step, batch.pack.rows
        own = settings.objective.loss(Scored(batch.pack, outputs.log_probs, outputs.correct), step)
        terms = {name: replace(term, weight=term.weight * settings.token_loss_weight) for name, term in own.items()}
        for place, (name, head) in enumerate(self.tuning.heads.items()):
            counts = [name in row.targets for row in rows]
            terms[f"{name}/loss"] = Term(outputs.head_losses[name], counts, step.targets[place], head.weight)
        if outputs.router_losses is not None:
            terms["router_loss"] = Term(outputs.router_losses, [1] * len(rows), step.rows, settings.router_loss_weight)
        self.run.packs.append(PackResult(batch, terms, outputs))
        return terms

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Only what trains, whole, under the adapter's names. With several ranks all call this, and rank 0 gets it."""
        return self.run.weights()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        self._waiting_weights = None if hasattr(self, "network") else state_dict
        if self._waiting_weights is None:
            load_tensors(
                stored_tensors(self.network), state_dict, self.placement.scatter, self.trainer.ckpt_path or "The state"
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._last_fit is None:
            raise UserError("Checkpoints come from training. Call trainer.fit before saving one.")
        resume.add_snapshot(self._last_fit, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        rule = checkpoint[SNAPSHOT].description.split_rule
        if self.data.val_fraction and rule != self.split_rule:  # Lightning sets the data up before it reads this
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
