"""What is settled once the weights are loaded: a subclass's own tensors, recomputation and compiling."""

from vl_lightning.console import say
from vl_lightning.model import memory
from vl_lightning.model.fusion import Fusion
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.estimate import heaviest_pack
from vl_lightning.training.preflight import base_dtype
from vl_lightning.training.run import Run
from vl_lightning.tuning.adapter import OWN, own_tensors
from vl_lightning.tuning.assembly import load_tensors, own_state

# Tokens x layers x width on each device. With fewer, compiling would take longer than it saves: about a minute.
_WORTH_COMPILING = 5e11


def load_own_tensors(run: Run) -> None:
    """From the adapter that the module was made from, unless it has been given other weights since."""
    module, spec = run.trainer.lightning_module, run.tuning.spec
    own, folder = own_state(module, run.network), spec.adapter.folder if spec.adapter else spec.folder
    if not run.resumed and run.loaded.folder == folder and (stored := own_tensors(folder)):
        if own:
            fresh = {name: tensor for name, tensor in own.items() if name in stored}
            load_tensors(fresh, stored, run.placement.scatter, folder / OWN)
        else:
            say(f"{folder / OWN} holds the weights of a subclass. {type(module).__name__} has no place for them.")
    run.placement.place_own(module, own.values())


def set_up_blocks(run: Run) -> None:
    trainer, network = run.trainer, run.network
    trainer.lightning_module.train()
    tokens, patches = heaviest_pack(run.data, trainer.world_size * trainer.accumulate_grad_batches)
    value_bytes, wanted = base_dtype(trainer).itemsize, run.settings.activation_checkpointing
    needed = memory.activations(network.backbone, tokens, patches, value_bytes, run.tuning.is_quantized)
    count = len(needed.blocks) if wanted else 0
    if wanted == "auto":
        free = min(from_every_rank(memory.free_bytes(trainer.strategy.root_device, trainer.num_devices)))
        shards = trainer.world_size if run.placement.shards_optimizer else 1
        gradients_and_moments = 12 * memory.count_values(network, trained=True) / shards
        count = needed.fewest_to_recompute(memory.USABLE * free - gradients_and_moments)
    network.blocks.recomputable, network.blocks.recomputed = len(needed.blocks), set(list(needed.blocks)[:count])
    if not _compiles(run):
        network.blocks.fusion = None
    elif not network.blocks.fusion:
        last = {network.backbone.language.layers[-1]} if network.prunes_last_layer else set()
        network.blocks.fusion = Fusion(network.backbone, skipped=last)  # it has little to do


def _compiles(run: Run) -> bool:
    trainer, wanted, text = run.trainer, run.settings.compile, run.tuning.spec.config.text_config
    if wanted == "auto":
        rows = run.data.pace.total_steps * run.data.global_batch_size / trainer.world_size
        work = rows * run.data.planned_rows("train")["tokens"].mean() * text.num_hidden_layers * text.hidden_size
        wanted = trainer.strategy.root_device.type == "cuda" and work >= _WORTH_COMPILING
    if wanted and getattr(trainer.strategy, "zero_stage_3", False):
        say("model.compile: the blocks run uncompiled, as ZeRO-3 frees the weights that a graph keeps. fsdp does not.")
        return False
    if wanted and not run.network.backbone.packs_attention:
        say("model.compile: this family's decoder layers run uncompiled.")
    return bool(wanted)
