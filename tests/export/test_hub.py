"""What an upload may touch in a repository, and that it arrives or fails aloud."""

import pickle
import shutil
import signal

import pytest
from commands import run_cli
from hub_stand_in import hub_stand_in
from huggingface_hub import snapshot_download
from short_runs import fit_arguments, outcome, saved_steps, signal_in_step

from vl_lightning import UserError
from vl_lightning.export.folder import export
from vl_lightning.export.repository import RECORD
from vl_lightning.export.upload import Uploader
from vl_lightning.options import Hub

REPO = "me/model"


@pytest.fixture
def hub():
    with hub_stand_in() as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("trained") / "run"
    assert run_cli(*fit_arguments(models(), root)).code == 0
    return root


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def push(folder, **options):
    uploader = pickle.loads(pickle.dumps(Uploader(Hub(REPO, **options))))
    uploader.check()
    uploader.finish(folder)


def existing(hub, files, private=True):
    hub.repos[REPO] = dict(files)
    hub.private[REPO] = private


def steps_in(hub):
    return [int(name.split("/")[1][5:]) for name in sorted(hub.repos[REPO]) if name.endswith("/state.json")]


@pytest.mark.parametrize("private", [True, False])
def test_a_new_repository_is_as_private_as_asked_and_a_second_push_changes_nothing(hub, run, private, capsys):
    before = sorted(run.rglob("*"))
    push(run / "adapter", private=private)
    push(run / "adapter", private=private)
    assert hub.private == {REPO: private} and len(hub.commits) == 1
    assert "has this result already" in capsys.readouterr().out and sorted(run.rglob("*")) == before


def test_a_public_repository_is_refused_before_training(hub, models, tmp_path):
    existing(hub, {}, private=False)
    code, _, err = run_cli(*fit_arguments(models(), tmp_path, {"hub.repo_id": REPO}))
    assert code == 1 and "exists and is public" in err and not saved_steps(tmp_path) and not hub.commits


def test_a_repository_that_turns_public_gets_nothing_more(hub, run):
    uploader = Uploader(Hub(REPO))
    uploader.check()
    hub.private[REPO] = False
    with pytest.raises(UserError, match="exists and is public"):
        uploader.finish(run / "adapter")
    assert not hub.commits


@pytest.mark.parametrize(("refused", "name"), [("create", REPO), ("auth-check", REPO), (None, "not/a/repo id")])
def test_a_repository_that_cannot_be_written_is_refused_by_the_check(hub, refused, name):
    hub.refuse = refused
    with pytest.raises(UserError, match="Cannot upload"):
        Uploader(Hub(name)).check()


def test_the_users_files_stay_at_home_and_a_changed_model_is_refused(hub, run):
    adapter = run / "adapter"
    (adapter / "notes.json").write_text("{}")
    (adapter / "model-scans.safetensors").symlink_to(run / "metrics.csv")
    (adapter / "README.md").write_text("My notes")
    push(adapter)
    assert not {"notes.json", "model-scans.safetensors", "README.md"} & hub.repos[REPO].keys()
    (adapter / "chat_template.jinja").write_text("Mine")
    with pytest.raises(UserError, match="chat_template.jinja in it is not as we wrote it"):
        push(adapter)
    assert len(hub.commits) == 1


def test_a_merged_model_replaces_an_adapter_and_the_repositorys_own_files_stay(hub, run, tmp_path):
    theirs = {"README.md": b"Ours is better", "paper.pdf": b"%PDF", "demo/config.json": b"{}"}
    existing(hub, theirs)
    push(run / "adapter")
    export(run, tmp_path / "merged", merge=True)
    push(tmp_path / "merged")
    files = hub.repos[REPO]
    assert theirs.items() < files.items() and "model.safetensors" in files
    assert not [name for name in files if name.startswith("adapter_")]
    push(run / "adapter")
    assert "model.safetensors" not in files and "config.json" not in files and theirs.items() < files.items()


