"""What a run tells its user."""

from collections.abc import Sequence

from lightning_utilities.core.rank_zero import rank_zero_only


def say(text: str) -> None:
    if getattr(rank_zero_only, "rank", 0) == 0:  # Lightning sets it
        print(text, flush=True)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Plain text that reads well in a log: the first column on the left, the others on the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  " + "  ".join(line) for line in lines)


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else repr(letter)[1:-1] for letter in text)
