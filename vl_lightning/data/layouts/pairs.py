"""Records for preference tuning, put into the forms that the other layouts read: one side at a time."""

from dataclasses import replace
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.messages import as_messages, role_of
from vl_lightning.data.layouts.remedies import columns_line
from vl_lightning.data.layouts.values import Record, as_number, present
from vl_lightning.data.layouts.watched import peek
from vl_lightning.data.limits import brief
from vl_lightning.data.row import Image, Row, Turn, Video
from vl_lightning.errors import RowError

SAME_ANSWERS = "the chosen and the rejected side are the same, so the pair teaches no preference"
BEST_AND_WORST = "of several rated answers, the best and the worst form the pair"
NOUNS = ("response", "answer", "output", "completion", "messages", "text")


def _spellings(*words: str) -> tuple[str, ...]:
    named = [name for word in words for noun in NOUNS for name in (f"{word}_{noun}", f"{noun}_{word}")]
    return (*words, *named)


CHOSEN = _spellings("chosen", "preferred", "accepted")
RATED = ("completions", "responses", "outputs", "candidates", "generations")
_REJECTED = _spellings("rejected", "dispreferred")
_REJECTED_MEDIA = {
    "images": (("rejected_images", "rejected_image"), keys.IMAGES),
    "videos": (("rejected_videos", "rejected_video"), keys.VIDEOS),
}
VERDICTS = ("preference", "preferred", "winner", "better", "better_response_id", "chosen", "choice")
_SCORES = ("score", "rating", "overall_score", "reward", "rank")


def is_pair(known: Record) -> bool:
    has_other_media = any(peek(known, name) for names, _ in _REJECTED_MEDIA.values() for name in names)
    return has_other_media or bool(present(known, _REJECTED))


def adopt_ranking(known: Record, notes: list[str]) -> None:
    """Gives `chosen` and `rejected` to a record that has a verdict on two answers, or rates several."""
    if is_pair(known):
        return
    series = keys.series(known)
    for names in (series[noun] for noun in NOUNS if noun in series):
        if len(names) == 2 and (verdict := present(known, VERDICTS)):
            better = _winner(verdict, known.pop(verdict), names)
            [worse] = set(names.values()) - {better}
            known |= {"chosen": known.pop(better), "rejected": known.pop(worse)}
            return
        measure = next((name for name in _SCORES if series.get(name, {}).keys() == names.keys()), None)
        if measure:
            answers = [known.pop(name) for name in names.values()]
            _best_and_worst(known, answers, [known[name] for name in series[measure].values()], measure, notes)
            return
    key = present(known, RATED)
    if not key or not isinstance(entries := peek(known, key), list) or len(entries) < 2:
        return
    if all(isinstance(entry, dict) for entry in entries):
        measure = present(entries[0], _SCORES)
        text = present(entries[0], (*NOUNS, "content"))
        if measure and text:
            answers = [entry.get(text) for entry in known[key]]
            _best_and_worst(known, answers, [entry.get(measure) for entry in entries], measure, notes)
        return
    plural = present(known, [f"{name}s" for name in _SCORES])
    if plural and isinstance(scores := known[plural], list) and len(scores) == len(entries):
        _best_and_worst(known, known[key], scores, plural[:-1], notes)


def _winner(key: str, verdict: Any, names: dict[str, str]) -> str:
    """The verdict ends in an answer's own letter or number: 2, "B", "model_a"."""
    mark = keys.words(str(verdict)).removesuffix(".0").rpartition("_")[2]
    for name_mark, name in names.items():
        if mark in (name_mark, name):
            return name
    detail = f"`{key}` is {brief(verdict)}, which names neither {' nor '.join(names.values())}"
    remedy = f"Write {' or '.join(names)} there. To leave out ties, set data.on_error to skip."
    raise RowError("no preference", detail, remedy)


