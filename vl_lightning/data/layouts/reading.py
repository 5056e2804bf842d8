"""One record on its way to turns: its layout, and what its further keys add to those."""

from dataclasses import dataclass, field
from typing import Any

from vl_lightning.data import limits
from vl_lightning.data.layouts import flat, keys, prompts, temporal
from vl_lightning.data.layouts.choices import letters_of, place_options, read_options
from vl_lightning.data.layouts.content import read_content
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.messages import read_messages, read_pair
from vl_lightning.data.layouts.objects import detections_answer, place_objects
from vl_lightning.data.layouts.sizes import with_options
from vl_lightning.data.layouts.tags import place_media, place_named_images
from vl_lightning.data.layouts.values import Record, as_text, first, is_blank, objects_at, present
from vl_lightning.data.layouts.watched import Watched, peek
from vl_lightning.data.limits import brief
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.row import Image, Takes, Video
from vl_lightning.errors import RowError


@dataclass
class Reading:
    record: Record
    known: Watched
    """The record under our keys."""
    locator: Locator
    takes: Takes
    predicting: bool
    notes: list[str]
    names: dict[str, str]
    """The record's own names for some of our keys."""
    answer_is_named: bool = False
    """By the source, so it also answers a chat that ends in a question."""
    answer_is_template: bool = False
    side: str | None = None
    """The side of a pair that `answer` holds."""
    kept_back: frozenset[str] = frozenset()
    """Keys that the objective reads, and the model must not see."""
    needs_question: bool = True

    drafts: list[Draft] = field(default_factory=list)
    question_key: str | None = None
    answer_key: str | None = None
    answers: tuple[str, ...] = ()
    options: dict[str, str] = field(default_factory=dict)
    spans: tuple[temporal.Span, ...] = ()

    def read(self) -> None:
        known = self.known
        if not self.answer_is_template and not self.side:
            flat.adopt_whole_chat(known)
        media = self._listed_media()
        self.answers = flat.read_answers(known)
        has_turns = present(known, (*keys.CHAT, "texts"))
        is_temporal = not has_turns and "detections" not in known and temporal.is_temporal(known)
        if has_turns:
            self._read_chat()
        elif is_temporal:
            temporal.adopt_span(known)
            self.drafts = [temporal.temporal_question(known)]
        else:
            self._read_flat()
        self._check_turns()
        self._add_system()
        self._add_hints()
        limits.check_text(sum(len(draft.text) + len(draft.reasoning or "") for draft in self.drafts))
        self._add_options()
        self._place_media(media)
        if "detections" in known.read:
            self._require_one_image()
        place_objects(self.drafts, known)
        temporal.place_clip(self.drafts, known)
        videos = [part for draft in self.drafts for part in draft.parts if isinstance(part, Video)]
        if (videos or is_temporal) and present(known, keys.SPANS):  # Text has spans of other kinds.
            self.spans = temporal.read_spans(first(known, keys.SPANS), videos, self.notes)
        if is_temporal and self.spans:
            self.drafts.append(Draft("assistant", [temporal.spans_text(self.spans)]))

    def _read_chat(self) -> None:
        known = self.known
        if not (key := present(known, keys.CHAT)):
            pairs = objects_at(known, "texts", "texts")
            limits.check_count(2 * len(pairs), limits.MAX_TURNS, "turns")
            self.drafts = [draft for pair in pairs for draft in read_pair(pair)]
            return
        self.drafts = drafts = read_messages(objects_at(known, key, "the messages"), self.locator)
        old = drafts[-1] if drafts and drafts[-1].role == "assistant" else None
        answer_key = present(known, (*keys.ANSWER, "detections"))
        if old and answer_key and (self.side or self.takes == "prompts" and self.answer_is_named):
            drafts.pop()
        elif old and answer_key and self.takes == "prompts":
            prompts.refuse_two_references(old, known[answer_key], self.names.get(answer_key, answer_key))
        if drafts and drafts[-1].role != "assistant" and (self.side or self.answer_is_named or self.takes == "prompts"):
            drafts += self._answer()
        if old and self.side == "chosen" and old.text.strip() != drafts[-1].text.strip():
            detail = f"the chat ends in the assistant turn {brief(old.text)}, which is not the chosen answer"
            raise RowError("prefilled turn", detail, "Remove that turn, or move its text into the question.")

    def _read_flat(self) -> None:
        known = self.known
        self.question_key = present(known, keys.QUESTION)
        answer = self._answer()
        if self.question_key:
            self.drafts = flat.read_question(known, self.locator) + answer
        elif not self.needs_question:
            self.drafts = [Draft("user", []), *answer]
        else:
            self.drafts = [flat.missing_question(known, self.record, bool(answer)), *answer]

    def _answer(self) -> list[Draft]:
        known = self.known
        key = present(known, keys.ANSWER)
        if key is None and "detections" in known:
            return [detections_answer(known)]
        if key and self.answer_is_template:
            return [Draft("assistant", [as_text(known[key], "the answer")])]
        if key and not self.side:
            self.answer_key = self.names.get(key, key)
            is_learned = self.takes != "prompts" and not self.predicting
            is_listed = isinstance(peek(known, key), list) and "answers" not in known
            if is_learned and is_listed and not read_options(Watched(known)):
                flat.refuse_listed_answer(peek(known, key), self.answer_key)
        return flat.read_answer(known, self.answers, self.locator, self.notes)

    def _check_turns(self) -> None:
        if not any(draft.role == "user" for draft in self.drafts):
            roles = brief([draft.role for draft in self.drafts])
            raise RowError("no user turn", f"the row's roles are {roles}", "Add the user's message.")
        for draft, following in zip(self.drafts, self.drafts[1:], strict=False):
            is_empty = all(isinstance(part, str) and is_blank(part) for part in draft.parts)
            if draft.role == "user" and following.role == "assistant" and is_empty and self.needs_question:
                remedy = "Write the question. To ask with an image alone, write <image>."
                raise RowError("no question", "a user turn is empty", remedy)

    def _add_system(self) -> None:
        if self.drafts[0].role != "system" and (system := first(self.known, keys.SYSTEM)):
            content = system if isinstance(system, list) else as_text(system, "system")
            self.drafts.insert(0, read_content(content, "system", self.locator))

    def _add_hints(self) -> None:
        """A chat's own `context` is seldom meant for the model, which has the whole conversation."""
        question = next(draft for draft in reversed(self.drafts) if draft.role == "user")
        for key in keys.HINT if self.question_key else keys.HINT[:1]:
            hint = peek(self.known, key)
            if hint is None or key in self.known.read or key in self.kept_back or kind_of(hint):
                continue
            if key != "hint" and not isinstance(hint, str):
                continue
            text = as_text(self.known[key], key)
            if text.strip() not in question.text:
                question.parts.insert(0, f"{text}\n")

    def _add_options(self) -> None:
        if not (options := read_options(self.known)):
            return
        limits.check_text(sum(map(len, options.texts.values())))
        self.options = options.texts
        last = self.drafts[-1]
        is_text = last.role == "assistant" and last.parts and all(isinstance(part, str) for part in last.parts)
        given = self._given_answer() if is_text else None
        if not place_options(self.drafts, options, given) or given is None:
            return
        try:
            letters = letters_of(given, options, self.notes)
        except RowError:
            if not self.predicting:  # a test set may hide its answers behind a -1
                raise
            return
        if letters:
            last.parts = [letters]
        by_text = {text: letter for letter, text in reversed(options.texts.items())}
        self.answers = () if isinstance(given, list) else tuple(by_text.get(text, text) for text in self.answers)

    def _given_answer(self) -> Any:
        """With its type, which tells a place from an option's text."""
        key = present(self.known, keys.ANSWER)
        value = peek(self.known, key) if key in self.known.read else None
        if key is None and len(self.answers) == len(set(self.answers)) > 1:
            return list(self.answers)
        if key is None and len(self.answers) == 1:
            value = peek(self.known, "answers")
        entries = value if isinstance(value, list) else [value]
        is_plain = entries and all(isinstance(entry, str | int | float) for entry in entries)
        return value if is_plain and not isinstance(value, str) else self.drafts[-1].text

    def _listed_media(self) -> dict[str, list[Any]]:
        known = self.known
        if audio := known.get("audios") or known.get("audio"):
            raise RowError("audio file", brief(audio), "The model takes images and videos only; remove it.")
        media: dict[str, list[Any]] = {}
        for kind, names, read in (
            ("image", keys.IMAGES, self.locator.images),
            ("video", keys.VIDEOS, self.locator.videos),
        ):
            for name in names:
                if name in known and not media.get(kind):
                    media[kind] = read(known[name])
        if "vid" in known and not media.get("video"):
            media["video"] = [self.locator.video_named(as_text(known["vid"], "vid"))]
        return media

    def _place_media(self, media: dict[str, list[Any]]) -> None:
        known = self.known
        if not media.get("image"):
            names = [match for key in known if (match := keys.NUMBERED_IMAGE.fullmatch(key))]
            numbered = {int(name[1]): Image(self.locator.source(known[name[0]])) for name in names}
            if unnamed := place_named_images(self.drafts, self.locator, dict(sorted(numbered.items()))):
                media["image"] = unnamed
        if not media:  # a tag beside an empty cell has lost its file, and is no text
            empty = {keys.plain(key) for key, value in self.record.items() if is_blank(value)}
            media = {kind: [] for kind, names in (("image", keys.IMAGES), ("video", keys.VIDEOS)) if empty & {*names}}
        place_media(self.drafts, media, self.notes)
        for draft in self.drafts:
            draft.parts = [self._sized(part) if isinstance(part, Image | Video) else part for part in draft.parts]

    def _sized(self, part: Image | Video) -> Image | Video:
        """By the row's settings for all its media. A part's own win."""
        if isinstance(shared := self.known.get("chat_template_kwargs"), dict):  # ms-swift's
            part = with_options(part, shared)
        if isinstance(part.source, tuple) and "sample_fps" in self.known:
            part = with_options(part, {"fps": self.known["sample_fps"]})
        return part

    def _require_one_image(self) -> None:
        images = sum(isinstance(part, Image) for draft in self.drafts for part in draft.parts)
        if images > 1:
            remedy = "Give each image a row, or use <bbox> tags with `objects` and its `image_id`."
            raise RowError("boxes on several images", f"the row has `detections` and {images} images", remedy)
