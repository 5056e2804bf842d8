"""`Distill` under every strategy, on mixed text, image and video rows."""

import pytest
import runs
from lightning.pytorch import Callback
from strategy_runs import assert_same, fit
from teachers import large_model, tuned

from vl_lightning import Distill, LoRA

pytestmark = pytest.mark.slow
MODEL = {"lora": LoRA(r=3, alpha=3), "optimizer": {"name": "sgd", "lr": 0.05}, "generation": {"max_new_tokens": 3}}


class HeldBytes(Callback):
    """Writes how much of the teacher's base a rank holds between steps, beside what the student holds."""

    def __init__(self, path):
        self.path = path

    def on_train_end(self, trainer, module):
        teacher = module.teacher
        tensors = [item for name, item in teacher.network.named_parameters() if "lora_" not in name]
        tensors += [source.__self__.share for source in teacher._sources.values() if hasattr(source, "__self__")]
        if trainer.is_global_zero:
            self.path.write_text(str(sum(tensor.untyped_storage().nbytes() for tensor in tensors)))


@pytest.fixture(scope="module")
def settings(models, mixed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")
    lora = LoRA(r=2, alpha=4, parts=["language", "vision"])
    same_base = tuned(models(), mixed[0], folder / "same", lora=lora, train=["merger"], new_tokens=["Noise"])
    large = tuned(large_model(folder), mixed[0], folder / "large", {"max_pixels": 4096})
    return {
        "borrowed": {
            "objective": Distill(same_base, 0.5, sft_weight=0.1),
            "train": ["embeddings"],
            "new_tokens": ["Noise"],
        },
        "second": {"objective": Distill(large, 1.0, True, max_new_tokens=3, teacher_prompt="{question} Look.")},
        **{kind: {"objective": Distill(large, teacher_quantization=kind)} for kind in ("nf4", "int8")},
    }


@pytest.fixture(scope="module")
def run(settings, models, mixed):
    def run(name, kind, root, **options):
        data = {"val": mixed[1][2:5], "global_batch_size": 7, "max_pack_tokens": 200}  # a rank of step 2 has no row
        options = {"max_steps": 3, "callbacks": [HeldBytes(root.parent / f"{name}.bytes")]} | options
        return fit(name, models(), mixed[0], root, MODEL | settings[kind], data, **options)

    return run


@pytest.fixture(scope="module")
def alone(run, tmp_path_factory):
    results = {}
    return lambda kind: (
        results.get(kind) or results.setdefault(kind, run("one", kind, tmp_path_factory.mktemp(kind) / "run"))
    )


CASES = [("zero3", "second"), ("fsdp", "borrowed")]
FURTHER = [("ddp", "second"), ("zero2", "borrowed"), ("zero3", "borrowed"), ("fsdp", "second")]
FURTHER += [("zero3", "nf4"), ("fsdp", "int8")]
CASES += [pytest.param(*case, marks=pytest.mark.release) for case in FURTHER]


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_two_ranks_equal_one_and_one_resumes_them(name, kind, run, alone, tmp_path):
    run(name, kind, tmp_path / "run", max_steps=2)
    resumed = run("one", kind, tmp_path / "run", ckpt_path=tmp_path / "run/checkpoints/step-000002")
    expected = alone(kind)
    tolerance = 1e-2 if kind == "int8" else 1e-4  # int8 finds its outliers in each pack
    assert runs.distance(resumed.weights, expected.weights) < (tolerance if kind == "int8" else 1e-5)
    assert_same(resumed, expected, tolerance)
    assert resumed.history[1]["val/loss"] == pytest.approx(expected.history[1]["val/loss"], rel=tolerance)
    held, whole = (int((tmp_path / f"{strategy}.bytes").read_text()) for strategy in (name, "one"))
    assert held / whole == pytest.approx(0.5 if name in ("zero3", "fsdp") else 1, abs=0.03)
