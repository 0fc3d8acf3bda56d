"""Giving Python the rewritten code of the files that a resume goes through."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FrameType
from typing import Any

from .. import faults, identity, project, resume

_parts: list[dict[str, Any]] = []
problems: list[str] = []  # why the code cannot be resumed


def rewrite_on_import(parts: list[dict[str, Any]]) -> None:
    """Every process of the run does this. The code runs as written in all but the part's own."""
    _parts.extend(parts)
    real = SourceFileLoader.get_code

    def get_code(self: Any, name: str) -> CodeType | None:
        return rewritten(self.path) or real(self, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    sys.path_hooks.insert(0, _ScriptFinder)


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


class _ScriptFinder:
    """Python compiles a script without any loader, unless a path hook takes it for a package."""

    def __init__(self, path: str) -> None:
        self._path, self._file = path, os.path.abspath(path)
        self._code = rewritten(self._file) if path.endswith(".py") else None
        if self._code is None:
            raise ImportError

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        if name != "__main__":
            return None
        spec = ModuleSpec(name, self, origin=self._file)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def exec_module(self, module: object) -> None:
        raise ImportError("a script is run, not imported")

    def create_module(self, spec: object) -> None:
        return None

    def get_code(self, name: str) -> CodeType:
        """Code that first undoes what running it as a package has changed."""
        sys.path.remove(self._path)
        is_first = sys.argv[0] == self._path or os.path.abspath(sys.argv[0]) == self._file
        folder = os.path.dirname(os.path.realpath(self._file))
        if is_first and folder not in sys.path[:1] and not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, folder)
        _scripts[:] = [self._code]
        start = f"__import__('sys').modules[{__name__!r}].run_script(globals())"
        return compile(start, "<guard>", "exec")


_scripts: list[Any] = []


def run_script(variables: dict[str, Any]) -> None:
    loader = SourceFileLoader("__main__", variables["__file__"])
    variables.update(__spec__=None, __package__=None, __cached__=None, __loader__=loader)
    exec(_scripts.pop(), variables)
