"""DPO, KTO, GRPO and objectives of a user's under every strategy, on mixed text, image and video rows."""

import pytest
import runs
from chats import chat, write_rows
from post_training import Matching, TwoTurns, pairs_of, thumbs_of, vowels
from strategy_runs import assert_same, fit, fit_here, launch

from vl_lightning import DPO, GRPO, KTO, LoRA, UserError

pytestmark = pytest.mark.slow
OBJECTIVES = {"dpo": DPO(sft_weight=0.1), "grpo": GRPO([vowels], 3, 5, beta=0.1, updates=2), "kto": KTO(0.5)}
OF_USERS = {"vectors": Matching(), "turns": TwoTurns([vowels], 3, 60, temperature=20.0)}
ROWS = {"dpo": pairs_of, "kto": thumbs_of}
MODEL = {"lora": LoRA(r=3, alpha=3), "train": ["merger"], "optimizer": {"name": "sgd", "lr": 0.05}}


def run(name, kind, models, mixed, root, **options):
    path = write_rows(root.parent / "rows.jsonl", ROWS.get(kind, list)(mixed[1]))
    model = MODEL | {"objective": (OBJECTIVES | OF_USERS)[kind], "generation": {"max_new_tokens": 3}}
    data = {"val": path, "global_batch_size": 7}  # so one step has a single row, and a rank has none
    return fit(name, models(), path, root, model, data, **{"max_steps": 4} | options)


@pytest.fixture(scope="module")
def alone(models, mixed, tmp_path_factory):
    return {kind: run("one", kind, models, mixed, tmp_path_factory.mktemp(kind) / "run") for kind in OBJECTIVES}


@pytest.mark.parametrize("kind", OBJECTIVES)
@pytest.mark.parametrize("name", ["ddp", "zero2", "zero3", "fsdp"])
def test_two_ranks_equal_one_and_any_strategy_resumes(name, kind, alone, models, mixed, tmp_path):
    """Stops between two updates on the same samples, and goes on with one process."""
    run(name, kind, models, mixed, tmp_path / "run", max_steps=3, accumulate_grad_batches=2)
    resumed = run("one", kind, models, mixed, tmp_path / "run", ckpt_path=tmp_path / "run/checkpoints/step-000003")
    assert runs.distance(resumed.weights, alone[kind].weights) < 1e-5
    assert_same(resumed, alone[kind], tolerance=3e-4)


@pytest.mark.parametrize("kind", OF_USERS)
def test_a_users_objective_needs_nothing_more_on_sharded_ranks(kind, models, mixed, tmp_path):
    results = [run(name, kind, models, mixed, tmp_path / name, max_steps=2) for name in ("one", "zero3")]
    assert runs.distance(results[1].weights, results[0].weights) < 1e-4


def fails_on_most_rows(completion_ids, prompts):
    """But not on the rows' empty references, which are tried at the start."""
    return [1 / (prompt == "0" or len(ids) == 1) for prompt, ids in zip(prompts, completion_ids, strict=True)]


def message_of(name, *args):
    with pytest.raises(UserError) as error:
        fit_here(name, *args, max_steps=5)
    return str(error.value)


def test_a_reward_that_keeps_failing_stops_all_ranks_with_one_cause(models, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [chat(str(number)) for number in range(4)])
    first, second = launch(
        "zero3", message_of, models(), path, tmp_path, {"objective": GRPO([fails_on_most_rows], 2, 3)}
    )
    assert first == second and "fails_on_most_rows failed (ZeroDivisionError" in first and "3 steps in a row" in first
