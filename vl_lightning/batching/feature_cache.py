"""Frozen vision features on disk. Loader workers read them; the training processes write them."""

import contextlib
import logging
import os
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
from vl_lightning.files import atomic_file, digest, locked

log = logging.getLogger("vl_lightning")
_PENDING_WRITES = 64


class FeatureCache:
    """One file for each image or video. `tower_key` stands for the weights and arithmetic that made the features."""

    def __init__(self, root: Path, tower_key: str, budget_bytes: int) -> None:
        self.root, self.tower_key, self.budget_bytes = root / "features", tower_key, budget_bytes
        self._opened = time.time()
        self.is_full = False
        self._writer: ThreadPoolExecutor | None = None
        self._pending: deque[Future[None]] = deque()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_writer": None, "_pending": deque()}

    def get(self, key: str) -> Tensor | None:
        path = self._path(key)
        try:
            with safe_open(path, "pt") as file:
                features, checksum = file.get_tensor("features").clone(), (file.metadata() or {}).get("checksum")
            if checksum == _checksum(features):
                with contextlib.suppress(OSError):  # another user's cache can still be read
                    os.utime(path)  # the oldest files go first
                return features
        except FileNotFoundError:
            return None
        except (OSError, SafetensorError, RuntimeError):
            pass
        with contextlib.suppress(OSError):
            path.unlink()
        return None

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
        if self.is_full or os.path.exists(path):
            return
        try:
            if self._reserve(features.nbytes + 256):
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
        counter = self.root / "used"
        with locked(self.root / "lock"):
            text = counter.read_bytes() if counter.exists() else b""
            used = int(text) if text.isdigit() else self.budget_bytes
            if size <= self.budget_bytes < used + size:
                used = self._evict(min(int(0.9 * self.budget_bytes), self.budget_bytes - size))
            fits = used + size <= self.budget_bytes
            if fits:
                counter.write_text(str(used + size))
            else:
                counter.unlink(missing_ok=True)  # the next writer counts the files
        return fits

    def _evict(self, target: int) -> int:
        """Removes only what this run has not touched: cycling through its own files would leave it no hits."""
        files = []
        for path in self.root.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        used = sum(size for _, size, _ in files)
        for touched, size, path in sorted(files):
            if used <= target or touched >= self._opened - 0.02:  # file times tick more coarsely than the clock
                break
            path.unlink(missing_ok=True)
            used -= size
        return used

    def _path(self, key: str) -> Path:
        name = digest(__version__, self.tower_key, key)
        return self.root / name[:2] / f"{name}.safetensors"


def _checksum(features: Tensor) -> str:
    return digest(features.dtype, features.shape, xxhash.xxh3_64_hexdigest(features.view(torch.uint8).numpy().data))
