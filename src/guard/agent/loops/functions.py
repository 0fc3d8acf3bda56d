"""Making a closure or a generator again, in a process where the code that made it was skipped.

Python cannot copy a generator. So a new one is made from code that goes straight to the `yield`
where the old one stood (rewrite.py), and is given the old one's variables there.
"""

from __future__ import annotations

import dis
import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any

from .. import project
from ..trainer import Unrestorable
from . import entering, frames, position, rewrite, source

ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__dict__", "__name__", "__qualname__")

CodeKey = tuple[str, str, int, str]


def code_key(code: CodeType, module: str) -> CodeKey:
    """The digest tells apart lambdas that are on one line."""
    digest = ""
    if code.co_name.startswith("<"):
        constants = [one for one in code.co_consts if type(one) in (int, float, str)]
        described = code.co_code, code.co_names, code.co_freevars, constants
        digest = hashlib.sha256(repr(described).encode()).hexdigest()[:12]
    return module, code.co_name, code.co_firstlineno, digest


def globals_of(module: str) -> dict[str, Any]:
    return project.namespaces().get(module) or vars(import_module(module))


@cache
def _codes_of(file: str) -> list[CodeType]:
    return list(source.codes_in(source.compiled(source.parse(file), file)))


def is_defined(key: CodeKey) -> bool:
    """Whether its module still has a function of that name."""
    return any(code.co_name == key[1] for code in _codes_of(globals_of(key[0])["__file__"]))


def _nearest(codes: list[CodeType], key: CodeKey) -> CodeType:
    module, name, line, digest = key
    if all(code.co_name != name for code in codes):
        raise Unrestorable(f"the function {name}, which it was using, has gone")
    return min(
        (code for code in codes if code.co_name == name),
        key=lambda code: (code_key(code, module)[3] != digest, abs(code.co_firstlineno - line)),
    )


def make(key: CodeKey, cell: Callable[[str], Any], level: dict[str, Any] | None = None) -> Any:
    """A function with the `cell` of each name in its closure. With `level`, it goes there."""
    variables = globals_of(key[0])
    file = variables["__file__"]
    if level is None:
        code = _nearest(_codes_of(file), key)
    else:
        tree = source.parse(file)
        rewrite.rewrite(rewrite.find(source.find_scope(tree, key[1], key[2]), level), level)
        code = _nearest(list(source.codes_in(source.compiled(tree, file))), key)
    return FunctionType(code, variables, closure=tuple(map(cell, code.co_freevars)))


def describe_generator(generator: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its facts and its parts. Raises an exception if it could not be made again."""
    frame, code = generator.gi_frame, generator.gi_code
    if frame is None:
        return {"code": None, "level": None}, {}
    if generator.gi_running:
        raise ValueError
    key = code_key(code, frame.f_globals["__name__"])
    facts: dict[str, Any] = {"code": key, "level": None, "name": generator.__qualname__}
    variables = frames.variables(frame)
    if inspect.getgeneratorstate(generator) == inspect.GEN_CREATED:
        return facts, variables
    if code.co_name == "<genexpr>":
        # With one `for`, all its state is in that one's iterator: a new one goes on the same.
        if sum(one.opname == "FOR_ITER" for one in dis.get_instructions(code)) > 1:
            raise ValueError
        return facts, {k: v for k, v in variables.items() if k in (".0", *code.co_freevars)}
    level = position.level_at_yield(frame)
    loops = {f"<loop {n}>": iterator for n, iterator in enumerate(level.iterators())}
    return facts | {"level": position.describe(level)}, variables | loops


def make_generator(facts: dict[str, Any], cell: Callable[[str], Any]) -> Any:
    """One that has not begun, and has None for its arguments."""
    if facts["code"] is None:
        finished = (None for _ in ())
        finished.close()
        return finished
    function = make(facts["code"], cell, facts["level"])
    function.__qualname__, code = facts["name"], function.__code__
    named = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    placeholder = iter(()) if code.co_name == "<genexpr>" else None
    return function(*[placeholder] * code.co_argcount, **dict.fromkeys(named))


def advance(generator: Any, facts: dict[str, Any], parts: dict[str, Any]) -> None:
    """Give such a generator its variables, and bring it to its `yield`."""
    if facts["code"] is None:
        return
    frame = generator.gi_frame
    way = _GeneratorWay(frame, parts)
    way.restore()
    if facts["level"]:
        entering.install()
        entering.ways[frame] = way
        next(generator)


class _GeneratorWay(entering.Way):
    def __init__(self, frame: Any, parts: dict[str, Any]) -> None:
        super().__init__()
        self._frame = frame
        self._iterators = [value for name, value in parts.items() if name.startswith("<")]
        self._variables = {name: value for name, value in parts.items() if name[0] != "<"}
        self._contents = {n: frames.contents(v) for n, v in self._variables.items()}

    def restore(self) -> None:
        frames.set_variables(self._frame, self._contents)

    def arrive(self) -> Any:
        self.restore()
        del entering.ways[self._frame]
        return self.carry_on(self._iterators)
