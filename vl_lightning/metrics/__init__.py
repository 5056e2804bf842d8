"""Scores for generated answers."""

from vl_lightning.families.box_parsing import TextBox, parse_boxes
from vl_lightning.metrics.answer import Answer
from vl_lightning.metrics.overlap import span_scores
from vl_lightning.metrics.parsing import parse_spans
from vl_lightning.metrics.reading import final_answer
from vl_lightning.metrics.scorer import Scorer

__all__ = ["Answer", "Scorer", "TextBox", "final_answer", "parse_boxes", "parse_spans", "span_scores"]
