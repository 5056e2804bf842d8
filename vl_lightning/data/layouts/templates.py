"""A source's `prompt`, `system` and `answer`: text with the record's values in it."""

import re
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.choices import as_options
from vl_lightning.data.layouts.values import Record, as_text, is_blank
from vl_lightning.data.layouts.watched import whole
from vl_lightning.errors import RowError, did_you_mean

# No quote, comma or outer space, so that the braces of a JSON example stay text.
_FIELD = re.compile(r"\{(?P<name>[^\W\d](?:[\w .-]*\w)?)(?P<lower>:lower)?\}")


class Learned(str):
    """A template that a model was trained with. A record that it does not fit is read without it."""

    def __repr__(self) -> str:
        return f"Learned({super().__repr__()})"


def value_at(record: Record, name: str) -> Any:
    """By the key as it is or as a CSV header gives it; dots reach into objects and lists. None if there is none."""
    wanted = keys.plain(name)
    key = name if name in record else next((key for key in record if keys.plain(key) == wanted), name)
    value = record.get(key)
    outer, dot, inner = name.partition(".")
    if value is not None or not dot:
        return value
    nested = value_at(record, outer)
    if isinstance(nested, list):
        whole(nested)  # the user has passed over the other entries
        nested = {str(place): entry for place, entry in enumerate(nested)}
    return value_at(nested, inner) if isinstance(nested, dict) else None


def text_at(record: Record, name: str, setting: str) -> str:
    value = value_at(record, name)
    if is_blank(value) and keys.plain(name) == "hint":  # sets have one for only some of their rows
        return ""
    if is_blank(value) and (not isinstance(value, str) or keys.plain(name) in keys.QUESTION):
        raise RowError(
            "missing key",
            f"the source's `{setting}` needs {name!r}, which the row lacks",
            f"Add it to the row, or correct `{setting}`.{did_you_mean(name, set(map(str, record)) - {name})}",
        )
    return as_options(value, name).lines if keys.plain(name) in keys.OPTIONS else as_text(value, name)


def field_names(template: str | None) -> list[str]:
    return list(dict.fromkeys(keys.plain(field["name"]) for field in _FIELD.finditer(template or "")))


def filled(template: str, record: Record, setting: str) -> str:
    def value_of(field: re.Match[str]) -> str:
        text = text_at(record, field["name"], setting)
        return text.lower() if field["lower"] else text

    return _FIELD.sub(value_of, template)


def is_filled(template: str, text: str) -> bool:
    """Whether the text has the template's wording around it already."""
    fields = list(_FIELD.finditer(template))
    head = template[: fields[0].start()]
    tail = template[fields[-1].end() :]
    return any(map(str.isalnum, head + tail)) and text.startswith(head) and text.endswith(tail)
