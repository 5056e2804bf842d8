"""A repository on the Hub, in which only the files that our record there lists are ever replaced or removed."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_session

from vl_lightning.errors import UserError, require
from vl_lightning.files import read_json
from vl_lightning.hub import status_of

RECORD = ".vl_lightning.uploads.json"
SILENCE_SECONDS = 600
"""The client would wait on a dead connection for ever."""
CHECK_SECONDS = 15


@dataclass
class Listing:
    """A repository at one commit."""

    commit: str
    ids: dict[str, str]
    """By name: what the Hub calls the file's content."""
    ours: dict[str, list[str]]
    """The entries of the record whose files are unchanged."""

    @property
    def foreign(self) -> list[str]:
        return [name for name in self.ids if name not in self.ours and name != RECORD]


class Repository:
    def __init__(self, name: str, private: bool) -> None:
        self.name = name
        self.private = private

    def require_answer(self) -> None:
        """Raises the client's error, and soon, if the Hub is out of reach."""
        try:
            HfApi().repo_info(self.name, timeout=CHECK_SECONDS)
        except Exception as error:
            if status_of(error) not in (401, 404):  # it may not exist yet
                raise

    def require_write_access(self) -> None:
        try:
            HfApi().auth_check(self.name, write=True)
        except Exception as error:
            if status_of(error) != 404:  # a mirror may not know the request
                raise

    def open(self) -> Listing:
        """Creates it if need be. It may have been made public since it was last opened."""
        api = HfApi()
        session = get_session()
        if session.timeout.read is None:
            session.timeout = SILENCE_SECONDS
        self.name = api.create_repo(self.name, private=self.private, exist_ok=True).repo_id
        info = api.repo_info(self.name)
        require(
            info.private or not self.private,
            f"{self.name} exists and is public, so nothing is uploaded. Make it private on the Hub, or name another "
            "repository. To publish there, set hub.private to false (--public for `export`).",
        )
        ids = self._ids(info.sha)
        recorded = self._recorded(info.sha) if RECORD in ids else {}
        ours = {name: known for name, known in recorded.items() if ids.get(name) in known}
        return Listing(str(info.sha), ids, ours)

    def commit(
        self,
        files: Mapping[str, Path],
        is_stale: Callable[[str], bool],
        may_stay: Callable[[str], bool],
        message: str,
    ) -> list[str] | None:
        """Puts the files in and our stale ones out, in one commit. None if the repository was so already.

        Returns the names at which another's file stays in place of ours, as `may_stay` allows.
        """
        listing = self.open()
        wanted = {name: _possible_ids(path) for name, path in files.items()}
        differing = [name for name in files if listing.ids.get(name) not in wanted[name]]
        taken = [name for name in differing if name in listing.foreign]
        self.refuse([name for name in taken if not may_stay(name)])
        added = [name for name in differing if name not in taken]
        removed = [name for name in listing.ours if name not in files and is_stale(name)]
        if not (added or removed):
            return None

        record = {name: known for name, known in listing.ours.items() if name not in removed}
        record |= {name: wanted[name] for name in added}
        stored = json.dumps({"vl_lightning_uploads": record}, indent=1, sort_keys=True).encode()
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name, is_folder=False) for name in removed),
            *(CommitOperationAdd(name, files[name]) for name in added),
            CommitOperationAdd(RECORD, stored),
        ]
        made = HfApi().create_commit(self.name, operations, commit_message=message, parent_commit=listing.commit)
        ids = self._ids(made.oid)
        lost = [name for name in added if ids.get(name) not in wanted[name]]
        require(not lost, f"{self.name} did not take {', '.join(lost)}. Remove them from the .gitignore there.")
        return taken

    def refuse(self, foreign: list[str]) -> None:
        require(
            not foreign,
            f"{self.name} holds {', '.join(foreign[:5])}, which no upload of ours lists in this state, and which "
            "would be replaced or mixed with the result. Delete such files there, or name another repository.",
        )

    def _ids(self, commit: str | None) -> dict[str, str]:
        entries = HfApi().list_repo_tree(self.name, recursive=True, revision=commit)
        files = [entry for entry in entries if isinstance(entry, RepoFile)]
        return {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}

    def _recorded(self, commit: str | None) -> dict[str, list[str]]:
        with TemporaryDirectory() as cache:  # in the usual cache, this file alone would pass for a snapshot
            stored = read_json(Path(HfApi().hf_hub_download(self.name, RECORD, revision=commit, cache_dir=cache)))
        match stored:
            case {"vl_lightning_uploads": dict(entries)}:
                return {name: known for name, known in entries.items() if isinstance(known, list)}
        raise UserError(f"{RECORD} in {self.name} is not a record of our uploads. Name another repository.")


def _possible_ids(path: Path) -> list[str]:
    """The Hub knows a large file by its SHA-256, and a small one by git's hash, of either kind."""
    header = b"blob %d\0" % path.stat().st_size
    hashes = [hashlib.sha256(), hashlib.sha1(header), hashlib.sha256(header)]
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            for running in hashes:
                running.update(block)
    return [running.hexdigest() for running in hashes]
