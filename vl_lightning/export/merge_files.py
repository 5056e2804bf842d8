"""Safetensors files, read and written a few rows at a time. The library's writer needs a whole file in memory."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vl_lightning.errors import UserError, require

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8,
}  # fmt: skip
BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Stored:
    """A tensor on disk."""

    path: Path
    offset: int
    dtype_name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype_name]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def length(self) -> int:
        return self.shape[0] if self.shape else 1

    def blocks(self) -> list[slice]:
        """Ranges along the first dimension that cover the tensor."""
        step = max(1, BLOCK_ELEMENTS // max(1, math.prod(self.shape[1:])))
        return [slice(start, min(start + step, self.length)) for start in range(0, self.length, step)]

    def read(self, rows: slice | None = None) -> Tensor:
        """Rows past the end read as zeros, which is how an embedding matrix grows."""
        start, stop = (rows.start, rows.stop) if rows else (0, self.length)
        block = torch.zeros(stop - start, *self.shape[1:], dtype=self.dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)
            file.readinto(_bytes_of(block[: max(0, self.length - start)]))
        return block


def list_tensors(path: Path) -> dict[str, Stored]:
    """A file's tensors, in the order in which they lie."""
    try:
        with safe_open(path, "pt", backend="pread"), path.open("rb") as file:  # the library checks the header
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Copy or download it again.") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        require(entry["dtype"] in _DTYPES, f"{name} in {path} is of type {entry['dtype']}, which cannot be merged.")
        tensors[name] = Stored(path, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
    return tensors


def write_shard(path: Path, tensors: dict[str, Stored], blocks_of: Callable[[str], Iterable[Tensor]]) -> None:
    """Writes tensors of these names, types and shapes, taking their values block by block."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": tensor.dtype_name, "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in tensors:
            for block in blocks_of(name):
                file.write(_bytes_of(block.contiguous()))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
