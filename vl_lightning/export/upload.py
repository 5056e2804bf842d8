"""Uploads to the Hugging Face Hub that never hold up or stop training."""

import logging
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Queue
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import EntryNotFoundError

from vl_lightning.options import Hub

log = logging.getLogger("vl_lightning")


class Uploader:
    """Pushes folders in one background thread, in the order given. Without `repo_id` it uploads nothing."""

    def __init__(self, options: Hub) -> None:
        self.options = options
        self._queue: Queue[tuple[Path, Callable[[], None]]] | None = None
        self._failed = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_queue": None}

    def push(self, folder: Path, path_in_repo: str = "") -> None:
        """Once this returns, `folder` may be replaced or removed. A failure is logged, never raised."""
        if not self.options.repo_id:
            return
        try:
            snapshot = _snapshot(folder)
        except OSError as error:
            self._fail(folder, error)
            return
        self._add(folder, partial(self._upload, snapshot, path_in_repo))

    def remove(self, folder: Path, path_in_repo: str) -> None:
        """Takes a folder that was pushed out of the repository again."""
        if self.options.repo_id:
            self._add(folder, partial(self._delete, path_in_repo))

    def _add(self, folder: Path, job: Callable[[], None]) -> None:
        if self._queue is None:
            self._queue = Queue()
            # A daemon, so that an interrupted or preempted job does not wait for its uploads.
            threading.Thread(target=self._work, args=(self._queue,), name="hub-upload", daemon=True).start()
        self._queue.put((folder, job))

    def wait(self) -> bool:
        """Blocks until every push has ended, and says whether all succeeded."""
        if self._queue is not None:
            self._queue.join()
        return not self._failed

    def _work(self, queue: "Queue[tuple[Path, Callable[[], None]]]") -> None:
        while True:
            folder, job = queue.get()
            try:
                job()
            except Exception as error:  # the client raises its HTTP library's errors beside its own
                self._fail(folder, error)
            finally:
                queue.task_done()

    def _upload(self, snapshot: "TemporaryDirectory[str]", path_in_repo: str) -> None:
        with snapshot as files:
            message = f"Upload {path_in_repo or 'the result'}"
            HfApi().upload_folder(
                repo_id=self._repository(), folder_path=files, path_in_repo=path_in_repo, commit_message=message
            )

    def _delete(self, path_in_repo: str) -> None:
        with suppress(EntryNotFoundError):  # it was saved before the pushes began
            HfApi().delete_folder(path_in_repo, self._repository(), commit_message=f"Remove {path_in_repo}")

    def _repository(self) -> str:
        return HfApi().create_repo(str(self.options.repo_id), private=self.options.private, exist_ok=True).repo_id

    def _fail(self, folder: Path, error: Exception) -> None:
        self._failed = True
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        log.warning(
            "Could not upload %s to %s (%s). Check the network and your login (hf auth login).",
            *(folder, self.options.repo_id, reason),
        )


def _snapshot(folder: Path) -> "TemporaryDirectory[str]":
    """Hard links beside the folder cost no space or time, and outlive the folder."""
    try:
        snapshot = TemporaryDirectory(prefix=".upload-", dir=folder.resolve().parent, ignore_cleanup_errors=True)
    except OSError:
        snapshot = TemporaryDirectory(prefix="vl-lightning-upload-", ignore_cleanup_errors=True)
    try:
        shutil.copytree(folder, snapshot.name, copy_function=_link_or_copy, dirs_exist_ok=True)
    except OSError:
        snapshot.cleanup()
        raise
    return snapshot


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copyfile(source, target)
