"""A script's arguments as settings, without knowing its parser."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from guard.provenance import config_formats

_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,18}|[1-9][0-9]{0,2}(?:_[0-9]{3}){1,5})")
_FLOAT = re.compile(r"[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]{1,2})?")
_OPTION = re.compile(r"--?([^\W\d][\w./+-]*)(?:=(.*))?", re.DOTALL)
_PAIR = re.compile(r"\+{0,2}([^\W\d][\w./@-]*)=(.*)", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_TAKES_PAIRS = ("opts", "options", "cfg_options", "set", "override", "overrides", "multirun", "m")


def settings(arguments: list[str]) -> Iterator[tuple[str, Any]]:
    """Each dotted name and its value: `--lr 3e-4`, `--lr=3e-4`, `lr=3e-4`, `--amp`, `--ids 1 2`."""
    waiting = arguments[::-1]
    while waiting:
        argument = waiting.pop()
        if match := _OPTION.fullmatch(argument) or _PAIR.fullmatch(argument):
            name = match[1].replace("-", "_")
            if match[2] is None:
                yield name, _take_values(name, waiting)
            elif name in _TAKES_PAIRS and _PAIR.fullmatch(match[2]):
                waiting.append(match[2])
            else:
                yield name, _typed(match[2])


def _take_values(name: str, waiting: list[str]) -> Any:
    values: list[Any] = []
    while waiting and waiting[-1] != "--" and not _OPTION.fullmatch(waiting[-1]):
        # The first is a value even if it looks like a pair: `--resume epoch=3.ckpt`.
        if _PAIR.fullmatch(waiting[-1]) and (values or name in _TAKES_PAIRS):
            break
        value = _typed(waiting[-1])
        if values and isinstance(value, str) != isinstance(values[0], str):
            break  # a positional argument, as in `--epochs 3 data/`
        values.append(value)
        waiting.pop()
    return values if len(values) > 1 else values[0] if values else True


def _typed(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if text.startswith("[") or (text.startswith("{") and ":" in text):  # not `{output_dir}`
        with suppress(ValueError):
            return config_formats.parse(text, ".yaml")[0]
    return _CONSTANTS.get(text.lower(), text)
