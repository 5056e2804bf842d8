"""Records for preference tuning and for rewards, put into the forms that the other layouts read."""

from dataclasses import replace
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.values import Record, present
from vl_lightning.data.layouts.watched import Watched, peek
from vl_lightning.data.row import Image, Row, Turn, Video

SAME_ANSWERS = "the chosen and the rejected side are the same, so the pair teaches no preference"
_CHOSEN = ("chosen", "chosen_response", "chosen_messages", "chosen_answer")
_REJECTED = ("rejected", "rejected_response", "rejected_messages", "rejected_answer")
_REJECTED_MEDIA = {
    "images": (("rejected_images", "rejected_image"), keys.IMAGES),
    "videos": (("rejected_videos", "rejected_video"), keys.VIDEOS),
}


def is_pair(known: Record) -> bool:
    return bool(present(known, _REJECTED)) or any(
        peek(known, name) for names, _ in _REJECTED_MEDIA.values() for name in names
    )


def keep_side(known: Watched, rejected: bool) -> bool:
    """Leaves the record of one side. Returns whether its `answer` takes the place of its chat's last one."""
    better, worse = _taken(known, _CHOSEN), _taken(known, _REJECTED)
    for ours, (theirs, rivals) in _REJECTED_MEDIA.items():
        if (media := _taken(known, theirs)) and rejected:
            _put(known, ours, media, rivals)
    answer = worse if rejected and worse is not None else better
    if answer is None:  # ms-swift leaves the chosen answer in the chat
        return False
    if _is_whole_chat(answer):
        _put(known, "messages", answer, keys.CHAT)
        return False
    _put(known, "answer", answer, keys.ANSWER if better is None else ())
    return True


def as_pair(chosen: Row, rejected: Row) -> Row:
    """Answers that come before the two sides part belong to the prompt."""
    same = [_written(first) == _written(second) for first, second in zip(chosen.turns, rejected.turns, strict=False)]
    fork = [*same[:-1], False].index(False)

    def from_the_fork(row: Row) -> tuple[Turn, ...]:
        return (*(replace(turn, weight=0.0, openings=()) for turn in row.turns[:fork]), *row.turns[fork:])

    return replace(
        chosen,
        turns=from_the_fork(chosen),
        rejected=replace(rejected, turns=from_the_fork(rejected)),
        notes=(*chosen.notes, *rejected.notes, *[SAME_ANSWERS] * (chosen.turns == rejected.turns)),
        unused=(*chosen.unused, *rejected.unused),
        paths_tried=(*chosen.paths_tried, *rejected.paths_tried),
    )


def adopt_prompt_keys(known: Watched) -> None:
    """EasyR1's `problem`, and the reference as TRL, ms-swift or verl name it."""
    if "problem" in known and not present(known, (*keys.CHAT, *keys.QUESTION)):
        known["question"] = known.pop("problem")
    if present(known, (*keys.ANSWER, "answers")):
        return
    if isinstance(peek(known, "reward_model"), dict):
        known["answer"] = known["reward_model"].get("ground_truth")
    elif name := present(known, ("solution", "ground_truth")):
        known["answer"] = known.pop(name)


def _taken(known: Record, names: tuple[str, ...]) -> Any:
    return known.pop(name) if (name := present(known, names)) else None


def _put(known: Watched, key: str, value: Any, rivals: tuple[str, ...]) -> None:
    for rival in rivals:
        known.pop(rival, None)
    known[key] = value


def _is_whole_chat(value: Any) -> bool:
    opening = value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}
    return str(peek(opening, "role") or peek(opening, "from")).strip().lower() in ("system", "user", "human")


def _written(turn: Turn) -> tuple[object, ...]:
    parts = [part for part in turn.parts if not isinstance(part, Image | Video)]
    return turn.role, parts, turn.tool_calls, turn.reasoning
