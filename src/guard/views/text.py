"""Lines for a person to read: coloured and fitted on a terminal, plain and whole in a pipe.

All text goes through `styled`, which keeps it text. rich takes seconds over a table of ten thousand
runs, so the columns are laid out here.
"""

import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import click
from rich.cells import cell_len, set_cell_size

from guard.core.text import printable

GAP = "  "
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_LABEL_CELLS = 12


class Cell(NamedTuple):
    text: str
    style: str | None = None


def columns() -> int:
    """The room in a line. A pipe has no limit, so that grep finds whole messages."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def cells(text: str) -> int:
    return len(text) if text.isascii() and text.isprintable() else cell_len(printable(text))


def styled(text: str, style: str | None = None) -> str:
    text = text if text.isprintable() else printable(text)
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if style and text else text


def clipped(text: str, room: int) -> str:
    return text if cells(text) <= room else set_cell_size(printable(text), room - 1) + "…"


def field(label: str, words: str | Sequence[str], style: str | None = None) -> list[str]:
    """A label and its text, or nothing without text. A list is broken only between its items."""
    items = words.split() if isinstance(words, str) else words
    return _hanging(f"{label} ".ljust(_LABEL_CELLS), items, style)


def bullet(text: str) -> list[str]:
    return _hanging("- ", text.split(), None)


def phrases(*parts: str | None) -> list[str]:
    """The parts that are known, with commas, as the items of a `field`."""
    known = list(filter(None, parts))
    return [f"{part}," for part in known[:-1]] + known[-1:]


def table(rows: Sequence[Sequence[Cell]], *, right: Iterable[int] = ()) -> list[str]:
    """Aligned columns. Those numbered in `right` are set flush right."""
    widths = [max(cells(cell.text) for cell in column) for column in zip(*rows, strict=True)]
    flush_right = set(right)

    def padded(number: int, cell: Cell) -> str:
        padding = " " * (widths[number] - cells(cell.text))
        return padding + styled(*cell) if number in flush_right else styled(*cell) + padding

    return [GAP.join(padded(*numbered) for numbered in enumerate(row)).rstrip() for row in rows]


def heading(*titles: str) -> list[Cell]:
    return [Cell(title, "dim") for title in titles]


def section(title: str, lines: Sequence[str]) -> list[str]:
    return ["", styled(title, "bold"), *lines] if lines else []


def indented(lines: Iterable[str]) -> list[str]:
    return [GAP + line for line in lines]


def emit(lines: Iterable[str]) -> None:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    click.echo("\n".join(lines), color=False if plain else None)


def _hanging(label: str, items: Sequence[str], style: str | None) -> list[str]:
    room = columns() - len(GAP + label)
    lines = list(items[:1])
    for item in items[1:]:
        if cells(lines[-1]) + 1 + cells(item) > room:
            lines.append(item)
        else:
            lines[-1] += f" {item}"
    return indented(
        (" " * len(label) if number else styled(label, "dim")) + styled(line, style)
        for number, line in enumerate(lines)
    )
