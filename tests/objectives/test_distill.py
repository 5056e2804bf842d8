"""`Distill` against TRL and the plain computation, with teachers of each kind."""

import pytest
import torch
from chats import chat, stock_model, write_rows
from post_training import picture_questions
from runs import distance, fit, history, trainer, weights
from teachers import Samples, answer_logits, divergences, large_model, plain_step, stock_adapter, trl_distill, tuned
from transformers import AutoProcessor

from vl_lightning import Distill, LoRA, Objective, Teacher, Term, VLDataModule, VLModule
from vl_lightning.families.qwen.backbone import QwenBackbone
from vl_lightning.model import log_probs
from vl_lightning.tuning import loading

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("teachers")


@pytest.fixture(scope="module")
def start(models, mixed, folder):
    """LoRA's B is not zero, so every tensor gets a gradient."""
    return tuned(models(), mixed[0], folder / "start") / "adapter"


def assert_plain(root, start, expected, tolerance=2e-5):
    loss, after = expected
    actual = weights(root / "adapter")
    assert history(root)[0]["train/loss"] == pytest.approx(loss, rel=1e-5)
    assert distance(actual, {name: after[name] for name in actual}, start=weights(start)) < tolerance


def processor_of(folder, **limits):
    processor = AutoProcessor.from_pretrained(folder)
    for name, value in limits.items():
        setattr(processor.image_processor.size, name, value)
    return processor


@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (0.3, 2.0), (1.0, 0.7)])
def test_two_steps_on_the_students_samples_equal_trls(beta, temperature, models, mixed, start, folder, tmp_path):
    questions = picture_questions(mixed[1])
    rows = [{"prompt": question, "image": path} for question, path, _ in questions]
    teacher = large_model(folder)
    samples = Samples()
    objective = Distill(teacher, beta, True, temperature, max_new_tokens=5)
    fit(start, rows, tmp_path, {"objective": objective}, max_steps=2, accumulate_grad_batches=2, callbacks=[samples])
    assert samples.steps[0] != samples.steps[1]
    options = {"beta": beta, "temperature": temperature}
    losses, expected = trl_distill(
        models(), start, stock_model(teacher), questions, tmp_path / "trl", samples.steps, **options
    )
    assert [line["train/loss"] for line in history(tmp_path)] == pytest.approx(losses, rel=1e-5)
    assert distance(weights(tmp_path / "adapter"), expected, start=weights(start)) < 1e-5


def test_an_earlier_generation_with_a_longer_matrix_teaches_on_the_datas_answers(
    models, mixed, start, folder, tmp_path, monkeypatch
):
    """Its patches, positions and template are others. No more than three labels' logits exist at once."""
    teacher = large_model(folder, "qwen2_5_vl", "qwen2_5_vl", more_rows=8)
    monkeypatch.setattr(log_probs, "CHUNK_LOGITS", 4000)
    chunks = []

    class Watched(Distill):
        def of_logits(self, logits, chunk, pack):
            chunks.append(len(logits))
            return super().of_logits(logits, chunk, pack)

    objective = Watched(teacher, 0.4, temperature=1.5, sft_weight=0.3)
    fit(start, mixed[0], tmp_path, {"objective": objective}, {"max_pack_tokens": 150})
    options = {"beta": 0.4, "temperature": 1.5, "sft_weight": 0.3}
    expected = plain_step(models(), start, stock_model(teacher), processor_of(teacher), mixed[1], **options)
    assert_plain(tmp_path, start, expected)
    assert max(chunks) == 3


@pytest.mark.parametrize(
    "trains", [{"new_tokens": ["Noise"]}, {"train": ["embeddings", "merger"], "new_tokens": ["Noise"]}]
)
def test_an_adapter_on_the_students_base_loads_no_second_model(trains, models, mixed, tmp_path, monkeypatch):
    """It has LoRA of another rank in the tower and the merger, and token rows. The student changes the base too."""
    lora = LoRA(r=2, alpha=6, parts=["language", "merger", "vision"], dora=True)
    teacher = tuned(models(), mixed[0], tmp_path / "teacher", lora=lora, new_tokens=["Noise"])
    start = tuned(models(), mixed[0], tmp_path / "start", **trains) / "adapter"
    loads = []
    load = loading.AutoModelForImageTextToText.from_pretrained
    with monkeypatch.context() as patch:
        patch.setattr(
            loading.AutoModelForImageTextToText, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k)
        )
        module = fit(start, mixed[0], tmp_path / "run", {"objective": Distill(teacher, 0.5, sft_weight=0.2)})
    assert len(loads) == 1
    layer = module.teacher.network.backbone.language.layers[0].mlp.up_proj.base_layer
    assert layer.weight.untyped_storage().nbytes() == 4
    stock = stock_model(models(), teacher / "adapter")
    expected = plain_step(models(), start, stock, processor_of(teacher / "adapter"), mixed[1], beta=0.5, sft_weight=0.2)
    assert_plain(tmp_path / "run", start, expected)


