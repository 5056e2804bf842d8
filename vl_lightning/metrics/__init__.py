"""Scores for generated answers."""

from vl_lightning.families.box_parsing import TextBox, parse_boxes
from vl_lightning.metrics.overlap import span_scores
from vl_lightning.metrics.parsing import parse_spans
from vl_lightning.metrics.scorer import Answer, Scorer

__all__ = ["Answer", "Scorer", "TextBox", "parse_boxes", "parse_spans", "span_scores"]
