"""Rewards that were written for other trainers."""

import asyncio
import json

import pytest

from vl_lightning import GRPO, UserError
from vl_lightning.data.row import Turn
from vl_lightning.metrics import Answer, calling
from vl_lightning.rewards import from_easyr1, from_swift, from_trl, from_verl
from vl_lightning.rewards.base import Step
from vl_lightning.rewards.weighted import Rewards

ASKED = [{"role": "user", "content": "Half of 1?"}]
TEXTS = [r"<think>Hm.</think>\boxed{0.5}", r"\boxed{2}"]
EASYR1 = """
REWARD_TYPE = {kind!r}
def one(item, bonus):
    return {{"overall": item["response_length"] + bonus, "right": float(item["ground_truth"] in item["response"])}}
def compute_score(reward_inputs, bonus=0):
    return one(reward_inputs, bonus) if REWARD_TYPE == "sequential" else [one(item, bonus) for item in reward_inputs]
"""


def answers(**columns):
    row = {"question": "Half of 1?", "turns": (Turn("user", ("Half of 1?",)),), "columns": {"prompt": ASKED} | columns}
    return [Answer(text, ("0.5",), ids=(7,) * (4 + 4 * place), **row) for place, text in enumerate(TEXTS)]


def values(reward, **columns):
    rewarded = Rewards([reward])(answers(**columns), Step(3, 10))
    assert not rewarded.causes
    return rewarded.values[:, 0].tolist()


@pytest.mark.slow
def test_trls_own_rewards_give_what_they_give_in_trl():
    from trl import rewards as trl

    functions = [trl.accuracy_reward, trl.reasoning_accuracy_reward, trl.think_format_reward]
    functions += [trl.get_cosine_scaled_reward(16), trl.get_repetition_penalty_reward(2)]
    theirs = {"completions": [[{"role": "assistant", "content": text}] for text in TEXTS]}
    theirs |= {"completion_ids": [[7] * 4, [7] * 8], "solution": ["$\\frac{1}{2}$"] * 2}
    for function in functions:
        expected = function(**theirs)
        assert values(from_trl(function), solution=theirs["solution"][0]) == expected and expected[0] > expected[1]
    made = {"class_path": "trl.rewards.get_soft_overlong_punishment"}
    made["init_args"] = {"max_completion_len": 10, "soft_punish_cache": 4}
    assert values({"from_trl": made}) == [0, -0.5]


def test_a_trl_function_gets_trls_arguments():
    got = {}

    async def theirs(prompts, completions, trainer_state, log_metric, log_extra, **columns):
        got.update(prompts=prompts, completions=completions, level=columns["level"])
        log_metric("seen", 2)
        log_extra("note", ["a", "b"])
        return [trainer_state.global_step / trainer_state.max_steps, None]

    rewards = Rewards([from_trl(theirs)])
    rewarded = rewards(answers(level=1), Step(3, 10))
    assert rewarded.values[0, 0] == 0.3 and not rewarded.failed.any()
    assert rewards.figures(rewarded)["reward/theirs/seen"] == 2
    completions = [[{"role": "assistant", "content": text}] for text in TEXTS]
    assert got == {"prompts": [ASKED] * 2, "completions": completions, "level": [1, 1]}
    rewards(answers(level=1, prompt="Half of 1?"))
    assert got == {"prompts": ["Half of 1?"] * 2, "completions": TEXTS, "level": [1, 1]}


class Orm:
    def __init__(self, args=None):
        self.bonus = args.bonus

    def __call__(self, texts, solution, **others):
        assert others["messages"] == [[*ASKED, {"role": "assistant", "content": text}] for text in texts]
        step = others["trainer_state"].global_step
        return [self.bonus * step * (right in text) for text, right in zip(texts, solution, strict=True)]


def test_a_swift_class_is_made_and_called_as_in_swift():
    assert values(from_swift(Orm, args={"bonus": 2}), solution="0.5") == [6, 0]
    assert values({"from_swift": f"{__name__}.Orm", "args": {"bonus": 1}}, solution="0.5") == [3, 0]
    with pytest.raises(UserError, match="no attribute 'bonus'.*under `args`"):
        from_swift(Orm)


def compute_score(data_source, solution_str, ground_truth, extra_info=None, weight=1, api_key=None):
    return {"score": weight * extra_info["points"] * (ground_truth["value"] in solution_str), "acc": True, "pred": "x"}


def test_a_verl_function_gets_each_sample_with_its_ground_truth_unchanged():
    row = {"data_source": "sums", "reward_model": {"ground_truth": {"value": "0.5"}}, "extra_info": {"points": 2}}
    assert values(from_verl(compute_score), **row) == [2, 0]
    assert values({"from_verl": f"{__name__}.compute_score", "weight": 3}, **row) == [6, 0]
    meeting = asyncio.Barrier(2)

    async def both_at_once(data_source, solution_str, ground_truth, extra_info):
        await asyncio.wait_for(meeting.wait(), 5)
        return len(data_source)

    assert values(from_verl(both_at_once), **row) == [4, 4]


@pytest.mark.parametrize("kind", ["batch", "sequential"])
def test_an_easyr1_function_is_found_in_its_file_and_called_as_its_module_says(kind, tmp_path):
    (tmp_path / "math.py").write_text(EASYR1.format(kind=kind))
    path = f"{tmp_path}/math.py:compute_score"
    assert values({"from_easyr1": path, "bonus": 1}) == [5, 9]
    rewards = Rewards([from_easyr1(path)])
    assert rewards.figures(rewards(answers()))["reward/compute_score/right"] == 0.5


def test_the_failure_of_an_unwrapped_reward_names_its_wrapper(monkeypatch):
    monkeypatch.setattr(calling, "PAUSES", (0, 0))
    unwrapped = {
        "from_trl": lambda completions, **others: [len(chat[0]["content"]) for chat in completions],
        "from_verl": compute_score,
        "from_easyr1": lambda reward_inputs: [{"overall": len(item["response"])} for item in reward_inputs],
    }
    for wrapper, function in unwrapped.items():
        [cause] = Rewards([function])(answers()).causes.values()
        assert f"wrap it in vl_lightning.rewards.{wrapper}," in cause
    with pytest.raises(UserError, match=r"from_swift\(Orm\)"):
        GRPO([Orm])


def test_what_is_stored_makes_the_same_rewards_and_holds_no_key():
    objective = GRPO([from_verl(compute_score, weight=3, api_key="sk-123"), from_swift(Orm, args={"bonus": 1})])
    stored = json.dumps(objective.init_args)
    assert "sk-123" not in stored and json.dumps(GRPO(**json.loads(stored)).init_args) == stored
    with pytest.raises(UserError, match="`api_key` would be stored") as refusal:
        GRPO([{"from_verl": f"{__name__}.compute_score", "api_key": "sk-123"}])
    assert "sk-123" not in str(refusal.value)
