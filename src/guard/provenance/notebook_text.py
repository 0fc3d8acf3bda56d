"""The cells and outputs of a Jupyter notebook as plain text, with each character's place in it.

A notebook is JSON, so the quotes, line ends and colours around a secret are all escaped.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_STRING = re.compile(r'"((?:[^"\\\n]|\\.)*+)"?(\s*+:)?')
_PIECE = re.compile(r"(?P<colour>\\u001b\[[0-9;]*+m)|\\u[0-9a-fA-F]{4}|\\.|(?P<plain>[^\\]+)")
_ESCAPED = {"\\n": "\n", "\\r": "\r", "\\t": "\t", '\\"': '"', "\\\\": "\\", "\\/": "/"}
_LINE = re.compile(r"[^\r\n]+")


@dataclass
class Passage:
    """One cell's source, or one output."""

    is_code: bool = False
    _characters: list[str] = field(default_factory=list)
    _starts: list[int] = field(default_factory=list)
    _ends: list[int] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self._characters)

    def add_line(self, notebook: str, start: int, end: int) -> None:
        """Add the JSON string that lies between these offsets."""
        for piece in _PIECE.finditer(notebook, start, end):
            if piece["plain"]:
                self._characters += piece[0]
                self._starts += range(piece.start(), piece.end())
                self._ends += range(piece.start() + 1, piece.end() + 1)
            elif not piece["colour"]:
                is_numbered = len(piece[0]) > 2
                character = chr(int(piece[0][2:], 16)) if is_numbered else _ESCAPED.get(piece[0])
                self._add(character or " ", *piece.span())
        if self._characters[-1:] != ["\n"]:
            self._add("\n", end, end)

    def places(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Where a span of `text` lies in the notebook, line by line, so that it stays JSON."""
        for line in _LINE.finditer("".join(self._characters[start:end])):
            yield self._starts[start + line.start()], self._ends[start + line.end() - 1]

    def _add(self, character: str, start: int, end: int) -> None:
        self._characters.append(character)
        self._starts.append(start)
        self._ends.append(end)


def is_notebook(text: str) -> bool:
    return text.lstrip("\ufeff \t\r\n").startswith("{") and '"cells"' in text


def passages(notebook: str) -> Iterator[Passage]:
    """The strings under each key, joined. It need not be valid JSON, as during a merge."""
    passage, key, cell_type = Passage(), "", "code"
    for string in _STRING.finditer(notebook):
        if string[2]:
            yield passage
            key = string[1]
            passage = Passage(is_code=key == "source" and cell_type == "code")
        elif key == "cell_type":
            cell_type = string[1]
        elif not key.startswith("image/"):
            passage.is_code &= not string[1].startswith(("%%bash", "%%sh", "%%script", "%%write"))
            passage.add_line(notebook, *string.span(1))
    yield passage
