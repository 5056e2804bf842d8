"""A generated text as it is given to metrics, and to the user."""

from collections.abc import Mapping
from typing import Any

from vl_lightning.data.encoding import without_thinking
from vl_lightning.families.box_parsing import parse_boxes
from vl_lightning.metrics.answer import Answer
from vl_lightning.metrics.parsing import final_places
from vl_lightning.metrics.reading import final_answer
from vl_lightning.pack import Exchange, Generated


def answer_to(exchange: Exchange, generated: Generated, where: str = "") -> Answer:
    return Answer(
        generated.text,
        exchange.references,
        exchange.spans,
        exchange.options,
        exchange.question,
        exchange.turns,
        exchange.columns,
        tuple(generated.ids),
        where,
    )


def boxes_in_pixels(text: str, exchange: Exchange) -> list[dict[str, Any]]:
    """The boxes and points in an answer, in pixels of the row's first image as it was given."""
    scale = exchange.pixels_per_unit
    if scale is None:
        return []
    return [
        {"box": [round(value * scale[axis % 2], 1) for axis, value in enumerate(box.values)], "label": box.label}
        for box in parse_boxes(final_places(text))
    ]


def prediction_record(exchange: Exchange, generated: Generated | None, of_heads: Mapping[str, Any]) -> dict[str, Any]:
    answer = generated.text if generated else None
    record: dict[str, Any] = {"prediction": answer and without_thinking(answer)}
    if answer is not None:
        record["final_answer"] = final_answer(answer).text
    if generated and generated.truncated:
        record["truncated"] = True
    if answer and answer != record["prediction"]:
        record["reasoning"] = answer.rsplit("</think>", 1)[0].lstrip().removeprefix("<think>").strip()
    if boxes := boxes_in_pixels(record["prediction"] or "", exchange):
        record["boxes"] = boxes
    if generated and generated.transcript:
        record |= generated.transcript.record()
    if generated and generated.others:
        record["other_predictions"] = [prediction_record(exchange, other, {}) for other in generated.others]
    return record | ({"heads": dict(of_heads)} if of_heads else {})
