"""What the machine or a wrong number does to a run ends in training or in a plain message."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from chats import chat, write_rows
from commands import run_cli, run_ranks
from media_files import write_image
from runs import history, trainer
from short_runs import during_step, fit_arguments

from vl_lightning import VLDataModule, VLModule
from vl_lightning.files import atomic_file, atomic_folder

pytestmark = pytest.mark.slow


def test_large_images_train_with_a_containers_shared_memory(models, tmp_path):
    small_shm = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small_shm, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    image = str(write_image(tmp_path / "a.png", 1024, 1024))  # 6 MB as patches
    settings = {
        "data.train": write_rows(tmp_path / "rows.jsonl", [chat("Q", "A", image=image)]),
        "trainer.max_steps": 2,
    }
    settings |= {"data.num_workers": 1, "data.max_pixels": 1 << 20, "data.feature_cache": False}
    command = [*small_shm, sys.executable, "-m", "vl_lightning", *fit_arguments(models(), tmp_path / "run", settings)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr, len(history(tmp_path / "run"))) == (0, "", 2)


def test_without_flock_a_killed_jobs_lock_files_stop_nothing(models, mixed, tmp_path):
    def no_flock():
        def refuse(*_):
            raise OSError(errno.ENOSYS, "Function not implemented")

        fcntl.flock = refuse

    settings = {"data.train": mixed[0], "data.cache_dir": tmp_path / "cache", "data.feature_cache": True}
    assert run_cli(*fit_arguments(models(), tmp_path / "first", settings | {"trainer.max_steps": 1})).code == 0
    locks = [*tmp_path.glob("cache/index/*.lock"), tmp_path / "cache/features/lock"]
    for path in tmp_path.glob("cache/index/*.jsonl"):
        path.unlink()
    for path in tmp_path.glob("cache/features/*/"):
        shutil.rmtree(path)
    for path in locks:
        path.write_text("1\nanother-node\n")
    result = run_cli(*fit_arguments(models(), tmp_path / "second", settings), prepare=no_flock, timeout=60)
    assert len(locks) == 2 and result.code == 0
    assert list(tmp_path.glob("cache/index/*.table")) and list(tmp_path.glob("cache/features/*/*"))


def test_of_two_makers_of_a_folder_the_first_wins(tmp_path):
    with atomic_folder(tmp_path / "made", contested=True) as slow:
        (slow / "name").write_text("slow")
        with atomic_folder(tmp_path / "made", contested=True) as quick:
            (quick / "name").write_text("quick")
    assert os.listdir(tmp_path) == ["made"] and (tmp_path / "made/name").read_text() == "quick"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("trainer.accumulate_grad_batches", 0),
        ("trainer.val_check_interval", 0),
        ("trainer.check_val_every_n_epoch", 0),
        ("seed_everything", -1),
    ],
)
def test_an_impossible_number_is_named(key, value, models, tmp_path):
    code, _, err = run_cli(*fit_arguments(models(), tmp_path, {key: value}))
    assert code == 1 and err.startswith(f"error: {key} is {value}; it must be")


@pytest.mark.parametrize("key", ["trainer.max_steps", "trainer.max_epochs", "trainer.limit_train_batches"])
def test_a_run_of_no_steps_says_so(key, models, tmp_path):
    code, out, err = run_cli(*fit_arguments(models(), tmp_path, {key: 0}))
    assert (code, err) == (0, "") and "Nothing will be trained" in out


def test_a_killed_rank_is_reported(models, tmp_path):
    die = during_step(2, lambda module: module.global_rank and os.kill(os.getpid(), signal.SIGKILL))
    survivor, _ = run_ranks(*fit_arguments(models(), tmp_path / "outside"), prepare=die)
    assert survivor.code == 1 and survivor.err.startswith("error: Another rank has ended")

    def kill_the_other_rank(module):
        module.trainer.strategy.launcher.procs[0].kill()
        time.sleep(60)  # as in a collective on a GPU, until Lightning's launcher notices

    arguments = fit_arguments(models(), tmp_path / "launched", {"trainer.devices": 2})
    assert "terminated with code -9" in run_cli(*arguments, prepare=during_step(2, kill_the_other_rank)).err


def test_a_full_disk_is_named_with_the_file(tmp_path):
    for writing in (atomic_file, atomic_folder):
        with pytest.raises(OSError, match="No space left on device: .*wanted"), writing(tmp_path / "wanted"):
            os.write(os.open("/dev/full", os.O_WRONLY), b"x")


def test_a_reused_trainer_takes_changed_settings(models, mixed, tmp_path):
    reused = trainer(tmp_path, max_epochs=1, limit_train_batches=1)
    module, data = VLModule(models()), VLDataModule(mixed[0], global_batch_size=2, max_pack_tokens=64, num_workers=0)
    reused.fit(module, data)
    assert (reused.global_step, reused.accumulate_grad_batches, reused.limit_train_batches) == (1, 1, 1)
    reused.accumulate_grad_batches, reused.fit_loop.max_epochs = 5, 2
    reused.fit(module, data)
    assert (reused.global_step, data.train_sampler.accumulation) == (2, 5)
