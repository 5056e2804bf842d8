"""Layouts without roles: one question and its answer."""

import re
from collections import Counter
from typing import Any

from vl_lightning.data import limits
from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.choices import read_options
from vl_lightning.data.layouts.content import are_parts, read_content
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.messages import as_messages, exchange, read_messages, role_of
from vl_lightning.data.layouts.remedies import columns_line, ignore_line, naming_remedy, template_line
from vl_lightning.data.layouts.sizes import bound_keys
from vl_lightning.data.layouts.values import Record, as_list, as_text, is_blank, present, wrong
from vl_lightning.data.layouts.watched import Watched, peek
from vl_lightning.data.limits import brief
from vl_lightning.errors import RowError

LIST_AS_TEXT = "the answer looks like a list of texts, and is learned as written; name it `answers` if each is right"
_OF_A_VOTE = re.compile("answer|confidence|annotator|worker|^id$")


def read_question(known: Record, locator: Locator) -> list[Draft]:
    """The turns before the answer."""
    key = present(known, keys.QUESTION)
    assert key is not None
    if messages := as_messages(known[key]):  # TRL's prompt and completion: only the completion is learned.
        known[key] = messages
        drafts = read_messages(messages, locator)
        for draft in drafts:
            if draft.role == "assistant":
                draft.weight = 0.0
        if drafts[-1].role == "assistant":
            detail = f"`{key}` ends in the assistant turn {brief(drafts[-1].text)}, which cannot be continued"
            raise RowError("prefilled turn", detail, "Remove that turn, or move its text into the question.")
        return drafts
    question = _question_turn(known[key], key, locator)
    if "instruction" in known and not is_blank(known.get("input")):  # Alpaca's two halves of a question.
        question.parts.append(f"\n{as_text(known['input'], 'input')}")
    history = as_list(known.get("history"), "history")
    limits.check_count(2 * len(history), limits.MAX_TURNS, "turns")
    drafts = []
    for pair in history:
        if not isinstance(pair, (list, tuple)) or len(pair) != 2 or None in pair:
            raise wrong("an entry of history", pair, "[question, answer]")
        drafts += exchange(*pair)
    return [*drafts, question]


def _question_turn(question: Any, key: str, locator: Locator) -> Draft:
    whole_line = template_line("prompt", key)
    if isinstance(question, dict):
        inner = columns_line({"question": f"{key}.{next(iter(question), 'text')}"})
        remedy = f"Choose its text with {inner}, or all with {whole_line}."
        raise RowError("question is an object", f"`{key}` is {brief(question)}", remedy)
    if not isinstance(question, list):
        return Draft("user", [as_text(question, "the question")])
    if len(question) > 1 and not are_parts(question, strictly=False):
        first = columns_line({"question": f"{key}.0"})
        remedy = f"Give each question a row of its own, take the first with {first}, or show all with {whole_line}."
        raise RowError("question is a list", f"`{key}` is {brief(question)}", remedy)
    return read_content(question, "user", locator)


def missing_question(known: Watched, record: Record, has_answer: bool) -> Draft:
    """For a record without a question: only media need none, and a caption implies one."""
    kind = "image" if present(known, keys.IMAGES) else "video" if present(known, keys.VIDEOS) else None
    kind = kind or next(("image" for key in known if keys.NUMBERED_IMAGE.fullmatch(key)), None)
    if kind and not has_answer:
        return Draft("user", [])
    if kind and ("caption" in known or "caption" in map(keys.plain, record)):
        return Draft("user", [f"Describe this {kind}."])
    read_options(known)  # their columns are no candidates
    taken = {*known.read, *keys.ALL, *bound_keys(known).values(), ""}
    spare = [key for key in known if key not in taken]
    remedy = naming_remedy(known, spare, ["question"] if has_answer else ["question", "answer"])
    if empty := next((key for key in record if keys.plain(key) in keys.QUESTION), None):
        raise RowError("no question", f"`{empty}` is empty", 'Write the question, or give all rows a `prompt: "..."`.')
    detail = f"the row's keys are {', '.join(map(brief, list(record)[:20])) or 'all empty'}"
    raise RowError("no question" if has_answer else "unknown layout", detail, remedy)


