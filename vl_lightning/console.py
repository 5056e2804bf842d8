"""What a run tells its user."""

import io
from collections.abc import Sequence

from lightning_utilities.core.rank_zero import rank_zero_only
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_NEVER_WRAPS = 10_000


def say(text: str) -> None:
    if getattr(rank_zero_only, "rank", 0) == 0:  # Lightning sets it
        print(text, flush=True)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Plain text that reads well in a log: the first column on the left, the others on the right."""
    if not rows:
        return ""
    columns = [Column(), *(Column(justify="right") for _ in rows[0][1:])]
    grid = Table(*columns, box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    written = io.StringIO()
    Console(file=written, width=_NEVER_WRAPS, force_terminal=False, force_jupyter=False).print(grid)
    return written.getvalue().rstrip("\n")


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else repr(letter)[1:-1] for letter in text)
