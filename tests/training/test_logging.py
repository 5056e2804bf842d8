"""What a run logs, and that a resume leaves it whole."""

import json
import signal
import time

import psutil
import pytest
import torch
from chats import chat, stock_inputs, stock_loss, stock_model, write_rows
from commands import run_cli
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from runs import fit, history, trainer
from short_runs import during_step, fit_arguments, signal_in_step
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoProcessor

from vl_lightning import UserError, cli
from vl_lightning.batching.loader import BatchMaker
from vl_lightning.run_folder import RunFolder
from vl_lightning.training.history import History

OFFLINE_WANDB = {"class_path": "lightning.pytorch.loggers.WandbLogger", "init_args": {"offline": True}}
VALIDATED = {"data.val": "synthetic", "trainer.val_check_interval": 1, "checkpoint.every_n_steps": 3}


def test_the_logged_values_are_right(models, mixed, tmp_path, monkeypatch):
    class Clock(Callback):
        def on_train_start(self, trainer, module):
            self.started = time.perf_counter()

        def on_train_end(self, trainer, module):
            self.seconds = time.perf_counter() - self.started

    base, rows, clock, load = models(), mixed[1], Clock(), BatchMaker.__getitem__
    sources = [write_rows(tmp_path / f"{name}.jsonl", own) for name, own in [("a", rows[:3]), ("b", rows[3:])]]
    model = {"lora": {"parts": ["language", "vision"]}, "optimizer": {"name": "sgd", "lr": 0.5, "vision_lr": 0.1}}
    fit(base, sources, tmp_path / "one", model)
    monkeypatch.setattr(BatchMaker, "__getitem__", lambda *args: time.sleep(0.1) or load(*args))
    options = {"accumulate_grad_batches": 2, "callbacks": [clock], "enable_checkpointing": False}
    fit(base, sources, tmp_path / "two", model, max_steps=2, **options)
    lines = history(tmp_path / "two")
    line, stock = lines[1], stock_model(base, tmp_path / "one/adapter", trainable=True)
    stock_loss(stock, base, rows).backward()
    norm = torch.nn.utils.get_total_norm([item.grad for item in stock.parameters() if item.grad is not None])
    assert line["train/grad_norm"] == pytest.approx(float(norm), rel=1e-4)
    for name, own in [("loss", rows), ("source/a/loss", rows[:3]), ("source/b/loss", rows[3:])]:
        assert line[f"train/{name}"] == pytest.approx(stock_loss(stock, base, own).item(), rel=1e-5)
    assert (line["step"], line["epoch"], line["lr/lora"], line["lr/vision"]) == (2, 1, 0.5, 0.1)
    processor = AutoProcessor.from_pretrained(base)
    tokens = sum(stock_inputs(processor, row)[1].numel() for row in rows)
    seconds = [tokens / line["train/tokens_per_s"] for line in lines]
    assert 0.6 * clock.seconds < sum(seconds) <= clock.seconds
    assert all(0.2 <= line["train/data_wait"] < own for line, own in zip(lines, seconds, strict=True))
    assert 0.5 < line["train/peak_memory_gb"] / (psutil.Process().memory_info().rss / 1e9) < 10


def test_progress_shows_each_steps_own_loss(models, tmp_path):
    out = run_cli(*fit_arguments(models(), tmp_path, {"trainer.max_steps": 2})).out
    for step, line in enumerate(history(tmp_path), 1):
        assert out.count(f"step {step}/2  loss {line['train/loss']:.4f}") == 1


def wandb_environment(folder):
    return {f"WANDB_{name}_DIR": folder for name in ("CONFIG", "CACHE", "DATA")} | {"WANDB_ERROR_REPORTING": "false"}


