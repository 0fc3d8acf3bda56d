"""Layout of text: fields, tables and sections, wrapped on a terminal and never cut in a pipe.

All text goes through `styled`, which escapes control characters. rich takes seconds over a table of
ten thousand runs, so the columns are laid out here.
"""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from guard.core.text import printable

GAP = "  "
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_LABEL_CELLS = 12


class Cell(NamedTuple):
    """A piece of text and its style: one of `_CODES`, or None."""

    text: str
    style: str | None = None


class Fact(NamedTuple):
    """A label and its text, as `field` takes them. With no text, it is not shown."""

    label: str
    words: str | Sequence[str]


def columns() -> int:
    """The terminal's width. A pipe has no limit, so that grep finds whole messages."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def cells(text: str) -> int:
    """The width of `text` on a terminal, where some characters take two cells."""
    return len(text) if text.isascii() and text.isprintable() else cell_len(printable(text))


def styled(text: str, style: str | None = None) -> str:
    """`text` with control characters escaped, wrapped in the ANSI codes of `style`."""
    text = text if text.isprintable() else printable(text)
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if style and text else text


def clipped(text: str, room: int) -> str:
    """`text`, cut with an ellipsis if it is wider than `room` cells."""
    return text if cells(text) <= room else set_cell_size(printable(text), room - 1) + "…"


def field(label: str, words: str | Sequence[str], style: str | None = None) -> list[str]:
    """A label and its wrapped text, or no lines without text. A list wraps only between items."""
    items = words.split() if isinstance(words, str) else words
    return _hanging(f"{label} ".ljust(_LABEL_CELLS), items, style)


def fields(facts: Iterable[Fact]) -> list[str]:
    return [line for fact in facts for line in field(*fact)]


def bullet(text: str) -> list[str]:
    return _hanging("- ", text.split(), None)


def phrases(*parts: str | None) -> list[str]:
    """The parts that are not None or empty, separated by commas, as the items of a `field`."""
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


def _hanging(label: str, items: Sequence[str], style: str | None) -> list[str]:
    """`items` wrapped to the terminal, with later lines indented past `label`."""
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
