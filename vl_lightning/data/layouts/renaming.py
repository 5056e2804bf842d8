"""Puts a record under our keys: by the source's `ignore`, templates and `columns`, and by common spellings."""

import difflib
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.messages import role_of
from vl_lightning.data.layouts.remedies import columns_line
from vl_lightning.data.layouts.templates import Learned, field_names, filled, is_filled, value_at
from vl_lightning.data.layouts.values import Record, is_blank, present
from vl_lightning.data.layouts.watched import Watched, peek, watch
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import RowError, did_you_mean, require
from vl_lightning.options import Source

COLUMN_ABSENT = "a key named in `columns` is absent"
OWN_SYSTEM = "the row has a system turn of its own, so `system` is not used"
OWN_TURNS = "the row has turns of its own, so `prompt` is not used"
_TURNS = (*keys.CHAT, "texts")
_EMPTY_IS_NULL = {*keys.QUESTION, *keys.ANSWER, *keys.OPTIONS, *keys.HINT, "video_start", "video_end"}
# Where a row has several of these, the first is what it is scored against.
_TARGETS = ("chosen", *keys.ANSWER, "answers", *keys.SPANS, "detections", "solution", "ground_truth")


class Renamer:
    def __init__(self, source: Source, predicting: bool, has_heads: bool) -> None:
        for ours, theirs in source.columns.items():
            require(
                ours in keys.ALL and isinstance(theirs, str),
                f"The columns of {source.path} map {ours!r} to {theirs!r}.{did_you_mean(str(ours), keys.ALL)} "
                f"Write {{our key: your name}}, where our key is one of: {', '.join(keys.ALL)}.",
            )
        self._source = source
        self._predicting = predicting
        # Rows that need no answer may show a `response` or `caption`, which only a missing answer would make one.
        self._targets = ("answer",) if predicting or has_heads else _TARGETS
        self._ignored = set(map(keys.plain, source.ignore))
        self._ignored_stems = tuple(name[:-1] for name in self._ignored if name.endswith("*"))
        self._shown = {"prompt": set(field_names(source.prompt)), "system": set(field_names(source.system))}
        self._answer_fields = set(field_names(source.answer))
        answer_keys = {*keys.ANSWER, "answers", "detections"}
        self.names_the_answer = source.answer is not None or bool(source.columns.keys() & answer_keys)
        self.names_the_question = bool(source.columns.keys() & keys.QUESTION)

    def ignores(self, path: tuple[str, ...]) -> bool:
        return keys.plain(path[-1]) in self._ignored or keys.plain(".".join(path)) in self._ignored

    def __call__(self, record: Record, notes: list[str]) -> tuple[Watched, list[str]]:
        """Also returns the record's own keys that gave way to a column or template."""
        known, overridden = self.renamed(record, notes)
        if not _has_media(known):
            _adopt_media(known)
        return known, overridden

    def renamed(self, record: Record, notes: list[str]) -> tuple[Watched, list[str]]:
        """By the source's settings alone."""
        known = self._plainly_named(record)
        ours = self._columns(known, record, notes)
        named = Watched({**known, **{name: value for name, value in ours.items() if value is not None}})
        ours |= self._templates(named, notes)
        known.read |= named.read & known.keys()

        overridden = []
        for theirs in map(keys.plain, self._source.columns.values()):
            known.pop(theirs, None)
        for name in ours:
            for rival in next((group for group in keys.GROUPS if name in group), (name,)):
                is_caption = rival == "text" and name not in self._source.columns
                if rival in known and not is_caption:
                    if rival not in known.read:
                        overridden.append(rival)
                    del known[rival]
        known |= {name: value for name, value in ours.items() if not is_blank(value)}
        known.read -= ours.keys() - named.read
        return known, overridden

    def _plainly_named(self, record: Record) -> Watched:
        known = Watched()
        for key, value in record.items():
            name = keys.plain(key)
            is_null = is_blank(value) and (name in _EMPTY_IS_NULL or not isinstance(value, str))
            if is_null or name in self._ignored or self._ignored_stems and _stem_in(name, self._ignored_stems):
                continue
            is_free = name == key or name not in record and name not in known
            known[name if is_free else str(key)] = watch(value)
        return known

    def _columns(self, known: Watched, record: Record, notes: list[str]) -> dict[str, Any]:
        ours = {}
        for name, theirs in self._source.columns.items():
            value = _gathered(known, theirs) if theirs.endswith("*") else value_at(known, theirs)
            if value is None and self._predicting and name in known:
                continue  # asked under our own key
            ours[name] = value
            if value is None:
                _refuse_misspelling(name, theirs, record)
                notes.append(COLUMN_ABSENT)
        return ours

    def _templates(self, named: Watched, notes: list[str]) -> dict[str, str]:
        source = self._source
        texts = {}
        if isinstance(source.prompt, Learned):
            if not present(named, _TURNS) and self._fits(source.prompt, named):
                texts["question"] = filled(source.prompt, named, "prompt")
        elif source.prompt is not None and present(named, _TURNS):
            notes.append(OWN_TURNS)
        elif source.prompt is not None:
            self._refuse_leak("prompt", named)
            texts["question"] = filled(source.prompt, named, "prompt")
        if source.system is not None and _has_system_turn(named):
            notes.append(OWN_SYSTEM)
        elif source.system is not None:
            self._refuse_leak("system", named)
            texts["system"] = filled(source.system, named, "system")
        lacks_answer = self._predicting and any(value_at(named, name) is None for name in self._answer_fields)
        if source.answer is not None and not lacks_answer:
            texts["answer"] = filled(source.answer, named, "answer")
        return texts

    def _fits(self, prompt: Learned, named: Watched) -> bool:
        if not self._shown["prompt"]:
            return not present(named, [key for key in keys.QUESTION if key != "text" or not _has_media(named)])
        values = [value_at(dict(named.items()), name) for name in self._shown["prompt"] - {"hint"}]
        return not any(value is None or isinstance(value, str) and is_filled(prompt, value) for value in values)

    def _refuse_leak(self, setting: str, named: Watched) -> None:
        shown = self._shown[setting]
        if not shown:
            return
        if self._source.answer is not None:
            leaked = self._answer_fields if self._answer_fields <= shown else set()
        else:
            target = present(named, self._targets) or "answer"
            theirs = keys.plain(self._source.columns.get(target, target))
            leaked = shown & {target, theirs, "answers", "reward_model", "reward_model.ground_truth"}
        if leaked:
            detail = f"the source's `{setting}` holds {{{min(leaked)}}}, which shows the model the row's answer"
            remedy = "Take it out. To show the answer's form, write it without braces, such as <answer>."
            raise RowError("prompt holds the answer", detail, remedy)


