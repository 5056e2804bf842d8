"""Records that a Python program holds: a list, a map-style torch Dataset or a `datasets.Dataset`."""

import io
import os
from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np
import PIL.Image
import PIL.ImageOps

from vl_lightning.data import limits
from vl_lightning.data.containers.class_names import class_names, with_class_names
from vl_lightning.data.containers.table import Table
from vl_lightning.errors import RowError, require


class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class HeldPath(str):
    """Stands as a source's path for records in memory, so that messages can name them."""

    records: Indexable

    @classmethod
    def of(cls, records: Indexable) -> Self:
        path = cls(type(records).__name__)
        path.records = records
        return path


class HeldTable(Table):
    """It has no fingerprint, so its index is never cached."""

    def __init__(self, records: Indexable, name: str) -> None:
        super().__init__(name, None, "")
        # As Arrow, a `datasets.Dataset` gives its images' own bytes. A transform that the user set must run, though.
        self._is_arrow = hasattr(records, "with_format") and getattr(records, "format", {}).get("type") != "custom"
        self._records = records.with_format("arrow") if self._is_arrow else records  # type: ignore[attr-defined]
        self._length = len(records)
        features = getattr(records, "features", None)
        self._class_names = class_names(features.to_dict()) if hasattr(records, "with_format") and features else None

    def __len__(self) -> int:
        return self._length

    @property
    def has_changed(self) -> bool:
        return len(self._records) != self._length

    def where(self, index: int) -> str:
        return f"{self.name} row {index + 1}"

    def record(self, index: int) -> dict[str, Any]:
        self._check_index(index)
        require(not self.has_changed, f"{self.name} changed its length while it was in use. Add rows between runs.")
        return with_class_names(self._stored(index), self._class_names)

    def _stored(self, index: int) -> dict[str, Any]:
        try:
            item = self._records[index]
        except Exception as error:  # the user's own code
            raise RowError("row raised an error", repr(error), f"See what {self.name}[{index}] does.") from error
        if self._is_arrow:
            from vl_lightning.data.containers.arrow import arrow_record

            return arrow_record(item)
        if not isinstance(item, Mapping):
            remedy = 'Give a dict, such as {"image": picture, "question": ..., "answer": ...}.'
            raise RowError("not an object", f"the row is {limits.brief(item)}", remedy)
        limits.check_nesting(item)
        return as_stored(item)


def as_stored(value: Any) -> Any:
    """As a file would hold it: pictures as bytes, paths as text, arrays and tensors as pictures or lists."""
    if isinstance(value, Mapping):
        return {key: as_stored(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_stored(item) for item in value]
    if isinstance(value, PIL.Image.Image):
        return {"bytes": _encoded(value)}
    if not hasattr(value, "tolist"):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    array = np.asarray(value)
    if array.dtype == np.uint8 and array.ndim == 3 and (array.shape[2] in (3, 4) or array.shape[0] == 3):
        return as_stored(PIL.Image.fromarray(array if array.shape[2] in (3, 4) else array.transpose(1, 2, 0)))
    return as_stored(array.tolist())


def _encoded(picture: PIL.Image.Image) -> bytes:
    """Losslessly, and with no time spent on compressing it."""
    file = io.BytesIO()
    try:
        upright = PIL.ImageOps.exif_transpose(picture)
        upright.save(file, "TIFF" if picture.mode in ("CMYK", "F", "I", "YCbCr") else "PNG", compress_level=0)
    except (OSError, ValueError) as error:
        raise RowError("unreadable image", f"a PIL image cannot be read ({error})", "Open it again as RGB.") from None
    return file.getvalue()
