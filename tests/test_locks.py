"""One run at a time, whatever the file system does about locks."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket
import time

import pytest

from vl_lightning import locks
from vl_lightning.errors import UserError
from vl_lightning.locks import exclusive, exclusive_file

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def refuse(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


FLOCKS = {"working": fcntl.flock, "absent": refuse, "granted on each machine apart": lambda *_: None}


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.05)


@pytest.fixture(params=FLOCKS)
def any_file_system(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", FLOCKS[request.param])


@pytest.fixture
def holder(tmp_path):
    """Another process, which holds `tmp_path`."""
    context = multiprocessing.get_context("fork")
    ready = context.Event()

    def hold():
        with exclusive(tmp_path):
            ready.set()
            time.sleep(60)

    process = context.Process(target=hold)
    process.start()
    assert ready.wait(30)
    yield process
    process.kill()
    process.join()


def test_a_second_run_in_this_process_is_refused_until_the_first_ends(any_file_system, tmp_path):
    with exclusive(tmp_path / "new"), pytest.raises(UserError, match="Another run is using .*new. Stop it"):
        exclusive(tmp_path / "new").__enter__()
    with exclusive(tmp_path / "new"):
        pass
    assert set(os.listdir(tmp_path / "new")) <= {".lock"}


def test_a_live_process_keeps_the_folder_and_a_killed_one_does_not(any_file_system, holder, tmp_path):
    with pytest.raises(UserError, match="Another run is using"):
        exclusive(tmp_path).__enter__()
    holder.kill()
    holder.join()
    with exclusive(tmp_path):
        assert str(os.getpid()) in (tmp_path / ".vl_lightning.lease").read_text()


@pytest.mark.slow
def test_the_lease_of_a_job_killed_on_another_machine_runs_out(holder, tmp_path, capsys):
    holder.kill()
    holder.join()
    marker = tmp_path / ".vl_lightning.lease"
    marker.write_text(marker.read_text().replace(socket.gethostname(), "another-node"))
    with exclusive(tmp_path):
        assert "another-node" not in marker.read_text()
    assert "Waiting up to" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("any_file_system", list(FLOCKS)[1:], indirect=True)
def test_a_suspended_run_that_was_replaced_ends_when_it_wakes(any_file_system, holder, tmp_path):
    os.kill(holder.pid, signal.SIGSTOP)
    with exclusive(tmp_path):
        os.kill(holder.pid, signal.SIGCONT)
        holder.join(30)
    assert holder.exitcode == 1


def test_a_file_is_held_under_any_of_its_names(tmp_path):
    (tmp_path / "link").symlink_to("answers.jsonl")
    with (
        exclusive_file(tmp_path / "answers.jsonl", "--output"),
        exclusive_file(tmp_path / "other", "--output"),
        pytest.raises(UserError, match="answers.jsonl. Stop it, or set another --output"),
    ):
        exclusive_file(tmp_path / "link", "--output").__enter__()
    assert os.listdir(tmp_path) == ["link"]


def test_a_users_file_with_the_locks_name_keeps_its_content(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    with exclusive(tmp_path):
        pass
    assert (tmp_path / ".lock").read_text() == "mine"


def test_only_the_locks_own_errors_are_reworded(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write to .*file/run"):
        exclusive(tmp_path / "file/run").__enter__()
    with pytest.raises(FileNotFoundError), exclusive(tmp_path):
        (tmp_path / "missing").read_text()