def test_files_that_were_edited_in_the_repository_are_no_longer_ours(hub, run, tmp_path):
    push(run / "adapter")
    hub.repos[REPO]["README.md"] += b"And a line of mine."
    export(run / "checkpoints/step-000004", tmp_path / "earlier")
    push(tmp_path / "earlier")
    assert hub.repos[REPO]["README.md"].endswith(b"of mine.") and len(hub.commits) == 2
    hub.repos[REPO]["adapter_model.safetensors"] = b"other weights"
    for step in (Uploader(Hub(REPO)).check, lambda: Uploader(Hub(REPO)).finish(run / "adapter")):
        with pytest.raises(UserError, match="holds adapter_model.safetensors, which no upload of ours lists"):
            step()
    assert len(hub.commits) == 2


@pytest.mark.parametrize(
    ("request_", "status"), [("create", 503), ("tree", 502), ("commit", 429), ("commit", 503), ("commit", 412)]
)
def test_a_passing_fault_is_retried(hub, run, request_, status):
    hub.faults = [(request_, status, {})] * 2
    Uploader(Hub(REPO)).finish(run / "adapter")
    assert not hub.faults and RECORD in hub.repos[REPO]


def test_a_hub_that_is_down_does_not_keep_a_run_from_starting(hub, caplog):
    hub.faults = [(".", 503, {})] * 3
    Uploader(Hub(REPO)).check()
    assert "busy or down" in caplog.text and not hub.repos


def test_nothing_is_sent_without_a_repository(hub, run):
    uploader = Uploader(Hub())
    uploader.check()
    uploader.push_checkpoint(run / "checkpoints/step-000002")
    uploader.finish(run / "adapter")
    assert not hub.requests


def test_a_checkpoint_leaves_the_repository_only_with_the_arrival_of_a_later_one(hub, run):
    first, second, third = sorted(run.glob("checkpoints/step-*"))
    uploader = Uploader(Hub(REPO, checkpoints=True))
    uploader.finish(run / "adapter", [first, third])
    shutil.rmtree(first)
    shutil.rmtree(third)
    hub.refuse = "commit"
    with pytest.raises(UserError, match="The upload failed"):
        uploader.finish(run / "adapter", [second])
    assert steps_in(hub) == [2, 6]
    hub.refuse = None
    uploader.finish(run / "adapter", [second])
    assert steps_in(hub) == [4, 6]


@pytest.mark.slow
def test_a_failed_upload_fails_the_command_and_the_same_command_makes_it_up(hub, models, tmp_path):
    settings = {"hub.repo_id": REPO, "hub.checkpoints": True, "checkpoint.keep": 2}
    arguments = fit_arguments(models(), tmp_path, settings)
    hub.refuse = "commit"
    code, _, err = run_cli(*arguments)
    assert code == 1 and "error: The upload failed" in err and "Could not upload" in err
    assert saved_steps(tmp_path) == [4, 6]
    hub.refuse = None
    code, out, _ = run_cli(*arguments)
    assert code == 0 and f"Pushed it to {REPO}" in out and "step 6/6" not in out and steps_in(hub) == [4, 6]
    assert hub.repos[REPO]["adapter_model.safetensors"] == outcome(tmp_path)[1]


@pytest.mark.slow
def test_a_failed_push_of_an_export_is_made_up_too(hub, run, tmp_path):
    arguments = ["export", run, tmp_path / "out", "--push", REPO]
    hub.refuse = "commit"
    assert run_cli(*arguments).code == 1
    hub.refuse = None
    assert run_cli(*arguments).code == 0 and "adapter_config.json" in hub.repos[REPO]


@pytest.mark.slow
def test_a_signal_does_not_wait_for_an_upload_and_another_machine_resumes_from_the_hub(hub, models, trained, tmp_path):
    settings = {"hub.repo_id": REPO, "hub.checkpoints": True, "checkpoint.every_n_steps": None}
    arguments = fit_arguments(models(), tmp_path / "here", settings)
    hub.held = "commit"
    assert run_cli(*arguments, prepare=signal_in_step(3, signal.SIGTERM)).code == 128 + signal.SIGTERM
    assert not hub.commits
    hub.held = None
    assert run_cli(*arguments).code == 0 and steps_in(hub) == [3, 6]
    assert not list(tmp_path.glob("here/**/*.draft"))

    snapshot_download(REPO, allow_patterns="checkpoints/step-000003/*", local_dir=tmp_path / "there")
    code, out, err = run_cli(*fit_arguments(models(), tmp_path / "there"))
    assert code == 0 and "after step 3" in out, err
    assert outcome(tmp_path / "there")[1] == outcome(trained)[1]
