"""Making text safe to print on a terminal, and the form of guard's own messages."""

import re
from collections.abc import Sequence

_ESCAPE_SEQUENCE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))"
_MAX_NAMED = 5


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out, so that it stays text."""
    return "".join(c if c.isprintable() else _spelled(c) for c in text)


def without_escapes(text: str) -> str:
    """`text` without a terminal's escape sequences, such as colours and window titles."""
    return re.sub(_ESCAPE_SEQUENCE, "", text) if "\x1b" in text else text


def guard_message(*lines: str) -> str:
    """A message of guard's own, for stderr."""
    return "guard: " + "\n       ".join(map(printable, lines))


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def first_few(items: Sequence[str]) -> str:
    """The items as a list in a message: `a, b, c, d, e, and 3 more`."""
    named, more = ", ".join(items[:_MAX_NAMED]), len(items) - _MAX_NAMED
    return f"{named}, and {more:,} more" if more > 0 else named


def _spelled(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()
