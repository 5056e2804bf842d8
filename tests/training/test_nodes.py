"""Two nodes on one machine: they agree or are refused, and a cut link ends a job that then resumes."""

import contextlib
import signal

import pytest
from chats import chat, write_rows
from commands import Command, free_port, run_ranks
from short_runs import fit_arguments, outcome, saved_steps, signal_in_step

from vl_lightning.errors import UserError
from vl_lightning.strategies.link import TIMEOUT_VARIABLE, link_timeout
from vl_lightning.training import ranks

TWO_NODES = {"trainer.num_nodes": 2, "trainer.devices": 1}


@contextlib.contextmanager
def nodes(first, second, env=(), **options):
    """Two launchers, each with its own arguments."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} | dict(env)
    with (
        Command(*first, env=meeting | {"NODE_RANK": 0}, **options) as leader,
        Command(*second, env=meeting | {"NODE_RANK": 1}, **options) as follower,
    ):
        yield leader, follower


@pytest.mark.slow
def test_nodes_that_differ_are_refused_by_rank_and_key(models, tmp_path):
    rows = [chat(f"{n}?", f"{n}") for n in range(4)]
    for node in "ab":
        (tmp_path / node).mkdir()
    train = [write_rows(tmp_path / f"{node}/train.jsonl", rows) for node in "ab"]
    val = [write_rows(tmp_path / "a/val.jsonl", rows[:2]), write_rows(tmp_path / "b/val.jsonl", rows[2:])]
    first = TWO_NODES | {"data.train": train[0], "data.val": val[0]}
    second = TWO_NODES | {"data.train": train[1], "data.val": val[1], "data.cache_dir": tmp_path / "b/cache"}
    second |= {"seed_everything": 1, "model.optimizer.lr": 0.5, "checkpoint.every_n_steps": 3, "trainer.max_steps": 7}
    arguments = [fit_arguments(models(), tmp_path / "run", settings) for settings in (first, second)]
    with nodes(*arguments) as commands:
        results = [command.wait() for command in commands]
    for code, _, err in results:
        assert code == 1 and sorted(line.strip() for line in err.splitlines() if "rank 1: " in line) == [
            "rank 1: checkpoint.every_n_steps is 3, and on rank 0 it is 2",
            "rank 1: data.val (its rows) differs from rank 0's",
            "rank 1: model.optimizer.lr is 0.5, and on rank 0 it is 0.01",
            "rank 1: seed_everything is 1, and on rank 0 it is 42",
            "rank 1: trainer.max_steps is 7, and on rank 0 it is 6",
        ]
    assert not saved_steps(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "test"])
def test_run_folders_that_nodes_do_not_share_are_refused(command, models, tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "_SECONDS_TO_SHOW", 0)
    settings = TWO_NODES | {"trainer.strategy": "fsdp", "data.test": "synthetic"}
    with nodes(*(fit_arguments(models(), tmp_path / node, settings, command) for node in "ab")) as commands:
        results = [command.wait() for command in commands]
    assert all(code == 1 and "The run folder of rank 1 is not rank 0's" in err for code, _, err in results)
    assert not list(tmp_path.glob("*/*shared*"))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_3"])
def test_a_silent_node_ends_the_job_which_resumes_bit_for_bit(strategy, models, tmp_path):
    if strategy != "ddp":
        pytest.importorskip("deepspeed")
    settings = {"trainer.strategy": strategy, "trainer.max_steps": 4}
    unbroken = run_ranks(*fit_arguments(models(), tmp_path / "unbroken", settings), devices=1, nodes=2)
    assert [rank.code for rank in unbroken] == [0, 0]

    arguments = fit_arguments(models(), tmp_path / "cut", TWO_NODES | settings)
    freeze = signal_in_step(4, signal.SIGSTOP, ranks=(1,))  # as a cut link does, it leaves the connections open
    with nodes(arguments, arguments, {TIMEOUT_VARIABLE: 4}, prepare=freeze) as (leader, _):
        code, _, err = leader.wait(120)
    assert code == 1 and "Rank 0 has not heard from rank 1 for 4 s" in err and saved_steps(tmp_path / "cut") == [2]

    with nodes(arguments, arguments) as commands:
        resumed = [command.wait() for command in commands]
    assert [rank.code for rank in resumed] == [0, 0] and "after step 2" in resumed[0].out
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize("text", ["5m", "0", "nan", "inf"])
def test_the_timeout_must_be_seconds(text, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, text)
    with pytest.raises(UserError, match="a number of seconds above 0"):
        link_timeout()


def test_objects_and_secrets_do_not_show_in_the_comparison(monkeypatch):
    def compare(other):
        monkeypatch.setattr(ranks, "from_every_rank", lambda value: [value, other if isinstance(value, dict) else ""])
        ranks.require_agreement({"reward": {"api_key": "first", "client": object(), "name": str(object())}})

    same = {"reward.api_key": "first", "reward.client": "object", "reward.name": "<object object>"}
    compare(same)
    with pytest.raises(UserError, match="rank 1: reward.api_key differs") as refusal:
        compare(same | {"reward.api_key": "second"})
    assert "second" not in str(refusal.value)
