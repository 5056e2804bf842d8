"""`datasets` stores a `ClassLabel` as a number. What it means is the class's name."""

from typing import Any, Self

from vl_lightning.errors import RowError

Names = list[str] | dict[str, "Names"] | None
"""A column's classes, or for an object those of the keys that have any."""


class ClassName(str):
    """`int` and `float` give the number that was stored."""

    number: int
    names: list[str]

    @classmethod
    def of(cls, number: int, names: list[str]) -> Self:
        name = cls(names[number])
        name.number = number
        name.names = names
        return name

    def __int__(self) -> int:
        return self.number

    def __float__(self) -> float:
        return float(self.number)


def class_names(feature: object) -> Names:
    """From a dataset's features, as JSON has them."""
    if isinstance(feature, list):
        return class_names(feature[0]) if feature else None
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel":
        return feature.get("names")
    if isinstance(feature.get("_type"), str):
        return class_names(feature.get("feature"))
    inner = {key: class_names(item) for key, item in feature.items()}
    return {key: names for key, names in inner.items() if names} or None


def with_class_names(value: Any, names: Names) -> Any:
    if not names:
        return value
    if isinstance(value, list):
        return [with_class_names(item, names) for item in value]
    if isinstance(value, dict) and isinstance(names, dict):
        return type(value)({key: with_class_names(item, names.get(key)) for key, item in value.items()})
    if not (isinstance(value, int) and isinstance(names, list)):
        return value
    if value >= len(names):
        detail = f"it has the number {value}, and the dataset names {len(names)} classes"
        raise RowError("unknown class", detail, "Correct the label, or the names of its ClassLabel.")
    return ClassName.of(value, names) if value >= 0 else None  # -1 marks a row without a label
