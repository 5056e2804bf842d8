"""One class, or several, for each row."""

import re
import reprlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vl_lightning.data.containers.class_names import ClassName
from vl_lightning.data.row import Row
from vl_lightning.errors import RowError, did_you_mean, require
from vl_lightning.heads.base import Head, RowStates
from vl_lightning.heads.common import as_list, read_field, read_out
from vl_lightning.metrics.likely import with_log_prob


class Classification(Head):
    """Classifies a row from the state at the end of its prompt. Scores: accuracy, and f1 with `multi_label`.

    Args:
        labels: The names of the classes. A row gives a name, or its place in this list counted from 0.
        num_labels: The number of classes, if they have no names.
        field: The key of the row that holds its label.
        multi_label: A row has a list of labels, each predicted on its own. Accuracy then needs the whole list right.
        weight: Scales this head's loss.
        one_hot: A row has a 0 or 1 for each class. False: its numbers name classes. Null: refuse what could be either.
    """

    def __init__(
        self,
        labels: list[str] | None = None,
        num_labels: int | None = None,
        field: str = "label",
        multi_label: bool = False,
        weight: float = 1.0,
        one_hot: bool | None = None,
    ) -> None:
        super().__init__(weight)
        self.field = field
        self.multi_label = multi_label
        self.one_hot = one_hot
        require(not isinstance(labels, str), f"model.heads: Classification's labels is {labels!r}; give a list.")
        self.labels: list[str | int] = [str(label) for label in labels] if labels else [*range(num_labels or 0)]
        self._places = {str(label): place for place, label in enumerate(self.labels)}
        require(
            len(self.labels) >= (1 if multi_label else 2),
            "model.heads: Classification needs labels or num_labels, with at least 2 classes (1 with multi_label).",
        )
        require(
            num_labels in (None, len(self.labels)),
            f"model.heads: Classification has {len(self.labels)} labels, but num_labels is {num_labels}. Drop one.",
        )
        require(len(self._places) == len(self.labels), "model.heads: Classification's labels hold a name twice.")

    def build(self, hidden_size: int) -> None:
        self.output = nn.Linear(hidden_size, len(self.labels))

    def target(self, row: Row) -> Any:
        value = read_field(row, self.field)
        if value is None:
            return None
        if self.one_hot:
            return self._flagged(value)
        if not self.multi_label:
            return self.labels[self._place(value)]
        items = [value] if isinstance(value, str) and value in self._places else as_list(value)
        places = [self._place(item) for item in items]
        if len(set(places)) < len(places):
            raise RowError(
                "repeated label",
                f"{self.field} is {reprlib.repr(value)}",
                "List each label that applies once. For a 0 or 1 for every class, give the head `one_hot: true`.",
            )
        if self.one_hot is None and self._flags(value):
            raise RowError(
                "labels or flags",
                f"{self.field} is {reprlib.repr(value)}, which may list classes or hold a 0 or 1 for each",
                "Give the head `one_hot: true` for a 0 or 1 for each class, or `one_hot: false` for a list of classes.",
            )
        return [self.labels[place] for place in sorted(places)]

    def _flags(self, value: Any) -> list[bool] | None:
        """None unless it has a 0 or 1 for each class."""
        texts = [str(item).lower().removesuffix(".0") for item in as_list(value)]
        if len(texts) != len(self.labels) or not set(texts) <= {"0", "1", "false", "true"}:
            return None
        return [text in ("1", "true") for text in texts]

    def _flagged(self, value: Any) -> Any:
        flags = self._flags(value)
        if flags is None or not self.multi_label and sum(flags) != 1:
            remedy = f"With one_hot, give a 0 or 1 for each of the {len(self.labels)} classes"
            remedy += "." if self.multi_label else ", and just one 1."
            raise RowError("unknown label", f"{self.field} holds {reprlib.repr(value)}", remedy)
        labels = [label for label, flag in zip(self.labels, flags, strict=True) if flag]
        return labels if self.multi_label else labels[0]

    def _place(self, value: Any) -> int:
        if isinstance(value, ClassName) and set(value.names).isdisjoint(self.labels):
            value = value.number
        text = str(value)
        if text in self._places:
            return self._places[text]
        if isinstance(value, bool):
            return self._places[text.lower()] if text.lower() in self._places else self._place(int(value))
        # Where the names are numbers themselves, such as stars from 1 to 5, a 0 is a mistake and not a place.
        if number := re.fullmatch(r"(\d{1,9})(?:\.0*)?", text):
            if number[1] in self._places:
                return self._places[number[1]]
            if int(number[1]) < len(self.labels) and not any(map(str.isdigit, self._places)):
                return int(number[1])
        hint = " For several labels in a row, set multi_label." if isinstance(value, list) else ""
        if self._flags(value):
            hint = " For a 0 or 1 for each class, give the head `one_hot: true`."
        raise RowError(
            "unknown label",
            f"{self.field} holds {reprlib.repr(value)}",
            f"Use one of the head's labels: {reprlib.repr(self.labels)}.{hint or did_you_mean(text, self._places)}",
        )

    def loss(self, states: list[RowStates], targets: list[Any]) -> Tensor:
        logits = read_out(self.output, states)
        truth = torch.zeros(logits.shape, dtype=torch.float32)
        for row, target in enumerate(targets):
            truth[row, [self._places[str(label)] for label in (target if self.multi_label else [target])]] = 1
        if self.multi_label:
            return F.binary_cross_entropy_with_logits(logits, truth.to(logits.device), reduction="none").mean(1)
        return F.cross_entropy(logits, truth.to(logits.device), reduction="none")

    def predict(self, states: list[RowStates]) -> list[Any]:
        logits = read_out(self.output, states)
        predictions: list[Any]
        if self.multi_label:
            predictions = [[self.labels[place] for place, on in enumerate(row) if on] for row in (logits > 0).tolist()]
            log_probs = F.logsigmoid(logits.abs()).sum(dim=1)
        else:
            predictions = [self.labels[place] for place in logits.argmax(1).tolist()]
            log_probs = logits.log_softmax(dim=1).amax(dim=1)
        return list(map(with_log_prob, predictions, log_probs.tolist()))

    def score(self, prediction: Any, target: Any) -> dict[str, float]:
        if not self.multi_label:
            return {"accuracy": float(prediction == target)}
        shared = len(set(prediction) & set(target))
        total = len(prediction) + len(target)
        return {"accuracy": float(2 * shared == total), "f1": 2 * shared / total if total else 1.0}
