"""Precision, recomputation, packed attention and the lean layers."""

import pytest
import torch
import torch.nn.functional as F
from chats import chat, stock_inputs, stock_model, write_rows
from media_files import write_image
from runs import assert_second_step_is_stock, distance, fit, history, pack_of, weights
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoProcessor

from vl_lightning import LoRA, UserError
from vl_lightning.model import attention, memory
from vl_lightning.pack import Segment, Visibility

BOTH_TOWERS = {"lora": LoRA(r=4, alpha=4, parts=["language", "vision"]), "train": ["merger"]}
gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


class Watch(TorchDispatchMode):
    """Notes every operation and the shape of its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((function.__name__, tuple(result.shape) if torch.is_tensor(result) else ()))
        return result


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cuda", torch.float32, 1e-4, marks=gpu),
        pytest.param("cuda", torch.bfloat16, 6e-2, marks=gpu),
    ],
)
def test_packed_attention_equals_each_row_alone(device, dtype, tolerance):
    # Two rows continue the first, one of them for more than a block of queries; the last shares nothing.
    rows = [[*range(50)], [*range(40), *range(50, 350)], [*range(40), 50, 51, *range(350, 353)], [*range(353, 360)]]
    segments = [Segment(50, 0), Segment(300, 40), Segment(3, 42), Segment(7, 0)]
    bounds = [torch.tensor([0, *sizes], device=device).cumsum(0).int() for sizes in ([50, 300, 3, 7], map(len, rows))]
    layout = Visibility(segments, torch.tensor(sum(rows, []), device=device), *bounds)
    torch.manual_seed(0)
    states = [torch.randn(360, heads, 16, device=device, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]

    actual = attention.packed_attention(*states, layout, 0.25, 0.0).float()
    alone = [
        F.scaled_dot_product_attention(
            *(x[row].float().transpose(0, 1) for x in states), is_causal=True, enable_gqa=True
        )
        for row in rows
    ]
    expected = torch.cat([output.transpose(0, 1)[own.shared :] for output, own in zip(alone, segments, strict=True)])
    direction = torch.randn_like(expected)
    results = [(output, *torch.autograd.grad(output, states, direction)) for output in (actual, expected)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", torch.float32, 1e-5), pytest.param("cuda", torch.bfloat16, 6e-2, marks=gpu)],
)
def test_picture_attention_equals_each_picture_alone(device, dtype, tolerance):
    lengths = [16, 16, 200, 4, 16]
    torch.manual_seed(0)
    states = torch.randn(sum(lengths), 3, 2, 16, device=device, dtype=dtype, requires_grad=True)
    actual = attention.picture_attention(*states.unbind(1), torch.tensor([0, *lengths]).cumsum(0), 0.25).float()
    alone = [F.scaled_dot_product_attention(*own.float().permute(1, 2, 0, 3)) for own in states.split(lengths)]
    expected, direction = torch.cat(alone, dim=1).transpose(0, 1), torch.randn_like(actual)
    results = [(output, *torch.autograd.grad(output, states, direction)) for output in (actual, expected)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("family", "most_visible"), [("qwen3_vl", 8 * 200), ("qwen3_5", 4 * 200)])
def test_the_pack_limit_bounds_what_rows_see_of_a_shared_prefix(family, most_visible, models, tmp_path):
    image = str(tmp_path / "large.png")
    write_image(image, 256, 256)
    path = write_rows(tmp_path / "rows.jsonl", [chat("<image>", "x", images=[image])] * 32)
    data = fit(models(family), path, tmp_path, data={"global_batch_size": 32, "max_pack_tokens": 200}).data
    visible = [len(batch.pack.visibility.visible) for batch in data.train_loader]
    assert len(visible) > 1 and max(visible) <= most_visible


def test_shared_prefixes_run_once_and_change_nothing(models, mixed, tmp_path):
    image, story = mixed[1][4]["images"][:1], "A long shared opening, and then: "
    rows = [chat(f"<image>{story}{word}?", f"{word}!", "More?", word * 2, images=image) for word in ("a", "ab", "b")]
    rows += [rows[0], chat(f"<image>{story}a?", "a!", images=image), chat(story * 2, "x"), chat(story * 2, "y")]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    shared = pack_of(assert_second_step_is_stock(models(), path, rows, tmp_path / "on", BOTH_TOWERS))
    apart = pack_of(
        assert_second_step_is_stock(models(), path, rows, tmp_path / "off", BOTH_TOWERS, {"share_prefixes": False})
    )
    assert len(shared.input_ids) < 0.5 * len(apart.input_ids)
    assert len(shared.pixels) == len(apart.pixels) == 4 * 10


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_no_dense_mask_no_full_logits_and_no_wait_for_each_layer_or_row(family, models, mixed, tmp_path):
    module = fit(models(family), mixed[0], tmp_path, BOTH_TOWERS)
    pack = pack_of(module)
    with Watch() as watch:
        module.network(pack=pack).log_probs.sum().backward()
    length, vocabulary = len(pack.input_ids), module.model.config.text_config.vocab_size
    assert not [shape for _, shape in watch.calls if shape.count(length) > 1 or length in shape and vocabulary in shape]
    assert (len(pack.label_ids), vocabulary) in [shape for _, shape in watch.calls]
    waits = [name for name, _ in watch.calls if name.startswith(("_local_scalar_dense", "nonzero", "masked_"))]
    assert len(waits) < 3


def test_the_last_layer_makes_only_keys_and_values_where_nothing_reads(models, mixed, tmp_path):
    module = fit(models(), mixed[0], tmp_path)
    pack = pack_of(module)
    last = module.model.model.language_model.layers[-1].self_attn
    rows = {}
    for name in ("q_proj", "o_proj", "v_proj"):
        layer = getattr(last, name).base_layer
        layer.register_forward_hook(lambda _, inputs, __, name=name: rows.update({name: inputs[0].shape[1]}))
        getattr(last, name).enable_adapters(False)  # so that the base layer is called
    module.network(pack=pack, with_hidden=False)
    assert rows == {
        "q_proj": len(pack.read_positions),
        "o_proj": len(pack.read_positions),
        "v_proj": len(pack.input_ids),
    }
    assert len(pack.read_positions) < len(pack.input_ids)


def test_recomputation_leaves_out_each_block_s_last_projection(models, mixed, tmp_path):
    module = fit(models(), mixed[0], tmp_path, {"activation_checkpointing": True})
    with Watch() as forward:
        loss = module.network(pack=pack_of(module), with_hidden=False).log_probs.sum()
    with Watch() as backward:
        loss.backward()
    layers = module.model.config.text_config.num_hidden_layers
    counts = [[name for name, _ in watch.calls].count("mm.out") for watch in (forward, backward)]
    assert counts == [7 * layers, 6 * layers + 1]  # the last block saves the read positions after it


def test_a_retained_graph_gives_the_same_gradient_twice(models, mixed, tmp_path):
    module = fit(models(), mixed[0], tmp_path)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    loss = module.network(pack=pack_of(module)).log_probs.sum()
    first, second = (torch.autograd.grad(loss, trained, retain_graph=keep) for keep in (True, False))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_lean_layers_keep_less_for_backward_than_stock(models, mixed, tmp_path):
    row = chat("word " * 100, "Yes.")
    module = fit(models(), write_rows(tmp_path / "row.jsonl", [row]), tmp_path)

    def kept_bytes(compute):
        kept, weights = {}, {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            compute()
        return sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)

    stock = stock_model(models(), tmp_path / "adapter", trainable=True)
    inputs, _ = stock_inputs(AutoProcessor.from_pretrained(models()), row)
    pack = pack_of(module)
    assert kept_bytes(lambda: module.network(pack=pack)) < 0.75 * kept_bytes(lambda: stock(**inputs, logits_to_keep=1))


@pytest.mark.parametrize(("setting", "passes"), [(False, 1), (True, 2), ("auto", 1)])
def test_activation_checkpointing_really_runs(setting, passes, models, mixed, tmp_path):
    module = fit(models(), mixed[0], tmp_path, BOTH_TOWERS | {"activation_checkpointing": setting})
    calls = []
    for norm in (
        module.model.model.visual.blocks[0].norm1,
        module.model.model.language_model.layers[1].input_layernorm,
    ):
        norm.register_forward_hook(lambda *_: calls.append(1))
    module.network(pack=pack_of(module)).log_probs.sum().backward()
    assert len(calls) == 2 * passes


def test_auto_recomputes_only_as_much_as_memory_needs(models, mixed, tmp_path, monkeypatch):
    network = fit(models(), mixed[0], tmp_path, BOTH_TOWERS).network
    needed = memory.activations(network.backbone, 1000, 1000, 4, False)
    counts = [needed.fewest_to_recompute(room) for room in range(0, 40_000_000, 500_000)]
    assert counts == sorted(counts, reverse=True)
    assert set(counts) == {0, 1, 2, 3, 4, 5}
    monkeypatch.setattr(memory, "free_bytes", lambda *_: 0)
    tight = fit(models(), mixed[0], tmp_path / "tight", BOTH_TOWERS)
    assert tight.network.blocks.recomputed == set(tight.network.backbone.blocks)
    assert distance(weights(tmp_path / "tight/adapter"), weights(tmp_path / "adapter")) < 1e-6


def test_a_pack_that_does_not_fit_names_the_setting(models, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "vl_lightning.model.network.Network.forward", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8)
    )
    with pytest.raises(UserError, match=r"Lower data.max_pack_tokens \(now 8192\)"):
        fit(models(), mixed[0], tmp_path)


@pytest.mark.parametrize(
    ("family", "accelerator", "precision"),
    [
        ("qwen3_vl", "cpu", "bf16-mixed"),
        pytest.param("qwen2_5_vl", "cpu", "bf16-mixed", marks=pytest.mark.slow),
        pytest.param("qwen3_5", "cpu", "bf16-mixed", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", "cpu", "bf16-mixed", marks=pytest.mark.slow),
        pytest.param("qwen4", "cpu", "bf16-mixed", marks=pytest.mark.slow),
        pytest.param("smolvlm", "cpu", "bf16-mixed", marks=pytest.mark.slow),
        *(
            pytest.param("qwen3_vl", "cuda", precision, marks=gpu)
            for precision in ("32-true", "bf16-mixed", "16-mixed")
        ),
        pytest.param("qwen3_5", "cuda", "bf16-mixed", marks=gpu),
    ],
)
def test_mixed_precision_stays_close_with_fp32_where_it_matters(
    family, accelerator, precision, models, mixed, tmp_path
):
    model = BOTH_TOWERS | {"new_tokens": ["Two"], "metrics": ["cer"], "generation": {"max_new_tokens": 2}}
    model["optimizer"] = {"name": "adamw"}
    fit(models(family), mixed[0], tmp_path / "exact", model, max_steps=2)
    options = {"accelerator": accelerator, "precision": precision, "max_steps": 2, "gradient_clip_val": 1.0}
    module = fit(models(family), mixed[0], tmp_path / "mixed", model, {"val": mixed[0]}, **options)

    base = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}[precision]
    assert module.model.get_input_embeddings().weight.dtype == base
    assert {parameter.dtype for parameter in module.parameters() if parameter.requires_grad} == {torch.float32}
    assert {buffer.dtype for name, buffer in module.named_buffers() if "inv_freq" in name} == {torch.float32}
    exact, half = (history(tmp_path / name)[0] for name in ("exact", "mixed"))
    assert half["train/loss"] == pytest.approx(exact["train/loss"], rel=0.01)
    # fp16's first steps may overflow while the loss scale settles, and rounding flips a random router's choices.
    if precision != "16-mixed" and "moe" not in family:
        assert half["train/grad_norm"] == pytest.approx(exact["train/grad_norm"], rel=0.1)


def test_loading_uses_no_kernels_from_the_hub(models, mixed, tmp_path):
    module = fit(models("qwen3_5"), mixed[0], tmp_path)
    assert not module.model.use_kernels