def wandb_lines(folder):
    for record in wandb_records(folder):
        if items := record.history.item:
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def wandb_records(folder):
    """Of an offline run's parts, in order."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, place, piece = path.read_bytes(), 7, b""
        while place + 7 <= len(data):  # LevelDB's log: blocks of 32 KiB; a record has a checksum, a size and a kind
            if -place % 32768 in range(1, 7):
                place += -place % 32768
                continue
            size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
            piece, place = piece + data[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):
                yield Record.FromString(piece)
                piece = b""


@pytest.mark.slow
def test_csv_and_tensorboard_are_whole_after_kills(models, tmp_path):
    arguments = fit_arguments(models(), tmp_path, VALIDATED)
    for step in (4, 6):  # straight after a save, and with two steps that no checkpoint holds
        assert run_cli(*arguments, prepare=signal_in_step(step, signal.SIGKILL)).code == -signal.SIGKILL
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("6,1,5.")
    assert run_cli(*arguments).code == 0
    lines, events = history(tmp_path), EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("train/loss", "val/loss", "lr/lora"):
        assert [event.step for event in events.Scalars(name)] == [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
        assert [event.value for event in events.Scalars(name)] == pytest.approx([line[name] for line in lines])


@pytest.mark.slow
def test_wandb_gets_each_step_once_in_one_run(models, tmp_path):
    wandb = pytest.importorskip("wandb")

    def crash_in(step):
        """An error lets W&B close its file, as it does when a real process exits."""

        def prepare():
            during_step(step, lambda module: 1 / 0)()
            plain = cli._plain_message
            cli._plain_message = lambda error: wandb.finish() or plain(error)

        return prepare

    arguments = fit_arguments(
        models(), tmp_path / "run", VALIDATED | {"trainer.logger": OFFLINE_WANDB, "trainer.max_steps": 9}
    )
    env = wandb_environment(tmp_path)
    for step in (6, 5, 8):  # the second attempt does not get as far as the first
        assert "ZeroDivisionError" in run_cli(*arguments, env=env, prepare=crash_in(step)).err
    assert len({path.name for path in tmp_path.glob("run/wandb/offline-run-*/*.wandb")}) == 1
    for name in ("train/loss", "val/loss"):
        sent = [(line["trainer/global_step"], line[name]) for line in wandb_lines(tmp_path / "run") if name in line]
        assert sent == [(line["step"], line[name]) for line in history(tmp_path / "run")] and len(sent) == 7


@pytest.mark.slow
def test_test_logs_to_the_trainings_wandb_run_and_no_row_goes_along(models, tmp_path):
    wandb = pytest.importorskip("wandb")

    def finish_at_the_end():
        """A forked command runs no exit handlers."""
        run = cli.training.run
        cli.training.run = lambda *arguments: run(*arguments) or wandb.finish()

    rows = write_rows(tmp_path / "rows.jsonl", [chat("Private question?", "Yes")])
    settings = {"data.test": rows, "model.metrics": ["exact_match"], "model.generation.max_new_tokens": 2}
    settings |= {"trainer.logger": OFFLINE_WANDB, "trainer.max_steps": 1}
    for command in ("fit", "test"):
        arguments = fit_arguments(models(), tmp_path / "run", settings, command)
        result = run_cli(*arguments, env=wandb_environment(tmp_path), prepare=finish_at_the_end)
        assert result.code == 0, result.err
    assert len({path.name for path in tmp_path.glob("run/wandb/offline-run-*/*.wandb")}) == 1
    assert {"train/loss", "test/exact_match"} < {name for line in wandb_lines(tmp_path / "run") for name in line}
    sent = "".join(map(str, wandb_records(tmp_path / "run")))
    assert "Private question" in result.out and "Private question" not in sent


@pytest.mark.parametrize("log_model", [True, "all"])
def test_wandbs_log_model_is_refused(log_model, models, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with pytest.raises(UserError, match="log_model .* cannot upload a result"):
        fit(models(), "synthetic", tmp_path, logger=WandbLogger(save_dir=tmp_path, log_model=log_model))


def test_a_validation_that_the_kill_cut_off_is_still_sent(tmp_path):
    def attempt(resumed_at, *entries):
        logger = CSVLogger(tmp_path)
        log = History(trainer(tmp_path, logger=logger), RunFolder(tmp_path))
        log.rewind(resumed_at)
        for step, name in entries:
            log.log(step, {name: step}, to_loggers=True)
        return logger.experiment.metrics

    attempt(0, (1, "train"), (2, "train"))
    assert attempt(1, (2, "train"), (2, "val"), (3, "train")) == [{"val": 2, "step": 2}, {"train": 3, "step": 3}]
    assert attempt(0, (1, "train")) == [{"train": 1, "step": 1}]


def test_scoring_a_live_run_does_not_garble_its_history(tmp_path):
    live = History(trainer(tmp_path), RunFolder(tmp_path))
    live.log(1, {"a": 1}, False)
    History(trainer(tmp_path), RunFolder(tmp_path)).log(1, {"test": 5}, False)
    live.log(1, {"a": 2}, False)
    live.log(2, {"a": 3}, False)
    assert history(tmp_path) == [{"step": 1, "a": 2, "test": 5}, {"step": 2, "a": 3}]
