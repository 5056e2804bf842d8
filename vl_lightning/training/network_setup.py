"""What is settled once the weights are loaded: a subclass's own tensors, recomputation and compiling."""

from typing import cast

import torch
from lightning.pytorch import LightningModule, Trainer

from vl_lightning.batching.feature_cache import FeatureCache
from vl_lightning.checkpoint.weights import StoredWeights
from vl_lightning.console import say
from vl_lightning.datamodule import VLDataModule
from vl_lightning.files import digest
from vl_lightning.model import memory
from vl_lightning.model.fusion import Fusion
from vl_lightning.model.network import Network
from vl_lightning.model.tower import Tower
from vl_lightning.strategies.frozen import FrozenModel
from vl_lightning.strategies.placement import Placement, from_every_rank, placement_of
from vl_lightning.training.estimate import heaviest_pack, update_bytes
from vl_lightning.training.precision import base_dtype
from vl_lightning.training.settings import Settings
from vl_lightning.training.trained import Trained
from vl_lightning.tuning.adapter import OWN, OWN_PREFIX, own_tensors
from vl_lightning.tuning.assembly import load_tensors
from vl_lightning.tuning.spec import ModelSpec

# Tokens x layers x width on each device. With fewer, compiling would take longer than it saves: about a minute.
_WORTH_COMPILING = 5e11


def load_subclass_tensors(module: LightningModule, trained: Trained, spec: ModelSpec, placement: Placement) -> None:
    """From the adapter that the module was made from, unless it has been given other weights since."""
    folder = spec.weights_folder
    is_as_made = isinstance(trained.origin, StoredWeights) and trained.origin.folder == folder
    stored = own_tensors(folder) if is_as_made else {}
    tensors = {name: tensor for name, tensor in trained.tensors(also=stored).items() if name.startswith(OWN_PREFIX)}
    if stored and tensors:
        fresh = {name: tensor for name, tensor in tensors.items() if name in stored}
        load_tensors(fresh, stored, placement.scatter, folder / OWN)
    elif stored:
        say(f"{folder / OWN} holds the weights of a subclass. {type(module).__name__} has no place for them.")
    placement.place_own(module, tensors.values())


def open_feature_cache(trainer: Trainer, network: Network, data: VLDataModule, stage: str) -> None:
    """Its key stands for the weights and the arithmetic that make the features."""
    splits = [split for split in data.splits(stage) if data.caches_features(split)]
    only_reads = not splits and stage != "fit" and data.feature_cache == "auto"
    if only_reads:  # an earlier run may have left these media's features
        splits = [split for split in data.splits(stage) if data.dataset(split).columns["media_key"].any()]
    teacher = cast(FrozenModel | None, trainer.lightning_module.teacher) if data.needs.teacher else None
    placement = placement_of(trainer.strategy)
    arithmetic = (trainer.precision, trainer.strategy.root_device.type, torch.__version__)

    def caches(fingerprint: str) -> dict[str, FeatureCache]:
        key = digest(fingerprint, arithmetic, placement.autocasts)
        return dict.fromkeys(splits, FeatureCache(data.cache, key, int(data.feature_cache_gb * 1e9), only_reads))

    of_student = None
    if network.tower.is_frozen and (splits or teacher):
        of_student = network.tower.fingerprint(placement.gather)
        data.feature_caches = caches(of_student)
    if teacher:
        of_teacher = _teachers_features(teacher, network.tower, of_student)
        teacher.shares_features = of_teacher == of_student
        data.teacher_caches = data.feature_caches if teacher.shares_features else caches(of_teacher)


def _teachers_features(teacher: FrozenModel, student: Tower, of_student: str | None) -> str:
    """Their fingerprint. Where the student keeps its mergers' inputs, a teacher with the same tower does so too."""
    tower = teacher.network.tower
    tower.mergers_train = student.is_frozen and student.mergers_train
    if tower.mergers_train and (fingerprint := tower.fingerprint(teacher.whole)) == of_student:
        return fingerprint
    tower.mergers_train = False
    return tower.fingerprint(teacher.whole)


def set_up_blocks(trainer: Trainer, network: Network, settings: Settings, data: VLDataModule) -> None:
    trainer.lightning_module.train()
    tokens, patches = heaviest_pack(data, trainer.world_size * trainer.accumulate_grad_batches)
    value_bytes = base_dtype(trainer).itemsize
    wanted = settings.activation_checkpointing
    needed = memory.activations(network.backbone, tokens, patches, value_bytes, data.needs.tuning.is_quantized)
    count = len(needed.blocks) if wanted else 0
    if wanted == "auto":
        free = min(from_every_rank(memory.free_bytes(trainer.strategy.root_device, trainer.num_devices)))
        shards = trainer.world_size if placement_of(trainer.strategy).shards_optimizer else 1
        gradients_and_moments = update_bytes(settings.optimizer) * memory.count_values(network, trained=True) / shards
        count = needed.fewest_to_recompute(memory.USABLE * free - gradients_and_moments)
    network.blocks.recomputable = len(needed.blocks)
    network.blocks.recomputed = set(list(needed.blocks)[:count])
    if not _compiles(trainer, network, settings, data):
        network.blocks.fusion = None
    elif not network.blocks.fusion:
        last = {network.backbone.language.layers[-1]} if network.prunes_last_layer else set()
        network.blocks.fusion = Fusion(network.backbone, skipped=last)  # it has little to do


def _compiles(trainer: Trainer, network: Network, settings: Settings, data: VLDataModule) -> bool:
    wanted = settings.compile
    text = network.model.config.text_config
    if wanted == "auto":
        rows = data.pace.total_steps * data.global_batch_size / trainer.world_size
        work = rows * data.planned_rows("train")["tokens"].mean() * text.num_hidden_layers * text.hidden_size
        wanted = trainer.strategy.root_device.type == "cuda" and work >= _WORTH_COMPILING
    if wanted and getattr(trainer.strategy, "zero_stage_3", False):
        say("model.compile: the blocks run uncompiled, as ZeRO-3 frees the weights that a graph keeps. fsdp does not.")
        return False
    if wanted and not network.backbone.packs_attention:
        say("model.compile: this family's decoder layers run uncompiled.")
    return bool(wanted)
