"""Objects that remember which of their keys were read, so that no reader can pass over one."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Padded(dict[str, Any]):
    """An Arrow struct. It has the keys of all the others in its column, as nulls."""


class Watched(dict[str, Any]):
    """`[]` and `get` count as reading a key. `in` and iteration do not."""

    def __init__(self, values: Any = (), is_padded: bool = False) -> None:
        super().__init__(values)
        self.read: set[str] = set()
        self.is_padded = is_padded
        self.lost_nulls = False

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return dict.__getitem__(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return dict.get(self, key, default)


class Unread(NamedTuple):
    path: tuple[str, ...]
    """The keys that lead to it, its own last."""
    value: Any

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_top(self) -> bool:
        return len(self.path) == 1


def peek(record: dict[str, Any], key: str) -> Any:
    return dict.get(record, key)


def watch(value: Any) -> Any:
    """A copy in which every object is watched."""
    if isinstance(value, str):
        return value
    if isinstance(value, (list, tuple)):
        return [watch(item) for item in value]
    if isinstance(value, dict) and not isinstance(value, Watched):
        return Watched({key: watch(item) for key, item in value.items()}, isinstance(value, Padded))
    return value


def whole(value: Any) -> Any:
    """Reads all of it. Nulls stay, but for those of Arrow's structs."""
    if isinstance(value, list | tuple):
        return [whole(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = dict(value.items())
    if isinstance(value, Watched):
        value.read.update(value)
        if value.is_padded and None in kept.values():
            kept = {key: item for key, item in kept.items() if item is not None}
            value.lost_nulls = True
    return {key: whole(item) for key, item in kept.items()}


def objects_read(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Watched]]:
    """Each object that a reader has reached, with the keys that lead to it."""
    if isinstance(value, Watched):
        yield path, value
        for key, item in value.items():
            if isinstance(item, (list, Watched)) and key in value.read:
                yield from objects_read(item, (*path, str(key)))
    elif isinstance(value, list):
        for item in value:
            yield from objects_read(item, path)
