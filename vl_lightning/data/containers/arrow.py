"""Arrow streams, which `datasets` writes, memory-mapped. Parquet and Feather are converted to one, once."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset

from vl_lightning.data import limits
from vl_lightning.data.containers.table import Table
from vl_lightning.errors import RowError, UserError
from vl_lightning.files import atomic_file

_CONVERTED = {b"PAR1": "parquet", b"ARRO": "feather"}  # by their first bytes
_FEW_AT_ONCE = {"batch_size": 256, "batch_readahead": 0, "use_threads": False}  # rows may hold images
_READ_ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError, KeyError)


class ArrowTable(Table):
    def __init__(self, path: Path, name: str, folder: Path | None, cache: Path) -> None:
        super().__init__(path, name, folder)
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
        self._json_columns = [item.name for item in batches[0].schema if "arrow.json" in str(item)] if batches else []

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
            row = batch.slice(index - self._starts[number], 1)
            size = row.nbytes if batch.get_total_buffer_size() > limits.MAX_ROW_BYTES else 0
            record = row.to_pylist(maps_as_pydicts="strict")[0] if size <= limits.MAX_ROW_BYTES else {}
        except _READ_ERRORS as error:
            raise RowError("damaged row", str(error), "Write or download the file again.") from None
        limits.check_row_size(size)
        for column in self._json_columns:
            record[column] = _parse_json_values(record[column], batch.schema.field(column).type)
        return record

    def _record_batches(self) -> list[pa.RecordBatch]:
        if self._mapped is None:
            # The mapping outlives the file, so a table costs no descriptor.
            with _reading(self.name), pa.memory_map(str(self._path)) as file:
                self._mapped = list(pa.ipc.open_stream(file.read_buffer()))
        return self._mapped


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


def _parse_json_values(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores values of mixed types, such as a message's content, as JSON text."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return limits.parse_json(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parse_json_values(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {item.name: _parse_json_values(value[item.name], item.type) for item in kind}
    return value
