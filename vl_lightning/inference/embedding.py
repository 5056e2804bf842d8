"""Texts, pictures and videos -> vectors."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_lightning.batching.packing import Packer
from vl_lightning.data import limits
from vl_lightning.data.containers.held import as_stored
from vl_lightning.data.item_encoding import ItemEncoder
from vl_lightning.data.layouts.items import ItemReader, as_instruction
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.matches import MatchReader
from vl_lightning.data.row import Row, Turn
from vl_lightning.data.sample import Sample
from vl_lightning.errors import require
from vl_lightning.inference.answering import Line, naming_row, packs_of
from vl_lightning.inference.voice import Voice
from vl_lightning.metrics.retrieval import embedding_record
from vl_lightning.model.network import Network
from vl_lightning.options import Source
from vl_lightning.templates import Templates

NO_TEXT = "This model embeds, and writes no text. Call embed(items), or run `vl-lightning predict` on a file of items."


def item_rows(voice: Voice, items: Any, query: bool, instruction: str | None, source: str | None) -> list[Row]:
    """From the arguments of `embed`."""
    is_frame = hasattr(items, "columns") and hasattr(items, "to_dict")  # it would iterate over its columns' names
    require(not is_frame, 'embed takes a list of items. Give one column of the table, or its to_dict("records").')
    is_one = isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable)
    templates = voice.templates(source, has_system=instruction is not None) if query else Templates()
    if instruction is not None:
        templates = replace(templates, system=None)
    reader = MatchReader(templates.as_fallback().under(Source("items")), None, predicting=True)
    rows = []
    for place, item in enumerate([items] if is_one else items):
        with naming_row(place):
            limits.check_nesting(item)
            stored = as_stored(item)
            row = reader.read(_query_record(stored, templates) if query else {"positive": [stored]}, query)
        if instruction is not None:
            row = replace(row, turns=(Turn("system", (as_instruction(instruction),)), *row.turns[1:]))
        rows.append(row)
    if unused := sorted({name.rpartition(".")[2] for row in rows for name in row.unused}):
        warnings.warn(f"These keys of the items are not embedded: {', '.join(unused[:20])}.", stacklevel=3)
    return rows


def _query_record(item: Any, templates: Templates) -> dict[str, Any]:
    """Its text fills the run's prompt."""
    if not templates.prompt:
        return {"query": item}
    parts = dict(ItemReader(Locator(None, None, False), []).as_object(item, "query"))
    text = parts.pop("text", None)
    return parts | (templates.record_for(str(text)) if text else {})


def embedded(network: Network, voice: Voice, rows: Sequence[Row], size: int | None, is_list: bool = True) -> Tensor:
    """Within `inferring`: (rows, size) in fp32, on the host. A bad row shows before any is computed."""
    width = network.model.config.text_config.hidden_size
    require(size is None or isinstance(size, int) and 0 < size <= width, f"size is {size}; it must be 1 to {width}.")
    encoder = ItemEncoder.beside(voice.encoder)
    firsts: dict[int, Sample] = {}
    places = []
    for place, row in enumerate(rows):
        with naming_row(place if is_list else None):
            sample = replace(encoder.encode(row, predicting=True), number=place)
        assert sample.item is not None
        places.append(firsts.setdefault(sample.item.key, sample).number)
    vectors = torch.zeros(len(rows), size or width)
    packer = Packer(encoder.frontend, network.backbone.packs_attention)
    for pack in packs_of(list(firsts.values()), packer, network.model.device, is_list):
        states = network(pack=pack, with_hidden=False).vectors[:, :size].float().cpu()
        vectors[[row.number for row in pack.rows]] = F.normalize(states)
    return vectors[places]


def embedding_lines(network: Network, voice: Voice, rows: Sequence[Row], is_list: bool) -> list[Line]:
    vectors = embedded(network, voice, rows, None, is_list).numpy()
    return [embedding_record(row.is_query, vector) for row, vector in zip(rows, vectors, strict=True)]
