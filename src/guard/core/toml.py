"""Parsing TOML in linear time. `tomllib` takes the square of the number of parts in a key."""

import re
import tomllib
from typing import Any

MAX_KEY_PARTS = 32

# A string or comment that is never closed runs to the end, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)'
    r"|'''.*?(?:'{3,5}|\Z)"
    r'|"(?:\\.|[^"\\\n])*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError."""
    keys_and_values = re.split(r"[\n=,]", _STRING_OR_COMMENT.sub("", text))
    if any(piece.count(".") >= MAX_KEY_PARTS for piece in keys_and_values):
        raise ValueError(f"a key has more than {MAX_KEY_PARTS} parts")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