def _best_and_worst(known: Record, answers: list[Any], scores: list[Any], measure: str, notes: list[str]) -> None:
    sign = -1 if measure == "rank" else 1
    merits = [sign * as_number(score, f"an answer's {measure}") for score in scores]
    if max(merits) == min(merits):
        remedy = "Remove the row, or set data.on_error to skip."
        raise RowError("no preference", f"every answer has the {measure} {brief(scores[0])}", remedy)
    known["chosen"] = answers[merits.index(max(merits))]
    known["rejected"] = answers[merits.index(min(merits))]
    if len(answers) > 2:
        notes.append(BEST_AND_WORST)


def keep_side(known: Record, rejected: bool) -> bool:
    """Leaves the record of one side. Returns whether its `answer` takes the place of its chat's last one."""
    better = _taken(known, CHOSEN, "chosen")
    worse = _taken(known, _REJECTED, "rejected")
    for ours, (theirs, rivals) in _REJECTED_MEDIA.items():
        media = known.pop(name) if (name := present(known, theirs)) else None
        if media and rejected:
            _put(known, ours, media, rivals)
    answer = worse if rejected and worse is not None else better
    if answer is None:  # ms-swift leaves the chosen answer in the chat
        return False
    messages = as_messages(answer)
    if messages and role_of(messages[0]) in ("system", "user"):
        _put(known, "messages", messages, keys.CHAT)
        return False
    _put(known, "answer", answer, keys.ANSWER if better is None else ())
    return True


def as_pair(chosen: Row, rejected: Row) -> Row:
    """Answers that come before the two sides part belong to the prompt."""
    same = [_written(one) == _written(other) for one, other in zip(chosen.turns, rejected.turns, strict=False)]
    fork = [*same[:-1], False].index(False)

    def from_the_fork(row: Row) -> tuple[Turn, ...]:
        for turn, following in zip(row.turns[fork:], row.turns[fork + 1 :], strict=False):
            if turn.role == following.role == "assistant":
                detail = "a side of the pair has two assistant messages in a row"
                raise RowError("several answers on a side", detail, "Give each pair a row of its own.")
        return (*(replace(turn, weight=0.0, openings=()) for turn in row.turns[:fork]), *row.turns[fork:])

    notes = [*chosen.notes, *rejected.notes]
    if chosen.turns == rejected.turns:
        notes.append(SAME_ANSWERS)
    return replace(
        chosen,
        turns=from_the_fork(chosen),
        rejected=replace(rejected, turns=from_the_fork(rejected)),
        notes=tuple(notes),
        unused=(*chosen.unused, *rejected.unused),
        paths_tried=(*chosen.paths_tried, *rejected.paths_tried),
    )


def _taken(known: Record, names: tuple[str, ...], side: str) -> Any:
    name = present(known, names)
    value = known.pop(name) if name else None
    if not isinstance(value, list) or not value:
        return value
    if all(isinstance(entry, list) and as_messages(entry) for entry in value) and len(value) == 1:
        return value[0]
    if len(value) > 1 and _are_answers(value):
        remedy = f"Give each pair a row of its own, or take the first with {columns_line({side: f'{name}.0'})}."
        raise RowError("several answers on a side", f"`{name}` is {brief(value)}", remedy)
    return value


def _are_answers(entries: list[Any]) -> bool:
    """As against the turns of one answer, or its data."""
    are_chats = all(isinstance(entry, list) and as_messages(entry) for entry in entries)
    are_texts = all(isinstance(entry, str) for entry in entries)
    return are_chats or are_texts or all(role_of(entry) == "assistant" for entry in entries)


def _put(known: Record, key: str, value: Any, rivals: tuple[str, ...]) -> None:
    for rival in rivals:
        known.pop(rival, None)
    known[key] = value


def _written(turn: Turn) -> tuple[object, ...]:
    parts = [part for part in turn.parts if not isinstance(part, Image | Video)]
    return turn.role, parts, turn.tool_calls, turn.reasoning
