"""Uploads to the Hugging Face Hub: checkpoints in the background, and the result or an error at the end."""

import logging
import threading
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from queue import Queue
from typing import Any

from vl_lightning.console import say
from vl_lightning.errors import UserError
from vl_lightning.export.public_copy import MODEL_FILE, PAPERS, write_public_copy
from vl_lightning.export.public_facts import require_public_arguments
from vl_lightning.export.repository import Repository
from vl_lightning.files import clear_workspaces, workspace
from vl_lightning.hub import FIRST_STAGE, explain, is_busy, is_unreachable, patiently, status_of
from vl_lightning.options import Hub

log = logging.getLogger("vl_lightning")

_CHECKPOINTS = "checkpoints/"
_WORKSPACE = "upload"
_RETRIES_BEFORE_TRAINING = 2
_OVERTAKEN = 412  # another commit came first


class Uploader:
    """For rank 0. Without `repo_id` it does nothing."""

    def __init__(self, options: Hub) -> None:
        self.options = options
        self._repository = Repository(options.repo_id or "", options.private)
        self._is_checked = False
        self._waiting: Queue[Path] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_waiting": None}

    def check(self, heads: Mapping[str, Any] | None = None) -> None:
        """Raises now what would refuse the upload later. `heads` are in their stored form."""
        if not self.options.repo_id:
            return
        require_public_arguments(heads or {})
        if self._is_checked:
            return
        try:
            patiently(self._check_repository, is_busy, _RETRIES_BEFORE_TRAINING)
        except UserError:
            raise
        except Exception as error:  # the client raises its HTTP library's errors beside its own
            if not _may_pass(error):
                raise UserError(self._failure("Cannot upload", error)) from error
            log.warning("%s It is checked again before each upload.", self._failure("Cannot check the access", error))
        self._is_checked = True

    def push_checkpoint(self, folder: Path) -> None:
        """Returns at once. A failure is a warning, as `finish` makes it up."""
        if not self.options.checkpoints:
            return
        if self._waiting is None:
            self._waiting = Queue()
            # A daemon, so that an interrupted or preempted job does not wait for its uploads.
            threading.Thread(target=self._work, args=(self._waiting,), name="hub-upload", daemon=True).start()
        self._waiting.put(folder)

    def finish(self, result: Path, checkpoints: Iterable[Path] = ()) -> None:
        """Uploads whatever the repository lacks of these, or raises UserError."""
        if not self.options.repo_id:
            return
        if self._waiting is not None:
            self._waiting.join()
        try:
            notes = self._push(result, "")
            name = self._repository.name
            say(f"{name} has this result already." if notes is None else "\n".join([f"Pushed it to {name}.", *notes]))
            for folder in checkpoints if self.options.checkpoints else ():
                self._push(folder, f"{_CHECKPOINTS}{folder.name}/")
        except UserError:
            raise
        except Exception as error:
            remedy = f"{result} is whole, and the same command makes the upload up."
            raise UserError(f"{self._failure('The upload failed', error)} {remedy}") from error

    def _check_repository(self) -> None:
        repository = self._repository
        repository.require_answer()
        foreign = repository.open().foreign
        repository.require_write_access()
        in_the_way = [name for name in foreign if _is_of_a_model(name)]
        if self.options.checkpoints:
            in_the_way += [name for name in foreign if name.startswith(f"{_CHECKPOINTS}step-")]
        repository.refuse(in_the_way)

    def _work(self, waiting: "Queue[Path]") -> None:
        while True:
            folder = waiting.get()
            try:
                self._push(folder, f"{_CHECKPOINTS}{folder.name}/")
            except Exception as error:
                if folder.is_dir():  # otherwise a later one has taken its place
                    log.warning("%s", self._failure(f"Could not upload {folder}", error))
            finally:
                waiting.task_done()

    def _push(self, folder: Path, prefix: str) -> list[str] | None:
        """Returns notes for the user, or None if the repository had it all."""
        clear_workspaces(folder.parent, f"{_WORKSPACE}-{folder.name}")
        with workspace(folder.with_name(f"{_WORKSPACE}-{folder.name}")) as scratch:
            copy = scratch / "public"
            notes = write_public_copy(folder, copy)
            files = {prefix + path.relative_to(copy).as_posix(): path for path in copy.rglob("*") if path.is_file()}
            is_stale = partial(_is_replaced_checkpoint, folder) if prefix else _is_of_the_result
            message = f"Upload {prefix.rstrip('/') or 'the result'}"
            kept = patiently(partial(self._repository.commit, files, is_stale, _is_paper, message), _may_pass)
        if kept is None:
            return None
        return notes + [f"The repository's own {name} stays as it is." for name in kept]

    def _failure(self, what: str, error: Exception) -> str:
        name = self._repository.name
        return f"{what} ({name}). {explain(error, name)}"


def _may_pass(error: BaseException) -> bool:
    return is_busy(error) or is_unreachable(error) or status_of(error) == _OVERTAKEN


def _is_of_a_model(name: str) -> bool:
    return bool(MODEL_FILE.fullmatch(name.removeprefix(f"{FIRST_STAGE}/")))


def _is_paper(name: str) -> bool:
    return bool(PAPERS.fullmatch(name.rpartition("/")[2]))


def _is_of_the_result(name: str) -> bool:
    return not name.startswith(_CHECKPOINTS)


def _is_replaced_checkpoint(pushed: Path, name: str) -> bool:
    """A later one may be all that is left of a run whose disk was lost, so it stays."""
    if _is_of_the_result(name):
        return False
    other = name.split("/")[1]
    is_earlier = (len(other), other) < (len(pushed.name), pushed.name)
    return other == pushed.name or is_earlier and not pushed.with_name(other).is_dir()
