"""Giving Python the rewritten code of the files that a resume goes through."""

from __future__ import annotations

import os
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any

from .. import faults, identity, main_script, project, resume

_parts: list[dict[str, Any]] = []
problems: list[str] = []  # why the code cannot be resumed


def rewrite_on_import(parts: list[dict[str, Any]]) -> None:
    """Every process of the run does this. The code runs as written in all but the part's own."""
    _parts.extend(parts)
    real = SourceFileLoader.get_code

    def get_code(self: Any, name: str) -> CodeType | None:
        return rewritten(self.path) or real(self, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    main_script.replace_with(rewritten)


def _levels() -> list[dict[str, Any]]:
    """All ranks of one command stop at one place. Commands that ran side by side need not."""
    own = [part for part in _parts if part["identity"]["arguments"] == identity.arguments_digest()]
    return list((own or _parts)[0]["levels"])


@faults.guarded
def rewritten(file: str) -> CodeType | None:
    """The file's code, if the way back goes through it."""
    name, levels = project.portable(file), _levels()
    if all(level["file"] != name for level in levels):
        return None

    from . import entering, rewrite, source

    entering.install()
    entering.on_enter = entering.on_enter or _on_enter
    tree, own = source.parse(file), [n for n, level in enumerate(levels) if level["file"] == name]
    scopes = [source.find_scope(tree, levels[n]["name"], levels[n]["line"]) for n in own]
    try:
        ways = [rewrite.find(scope, levels[n]) for n, scope in zip(own, scopes)]
    except rewrite.CodeChanged as error:
        ways = []
        problems.append(str(error))
        if resume.is_pending():
            resume.refuse(problems[0])
    for depth, way in zip(own, ways):
        rewrite.rewrite(way, levels[depth])
    for depth, scope in zip(own, scopes):
        if scope:
            rewrite.announce_entry(scope, depth)
    return source.compiled(tree, file)


_resumptions: dict[int, Any] = {}  # by pid; None in a process that has no part


@faults.guarded
def _on_enter(depth: int, frame: FrameType) -> None:
    if depth == 0 and os.getpid() not in _resumptions:
        if frame.f_globals["__name__"] != _levels()[0]["module"]:
            return  # a spawned worker imports the script under another name
        part = _resumptions[os.getpid()] = resume.take_part()
        if part and problems:
            resume.refuse(problems[0])
        if part and part["levels"] != _levels():
            resume.refuse("its ranks stopped at different places")
        if part:
            from .resumption import Resumption

            _resumptions[os.getpid()] = Resumption(part)
    if resumption := _resumptions.get(os.getpid()):
        resumption.enter(depth, frame)
