"""Layouts without roles: one question and its answer."""

from collections import Counter
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.messages import exchange, read_messages
from vl_lightning.data.layouts.values import Record, as_list, as_text, first, objects_at, present, wrong
from vl_lightning.data.layouts.watched import peek
from vl_lightning.data.limits import brief
from vl_lightning.errors import RowError

LISTED_ANSWERS = "the answer is a list of texts: each counts as right, and the most frequent is learned"
LIST_AS_TEXT = "the answer looks like a list of texts, and is learned as written; name it `answers` if each is right"


def read_flat(record: Record, answers: tuple[str, ...], locator: Locator, notes: list[str]) -> list[Draft]:
    question_key = present(record, keys.QUESTION)
    if question_key and _is_chat(record[question_key]):  # TRL's prompt and completion: only the completion is learned.
        drafts = read_messages(objects_at(record, question_key, "the prompt"), locator)
        for draft in drafts:
            draft.weight = 0.0 if draft.role == "assistant" else draft.weight
        return drafts + read_answer(record, answers, locator, notes)
    answer = read_answer(record, answers, locator, notes)
    question = record[question_key] if question_key else _missing_question(record, bool(answer))
    if isinstance(question, dict):
        inner = f"{question_key}.{next(iter(question), 'text')}"
        remedy = f'Choose its text with `columns: {{question: {inner}}}`, or all with `prompt: "{{{question_key}}}"`.'
        raise RowError("question is an object", f"`{question_key}` is {brief(question)}", remedy)
    if question_key and "instruction" in record and record.get("input"):  # Alpaca's two halves of a question.
        question = f"{as_text(question, 'the question')}\n{as_text(record['input'], 'input')}"
    drafts = []
    for pair in as_list(record.get("history"), "history"):
        if not isinstance(pair, (list, tuple)) or len(pair) != 2 or None in pair:
            raise wrong("an entry of history", pair, "[question, answer]")
        drafts += exchange(*pair)
    return drafts + exchange(question, None) + answer


def read_answer(record: Record, answers: tuple[str, ...], locator: Locator, notes: list[str]) -> list[Draft]:
    """The turn to learn, if the record has one."""
    key, answer = present(record, keys.ANSWER), first(record, keys.ANSWER)
    if answers and (answer is None or _listed_answers(answer)):
        notes += [LISTED_ANSWERS] if answer else []
        answer = Counter(answers).most_common(1)[0][0]
    elif answers and isinstance(answer, dict):
        inner = f"{key}.{next(iter(answer), 'text')}"
        raise RowError(
            "two kinds of answer",
            f"`{key}` is the object {brief(answer)}, and `answers` lists texts",
            f"Learn its text with `columns: {{answer: {inner}}}`, or all of it with `ignore: [answers]`.",
        )
    elif key and _is_answer_turns(answer):
        return read_messages(objects_at(record, key, "the completion"), locator)
    elif isinstance(answer, str) and answer.startswith(("['", '["')) and answer.endswith("]"):
        notes.append(LIST_AS_TEXT)
    return exchange("", answer)[1:]


def read_answers(record: Record) -> tuple[str, ...]:
    """All the right answers, where the record lists them."""
    if "answers" in record:
        cell = record["answers"]
        cell = cell.get("text", cell) if isinstance(cell, dict) else cell  # SQuAD's form.
        entries = [entry.get("answer") if isinstance(entry, dict) else entry for entry in as_list(cell, "answers")]
    else:
        entries = _listed_answers(peek(record, key)) if (key := present(record, keys.ANSWER)) else []
    return tuple(as_text(entry, "an answer") for entry in entries if entry is not None)


def _listed_answers(value: Any) -> list[Any]:
    """A list of texts holds alternatives. Any other list, such as a box, is one answer in JSON."""
    if not isinstance(value, (list, tuple)):
        return []
    entries = [entry.get("answer") if isinstance(entry, dict) else entry for entry in value if entry is not None]
    marked = all(isinstance(entry, dict) for entry in value) and None not in entries
    return entries if marked or any(isinstance(entry, str) for entry in entries) else []


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and bool(present(value, ("content", "tool_calls")))


def _is_answer_turns(value: Any) -> bool:
    """As against JSON data that happens to have such keys."""
    turns = value if isinstance(value, list) else [value]
    speakers = (peek(turn, "role") or peek(turn, "from") for turn in turns if isinstance(turn, dict))
    return any(speaker in ("assistant", "gpt") for speaker in speakers)


def _missing_question(record: Record, has_answer: bool) -> str:
    kind = "image" if present(record, keys.IMAGES) else "video" if present(record, keys.VIDEOS) else None
    kind = kind or next(("image" for key in record if keys.NUMBERED_IMAGE.fullmatch(key)), None)
    if kind and not has_answer:
        return ""
    if kind and "caption" in record:
        return f"Describe this {kind}."
    raise RowError(
        "no question" if has_answer else "unknown layout",
        f"the row's keys are {', '.join(map(brief, list(record)[:20])) or 'all empty'}",
        'Name the keys in the source, as in `columns: {question: problem, answer: solution}`, or give `prompt: "..."`.',
    )
