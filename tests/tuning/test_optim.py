import pytest
import torch
import transformers
from chats import stock_loss, stock_model, write_rows
from peft import get_peft_model_state_dict
from runs import distance, fit, history, weights

from vl_lightning import Checkpointer, LoRA, Optimizer
from vl_lightning.heads import Classification
from vl_lightning.tuning.optim import parameter_groups

EVERYTHING = {
    "lora": LoRA(r=4, parts=["language", "vision"]),
    "train": ["merger", "embeddings"],
    "heads": {"kind": Classification(num_labels=2)},
}


def rates_by_name(module, **options):
    names = {parameter: name for name, parameter in module.network.named_parameters()}
    groups = parameter_groups(module.network, Optimizer(lr=1, weight_decay=0.1, **options))
    assert all(group["params"] for group in groups)
    listed = [parameter for group in groups for parameter in group["params"]]
    assert sorted(map(id, listed)) == sorted(id(item) for item in module.parameters() if item.requires_grad)
    return {
        names[item]: (group["name"], group["lr"], group["weight_decay"]) for group in groups for item in group["params"]
    }


def test_groups_follow_parts_and_a_parts_rate_wins(models, mixed, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"label": 1} for row in mixed[1]])
    module = fit(models(), rows, tmp_path, EVERYTHING)
    language, vision = "model.model.language_model.", "model.model.visual."
    tower_lora = vision + "blocks.0.attn.qkv.lora_A.default.weight"

    rates = rates_by_name(module, lora_lr=2, head_lr=3, vision_lr=4, merger_lr=5)
    assert rates[language + "embed_tokens.weight"] == ("base", 1, 0.1)
    assert rates[language + "layers.0.mlp.up_proj.lora_B.default.weight"] == ("lora", 2, 0.1)
    assert rates[tower_lora] == ("vision", 4, 0.1)
    assert rates[vision + "deepstack_merger_list.1.linear_fc1.weight"] == ("merger", 5, 0.1)
    assert {value for name, value in rates.items() if name.startswith("heads.")} == {
        ("head", 3, 0.1),
        ("head_no_decay", 3, 0),
    }
    assert all((decay == 0) == ("norm" in name or name.endswith("bias")) for name, (*_, decay) in rates.items())

    rates = rates_by_name(module, lora_lr=2)
    assert rates[tower_lora] == ("lora", 2, 0.1)
    assert rates[vision + "merger.norm.weight"] == ("merger_no_decay", 1, 0)


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        (
            {"name": "adamw", "weight_decay": 0.5, "betas": (0.8, 0.9), "eps": 1e-3},
            lambda p: torch.optim.AdamW(p, 0.01, (0.8, 0.9), 1e-3, 0.5),
        ),
        (
            {"name": "adam", "weight_decay": 0.5, "eps": 1e-3},
            lambda p: torch.optim.Adam(p, 0.01, eps=1e-3, weight_decay=0.5),
        ),
        ({"name": "sgd", "momentum": 0.9}, lambda p: torch.optim.SGD(p, 0.01, 0.9)),
        ({"name": "torch.optim.RMSprop", "init_args": {"eps": 1e-2}}, lambda p: torch.optim.RMSprop(p, 0.01, eps=1e-2)),
    ],
)
@pytest.mark.slow
def test_optimizers_equal_torchs_on_stock_peft(options, reference, models, mixed, tmp_path):
    fit(models(), mixed[0], tmp_path / "start", {"lora": LoRA(r=4, alpha=4)})
    fit(tmp_path / "start/adapter", mixed[0], tmp_path / "run", {"optimizer": options | {"lr": 0.01}}, max_steps=3)
    stock = stock_model(models(), tmp_path / "start/adapter", trainable=True)
    optimizer = reference([parameter for parameter in stock.parameters() if parameter.requires_grad])
    for _ in range(3):
        optimizer.zero_grad()
        stock_loss(stock, models(), mixed[1]).backward()
        optimizer.step()
    expected = get_peft_model_state_dict(stock, save_embedding_layers=False)
    assert distance(weights(tmp_path / "run/adapter"), expected, start=weights(tmp_path / "start/adapter")) < 1e-4


@pytest.mark.parametrize(
    ("name", "stock_name", "warmup"),
    [("cosine", "cosine", 0.25), ("linear", "linear", 3), ("constant", "constant_with_warmup", 3)],
)
def test_schedules_step_once_for_each_optimizer_step(name, stock_name, warmup, models, tmp_path):
    data = {"global_batch_size": 2, "synthetic": {"count": 9, "length": 8, "kinds": ["text"]}}
    model = {"scheduler": {"name": name, "warmup": warmup}}
    fit(models(), "synthetic", tmp_path, model, data, max_steps=-1, max_epochs=2, accumulate_grad_batches=2)
    stock = transformers.get_scheduler(stock_name, torch.optim.SGD([torch.zeros(1)], 0.5), 3, 10)
    assert [line["lr/lora"] for line in history(tmp_path)] == pytest.approx(
        [0.5 * stock.lr_lambdas[0](n) for n in range(10)]
    )


def test_plateau_cuts_the_rate_when_the_metric_stops_improving(models, mixed, tmp_path):
    # The loss falls, so with mode max it never improves after the first validation.
    scheduler = {"name": "plateau", "warmup": 0, "mode": "max", "patience": 1, "factor": 0.1}
    fit(
        models(),
        mixed[0],
        tmp_path,
        {"scheduler": scheduler, "optimizer": {"lr": 1e-3}},
        {"val": mixed[0]},
        max_steps=6,
    )
    assert [line["lr/lora"] for line in history(tmp_path)] == pytest.approx([1e-3] * 3 + [1e-4] * 2 + [1e-5])


def test_8_bit_adam_keeps_embeddings_in_32_bits_and_resumes(models, mixed, tmp_path):
    model = {"train": ["merger", "embeddings"], "optimizer": {"name": "adamw_8bit", "lr": 1e-3}}
    module = fit(
        models(), mixed[0], tmp_path / "whole", model, max_steps=3, callbacks=[Checkpointer({"every_n_steps": 1})]
    )
    state = module.trainer.optimizers[0].state
    assert state[module.model.model.visual.merger.linear_fc1.weight]["state1"].dtype == torch.uint8
    for matrix in (module.model.get_input_embeddings().weight, module.model.lm_head.weight):
        assert state[matrix]["state1"].dtype == torch.float32
    fit(
        models(),
        mixed[0],
        tmp_path / "resumed",
        model,
        ckpt_path=tmp_path / "whole/checkpoints/step-000001",
        max_steps=3,
    )
    assert distance(weights(tmp_path / "resumed/adapter"), weights(tmp_path / "whole/adapter")) < 1e-5
