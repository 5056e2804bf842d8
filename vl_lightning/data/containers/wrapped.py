"""A file that is one JSON object: a wrapper around the list of rows, a COCO file, or a single row."""

import json
from collections.abc import Iterator
from typing import Any

from vl_lightning.data.containers import coco
from vl_lightning.data.containers.stored import StoredTable
from vl_lightning.data.containers.streams import Rows
from vl_lightning.data.layouts import keys
from vl_lightning.errors import RowError, require
from vl_lightning.options import Source

_OF_A_ROW = {*keys.CHAT, *keys.QUESTION, *keys.ANSWER, "image", "video", "texts", "detections", "answers", "chosen"}
_NO_ROWS = {"licenses", "categories"}


def unwrapped_rows(table: StoredTable, source: Source) -> Rows:
    try:
        text = table.text(0)
        content = json.loads(text, strict=False, object_hook=coco.without_outline)
    except RowError as error:
        yield table.where(0), error
        return
    except (ValueError, RecursionError):  # reading it as a row gives the cause
        content = {}
    lists = dict(_lists_of_objects(content))
    is_row = any(keys.plain(key) in _OF_A_ROW for key in content) or content.keys() & source.columns.values()
    if not source.records and coco.is_coco(content):
        yield from coco.coco_rows(content, table.name)
    elif not source.records and (is_row or not lists):
        yield table.where(0), text
    else:
        names = [source.records] if source.records else sorted(lists.keys() - _NO_ROWS)
        require(
            len(names) == 1 and names[0] in lists,
            f"{table.name} has these lists of objects: {', '.join(lists) or 'none'}. Name the one with the rows in "
            f"the source, as in `records: {max(lists, key=lambda name: len(lists[name]), default='data')}`.",
        )
        rows = lists[names[0]]
        if '"segmentation"' in text:  # here they are the user's data
            rows = dict(_lists_of_objects(json.loads(text, strict=False)))[names[0]]
        for place, row in enumerate(rows):
            yield f"{table.name}:{names[0]}[{place}]", json.dumps(row)


def _lists_of_objects(owner: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, value in owner.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            yield prefix + key, value
        elif isinstance(value, dict) and prefix.count(".") < 8:
            yield from _lists_of_objects(value, f"{prefix}{key}.")
