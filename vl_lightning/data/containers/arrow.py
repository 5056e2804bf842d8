"""Arrow streams, which `datasets` writes, memory-mapped. Parquet and Feather are converted to one, once."""

import bisect
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset

from vl_lightning.data import limits
from vl_lightning.data.containers.class_names import class_names, with_class_names
from vl_lightning.data.containers.table import Table, fingerprint_of
from vl_lightning.data.layouts.watched import Padded
from vl_lightning.errors import RowError, UserError
from vl_lightning.files import atomic_file

_CONVERTED = {b"PAR1": "parquet", b"ARRO": "feather"}  # by their first bytes
_FEW_AT_ONCE = {"batch_size": 256, "batch_readahead": 0, "use_threads": False}  # rows may hold images
_READ_ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError, KeyError)


class ArrowTable(Table):
    def __init__(self, path: Path, name: str, folder: Path | None, cache: Path) -> None:
        super().__init__(name, folder, fingerprint_of([path]))
        self._path = cache.absolute() / "tables" / f"{self.fingerprint}.arrow"
        with path.open("rb") as file:
            form = _CONVERTED.get(file.read(4))
        if form is None:
            self._path = path.resolve()
        elif not self._path.exists():
            with _reading(name):
                write_arrow(pyarrow.dataset.dataset(path, format=form).to_batches(**_FEW_AT_ONCE), self._path)
        self._mapped: list[pa.RecordBatch] | None = None
        self._validated: set[int] = set()
        batches = self._record_batches()
        self._starts = [0, *itertools.accumulate(batch.num_rows for batch in batches)]
        self._class_names = class_names(_features(batches[0].schema, name)) if batches else None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapped": None}

    def __len__(self) -> int:
        return self._starts[-1]

    def where(self, index: int) -> str:
        return f"{self.name} row {index + 1}"

    def record(self, index: int) -> dict[str, Any]:
        self._check_index(index)
        number = bisect.bisect_right(self._starts, index) - 1
        batch = self._record_batches()[number]
        try:
            if number not in self._validated:  # Arrow trusts the offsets in a file, and crashes on damaged ones.
                batch.validate(full=True)
                self._validated.add(number)
        except _READ_ERRORS as error:
            raise _damaged(error) from None
        record = arrow_record(batch.slice(index - self._starts[number], 1))
        return with_class_names(record, self._class_names)

    def _record_batches(self) -> list[pa.RecordBatch]:
        if self._mapped is None:
            # The mapping outlives the file, so a table costs no descriptor.
            with _reading(self.name), pa.memory_map(str(self._path)) as file:
                self._mapped = list(pa.ipc.open_stream(file.read_buffer()))
        return self._mapped


def arrow_record(row: pa.RecordBatch | pa.Table) -> dict[str, Any]:
    try:
        size = row.nbytes if row.get_total_buffer_size() > limits.MAX_ROW_BYTES else 0
        record = row.to_pylist(maps_as_pydicts="strict")[0] if size <= limits.MAX_ROW_BYTES else {}
    except _READ_ERRORS as error:
        raise _damaged(error) from None
    limits.check_row_size(size)
    return {item.name: _typed(record[item.name], item.type) for item in row.schema}


def _features(schema: pa.Schema, name: str) -> object:
    """`datasets` keeps the description of its columns in the schema."""
    with _reading(name):
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features")


def _damaged(error: Exception) -> RowError:
    return RowError("damaged row", str(error), "Write or download the file again.")


def write_arrow(batches: Iterable[pa.RecordBatch], path: Path) -> None:
    rest = iter(batches)
    first = next(rest, pa.record_batch([]))
    with atomic_file(path) as draft, pa.OSFile(str(draft), "wb") as file, pa.ipc.new_stream(file, first.schema) as out:
        for batch in itertools.chain([first], rest):
            try:
                out.write_batch(batch)
            except pa.ArrowInvalid as error:
                raise UserError(f"The table cannot be stored as Arrow ({error}). Flatten its rows.") from None


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        if isinstance(error, UserError) or getattr(error, "errno", None):  # such as a full cache
            raise
        raise UserError(f"{name} is damaged or cut short ({error}). Write or download it again.") from None


def _typed(value: Any, kind: pa.DataType) -> Any:
    """Marks structs, and parses the JSON text in which `datasets` stores values of mixed types."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return limits.parse_json(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_typed(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return Padded({item.name: _typed(value[item.name], item.type) for item in kind})
    return value
