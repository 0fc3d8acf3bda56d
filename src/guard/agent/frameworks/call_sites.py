"""Telling one `train()` or `fit()` of a script from another, and which of them saved a checkpoint.

A call is known by the lines that led to it and the variables of the `for` loops around them. So
fold 3 is still fold 3 if the script now skips the folds that it has finished.
"""

from __future__ import annotations

import ast
import json
import linecache
import os
import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Any

from .. import project, protocol, resume
from . import digests

_seen: Counter[int] = Counter()


def current_key(framework: str) -> str:
    """The key of the call that is beginning."""
    frames = project.stack(sys._getframe())
    sites = [_site(frame) for frame in frames if project.is_project_file(frame.f_code.co_filename)]
    digest = digests.of(repr(sites))
    _seen[digest] += 1
    return f"{framework}-{digest:08x}-{_seen[digest]}"


def _site(frame: FrameType) -> tuple[Any, ...]:
    """The line's text and not its number, which an edit elsewhere would change."""
    file, number = frame.f_code.co_filename, frame.f_lineno
    lines = [line.strip() for line in linecache.getlines(file)[:number]] or [""]
    names = [name for lines_in, loop in _loops(file) if number in lines_in for name in loop]
    values = [_digest(frame.f_locals.get(name)) for name in names]
    return project.portable(file), lines[-1], lines.count(lines[-1]), values


def _digest(value: Any) -> Any:
    try:
        return digests.of(value)
    except digests.NotData:
        return type(value).__name__


@cache
def _loops(file: str) -> list[tuple[range, list[str]]]:
    """The lines and variables of each `for` in the file."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # it is being edited
        return []
    return [
        (
            range(loop.lineno, (loop.end_lineno or loop.lineno) + 1),
            [name.id for name in ast.walk(loop.target) if isinstance(name, ast.Name)],
        )
        for loop in ast.walk(tree)
        if isinstance(loop, ast.For)
    ]


def code_digests() -> dict[str, int]:
    """By file, of the project's modules."""
    files = (str(module.__file__) for module in project.project_modules().values())
    return {project.portable(file): digests.of(linecache.getlines(file)) for file in files}


def record(key: str, checkpoint: str | None = None, **facts: Any) -> None:
    """Note for later attempts that this call has begun, or has saved a checkpoint."""
    path = checkpoint and project.portable(os.path.realpath(checkpoint))
    line = {"attempt": _attempt(), "identity": resume.identity(), "key": key, "path": path}
    with suppress(OSError), open(protocol.path(protocol.CALLS), "a") as file:
        file.write(json.dumps(line | facts) + "\n")


def _attempt() -> str:
    return os.path.basename(os.path.dirname(protocol.path("")))


def find_saver(checkpoint: str) -> dict[str, Any] | None:
    """The record of the call that saved this, with `earlier`, the keys of the calls before it.

    None if that was in another process. A checkpoint with no record is the only call's, if there
    was only one, and then has no `key`.
    """
    path, own = project.portable(os.path.realpath(checkpoint)), resume.identity()
    lines = [line for line in _records() if line["identity"]["name"] == own["name"]]
    saver = next((line for line in reversed(lines) if line["path"] == path), None)
    if saver is None:
        begun = Counter(line["attempt"] for line in lines if line["path"] is None)
        if max(begun.values(), default=0) > 1:
            resume.refuse(f"it trains more than once, and guard did not see which saved {path}")
        return {"key": None, "earlier": []}
    if saver["attempt"] == _attempt():
        resume.refuse(f"an earlier training of the script's ran again, and replaced {path}")
    beside = [line for line in lines if line["attempt"] == saver["attempt"]]
    if saver["identity"] != own:
        if saver["identity"]["script"] != own["script"] or any(
            line["identity"] == own for line in beside
        ):
            return None
        if len({json.dumps(line["identity"]) for line in beside}) > 1:
            resume.refuse(f"{own['script']} trained more than once, and now has other arguments")
    return saver | {"earlier": [line["key"] for line in lines]}


def _records() -> list[dict[str, Any]]:
    found = []
    with suppress(OSError), open(protocol.path(protocol.CALLS)) as file:
        for line in file:
            with suppress(ValueError):  # a kill cut it short
                found.append(json.loads(line))
    return found
