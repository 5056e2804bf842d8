"""A user's own torchmetrics metric, named by its class path."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torchmetrics import Metric

from vl_lightning.errors import UserError, did_you_mean, import_class, require

_KEYS = ("class_path", "init_args", "name")
_NESTED_STRINGS = re.compile(r"(Sequence|[lL]ist)\[[\w.]*(Sequence|[lL]ist)\[str")


class CustomMetric:
    """Calls `update(predictions, targets)` once, with all rows.

    A target is a row's first reference, or all of them if `update` is annotated to take lists of lists, as BLEU's is.
    """

    def __init__(self, spec: Mapping[str, Any]) -> None:
        for key in spec:
            require(key in _KEYS, f"model.metrics: {key!r} is not one of {_KEYS}.{did_you_mean(str(key), _KEYS)}")
        path = spec.get("class_path", "")
        require(path and isinstance(path, str), f"model.metrics: {dict(spec)} needs a class_path.")
        kind = import_class(path, "model.metrics")
        require(
            isinstance(kind, type) and issubclass(kind, Metric),
            f"model.metrics: {path} is not a subclass of torchmetrics.Metric.",
        )
        self.name = str(spec.get("name") or kind.__name__)
        try:
            self._metric = kind(**(spec.get("init_args") or {}))
        except (TypeError, ValueError, ImportError) as error:
            raise UserError(f"model.metrics: cannot make {path} ({error}). Check its init_args.") from error
        for part in self._metric.modules():
            if isinstance(part, Metric):
                # Every rank has all the answers already: syncing would count each one several times.
                part.distributed_available_fn = lambda: False
        self.higher_is_better = self._metric.higher_is_better
        self._takes_all_references = bool(_NESTED_STRINGS.search(str(inspect.signature(kind.update))))

    @cached_property
    def names(self) -> list[str]:
        """Only a result shows whether it is a dict, so this scores one made-up answer."""
        try:
            return list(self.compute(["1"], [["1"]]))
        except UserError:
            return [self.name]

    def compute(self, predictions: list[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
        targets = [list(texts) if self._takes_all_references else texts[0] for texts in references]
        try:
            self._metric.update(predictions, targets)
            result = self._metric.compute()
            if isinstance(result, Mapping):
                return {f"{self.name}_{key}": float(value) for key, value in result.items()}
            return {self.name: float(result)}
        except Exception as error:
            raise UserError(
                f"model.metrics: {self.name} failed ({type(error).__name__}: {error}). Its update must take a list of "
                "predicted texts and a list of target texts, and its compute must give a number or a dict of numbers."
            ) from error
        finally:
            self._metric.reset()
