"""`check`'s estimate, against the peak of one of eight FSDP ranks at the shape of Qwen3-VL-8B."""

import copy
import gc
from types import SimpleNamespace

import pytest
import torch
from fake_ranks import fake_rank, give_fake_parameters
from runs import pack_of

from vl_lightning import FSDP2Strategy, VLDataModule, VLModule
from vl_lightning.families.qwen.small import SHAPE_2B
from vl_lightning.model.memory import count_values
from vl_lightning.options import Synthetic
from vl_lightning.training import estimate
from vl_lightning.tuning.assembly import assemble
from vl_lightning.tuning.loading import skeleton

RANKS = 8
SHAPE_8B = copy.deepcopy(SHAPE_2B) | {"tie_word_embeddings": False}
SHAPE_8B["text_config"] |= {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
SHAPE_8B["text_config"] |= {"num_attention_heads": 32, "tie_word_embeddings": False}
SHAPE_8B["vision_config"] |= {"hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096, "depth": 27}


@pytest.mark.release
@pytest.mark.parametrize(
    ("tuning", "recomputes"), [({}, False), ({"lora": None}, True)], ids=["lora", "full and recomputed"]
)
def test_the_estimate_bounds_a_ranks_peak(tuning, recomputes, models):
    module = VLModule(models(), config_overrides=SHAPE_8B, random_weights=True, **tuning)
    rows = Synthetic(8 * RANKS, 2048, (1, 32, 32))
    data = VLDataModule("synthetic", synthetic=rows, global_batch_size=4 * RANKS, max_pack_tokens=8192, num_workers=0)
    data.serve(module.data_needs(is_fit=True))
    needed = estimate.estimate(module.tuning, module.settings, data, torch.bfloat16, RANKS, stage=3, offload=False)
    pack = pack_of(SimpleNamespace(data=data), range(4))
    assert len(pack.input_ids) == needed.tokens
    network = assemble(skeleton(module.spec, torch.bfloat16), module.tuning, lambda tensor: tensor, sharded=True)
    assert 8.7e9 < count_values(network, trained=True) + count_values(network, trained=False) < 8.9e9
    network.blocks.recomputed = set(network.backbone.blocks) if recomputes else set()
    placement = FSDP2Strategy().placement
    placement.strategy = SimpleNamespace(root_device=torch.device("cpu"), world_size=RANKS)

    with fake_rank(RANKS) as memory:
        give_fake_parameters(network)
        placement.place(network, torch.bfloat16)
        optimizer = torch.optim.AdamW([item for item in network.parameters() if item.requires_grad])
        gc.collect()
        memory.peak = 0  # a real rank loads only its shards
        for is_last in (False, True):  # so that the second pack finds gradients and the optimizer's state
            with torch.autocast("cpu", torch.bfloat16):
                loss = network(pack=pack, with_hidden=False).log_probs.sum()
            loss.backward()
            if not is_last:
                optimizer.step()

    # These tensors need no CUDA context.
    bound = needed.total(len(network.blocks.recomputed)) - estimate._RUNTIME
    print(f"peak {memory.peak / 1e9:.1f} GB, estimate {bound / 1e9:.1f} GB")
    assert memory.peak <= bound <= 1.5 * memory.peak
