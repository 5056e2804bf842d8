"""Frozen vision features on disk. Loader workers read them; the training processes write them."""

import contextlib
import logging
import os
import re
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vl_lightning import __version__
from vl_lightning.files import atomic_file, digest, locked, set_aside

log = logging.getLogger("vl_lightning")
_PENDING_WRITES = 64
_OUR_NAME = re.compile(r"(?P<folder>[0-9a-f]{2})/(?P=folder)[0-9a-f]{30}\.safetensors")
_COUNTER_TEXT = b"vl_lightning bytes in use: "


class FeatureCache:
    """One file for each image or video. `tower_key` stands for the weights and arithmetic that made the features."""

    def __init__(self, root: Path, tower_key: str, budget_bytes: int, only_reads: bool = False) -> None:
        self.root = root / "features"
        self.tower_key = tower_key
        self.budget_bytes = budget_bytes
        self._opened = time.time()
        self.is_full = only_reads
        self._writer: ThreadPoolExecutor | None = None
        self._pending: deque[Future[None]] = deque()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_writer": None, "_pending": deque()}

    def get(self, key: str) -> Tensor | None:
        path = self._path(key)
        features = _as_written(path)
        if features is not None:
            with contextlib.suppress(OSError):  # another user's cache can still be read
                os.utime(path)  # the oldest files go first
        return features

    def put(self, key: str, features: Tensor) -> None:
        """Writes in the background."""
        if self.is_full:
            return
        self._writer = self._writer or ThreadPoolExecutor(1)
        while len(self._pending) >= _PENDING_WRITES:
            self._pending.popleft().result()
        self._pending.append(self._writer.submit(self._write, self._path(key), features.contiguous()))

    def flush(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def _write(self, path: Path, features: Tensor) -> None:
        is_taken = os.path.lexists(path)
        if self.is_full or is_taken and _as_written(path) is not None:
            return
        try:
            if self._reserve(features.nbytes + 256):
                if is_taken:
                    with contextlib.suppress(FileNotFoundError):  # another rank was first
                        set_aside(path)
                with atomic_file(path) as draft:
                    save_file({"features": features}, draft, {"checksum": _checksum(features)})
                return
            reason = "it has reached data.feature_cache_gb"
        except (OSError, SafetensorError) as error:
            reason = str(error)
        self.is_full = True
        log.warning(f"The vision feature cache in {self.root} takes no more ({reason}); other media are computed.")

    def _reserve(self, size: int) -> bool:
        """Counts `size` against the budget that all processes share, before the file is written."""
        self.root.mkdir(parents=True, exist_ok=True)
        counter = self.root / ".vl_lightning.used"
        with locked(self.root / ".vl_lightning.lock"):
            text = counter.read_bytes() if counter.exists() else b""
            counted = re.fullmatch(_COUNTER_TEXT + rb"(\d+)", text)
            if text and not counted:
                set_aside(counter)
            used = int(counted[1]) if counted else self.budget_bytes
            if size <= self.budget_bytes < used + size:
                used = self._evict(min(int(0.9 * self.budget_bytes), self.budget_bytes - size))
            fits = used + size <= self.budget_bytes
            if fits:
                counter.write_bytes(_COUNTER_TEXT + str(used + size).encode())
            else:
                counter.unlink(missing_ok=True)  # the next writer counts the files
        return fits

    def _evict(self, target: int) -> int:
        """Removes only what this run has not touched: cycling through its own files would leave it no hits."""
        files = []
        for path in self.root.glob("??/*.safetensors"):
            if not _OUR_NAME.fullmatch(f"{path.parent.name}/{path.name}"):
                continue
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        used = sum(size for _, size, _ in files)
        for touched, size, path in sorted(files):
            if used <= target or touched >= self._opened - 0.02:  # file times tick more coarsely than the clock
                break
            if _as_written(path) is not None:
                path.unlink(missing_ok=True)
            used -= size  # a file of the user's stays, and does not count
        return used

    def _path(self, key: str) -> Path:
        name = digest(__version__, self.tower_key, key)
        return self.root / name[:2] / f"{name}.safetensors"


def _as_written(path: Path) -> Tensor | None:
    """The features of a file that we wrote and that is unchanged. Each file's checksum is our record of it."""
    try:
        with safe_open(path, "pt") as file:
            features = file.get_tensor("features").clone()
            checksum = (file.metadata() or {}).get("checksum")
        return features if checksum == _checksum(features) else None
    except (OSError, SafetensorError, RuntimeError):
        return None


def _checksum(features: Tensor) -> str:
    return digest(features.dtype, features.shape, xxhash.xxh3_64_hexdigest(features.view(torch.uint8).numpy().data))
