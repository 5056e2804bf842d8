"""How one adapter reads a question or a row."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import PIL.Image

from vl_lightning.data.containers.held import as_stored
from vl_lightning.data.encoding import Encoder
from vl_lightning.data.item_encoding import ItemEncoder
from vl_lightning.data.layouts import RowReader
from vl_lightning.data.layouts.matches import MatchReader
from vl_lightning.data.layouts.templates import value_at
from vl_lightning.data.row import Row
from vl_lightning.errors import require
from vl_lightning.metrics.confidence.calibration import conditions
from vl_lightning.metrics.confidence.rating import Rater
from vl_lightning.options import Generation, Source, generation_over
from vl_lightning.templates import Templates
from vl_lightning.tuning.adapter import Description
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.switching import SwitchedAdapter

Location = str | os.PathLike[str]
Picture = Location | bytes | PIL.Image.Image


@dataclass
class Voice:
    """An adapter, with its own tokenizer, media sizes, templates and generation settings."""

    adapter: SwitchedAdapter | None
    encoder: Encoder
    description: Description
    tuning: Tuning

    @classmethod
    def of(cls, adapter: SwitchedAdapter | None, tuning: Tuning, description: Description) -> Self:
        writes_text = description.settings.get("token_loss_weight", 1) > 0
        frontend = tuning.spec.frontend
        kind = ItemEncoder if description.settings.get("embeds") else Encoder
        encoder = kind(tuning.processor(), frontend, tuning.heads, writes_text, preprocessing=tuning.preprocessing)
        return cls(adapter, encoder, description, tuning)

    @property
    def embeds(self) -> bool:
        return isinstance(self.encoder, ItemEncoder)

    def generation(self, given: Mapping[str, Any]) -> Generation:
        return generation_over(self.description.settings.get("generation", {}), given, "generation")

    def rater(self, options: Generation, tools: Sequence[str] | None) -> Rater:
        present = conditions(options, self.tuning.preprocessing, self.tuning.quantization, tools)
        return Rater(self.encoder.vocabulary, self.description.calibration, present)

    def row_of_question(
        self,
        question: str | None,
        images: Picture | Sequence[Picture],
        video: Location | Sequence[Picture] | None,
        system: str | None,
        source: str | None,
        of_environment: Sequence[str] | None = None,
    ) -> Row:
        """From the arguments of `ask`."""
        templates = self.templates(source, has_system=system is not None)
        has_question = question is not None or templates.prompt or images or video
        require(has_question or of_environment is not None, "Give a question.")
        record: dict[str, Any] = {} if question is None else templates.record_for(question)
        if system is not None:
            templates = replace(templates, system=None)
        if system:
            record["system"] = system
        if pictures := (list(images) if isinstance(images, list | tuple) else [images]):
            record["images"] = pictures
        if video is not None:
            record["videos"] = [video]
        return self.read(as_stored(record), replace(templates, columns={}), of_environment)

    def row_of_record(
        self, record: Mapping[str, Any], source: str | None, of_environment: Sequence[str] | None = None
    ) -> Row:
        templates = self.templates(source, has_system="system" in record or "messages" in record)
        return self.read(as_stored(record), templates, of_environment)

    def templates(self, source: str | None, has_system: bool) -> Templates:
        stored = self.description.templates
        templates = Templates.of_source(stored, source) if source else Templates.common_to(stored)
        systems = [Templates.of_source(stored, name).system for name in stored]
        require(
            has_system or templates.system is not None or source or not (systems and all(systems)),
            f"The run's sources have different system turns. Give one, or name a source: {', '.join(stored)}.",
        )
        return templates

    def read(self, record: dict[str, Any], templates: Templates, of_environment: Sequence[str] | None = None) -> Row:
        """As validation would. `of_environment` has the keys that an environment reads, if there is one."""
        columns = {ours: theirs for ours, theirs in templates.columns.items() if value_at(record, theirs) is not None}
        source = templates.as_fallback().under(Source("row", columns=columns))
        if self.embeds:
            return MatchReader(source, None, predicting=True)(record)
        heads = [head.target for head in self.encoder.heads.values()]
        knows_captions = self.description.settings.get("text_is_caption", False)
        if of_environment is None:
            return RowReader(source, None, False, heads, True, knows_captions)(record)
        return RowReader(source, None, False, heads, True, knows_captions, "prompts", of_environment, False)(record)
