"""The parts of a prediction that get a confidence, each with the model's own probability."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from vl_lightning.families.box_parsing import TextBox, parse_boxes
from vl_lightning.metrics.confidence.locating import Field, Range, Spelled, Speller, fields_in
from vl_lightning.metrics.likely import Likely
from vl_lightning.metrics.parsing import final_places
from vl_lightning.metrics.text import json_in

if TYPE_CHECKING:
    from vl_lightning.pack import Generated

Kind = Literal["answers", "fields", "boxes", "heads"]
KINDS: tuple[Kind, ...] = ("answers", "fields", "boxes", "heads")

_FINISHED = ("answered", "done", "cut")  # the last turn of these is an answer, if only a part of one


@dataclass
class Claim:
    kind: Kind
    log_prob: float
    record: dict[str, Any]
    """The line, or the part of it, that gets the confidence."""
    is_cut_off: bool = False
    subject: Field | TextBox | None = None


def claims_of(line: dict[str, Any], generated: "Generated", speller: Speller) -> list[Claim]:
    """The answer, then its fields and boxes, then those of further answers. `line` gets its `fields` here."""
    spelled = speller(generated.ids, generated.log_probs)
    answer = _Answer(line["prediction"], spelled)
    final = line["final_answer"]
    is_unfinished = generated.transcript is not None and generated.transcript.ending not in _FINISHED
    is_cut_off = generated.truncated or is_unfinished
    if is_unfinished or generated.truncated and not final:
        log_prob = -math.inf
    elif final == answer.text.strip():
        log_prob = spelled.log_prob([answer.whole])
    else:  # a stated answer is judged given the words that lead to it, with the character that ends it
        log_prob = answer.log_prob(final, [(0, len(final) + 1)])
    claims = [Claim("answers", log_prob, line, is_cut_off), *_fields(line, answer), *_boxes(line, answer)]
    for other_line, other in zip(line.get("other_predictions", ()), generated.others, strict=False):
        claims += claims_of(other_line, other, speller)
    return claims


def head_claims(line: dict[str, Any]) -> list[Claim]:
    """For a line with no text: that all those of its heads are right which give a probability."""
    of_heads: Mapping[str, Any] = line.get("heads", {})
    log_probs = [value.log_prob for value in of_heads.values() if isinstance(value, Likely)]
    return [Claim("heads", sum(log_probs), line)] if log_probs else []


class _Answer:
    """What follows the reasoning."""

    def __init__(self, text: str, spelled: Spelled) -> None:
        self.text = text
        self._spelled = spelled
        _, closing, rest = spelled.text.rpartition("</think>")
        length = len(spelled.text)
        self.whole = (length - len(rest.lstrip("\n")) if closing else 0, length)
        self._start = spelled.text.find(text, self.whole[0])

    def log_prob(self, part: str, ranges: list[Range]) -> float:
        """`ranges` are within `part`. One that was put together from several places gets the whole's probability."""
        place = self.text.rfind(part)
        if min(place, self._start) < 0 or not part:
            return self._spelled.log_prob([self.whole])
        offset = self._start + place
        return self._spelled.log_prob((offset + start, offset + end) for start, end in ranges)


def _fields(line: dict[str, Any], answer: _Answer) -> list[Claim]:
    final = line["final_answer"]
    if not isinstance(json_in(final), dict | list):
        return []
    claims = []
    for path, field in {field.path: field for field in fields_in(final)}.items():  # of a repeated key, the last counts
        if "boxes" in line and all(isinstance(step, int) for step in path):
            continue
        record = line.setdefault("fields", {})[field.name] = {"value": _value(field.text)}
        claims.append(Claim("fields", answer.log_prob(final, [field.written_at]), record, subject=field))
    return claims


def _value(text: str) -> Any:
    """A number that JSON's readers cannot hold stays a text."""
    is_huge = text[-1].isdigit() and not math.isfinite(float(text))
    return text if is_huge else json.loads(text)


def _boxes(line: dict[str, Any], answer: _Answer) -> list[Claim]:
    if "boxes" not in line:
        return []
    places = final_places(answer.text)
    return [
        Claim("boxes", answer.log_prob(places, list(box.written_at)), record, subject=box)
        for box, record in zip(parse_boxes(places), line["boxes"], strict=True)
    ]
