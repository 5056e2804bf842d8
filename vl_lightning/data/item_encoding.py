"""A query with its documents -> samples whose last token's state is the vector."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import xxhash

from vl_lightning.data import limits
from vl_lightning.data.encoding import Encoder
from vl_lightning.data.frontend import MediaPlanner
from vl_lightning.data.media.access import name_of
from vl_lightning.data.media.pages import Page
from vl_lightning.data.row import Part, Row, Video
from vl_lightning.data.sample import Item, Sample
from vl_lightning.files import digest
from vl_lightning.options import Generation
from vl_lightning.pack import IGNORE, Exchange

_NAME_LENGTH = 300


class ItemEncoder(Encoder):
    """An item is its chat, the opening of an answer, and the family's last end token."""

    @classmethod
    def beside(cls, other: Encoder) -> Self:
        """With its processor and sizes."""
        if isinstance(other, cls):
            return other
        return cls(other.processor, other.frontend, {}, True, preprocessing=other._preprocessing)

    @cached_property
    def fingerprint(self) -> str:
        return digest(super().fingerprint, "items")

    def encode(self, row: Row, predicting: bool = False) -> Sample:
        """A long item shrinks its own media alone, so that a document is the same in every row."""
        variants = self.objective.variants(row) if self.objective and not predicting else [row]
        query, *documents = [Encoder.encode(self, replace(item, documents=()), predicting=True) for item in variants]
        assert query.row is not None
        notes = [note for sample in (query, *documents) if sample.row for note in sample.row.notes]
        return _linked(replace(query, row=replace(variants[0], notes=tuple(notes))), documents)

    def encode_with(self, planner: MediaPlanner, row: Row, predicting: bool) -> Sample:
        query, *documents = [self._item(planner, item) for item in (row, *row.documents)]
        return _linked(query, documents)

    def to_answer(self, sample: Sample, predicting: bool, generation: Generation | None) -> Sample:
        row = sample.row
        assert row is not None and sample.item is not None
        question = self.chat.text_of(row.turns[-1], sample.media)
        references = tuple(document.name for document in sample.item.positives)
        exchange = Exchange(row.id, question, references, (), None, row.group, turns=row.turns)
        return replace(sample, exchange=exchange, columns={"is_query": row.is_query} if predicting else {})

    def _item(self, planner: MediaPlanner, row: Row) -> Sample:
        media = [planner.plan(part) for part in row.media]
        tokens = sum(self.frontend.tokens(item.grid) for item in media)
        limits.check_count(tokens, limits.MAX_MEDIA_TOKENS, "media tokens")
        ids, _, _ = self.chat.encode(row.turns, (), media, ask=True)
        ids = np.append(ids, self.vocabulary.ends[-1])
        shown = repr([(item.key, item.seconds_per_step) for item in media])
        key = xxhash.xxh3_64_intdigest(shown.encode() + ids.tobytes())
        name = " ".join(_name_of(part) for part in row.turns[-1].parts)[:_NAME_LENGTH]
        item = Item(key, name, is_query=row.is_query)
        labels = np.full(len(ids), IGNORE)
        return Sample(ids, labels, media, prompt_length=len(ids), row=row, values=dict(row.values), item=item)


def _linked(query: Sample, documents: list[Sample]) -> Sample:
    """Each document once. One that the row lists on both sides is a positive."""
    by_key: dict[int, Sample] = {}
    for document in sorted(documents, key=lambda document: not document.values.get("positive")):
        assert document.item is not None
        by_key.setdefault(document.item.key, replace(document, variant=len(by_key) + 1))
    others = list(by_key.values())
    positives = tuple(other.item for other in others if other.item and other.values.get("positive"))
    negatives = tuple(other.item for other in others[len(positives) :] if other.item)
    assert query.item is not None
    return replace(query, others=others, item=replace(query.item, positives=positives, negatives=negatives))


def _name_of(part: Part) -> str:
    if isinstance(part, str):
        return part
    source = getattr(part, "source", "")
    if isinstance(part, Video) and isinstance(source, tuple):
        source = source[0].source
    name = os.path.basename(name_of(source)) if isinstance(source, str) else name_of(source)
    return f"[{name}, page {part.number}]" if isinstance(part, Page) else f"[{name}]"
