"""A row as a teacher reads it: with its own template, pixels and prompt, and then the student's answer."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from vl_lightning.data.chat import Chat
from vl_lightning.data.encoding import Encoder, without_thinking
from vl_lightning.data.layouts.templates import field_names, filled, value_at
from vl_lightning.data.layouts.values import is_blank
from vl_lightning.data.row import Box, Image, Part, Row, Turn, Video
from vl_lightning.data.sample import Sample
from vl_lightning.errors import RowError
from vl_lightning.files import digest
from vl_lightning.pack import IGNORE

NO_HINT = "the row has no `hint` for the teacher's prompt"
_NO_THOUGHT = "\n</think>\n\n"


@dataclass
class TeacherView:
    encoder: Encoder
    """The teacher's."""
    prompt: str | None
    system: str | None
    learned_system: str | None
    """For rows that have none."""

    @property
    def fingerprint(self) -> str:
        return digest(self.encoder.fingerprint, self.prompt, self.system, self.learned_system)

    def notes(self, row: Row) -> list[str]:
        wants_hint = "hint" in field_names(self.prompt) + field_names(self.system)
        return [NO_HINT] if wants_hint and is_blank(value_at(row.fields, "hint")) else []

    def of(self, sample: Sample, chat: Chat) -> Sample:
        """`chat` is the student's."""
        assert sample.row is not None
        row = self._shown(sample.row, sample, chat)
        is_prompt = self.encoder.takes == "prompts"
        try:
            shown = self.encoder.encode(row, predicting=not (is_prompt or sample.label_count))
        except RowError as error:
            raise RowError(error.kind, f"for the teacher, {error.detail}", error.remedy) from error
        self._require_same_boxes(sample, shown, chat)
        bare = Sample(shown.input_ids, shown.labels, shown.media, prompt_length=shown.prompt_length)
        if is_prompt:
            return bare.extended(self._to_open_alike(sample.opening, shown.opening), is_learned=False)
        return _with_answers_of(sample, bare)

    def _shown(self, row: Row, sample: Sample, chat: Chat) -> Row:
        turns = list(row.turns)
        asked = max(place for place, turn in enumerate(turns) if turn.role == "user")
        record = dict(row.fields) | {"question": chat.text_of(turns[asked], sample.media)}
        if turns[-1].role == "assistant":
            record["answer"] = without_thinking(chat.written(turns[-1], sample.media))
        elif row.answers:
            record["answer"] = row.answers[0]
        if self.prompt is not None:
            turns[asked] = replace(turns[asked], parts=_reworded(turns[asked].parts, self.prompt, record))
        has_system = turns[0].role == "system"
        system = self.learned_system if self.system is None and not has_system else self.system
        if system is not None:
            text = filled(system, record, "teacher_system")
            turns[: int(has_system)] = [Turn("system", (text,))] if text else []
        return replace(row, turns=tuple(turns))

    def _require_same_boxes(self, sample: Sample, shown: Sample, chat: Chat) -> None:
        assert sample.row is not None
        for turn in sample.row.turns:
            if not (turn.is_learned and any(isinstance(part, Box) for part in turn.parts)):
                continue
            of_student = chat.text_of(turn, sample.media)
            of_teacher = self.encoder.chat.text_of(turn, shown.media)
            if of_student != of_teacher:
                raise RowError(
                    "teacher writes other boxes",
                    f"the student writes {of_student[:80]!r} where the teacher writes {of_teacher[:80]!r}",
                    "Use a teacher of the student's generation. Where boxes are in pixels, give both the same size.",
                )

    def _to_open_alike(self, of_student: str, of_teacher: str) -> list[int]:
        """A template may open a thought that the other's does not."""
        if bool(of_student) == bool(of_teacher):
            return []
        return self.encoder.chat.tokenizer.encode(of_student or _NO_THOUGHT, add_special_tokens=False)


class TaughtEncoder(Encoder):
    """Gives each sample that trains or is scored its `for_teacher`."""

    def __init__(self, view: TeacherView, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.view = view

    @cached_property
    def fingerprint(self) -> str:
        return digest(super().fingerprint, self.view.fingerprint)

    def encode(self, row: Row, predicting: bool = False) -> Sample:
        if predicting:
            return super().encode(row, predicting)
        sample = super().encode(replace(row, notes=(*row.notes, *self.view.notes(row))))
        for variant in (sample, *sample.others):
            variant.for_teacher = self.view.of(variant, self.chat)
        return sample


def _reworded(parts: tuple[Part, ...], prompt: str, record: dict[str, Any]) -> tuple[Part, ...]:
    """Media that come before the question stay there, and {question} keeps those within it."""
    before, question, after = prompt.partition("{question}")
    media = [part for part in parts if isinstance(part, Image | Video)]
    kept = list(parts) if question else media
    start = next((place for place, part in enumerate(kept) if not isinstance(part, Image | Video)), len(kept))
    before, after = (filled(text, record, "teacher_prompt") for text in (before, after))
    return tuple(part for part in (*kept[:start], before, *kept[start:], after) if part)


def _with_answers_of(sample: Sample, shown: Sample) -> Sample:
    """Exactly the student's labels. Templates may write an answer differently, as with an empty thought before it."""
    answers = _labelled_runs(sample)
    places = _labelled_runs(shown)
    if len(answers) != len(places):
        detail = f"the student's chat template has {len(answers)} answer(s), and the teacher's {len(places)}"
        raise RowError("teacher's template differs", detail, "Split the chat into rows with one answer each.")
    result = Sample(np.zeros(0, np.int64), np.zeros(0, np.int64), shown.media, prompt_length=shown.prompt_length)
    done = 0
    for (start, stop), (first, last) in zip(answers, places, strict=True):
        answer = sample.input_ids[start:stop]
        if np.array_equal(shown.input_ids[done:last][-len(answer) :], answer):
            before = shown.input_ids[done : last - len(answer)]
        elif done <= shown.prompt_length <= first:  # the last answer, after what the student's template opens it with
            before = np.append(
                shown.input_ids[done : shown.prompt_length], sample.input_ids[sample.prompt_length : start]
            )
        else:
            before = shown.input_ids[done:first]
        result = result.extended(before, is_learned=False).extended(answer, is_learned=True)
        done = last
    return result.extended(shown.input_ids[done:], is_learned=False)


def _labelled_runs(sample: Sample) -> list[list[int]]:
    """The start and stop of each."""
    is_labelled = np.pad(sample.labels != IGNORE, 1)
    return np.flatnonzero(np.diff(is_labelled)).reshape(-1, 2).tolist()
