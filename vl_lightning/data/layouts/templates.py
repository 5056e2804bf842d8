"""A source's `prompt`, `system` and `answer`: text with the record's values in it."""

import re
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.choices import as_options, lettered
from vl_lightning.data.layouts.values import Record, as_text
from vl_lightning.errors import RowError, did_you_mean

# No quote, comma or outer space, so that the braces of a JSON example stay text.
_FIELD = re.compile(r"\{(?P<name>[^\W\d](?:[\w .-]*\w)?)(?P<lower>:lower)?\}")


def value_at(record: Record, name: str) -> Any:
    """By the key as it is or as a CSV header gives it; dots reach into objects. None if there is none."""
    wanted = keys.plain(name)
    key = name if name in record else next((key for key in record if keys.plain(key) == wanted), name)
    value = record.get(key)
    outer, dot, inner = name.partition(".")
    if value is None and dot and isinstance(nested := value_at(record, outer), dict):
        return value_at(nested, inner)
    return value


def text_at(record: Record, name: str, setting: str) -> str:
    value = value_at(record, name)
    if value is None or value != value:  # pandas writes a null as NaN
        raise RowError(
            "missing key",
            f"the source's `{setting}` needs {name!r}, which the row lacks",
            f"Add it to the row, or correct `{setting}`.{did_you_mean(name, set(map(str, record)) - {name})}",
        )
    return lettered(as_options(value, name)) if keys.plain(name) in keys.OPTIONS else as_text(value, name)


def filled(template: str, record: Record, setting: str) -> str:
    def value_of(field: re.Match[str]) -> str:
        text = text_at(record, field["name"], setting)
        return text.lower() if field["lower"] else text

    return _FIELD.sub(value_of, template)
