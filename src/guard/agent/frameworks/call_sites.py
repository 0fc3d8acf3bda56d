"""Telling one `train()` or `fit()` of a script from another, and which of them saved a checkpoint.

A call's *key* is made of the lines that led to it and the variables of the `for` loops around them.
So fold 3 is still fold 3 if the script now skips the folds that it has finished.
"""

from __future__ import annotations

import ast
import json
import os
import sys
from collections import Counter
from contextlib import suppress
from types import FrameType
from typing import Any

from .. import identity, project, protocol, resume
from ..loops import frames, source
from . import digests

_seen: Counter[Any] = Counter()


def current_key() -> str:
    """The key of the call that is beginning."""
    callers = project.stack(sys._getframe())
    sites = [_site(frame) for frame in callers if project.is_project_file(frame.f_code.co_filename)]
    digest = digests.of(sites)
    _seen[digest] += 1
    return f"{digest:08x}-{_seen[digest]}"


def _site(frame: FrameType) -> tuple[Any, ...]:
    """It has the line's text and not its number, which an edit elsewhere would change."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    lines = [text.strip() for text in source.text_of(file).splitlines()[:line]]
    loops = (node for node in ast.walk(source.tree_of(file)) if isinstance(node, ast.For))
    names = (source.assigned_names(loop.target) for loop in loops if source.spans(loop, line))
    variables = frame.f_globals | frames.values(frame)
    values = [digests.of(variables.get(name)) for some in names for name in sorted(some)]
    return project.portable(file), lines[-1], lines.count(lines[-1]), values


def record_save(checkpoint: str, **facts: Any) -> None:
    """Note for later attempts that this process has saved a checkpoint of the script's own."""
    own = identity.own()
    others = [one for one in identity.others().values() if one["name"] == own["name"]]
    save = {"path": _portable(checkpoint), "attempt": _attempt(), "identity": own, "others": others}
    with suppress(OSError), open(protocol.path(protocol.SAVES), "a") as file:
        file.write(json.dumps(save | facts) + "\n")


def find_save(checkpoint: str) -> dict[str, Any] | None:
    """What was recorded with it. None if it is for another process of the run."""
    path, own, saves = _portable(checkpoint), identity.own(), []
    with suppress(OSError), open(protocol.path(protocol.SAVES)) as file:
        for line in file:
            with suppress(ValueError):  # a kill cut it short
                saves.append(json.loads(line))
    saves = [save for save in saves if save["identity"]["name"] == own["name"]]
    found: Any = next((save for save in reversed(saves) if save["path"] == path), None)
    if found is None and len({save["call"] for save in saves}) == 1:  # it is a copy, say
        found = saves[-1] | {"progress": None, "attempt": None}
    if found is None or (found["others"] and own not in (found["identity"], *found["others"])):
        resume.refuse(f"guard cannot tell which of its trainings saved {path}")
    if found["attempt"] == _attempt():
        resume.refuse(f"an earlier training ran again, and replaced {path}")
    return None if own in found["others"] else dict(found)


def _portable(checkpoint: str) -> str:
    return project.portable(os.path.realpath(checkpoint))


def _attempt() -> str:
    return os.path.basename(os.path.dirname(protocol.path("")))