def _has_media(known: Record) -> bool:
    return bool(present(known, (*keys.IMAGES, *keys.VIDEOS, "vid")))


def _has_system_turn(known: Record) -> bool:
    messages = peek(known, present(known, keys.CHAT) or "prompt")
    return isinstance(messages, list) and bool(messages) and role_of(messages[0]) == "system"


def _stem_in(name: str, stems: tuple[str, ...]) -> bool:
    """Whether it is one of a series, such as `a*` stands for: the stem and a letter or number."""
    marks = (name[len(stem) :].lstrip("_-") for stem in stems if name.startswith(stem))
    return any(len(mark) == 1 or mark.isdigit() for mark in marks)


def _gathered(known: Watched, pattern: str) -> Record | None:
    """`ending*` gives ending0, ending1 and so on, by their marks."""
    columns = keys.series(known).get(keys.plain(pattern).rstrip("*_-"), {})
    return {mark: known.pop(name) for mark, name in columns.items()} or None


def _refuse_misspelling(ours: str, theirs: str, record: Record) -> None:
    """Rows may lack a key, but hardly have one that is nearly the same."""
    names = [keys.plain(key) for key in record]
    wanted = keys.plain(theirs)
    if wanted in names or "." in wanted:
        return
    for close in difflib.get_close_matches(wanted, names, n=1, cutoff=0.85):
        if not keys.series([wanted, close]):
            remedy = f"Correct it, as in {columns_line({ours: close})}."
            raise RowError("missing key", f"`columns` names {theirs!r}, and the row has {close!r}", remedy)


def _adopt_media(known: Watched) -> None:
    """Takes the first key that is a common name for media and holds some. A local file comes before a URL."""
    for key, value in sorted(known.items(), key=lambda item: "url" in item[0]):
        if keys.MEDIA_ALIAS.fullmatch(key):
            kind = kind_of(value[0] if isinstance(value, list) and value else value)
            if kind in ("image", "video"):
                known["video" if "video" in key else kind] = known.pop(key)
                return
