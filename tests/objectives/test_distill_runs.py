"""A run with a teacher: what is refused, what `check` says, resuming, quantizing, and what is saved or uploaded."""

import json
import shutil

import pytest
import torch
from chats import chat, write_rows
from commands import run_cli
from hub_stand_in import hub_stand_in
from runs import fit, history, weights
from short_runs import fit_arguments, outcome
from teachers import large_model, tuned

from vl_lightning import Distill, UserError, VLDataModule, VLModule
from vl_lightning.data.teacher_view import NO_HINT

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("teachers")


@pytest.fixture(scope="module")
def teacher(mixed, folder):
    return tuned(large_model(folder), mixed[0], folder / "run")


def dataset_of(student, objective, rows, model=(), **data):
    datamodule = VLDataModule(rows, **data)
    datamodule.serve(VLModule(student, objective=objective, **dict(model)).data_needs(is_fit=True))
    return datamodule.dataset("train"), datamodule.encoder.chat.tokenizer


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"beta": 1.5}, "beta is 1.5; it must be from 0 to 1"),
        ({"temperature": 0}, "temperature is 0"),
        ({"max_new_tokens": 5}, "is for on_policy"),
        ({"on_policy": True, "sft_weight": 1}, "on_policy reads none"),
        ({"teacher_max_pixels": -1}, "teacher_max_pixels is -1"),
        ({"teacher_quantization": "fp8"}, "teacher_quantization is 'fp8'"),
        ({"teacher_prompt": {"hint": None}}, "Quote it"),
    ],
)
def test_a_wrong_setting_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        Distill("any", **arguments)


