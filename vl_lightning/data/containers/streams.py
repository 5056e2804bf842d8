"""Cutting JSON and line-based text into records."""

import json
import re
from collections.abc import Iterable, Iterator

from vl_lightning.data import limits
from vl_lightning.data.containers.splits import Request
from vl_lightning.data.containers.table import Rows
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import RowError, UserError

_CHARADES_LINE = re.compile(r"(\S+)\s+(-?\d+(?:\.\d*)?)\s+(-?\d+(?:\.\d*)?)\s*##(.*)")
_NAME_THEN_TEXT = re.compile(r"(.{1,1000}?\.\w{2,4})(?: +(.*))?")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_NOT_BETWEEN = re.compile(r"[^\s,]")
_NUMBER = re.compile(r"-?\d*\.?\d+(?:e-?\d+)?", re.IGNORECASE)
_JSON_SHAPES = re.compile(r'\[?\s*\{.*"(?:points|bbox|bndbox|polygon)"\s*:')


def line_rows(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def charades_rows(lines: Iterable[str]) -> Rows:
    for number, line in line_rows(lines):
        if match := _CHARADES_LINE.match(line):
            record = {"vid": match[1], "query": match[4].strip(), "spans": [[float(match[2]), float(match[3])]]}
            yield number, json.dumps(record)
        else:
            yield number, RowError("invalid line", limits.brief(line), "Write it as `VID START END##sentence`.")


def text_rows(lines: Iterable[str], request: Request) -> Rows:
    """Lines of a file's name and its text, as OCR sets have them. Quotes are part of the text."""
    remedy = "Write an image's name, a tab and its text. For more columns, add a header line."
    for number, line in line_rows(lines):
        name, tab, text = line.partition("\t")
        if not tab and (match := _NAME_THEN_TEXT.fullmatch(line)):
            name, text = match.groups("")
        kind = kind_of(name)
        if kind not in ("image", "video") or "\t" in text:
            yield number, RowError("invalid line", limits.brief(line), remedy)
        elif _QUOTED.fullmatch(text) and '""' in text[1:-1]:
            remedy_for_quotes = "If a spreadsheet added them, put the line `image<TAB>caption` first."
            yield number, RowError("doubled quotes", limits.brief(text), remedy_for_quotes)
        else:
            yield number, shapes_as_text(text, request) or json.dumps({kind: name, "caption": text or None})


def shapes_as_text(text: str, request: Request) -> RowError | None:
    """The fault of a caption that looks like coordinates, as in the labels of YOLO, KITTI, DOTA and ICDAR."""
    if request.names_the_answer or request.predicting:
        return None
    lines = [line for line in text[:4096].splitlines() if line.strip()]
    if not _JSON_SHAPES.match(text[:4096]) and 3 * sum(map(_is_coordinates, lines)) < max(len(lines), 1):
        return None
    remedy = (
        "For YOLO's labels, list the classes in a classes.txt beside them. Export other annotations as COCO. To learn "
        "this text as it is, add `columns: {answer: caption}`."
    )
    return RowError("labels as a caption", limits.brief(text), remedy)


def _is_coordinates(line: str) -> bool:
    is_number = [bool(_NUMBER.fullmatch(field)) for field in re.split(r"[\s,;]+", line.strip())]
    return sum(is_number) >= 4 and (all(is_number[:4]) or 3 * sum(is_number) >= 2 * len(is_number))


def json_rows(text: str, name: str) -> Rows:
    """The items of an array, or objects that follow one another."""
    # Only where each one ends is needed, so nothing is built.
    decode = json.JSONDecoder(strict=False, parse_int=str, object_pairs_hook=len).raw_decode
    line = 1
    counted = 0
    in_array = False
    item = _NOT_BETWEEN.search(text)
    while item:
        start, end = item.span()
        line += text.count("\n", counted, start)
        counted = start
        if item[0] == ("]" if in_array else "["):
            in_array = not in_array
        else:
            try:
                end = decode(text, start)[1]
            except RecursionError:
                raise UserError(f"{name}:{line}: {limits.too_deep()}") from None
            except json.JSONDecodeError as error:
                near = text[max(error.pos - 30, start) : error.pos + 30]
                is_comment = text.startswith(("//", "/*", "#"), error.pos)
                remedy = "JSON has no comments: remove it." if is_comment else "Correct the file."
                raise UserError(f"{name}:{error.lineno}: invalid JSON: {error.msg}, near {near!r}. {remedy}") from None
            yield line, text[start:end]
        item = _NOT_BETWEEN.search(text, end)
    if in_array:
        line += text.count("\n", counted)
        raise UserError(f"{name}:{line}: invalid JSON: the array never closes. Is the file cut short?")
