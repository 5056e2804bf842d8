import pickle
import shutil
from pathlib import Path

import pytest
from hub_stand_in import hub_stand_in
from huggingface_hub import snapshot_download

from vl_lightning.export.upload import Uploader
from vl_lightning.options import Hub

FILES = {
    "README.md": b"---\ntags: [a]\n---\nA card",
    "adapter_model.safetensors": bytes(range(256)),
    "sub/a.json": b"{}",
}


@pytest.fixture
def hub():
    with hub_stand_in() as stand_in:
        yield stand_in


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "step-000001"
    (folder / "sub").mkdir(parents=True)
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "vl_lightning"]


@pytest.mark.parametrize(("options", "private"), [(Hub("me/model"), True), (Hub("me/model", private=False), False)])
def test_a_pushed_folder_can_be_downloaded_again(hub, folder, options, private):
    uploader = pickle.loads(pickle.dumps(Uploader(options)))
    uploader.push(folder)
    assert uploader.wait()
    assert hub.private == {"me/model": private}
    downloaded = Path(snapshot_download("me/model"))
    assert {name: (downloaded / name).read_bytes() for name in FILES} == FILES


def test_push_does_not_wait_and_the_folder_may_be_rotated_away(hub, folder):
    hub.open.clear()
    uploader = Uploader(Hub("model"))
    uploader.push(folder, "checkpoints/step-000001")
    uploader.push(folder)
    shutil.rmtree(folder)
    assert not hub.repos
    hub.open.set()
    assert uploader.wait()
    assert hub.repos == {"tester/model": FILES | {f"checkpoints/step-000001/{n}": data for n, data in FILES.items()}}
    assert list(folder.parent.iterdir()) == []


@pytest.mark.parametrize("stage", ["create", "preupload", "blobs", "commit"])
def test_a_failed_upload_is_one_warning_and_later_ones_go_on(hub, folder, caplog, stage):
    hub.refuse = stage
    uploader = Uploader(Hub("me/model"))
    uploader.push(folder, "first")
    assert not uploader.wait()
    hub.refuse = None
    uploader.push(folder)
    assert not uploader.wait()
    assert hub.repos == {"me/model": FILES}
    (warning,) = warnings_in(caplog)
    assert "me/model" in warning and str(folder) in warning and "\n" not in warning
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize(("repo_id", "name"), [("me/model", "missing"), ("not/a/repo id", "step-000001")])
def test_bad_input_is_a_warning_too(hub, folder, caplog, repo_id, name):
    uploader = Uploader(Hub(repo_id))
    uploader.push(folder.with_name(name))
    assert not uploader.wait()
    assert len(warnings_in(caplog)) == 1
    assert not hub.repos and list(folder.parent.iterdir()) == [folder]


def test_nothing_is_sent_without_a_repository(hub, folder):
    uploader = Uploader(Hub())
    uploader.push(folder)
    assert uploader.wait() and not hub.requests