@slow
def test_a_teacher_that_cannot_teach_is_refused_by_name(models, mixed, tmp_path):
    rows = [chat("Why?", "So.")]
    with pytest.raises(UserError, match="model.objective.teacher: there is no folder 'absent'"):
        dataset_of(models(), Distill("absent"), rows)
    with pytest.raises(
        UserError, match=f"teacher {models('smolvlm')} has another tokenizer than the student {models()}"
    ):
        dataset_of(models(), Distill(models("smolvlm")), rows)

    swapped = shutil.copytree(models(), tmp_path / "swapped")
    stored = json.loads((swapped / "tokenizer.json").read_text())
    ids = stored["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=f"'a' has the id {ids['b']} for the student and {ids['a']} for the teacher"):
        dataset_of(models(), Distill(swapped), rows)

    with pytest.raises(UserError, match=r"lacks the student's new tokens \['<leaf>'\]"):
        dataset_of(models(), Distill(models()), rows, {"new_tokens": ["<leaf>"]})
    with pytest.raises(UserError, match="Give them as model.new_tokens too"):
        dataset_of(models(), Distill(tuned(models(), rows, tmp_path / "run", new_tokens=["<leaf>"])), rows)
    with pytest.raises(UserError, match="without answers, set model.objective.on_policy"):
        fit(models(), [{"question": "Why?"}], tmp_path / "unanswered", {"objective": Distill(models())})
    with pytest.raises(UserError, match="needs chats"):
        fit(models(), "synthetic", tmp_path / "synthetic", {"objective": Distill(models())})


@slow
@pytest.mark.parametrize(
    ("limits", "grids"),
    [
        ({}, [(1, 4, 4), (3, 4, 4)]),
        ({"teacher_min_pixels": 128**2}, [(1, 8, 8), (3, 4, 4)]),
        ({"teacher_video_max_pixels": 32**2}, [(1, 4, 4), (3, 2, 2)]),
        ({"teacher_video_max_frames": 4}, [(1, 4, 4), (2, 4, 4)]),
    ],
)
def test_each_limit_sizes_the_teachers_media_alone(limits, grids, models, mixed):
    datamodule = VLDataModule(mixed[1][2:4])
    datamodule.serve(VLModule(models(), objective=Distill(models(), **limits)).data_needs(is_fit=True))
    datamodule.verify_split("train")
    samples = [datamodule.dataset("train").sample(number) for number in range(2)]
    assert [sample.for_teacher.media[0].grid for sample in samples] == grids
    assert [sample.media[0].grid for sample in samples] == [(1, 4, 4), (3, 4, 4)]
    assert ("sees no more" in datamodule.advice[0]) == (not limits)


@slow
def test_an_adapter_whose_base_has_moved_is_told_where_it_is(models, mixed, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base")
    teacher = tuned(base, mixed[1][:2], tmp_path / "run")
    base.rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="model.objective.teacher_base names another"):
        dataset_of(models(), Distill(teacher), mixed[0])
    assert len(dataset_of(models(), Distill(teacher, teacher_base=tmp_path / "elsewhere"), mixed[0])[0]) == 8


@slow
def test_a_row_that_the_teacher_cannot_follow_is_listed(models, mixed, folder):
    image = mixed[1][0]["images"][0]
    rows = [
        {"image": image, "question": "Where?", "detections": [{"bbox": [8, 8, 30, 40], "label": "it"}], "note": "Left"},
        {"image": image, "question": "What?", "answer": "Noise"},
        {"image": image, "question": "What?", "answer": "Noise", "note": "Grainy"},
    ]
    objective = Distill(large_model(folder, "qwen2_5_vl", "qwen2_5_vl"), teacher_prompt="{question} {note} {hint}")
    dataset, _ = dataset_of(models(), objective, rows)
    assert [problem.kind for problem in dataset.problems.values()] == ["teacher writes other boxes", "missing key"]
    assert dataset.notes[NO_HINT] == 1 and not any(dataset.unused.values())


@slow
@pytest.mark.parametrize("on_policy", [False, True])
def test_a_thought_is_open_for_both_models_or_for_neither(on_policy, models, folder):
    thinker = large_model(folder, chat="qwen3_5_think")
    stored = (thinker / "chat_template.jinja").read_text()
    (thinker / "chat_template.jinja").write_text(stored.replace("enable_thinking is false", "false"))

    def shown(student, teacher):
        dataset, tokenizer = dataset_of(student, Distill(teacher, on_policy=on_policy), [chat("Why?", "So.")])
        sample = dataset.sample(0)
        taught = sample.for_teacher
        assert taught.labels[taught.label_places].tolist() == sample.labels[sample.label_places].tolist()
        return tokenizer.decode(taught.input_ids).rpartition("assistant\n")[2]

    answered = "<think>\n\n</think>\n\nSo.<|im_end|>\n"
    assert shown(models(), thinker) == ("<think>\n\n</think>\n\n" if on_policy else answered)
    assert shown(thinker, models()) == ("<think>\n" if on_policy else answered)


@slow
def test_check_shows_what_the_teacher_reads_and_needs(models, mixed, teacher, tmp_path):
    row = {"image": mixed[1][4]["images"][0], "question": "What?", "hint": "Grain"}
    objective = {"teacher": str(teacher), "on_policy": True, "teacher_prompt": "{question} Hint: {hint}"}
    flags = [f"--model.name_or_path={models()}", f"--data.train={write_rows(tmp_path / 'rows.jsonl', [row])}"]
    flags += ["--model.objective", json.dumps({"class_path": "Distill", "init_args": objective})]
    result = run_cli("check", *flags, "--data.max_pixels=1024", "--show=1")
    assert result.code == 0, result.err
    of_student, of_teacher = result.out.split("--- for the teacher")
    assert "Grain" not in of_student and "What? Hint: Grain" in of_teacher
    assert "is loaded beside the student" in of_teacher and "the teacher's weights" in of_teacher
    assert "Rewards" not in result.out


@slow
def test_a_run_resumes_exactly_with_its_teacher_wherever_that_lies_and_with_no_other(models, mixed, teacher, tmp_path):
    def run(name, teacher, steps, prompt="{question} Look."):
        arguments = {"teacher": str(teacher), "on_policy": True, "max_new_tokens": 3, "teacher_prompt": prompt}
        changes = {"data.train": mixed[0], "trainer.max_steps": steps, "model.scheduler.name": "constant"}
        changes |= {"model.scheduler.warmup": 0, "model.objective": {"class_path": "Distill", "init_args": arguments}}
        return run_cli(*fit_arguments(models(), tmp_path / name, changes))

    assert run("whole", teacher, 3).code == 0 and run("parts", teacher, 1).code == 0
    assert "the teacher's weights (model.objective.teacher) changed" in run("parts", large_model(teacher.parent), 3).err
    assert "teacher_prompt" in run("parts", teacher, 3, prompt="{question} Guess.").err
    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert run("parts", moved, 3).code == 0
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert "Samples at step" in (tmp_path / "parts/report.html").read_text()

    shutil.rmtree(moved)
    predicted = run_cli("predict", "--config", tmp_path / "parts/config.yaml", "--data.predict", mixed[0])
    assert predicted.code == 0, predicted.err


@slow
def test_nothing_of_the_teacher_is_saved_or_uploaded(models, mixed, teacher, tmp_path):
    marker = "zq7private"
    marked = shutil.copytree(teacher, tmp_path / marker)
    arguments = {"teacher": str(marked), "teacher_prompt": f"{marker} {{question}}", "teacher_system": marker}
    changes = {"data.train": mixed[0], "trainer.max_steps": 1, "hub.repo_id": "me/student", "hub.checkpoints": True}
    changes["model.objective"] = {"class_path": "Distill", "init_args": arguments}
    with hub_stand_in() as hub:
        result = run_cli(*fit_arguments(models(), tmp_path / "run", changes))
        assert result.code == 0, result.err
        files = dict(hub.uploaded)
    assert any(name.endswith("state.json") for name in files)
    assert not [name for name, content in files.items() if marker.encode() in content]
    saved = weights(tmp_path / "run/adapter")
    assert all(".lora_" in name and min(tensor.shape) == 2 for name, tensor in saved.items())


@slow
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_quantized_teacher_is_the_same_on_the_students_base_and_beside_it(kind, models, mixed, tmp_path):
    """The student starts as that base. So it equals a teacher that is quantized alike, and no other."""
    rows = mixed[1][:3]

    def loss(name, student, teacher, **options):
        module = fit(
            models(), rows, tmp_path / name, {"objective": Distill(teacher, **options), "quantization": student}
        )
        layers = (network.backbone.language.layers[0] for network in (module.network, module.teacher.network))
        of_student, of_teacher = (next(layer.mlp.up_proj.parameters()) for layer in layers)
        assert of_teacher.dtype in (torch.uint8, torch.int8) and (of_teacher is of_student) == bool(student)
        return history(tmp_path / name)[0]["train/loss"]

    rounding = {"nf4": 1e-6, "int8": 4e-4}[kind]  # on a CPU, int8 rounds its inputs only outside training
    assert abs(loss("shared", kind, models())) < rounding
    assert rounding < loss("beside", None, models(), teacher_quantization=kind) < 0.5
