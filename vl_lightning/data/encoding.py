"""Row -> Sample."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Protocol

import numpy as np
from transformers import ProcessorMixin

from vl_lightning.data import limits
from vl_lightning.data.boxes import pixels_per_unit
from vl_lightning.data.chat import Chat
from vl_lightning.data.containers import Table
from vl_lightning.data.containers.table import with_remarks
from vl_lightning.data.frontend import Frontend, MediaPlanner
from vl_lightning.data.layouts import RowReader
from vl_lightning.data.layouts.remedies import naming_remedy
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.row import Image, Part, Row, Takes, Turn, Video
from vl_lightning.data.sample import Media, Sample
from vl_lightning.data.shrinking import Shrinker, longest
from vl_lightning.data.tool_calls import CallFormat
from vl_lightning.data.vocabulary import Vocabulary
from vl_lightning.data.written_boxes import refuse_other_units
from vl_lightning.errors import RowError, UserError
from vl_lightning.files import digest
from vl_lightning.options import Generation
from vl_lightning.pack import IGNORE, Exchange

SHRUNK = "too long for data.max_length, so its own media are shrunk; data.max_pixels gives all rows one size"


class TargetReader(Protocol):
    """What the data side needs of a task head."""

    tokens: tuple[str, ...]
    init_args: dict[str, Any]

    def target(self, row: Row) -> Any: ...


class RowTaker(Protocol):
    """What the data side needs of an objective."""

    takes: Takes
    needs_question: bool
    init_args: dict[str, Any]

    @property
    def columns(self) -> Sequence[str]: ...

    def variants(self, row: Row) -> list[Row]: ...


class Encoder:
    """Without `token_loss`, a sample ends before its answer. `thinking` is for an objective that takes prompts.

    `preprocessing` is what the processor was configured with.
    """

    def __init__(
        self,
        processor: ProcessorMixin,
        frontend: Frontend,
        heads: Mapping[str, TargetReader],
        token_loss: bool,
        objective: RowTaker | None = None,
        thinking: bool = False,
        *,
        preprocessing: Preprocessing = Preprocessing(),  # noqa: B008 (frozen)
    ) -> None:
        self.processor = processor
        self.frontend = frontend
        self.heads = heads
        self.token_loss = token_loss
        self.objective = objective
        self.takes = objective.takes if objective else "answers"
        self._thinking = thinking and self.takes == "prompts"
        self.chat = Chat(processor, frontend)
        self.planner = frontend.planner(processor)
        self.head_tokens = {token: self.chat.token_ids[token] for head in heads.values() for token in head.tokens}
        self._preprocessing = preprocessing
        self._shrinker = Shrinker(processor, frontend, preprocessing)

    @cached_property
    def fingerprint(self) -> str:
        heads = [[name, _source_code(type(head)), head.init_args] for name, head in self.heads.items()]
        objective = self.objective and [*_effect_on_rows(self.objective), self._thinking]
        sizes = (self.planner.settings(), self._preprocessing.fit_tokens and self._preprocessing)
        return digest(self.chat.fingerprint(), *sizes, self.frontend, heads, objective, self.token_loss)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.chat.tokenizer, self.frontend.markers)

    def encode(self, row: Row, predicting: bool = False) -> Sample:
        sample = self.encode_with(self.planner, row, predicting)
        room = self._preprocessing.fit_tokens
        if room and longest(sample) > room:
            noted = replace(row, notes=(*row.notes, SHRUNK))
            if fitted := self._shrinker.fit(sample, room, partial(self.encode_with, row=noted, predicting=predicting)):
                return fitted[1]
        return sample

    def encode_with(self, planner: MediaPlanner, row: Row, predicting: bool) -> Sample:
        first, *others = self.objective.variants(row) if self.objective and not predicting else [row]
        sample = self._encode(planner, first, predicting)
        for number, other in enumerate(others, 1):
            sample.others.append(replace(self._encode(planner, other, predicting), targets={}, variant=number))
        return sample

    def _encode(self, planner: MediaPlanner, row: Row, predicting: bool) -> Sample:
        media = [planner.plan(part) for part in row.media]
        tokens = sum(self.frontend.tokens(item.grid) for item in media)
        limits.check_count(tokens, limits.MAX_MEDIA_TOKENS, "media tokens")
        if not predicting:
            refuse_other_units(row, media, self.frontend, is_reference=self.takes == "prompts")
        is_prompt = self.takes == "prompts" and not predicting
        turns, answer = self._turns(row, predicting or is_prompt)
        if is_prompt:
            turns, tools = CallFormat(self.chat.template).offering(row.turns, row.tools)
            sample = replace(self.prompt(replace(row, turns=turns, tools=tools), media, True, self._thinking), row=row)
            sample.columns = _without_pixels(row.fields)
            sample.exchange = replace(self._exchange(row, media, True), columns=sample.columns)
        elif predicting or not self.token_loss or answer == len(turns):
            prompt_media = media[: len(Row(turns[:answer]).media)]
            ids, _, start = self.chat.encode(turns[:answer], row.tools, prompt_media, ask=True)
            sample = Sample(ids[:start], np.full(start, IGNORE), prompt_media, prompt_length=start, row=row)
        else:
            ids, weights, start = self.chat.encode(turns, row.tools, media)
            labelled = weights > 0
            uneven = weights if (weights[labelled] != 1).any() else None
            sample = Sample(ids, np.where(labelled, ids, IGNORE), media, uneven, start, row=row)
        if self.objective and self.objective.columns and not is_prompt:
            sample.columns = row.columns(self.objective.columns)
        sample.values = {name: float(value) for name, value in row.values.items()}
        if not predicting:
            targets = {name: head.target(row) for name, head in self.heads.items()}
            sample.targets = {name: target for name, target in targets.items() if target is not None}
            if not is_prompt:
                self._require_lesson(row, turns, media, has_targets=bool(sample.targets))
        return sample

    def _require_lesson(self, row: Row, turns: tuple[Turn, ...], media: list[Media], has_targets: bool) -> None:
        learned = [turn for turn in turns if turn.is_learned and self.token_loss]
        empty = [turn for turn in learned if not turn.tool_calls and not self.chat.text_of(turn, media).strip()]
        if len(empty) == len(learned) and not has_targets:
            raise _nothing_to_learn(row, self.token_loss, self.takes)
        if len(empty) < len(learned) and any(not turn.reasoning for turn in empty):
            raise RowError("empty answer", "an assistant turn has no text", "Write it, or give it `loss: false`.")

    def to_answer(self, sample: Sample, predicting: bool, generation: Generation | None) -> Sample:
        """Adds what scores and predictions need: the question and answers as text, and with `generation` the prompt."""
        row = sample.row
        is_open = predicting or self.takes == "prompts"
        if row is None:
            return sample
        prompt = self.prompt(row, sample.media, is_open, generation.thinking) if generation else None
        exchange = sample.exchange or self._exchange(row, sample.media, is_open)
        if predicting and self.takes == "prompts":  # for an environment
            exchange = replace(exchange, columns=_without_pixels(row.fields))
        return replace(sample, exchange=exchange, prompt=prompt)

    def prompt(self, row: Row, media: list[Media], is_open: bool, thinking: bool) -> Sample:
        turns, answer = self._turns(row, is_open)
        return self.asking(turns[:answer], row.tools, media[: len(Row(turns[:answer]).media)], thinking)

    def asking(
        self, turns: Sequence[Turn], tools: Sequence[dict[str, Any]], media: list[Media], thinking: bool
    ) -> Sample:
        ids, _, start = self.chat.encode(turns, tools, media, True, enable_thinking=thinking)
        opened = re.search(r"<think>\s*$", self.chat.tokenizer.decode(ids[start:])) if start < len(ids) else None
        return Sample(ids, np.full(len(ids), IGNORE), media, prompt_length=start, opening=opened[0] if opened else "")

    def _exchange(self, row: Row, media: list[Media], predicting: bool) -> Exchange:
        answer = _answer_place(row, predicting)
        question = next((turn for turn in reversed(row.turns[:answer]) if turn.role == "user"), Turn("user", ()))
        written = [self.chat.written(turn, media) for turn in row.turns[answer : answer + 1]]
        references = row.answers or tuple(without_thinking(text) for text in written)
        scale = next((pixels_per_unit(item, self.frontend) for item in media if not item.is_video), None)
        asked = self.chat.text_of(question, media)
        turns = tuple(self._with_boxes_written(turn, media) for turn in row.turns[:answer])
        return Exchange(
            row.id, asked, references, row.spans, scale, row.group, options=row.options, turns=turns, tools=row.tools
        )

    def _with_boxes_written(self, turn: Turn, media: list[Media]) -> Turn:
        parts: list[Part] = []
        for is_media, run in groupby(turn.parts, lambda part: isinstance(part, Image | Video)):
            piece = replace(turn, parts=tuple(run))
            parts += piece.parts if is_media else [self.chat.text_of(piece, media)]
        return replace(turn, parts=tuple(parts))

    def _turns(self, row: Row, predicting: bool) -> tuple[tuple[Turn, ...], int]:
        """The turns with every head token in the prompt, and the place of the last answer."""
        turns = list(row.turns)
        answer = _answer_place(row, predicting)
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
        self.table = table
        self.reader = reader
        self.encoder = encoder
        self.predicting = predicting
        self.guard = guard
        facts = (table.fingerprint, table.folder, encoder.fingerprint, predicting, settings, guard is None)
        self.fingerprint = digest(*facts) if table.fingerprint else ""

    def __len__(self) -> int:
        return len(self.table)

    def sample(self, number: int) -> Sample:
        record = self.table.record(number)
        row = with_remarks(self.reader(record), record)
        if self.guard:
            self.guard(row)
        return self.encoder.encode(row, self.predicting)

    def where(self, number: int) -> str:
        return self.table.where(number)

    def id_of(self, number: int, default: int) -> str | int | None:
        """For a bad row. None if not even its record can be read."""
        try:
            row_id = self.reader.id_of(self.table.record(number))
        except UserError:
            return None
        return default if row_id is None else row_id


def _nothing_to_learn(row: Row, token_loss: bool, takes: Takes) -> RowError:
    cause = "no assistant turn has text to learn" if token_loss else "the row has no head target"
    remedy = "Add the answer, or remove the row." if token_loss else "Name its key in the head's `field`."
    if token_loss and row.turns[-1].role != "assistant":
        wanted = ["chosen", "rejected"] if takes == "pairs" else ["answer"]
        has_question = any(isinstance(part, str) for part in row.turns[-1].parts)
        remedy = naming_remedy(row.fields, row.unused, wanted if has_question else ["question", *wanted])
    keys = ", ".join(map(limits.brief, list(row.fields)[:20]))
    return RowError("nothing to learn", f"{cause}; the row's keys are {keys}", remedy)


def without_thinking(text: str) -> str:
    """Reasoning that was cut off is no answer."""
    if "</think>" in text:
        return text.rpartition("</think>")[2].lstrip("\n")
    return "" if text.lstrip().startswith("<think>") else text


def _without_pixels(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in fields.items() if not _holds_pixels(value)}


def _holds_pixels(value: Any) -> bool:
    cells = value if isinstance(value, list) else [value]
    return any(isinstance(cell, bytes | dict) and kind_of(cell) for cell in cells)


def _answer_place(row: Row, predicting: bool) -> int:
    """The last assistant turn; for a row that is still to be answered, the place after its end."""
    places = [place for place, turn in enumerate(row.turns) if turn.role == "assistant"]
    is_open = not places or predicting and places[-1] != len(row.turns) - 1
    return len(row.turns) if is_open else places[-1]


def _effect_on_rows(objective: RowTaker) -> list[object]:
    """Its arguments count only if `variants` can see them. So a sweep over a loss's setting indexes once."""
    variants = _source_code(type(objective).variants).replace("self.columns", "")
    sees_arguments = len(re.findall(r"\b(?:self|super)\b", variants)) != 1
    return [_source_code(type(objective)), objective.takes, objective.columns, sees_arguments and objective.init_args]


def _source_code(kind: Callable[..., Any]) -> str:
    """An edit to a head may change its targets, and with them the index."""
    try:
        return inspect.getsource(kind)
    except (OSError, TypeError):
        return f"{kind.__qualname__} at {id(kind)}"