def adopt_whole_chat(known: Record) -> None:
    """An answer that is a whole chat has the question in it."""
    key = present(known, keys.ANSWER)
    messages = as_messages(peek(known, key)) if key else None
    if not key or not messages or role_of(messages[0]) not in ("system", "user"):
        return
    asked = present(known, (*keys.CHAT, *keys.QUESTION))
    question = peek(known, asked) if asked else None
    contents = [str(peek(message, "content") or peek(message, "value")) for message in messages]
    is_lost = isinstance(question, str) and not any(question.strip() in content for content in contents)
    if asked and is_lost and not as_messages(question):
        remedy = f"Learn that chat with {ignore_line(asked)}, or its JSON with {template_line('answer', key)}."
        raise RowError("two questions", f"`{key}` is a whole chat, which does not ask `{asked}`", remedy)
    for name in (key, asked, *keys.CHAT):
        known.pop(name or key, None)
    known["messages"] = messages


def read_answer(known: Record, answers: tuple[str, ...], locator: Locator, notes: list[str]) -> list[Draft]:
    """The turns to learn, if the record has any."""
    key = present(known, keys.ANSWER)
    answer = known[key] if key else None
    if answers and (answer is None or listed_answers(answer)):
        answer = Counter(answers).most_common(1)[0][0]
    elif answers and isinstance(answer, dict):
        inner = columns_line({"answer": f"{key}.{next(iter(answer), 'text')}"})
        raise RowError(
            "two kinds of answer",
            f"`{key}` is the object {brief(answer)}, and `answers` lists texts",
            f"Learn its text with {inner}, or all of it with `ignore: [answers]`.",
        )
    elif key and (messages := as_messages(answer)):
        known[key] = messages
        return read_messages(messages, locator)
    elif isinstance(answer, list) and are_parts(answer, strictly=True):
        return [read_content(answer, "assistant", locator)]
    elif isinstance(answer, str) and answer.startswith(("['", '["')) and answer.endswith("]"):
        notes.append(LIST_AS_TEXT)
    return exchange("", answer)[1:]


def read_answers(known: Record) -> tuple[str, ...]:
    """All the right answers, where the record lists them."""
    if "answers" in known:
        cell = known["answers"]
        cell = cell.get("text", cell) if isinstance(cell, dict) else cell  # SQuAD's form.
        entries = [entry.get("answer") if isinstance(entry, dict) else entry for entry in as_list(cell, "answers")]
    else:
        entries = listed_answers(peek(known, key)) if (key := present(known, keys.ANSWER)) else []
    return tuple(as_text(entry, "an answer") for entry in entries if not is_blank(entry))


def refuse_listed_answer(answer: Any, key: str) -> None:
    """Several texts may each be right, or be one answer together."""
    texts = {str(entry) for entry in listed_answers(answer)}
    if len(texts) > 1 and not isinstance(answer[0], dict):
        remedy = (
            f"If each is right by itself, add {columns_line({'answers': key})}: the most frequent is learned. "
            f"To learn the whole list as JSON, add {template_line('answer', key)}."
        )
        raise RowError("answer is a list", f"`{key}` is {brief(answer)}", remedy)


def listed_answers(value: Any) -> list[Any]:
    """The texts of a list of texts, or of VQA's objects. Any other list, such as a box, is one answer in JSON."""
    if not isinstance(value, list):
        return []
    entries = [entry for entry in value if entry is not None]
    if not any(isinstance(entry, dict | list) for entry in entries):
        return entries if any(isinstance(entry, str) for entry in entries) else []
    # Objects with more than a vote in them, such as a question and its answer, are data.
    are_votes = all(
        isinstance(entry, dict) and all(_OF_A_VOTE.search(str(name)) for name in entry) for entry in entries
    )
    if are_votes and all("answer" in entry for entry in entries):
        return [entry.get("answer") for entry in entries]
    return []