@pytest.mark.parametrize(
    ("family", "lora", "tokens"),
    [
        ("smolvlm", {}, ["Noise"]),  # its matrices have no spare rows
        pytest.param("qwen3_5", {}, [], marks=pytest.mark.release),
        pytest.param("qwen3_vl_moe", {"experts": True}, [], marks=pytest.mark.release),
    ],
)
def test_each_kind_of_model_lends_its_base(family, lora, tokens, models, mixed, tmp_path):
    base = models(family, tied=family == "qwen3_5")
    rows = mixed[1][:4]
    teacher = (
        tuned(base, rows[1:], tmp_path / "teacher", lora=LoRA(r=2, alpha=8, **lora), new_tokens=tokens) / "adapter"
    )
    start = tuned(base, rows, tmp_path / "start", new_tokens=tokens) / "adapter"
    fit(start, rows, tmp_path / "run", {"objective": Distill(teacher, 0.5)})
    expected = plain_step(base, start, stock_adapter(base, teacher), processor_of(teacher), rows, beta=0.5)
    assert_plain(tmp_path / "run", start, expected, tolerance=5e-5)


def test_a_whole_model_learns_from_more_frames_and_is_scored_again_from_its_folder(models, mixed, tmp_path):
    """The student changes every weight of the base that the teacher is, and loader workers decode for both."""
    rows = mixed[1][2:4]
    model = {
        "objective": Distill(models(), teacher_video_fps=4),
        "lora": None,
        "optimizer": {"name": "sgd", "lr": 0.01},
    }
    module = fit(models(), rows, tmp_path / "run", model, {"num_workers": 1, "val": rows})
    sample = module.data.dataset("train").sample(1)
    assert sample.for_teacher.media[0].grid[0] == 2 * sample.media[0].grid[0]
    again = VLModule.load_from_checkpoint(tmp_path / "run")  # whose teacher is a second model
    [scores] = trainer(tmp_path / "again").validate(again, VLDataModule(val=rows, num_workers=0), verbose=False)
    assert scores["val/loss"] == pytest.approx(history(tmp_path / "run")[-1]["val/loss"], rel=1e-5)


def test_the_students_start_teaches_with_more_pixels_and_a_hint(models, mixed, tmp_path):
    """The student is shown neither, and its samples follow both prompts."""
    start = tuned(models(), mixed[0], tmp_path / "start", {"max_pixels": 1024}) / "adapter"
    images = mixed[1][4]["images"]
    records = [
        {"image": images[n % 2], "question": f"What is {n}?", "hint": f"About {n}.", "answer": "A"} for n in range(3)
    ]
    rows = [chat("<image>" + row["question"], "", images=[row["image"]]) for row in records]
    shown = [chat(f"<image>So: {row['question']} ({row['hint']}) A", "", images=[row["image"]]) for row in records]
    for row in shown:
        row["messages"].insert(0, {"role": "system", "content": "Be sure."})
    options = {
        "teacher_max_pixels": 8192,
        "teacher_prompt": "So: {question} ({hint}) {answer}",
        "teacher_system": "Be sure.",
    }
    samples = Samples()
    objective = Distill(start, 1.0, True, max_new_tokens=4, **options)
    fit(start, records, tmp_path / "run", {"objective": objective}, callbacks=[samples])
    drawn = [samples.steps[0][number] for number in range(3)]
    processor = processor_of(start, longest_edge=8192)
    expected = plain_step(models(), start, stock_model(models(), start), processor, rows, shown, drawn, beta=1)
    assert_plain(tmp_path / "run", start, expected)


def test_a_teacher_reads_as_it_was_trained_and_a_base_as_the_student_does(models, mixed, start, folder, tmp_path):
    rows = [mixed[1][4], mixed[1][7]]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    large = large_model(folder)
    teacher = tuned(large, path, tmp_path / "teacher", {"max_pixels": 2048, "system": "Be brief."})
    fit(start, path, tmp_path / "run", {"objective": Distill(teacher)})
    shown = [row | {"messages": [{"role": "system", "content": "Be brief."}, *row["messages"]]} for row in rows]
    stock = stock_model(large, teacher / "adapter")
    assert_plain(
        tmp_path / "run", start, plain_step(models(), start, stock, processor_of(teacher / "adapter"), rows, shown)
    )

    module = fit(start, path, tmp_path / "base", {"objective": Distill(large)}, {"max_pixels": 1024})
    sample = module.data.dataset("train").sample(0)
    assert sample.for_teacher.input_ids.tolist() == sample.input_ids.tolist()


