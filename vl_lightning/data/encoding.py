"""Row -> Sample."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from transformers import ProcessorMixin

from vl_lightning.data.boxes import pixels_per_unit
from vl_lightning.data.chat import Chat
from vl_lightning.data.containers import Table
from vl_lightning.data.frontend import Frontend
from vl_lightning.data.layouts import RowReader
from vl_lightning.data.limits import brief
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.row import Row, Takes, Turn
from vl_lightning.data.sample import Media, Sample
from vl_lightning.errors import RowError, UserError
from vl_lightning.files import digest
from vl_lightning.options import Generation
from vl_lightning.pack import IGNORE, Exchange


class TargetReader(Protocol):
    """What the data side needs of a task head."""

    tokens: tuple[str, ...]
    init_args: dict[str, Any]

    def target(self, row: Row) -> Any: ...


class RowTaker(Protocol):
    """What the data side needs of an objective."""

    takes: Takes
    init_args: dict[str, Any]

    @property
    def columns(self) -> tuple[str, ...]: ...

    def variants(self, row: Row) -> list[Row]: ...


class Encoder:
    """Without `token_loss`, a sample ends before its answer. `thinking` is for an objective that takes prompts."""

    def __init__(
        self,
        processor: ProcessorMixin,
        frontend: Frontend,
        heads: Mapping[str, TargetReader],
        token_loss: bool,
        objective: RowTaker | None = None,
        thinking: bool = False,
        is_first_format: bool = False,
    ) -> None:
        self.objective, self.takes = objective, objective.takes if objective else "answers"
        self._thinking = thinking and self.takes == "prompts"
        self.frontend, self.heads, self.token_loss = frontend, heads, token_loss
        self.chat, self.planner = Chat(processor, frontend), frontend.planner(processor)
        self.head_tokens = {token: self.chat.token_ids[token] for head in heads.values() for token in head.tokens}

    @cached_property
    def fingerprint(self) -> str:
        heads = [[name, _source_code(type(head)), head.init_args] for name, head in self.heads.items()]
        objective = self.objective and [_source_code(type(self.objective)), self.objective.init_args, self._thinking]
        facts = (self.chat.fingerprint(), self.planner.settings(), self.frontend, heads, objective, self.token_loss)
        return digest(*facts)

    def encode(self, row: Row, predicting: bool = False) -> Sample:
        first, *others = self.objective.variants(row) if self.objective and not predicting else [row]
        sample = self._encode(first, predicting)
        for number, other in enumerate(others, 1):
            sample.others.append(replace(self._encode(other, predicting), targets={}, variant=number))
        return sample

    def _encode(self, row: Row, predicting: bool) -> Sample:
        media = [self.planner.plan(part) for part in row.media]
        is_prompt = self.takes == "prompts" and not predicting
        turns, answer = self._turns(row, predicting or is_prompt)
        if is_prompt:
            sample = replace(self._prompt(row, media, True, self._thinking), row=row)
            columns = {str(key): value for key, value in row.fields.items() if not _holds_pixels(value)}
            sample.exchange = replace(self._exchange(row, media, True), columns=columns)
        elif predicting or not self.token_loss or answer == len(turns):
            prompt_media = media[: len(Row(turns[:answer]).media)]
            ids, _, start = self.chat.encode(turns[:answer], row.tools, prompt_media, ask=True)
            sample = Sample(ids[:start], np.full(start, IGNORE), prompt_media, prompt_length=start, row=row)
        else:
            ids, weights, start = self.chat.encode(turns, row.tools, media)
            labelled = weights > 0
            uneven = weights if (weights[labelled] != 1).any() else None
            sample = Sample(ids, np.where(labelled, ids, IGNORE), media, uneven, start, row=row)
        if not predicting:
            targets = {name: head.target(row) for name, head in self.heads.items()}
            sample.targets = {name: target for name, target in targets.items() if target is not None}
            has_content = any(
                turn.tool_calls or self.chat.text_of(turn, media).strip()
                for turn in turns
                if turn.role == "assistant" and (turn.weight or any(weight for _, weight in turn.openings))
            )
            if not (is_prompt or sample.targets or self.token_loss and has_content):
                raise _nothing_to_learn(row, self.token_loss)
        return sample

    def to_answer(self, sample: Sample, predicting: bool, generation: Generation | None) -> Sample:
        """Adds what scores and predictions need: the question and answers as text, and with `generation` the prompt."""
        row, is_open = sample.row, predicting or self.takes == "prompts"
        if row is None:
            return sample
        prompt = self._prompt(row, sample.media, is_open, generation.thinking) if generation else None
        return replace(sample, exchange=sample.exchange or self._exchange(row, sample.media, is_open), prompt=prompt)

    def _prompt(self, row: Row, media: list[Media], is_open: bool, thinking: bool) -> Sample:
        turns, answer = self._turns(row, is_open)
        media = media[: len(Row(turns[:answer]).media)]
        ids, _, start = self.chat.encode(turns[:answer], row.tools, media, True, enable_thinking=thinking)
        opened = re.search(r"<think>\s*$", self.chat.tokenizer.decode(ids[start:])) if start < len(ids) else None
        return Sample(ids, np.full(len(ids), IGNORE), media, prompt_length=start, opening=opened[0] if opened else "")

    def _exchange(self, row: Row, media: list[Media], predicting: bool) -> Exchange:
        answer = _answer_place(row, predicting)
        question = next((turn for turn in reversed(row.turns[:answer]) if turn.role == "user"), Turn("user", ()))
        written = [self.chat.text_of(turn, media) for turn in row.turns[answer : answer + 1]]
        references = row.answers or tuple(without_thinking(text) for text in written)
        scale = next((pixels_per_unit(item, self.frontend) for item in media if not item.is_video), None)
        return Exchange(row.id, self.chat.text_of(question, media), references, row.spans, scale, row.group)

    def _turns(self, row: Row, predicting: bool) -> tuple[tuple[Turn, ...], int]:
        """The turns with every head token in the prompt, and the place of the last answer."""
        turns, answer = list(row.turns), _answer_place(row, predicting)
        if answer == 0:
            raise RowError("no question", "the last answer comes before any user turn", "Put a user turn first.")
        texts = [part for turn in turns[:answer] for part in turn.parts if isinstance(part, str)]
        missing = [token for token in self.head_tokens if not any(token in text for text in texts)]
        if missing:
            last = max((place for place, turn in enumerate(turns[:answer]) if turn.role == "user"), default=0)
            turns[last] = replace(turns[last], parts=(*turns[last].parts, "".join(missing)))
        return tuple(turns), answer


class ChatSource:
    """The rows of one data file."""

    def __init__(
        self,
        table: Table,
        reader: RowReader,
        encoder: Encoder,
        predicting: bool,
        settings: object,
        guard: Callable[[Row], None] | None = None,
    ) -> None:
        """`guard` raises RowError for a row that the run cannot take."""
        self.table, self.reader, self.encoder, self.predicting, self.guard = table, reader, encoder, predicting, guard
        facts = (table.fingerprint, table.folder, encoder.fingerprint, predicting, settings, guard is None)
        self.fingerprint = digest(*facts) if table.fingerprint else ""

    def __len__(self) -> int:
        return len(self.table)

    def sample(self, number: int) -> Sample:
        row = self.reader(self.table.record(number))
        if self.guard:
            self.guard(row)
        return self.encoder.encode(row, self.predicting)

    def where(self, number: int) -> str:
        return self.table.where(number)

    def id_of(self, number: int, default: int) -> str | int | None:
        """For a bad row. None if not even its record can be read."""
        try:
            own = self.reader.id_of(self.table.record(number))
        except UserError:
            return None
        return default if own is None else own


def _nothing_to_learn(row: Row, token_loss: bool) -> RowError:
    cause = "no assistant turn has text to learn" if token_loss else "the row has no head target"
    remedy = "Add the answer, or remove the row." if token_loss else "Name its key in the head's `field`."
    spare = [name for name in row.unused if "." not in name]
    if token_loss and spare and row.turns[-1].role != "assistant":
        has_question = any(isinstance(part, str) for part in row.turns[-1].parts)
        question = f"question: {spare[0]}, " if len(spare) > 1 and not has_question else ""
        prompt = "" if question or has_question else ' and `prompt: "..."`'
        remedy = f"Name the keys in the source, as in `columns: {{{question}answer: {spare[-1]}}}`{prompt}."
    keys = ", ".join(map(brief, list(row.fields)[:20]))
    return RowError("nothing to learn", f"{cause}; the row's keys are {keys}", remedy)


def without_thinking(text: str) -> str:
    """Reasoning that was cut off is no answer."""
    if "</think>" in text:
        return text.rpartition("</think>")[2].lstrip("\n")
    return "" if text.lstrip().startswith("<think>") else text


def _holds_pixels(value: Any) -> bool:
    cells = value if isinstance(value, list) else [value]
    return any(isinstance(cell, bytes | dict) and kind_of(cell) for cell in cells)


def _answer_place(row: Row, predicting: bool) -> int:
    """The last assistant turn; for a row that is still to be answered, the place after its end."""
    places = [place for place, turn in enumerate(row.turns) if turn.role == "assistant"]
    is_open = not places or predicting and places[-1] != len(row.turns) - 1
    return len(row.turns) if is_open else places[-1]


def _source_code(kind: type) -> str:
    """An edit to a head may change its targets, and with them the index."""
    try:
        return inspect.getsource(kind)
    except (OSError, TypeError):
        return f"{kind.__qualname__} at {id(kind)}"
