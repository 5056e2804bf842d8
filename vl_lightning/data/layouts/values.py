"""Taking a record's values as the types that we need, or saying why not."""

import ast
import datetime
import decimal
import json
import math
import warnings
from collections.abc import Iterable
from typing import Any

from vl_lightning.data.layouts.watched import peek, watch, whole
from vl_lightning.data.limits import brief, check_nesting, check_text, parse_json
from vl_lightning.errors import RowError

Record = dict[str, Any]
_MAX_LITERAL = 1 << 20


def wrong(what: str, value: Any, expected: str) -> RowError:
    return RowError("wrong value", f"{what} is {brief(value)}", f"It should be {expected}.")


def is_blank(value: Any) -> bool:
    """A spreadsheet does not tell an empty text from a null, and pandas writes a null as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or isinstance(value, float) and math.isnan(value)


def first(record: Record, keys: Iterable[str]) -> Any:
    for key in keys:
        if key in record and (value := record[key]) is not None:
            return value
    return None


def present(record: Record, keys: Iterable[str]) -> str | None:
    """The first of these keys that has a value. This does not count as reading it."""
    for key in keys:
        if key in record and peek(record, key) is not None:
            return key
    return None


def objects_at(record: Record, key: str, what: str) -> list[Record]:
    """They take the place of the JSON text or columns that they may have been, so that their keys are watched too."""
    record[key] = watch(as_dicts(record[key], what))
    return record[key]


def as_list(value: Any, what: str) -> list[Any]:
    """Takes a list, a list written as JSON, or a single item."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = parse_json(value)
        except RowError as error:
            raise RowError(error.kind, f"{what}: {error.detail}", error.remedy) from None
    if isinstance(value, (list, tuple)):
        return list(value)
    return [] if value is None or value == "" else [value]


def as_dict(value: Any, what: str) -> Record:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = as_list(value, what)[0]
    if not isinstance(value, dict):
        raise wrong(what, value, "an object")
    return value


def as_dicts(value: Any, what: str) -> list[Record]:
    """Also takes an object of equally long lists, which is how `datasets` stores a sequence of objects."""
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        if len({len(column) for column in value.values()}) > 1:
            raise wrong(what, value, "a list of objects")
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    return [as_dict(item, f"an entry of {what}") for item in as_list(value, what) if item is not None]


def as_number(value: Any, what: str, minimum: float = -math.inf) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or number < minimum:
        raise wrong(what, value, "a number" if minimum == -math.inf else f"a number of {minimum:g} or more")
    return number


def as_text(value: Any, what: str) -> str:
    """Numbers and structures become the text that JSON has for them."""
    if isinstance(value, str):
        return value
    if isinstance(value, (decimal.Decimal, datetime.date, datetime.time)):
        return str(value)
    check_nesting(value)
    try:
        text = json.dumps(whole(value), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        raise wrong(what, value, "text") from None
    check_text(len(text))
    return text


def as_json(value: Any, what: str) -> Any:
    """Plain JSON data for the chat template."""
    return parse_json(as_text([value], what))[0]


def structure_in(cell: str) -> Any:
    """The list or object in a cell, written as JSON or as pandas prints it. Any other cell stays text."""
    text = cell.strip()
    if not (text.startswith(("[", "{")) and text.endswith(("]", "}"))):
        return cell
    try:
        return parse_json(text)
    except RowError:
        # NumPy prints ['a' 'b'], which Python would read as one string.
        if len(text) > _MAX_LITERAL or "' '" in text or "'\n '" in text:
            return cell
    try:
        with warnings.catch_warnings(action="ignore"):
            return parse_json(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