@pytest.mark.parametrize("parts", [["language"], ["language", "merger"]])
@pytest.mark.parametrize("on_policy", [False, True])
def test_each_picture_goes_through_a_common_tower_once(on_policy, parts, models, mixed, tmp_path, monkeypatch):
    lora = LoRA(r=2, alpha=2, parts=parts)
    teacher = tuned(models(), mixed[0], tmp_path / "teacher", lora=lora)
    grids = []
    features = QwenBackbone.features
    monkeypatch.setattr(QwenBackbone, "features", lambda *args: grids.extend(args[2]) or features(*args))
    objective = Distill(teacher, on_policy=on_policy, max_new_tokens=2 if on_policy else None)
    fit(models(), mixed[0], tmp_path / "run", {"objective": objective, "lora": lora}, {"feature_cache": False})
    assert len(grids) == 4


def test_a_second_model_shares_prefixes_and_caches_its_own_features(models, mixed, folder, tmp_path, monkeypatch):
    rows = [chat(f"<image>Question {number}?", "Yes.", images=mixed[1][0]["images"]) for number in range(4)]
    widths = []
    passes = []
    features = QwenBackbone.features
    hidden = QwenBackbone.hidden

    def width(backbone):
        return backbone.language.config.hidden_size

    monkeypatch.setattr(QwenBackbone, "features", lambda *args: widths.append(width(args[0])) or features(*args))
    monkeypatch.setattr(QwenBackbone, "hidden", lambda *a, **k: passes.append(a[1].shape[1]) or hidden(*a, **k))
    module = fit(models(), rows, tmp_path, {"objective": Distill(large_model(folder))}, max_steps=3)
    assert sorted(widths) == [32, 64]
    assert len(passes) == 6 and len(set(passes)) == 1
    assert passes[0] < 0.7 * module.data.dataset("train").columns["tokens"].sum()
    first, *_, last = history(tmp_path)
    assert last["train/loss"] < first["train/loss"]


def test_validation_on_policy_scores_the_students_own_answers(models, mixed, start, folder, tmp_path):
    teacher = large_model(folder)
    rows = mixed[1][2:5]
    records = [*rows[:2], rows[2] | {"messages": rows[2]["messages"][:1]}]
    model = {"objective": Distill(teacher, on_policy=True, max_new_tokens=3), "metrics": ["cer"]}
    fit(start, mixed[0], tmp_path, model, {"val": records})
    student = stock_model(models(), tmp_path / "adapter")
    processor = processor_of(start)
    banned = processor.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|image_pad|>", "<|video_pad|>"])
    found = []
    for row in rows:
        drawn = []
        for _ in range(3):
            logits = answer_logits(student, processor, row, [*drawn, 0])[0][-1, : len(processor.tokenizer)]
            drawn.append(int(logits.index_fill(0, torch.tensor(banned), -torch.inf).argmax()))
        found.append(
            divergences(*(answer_logits(one, processor, row, drawn)[0] for one in (student, stock_model(teacher))))
        )
    line = history(tmp_path)[-1]
    assert line["val/loss"] == pytest.approx(torch.cat(found).mean().item(), rel=1e-5)
    assert line["val/cer"] > 0 and not [name for name in line if "reward" in name or "flat" in name]


class Gap(Objective):
    """Between the labels' log-probabilities and the reference's, which it takes in two ways."""

    uses_reference = True

    def __init__(self, teacher=None):
        self.teacher = teacher and Teacher(teacher)

    def prepare(self, batches, policy):
        both = zip(policy.log_probs(batches, reference=True), policy.logits(batches, reference=True), strict=True)
        for batch, (of_labels, logits) in zip(batches, both, strict=True):
            picked = logits[:].log_softmax(dim=1).gather(1, batch.pack.label_ids[:, None])[:, 0]
            torch.testing.assert_close(picked, of_labels)
            batch.pack.extras["reference"] = of_labels

    def loss(self, scored, step):
        gaps = scored.pack.extras["reference"] - scored.log_probs
        return {"loss": Term(scored.by_row(gaps), [row.labels for row in scored.pack.rows], step.labels)}


def test_a_teacher_that_is_the_start_gives_what_the_reference_gives(mixed, start, tmp_path):
    for name, teacher in (("reference", None), ("teacher", str(start))):
        fit(start, mixed[0], tmp_path / name, {"objective": Gap(teacher), "train": ["embeddings"]}, max_steps=2)
    reference, taught = ([line["train/loss"] for line in history(tmp_path / name)] for name in ("reference", "teacher"))
    assert taught == pytest.approx(reference, abs=1e-5) and abs(reference[1]) > 0.01
