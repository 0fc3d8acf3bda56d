"""The syntax of the script's files: which statement a line is in, and the way down to it."""

from __future__ import annotations

import ast
import dis
import hashlib
import os
import time
import warnings
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from .. import project
from ..trainer import Unsavable

LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_INNER_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")

texts: dict[str, bytes] = {}  # by file: as it was when this process compiled it


class Link(NamedTuple):
    """One step of the way down to a statement."""

    field: str  # of the statement above, such as body or orelse
    block: list[ast.stmt]
    place: int

    @property
    def statement(self) -> Any:
        return self.block[self.place]


def text_of(file: str) -> bytes:
    if file not in texts:
        with open(project.absolute(file), "rb") as opened:
            texts[file] = opened.read()
    return texts[file]


def code_digests() -> dict[str, str]:
    return {
        project.portable(file): hashlib.sha256(text_of(file)).hexdigest()[:16]
        for file in project_files().values()
    }


def project_files() -> dict[str, str]:
    """By module, each of the project's files that can still be read."""
    files = {name: variables["__file__"] for name, variables in project.namespaces().items()}
    return {k: v for k, v in files.items() if v in texts or os.path.exists(project.absolute(v))}


def parse(file: str) -> ast.Module:
    """A new tree, which the caller may change."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given them once already
        return ast.parse(text_of(file), file)


def compiled(tree: ast.Module, file: str) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(tree, file, "exec", dont_inherit=True)


tree_of = cache(parse)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@cache
def scope_of(code: CodeType, file: str) -> Any:
    """The module or `def` that was compiled to `code`. Raises Unsavable.

    Two files may have equal code, hence `file`.
    """
    is_stale = file not in texts and os.stat(project.absolute(file)).st_mtime > _started_s()
    if is_stale and code not in codes_in(compiled(parse(file), file)):
        raise Unsavable(f"{os.path.basename(file)} was edited as the run began")
    scope = find_scope(tree_of(file), code.co_name, code.co_firstlineno)
    if scope is None:
        raise Unsavable(f"it trains inside a {code.co_name.strip('<>')}, in {where(code)}")
    return scope


def _started_s() -> float:
    with open("/proc/self/stat") as file:
        ticks = int(file.read().rpartition(")")[2].split()[19])
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age_s


def find_scope(tree: ast.Module, name: str, line: int) -> Any:
    """The module, or the function of this name that begins nearest to `line`; or None."""
    if name == "<module>":
        return tree
    named = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == name)
    return min(named, key=lambda node: abs(first_line(node) - line), default=None)


def where(code: CodeType, line: int | None = None) -> str:
    return f"{os.path.basename(code.co_filename)}:{line or code.co_firstlineno}"


def first_line(node: Any) -> int:
    return int(min(one.lineno for one in (node, *getattr(node, "decorator_list", ()))))


def spans(node: Any, line: int) -> bool:
    return bool(first_line(node) <= line <= node.end_lineno)


@cache
def ways_to(scope: Any, line: int) -> list[list[Link]]:
    """The way down to each of the scope's statements that has code of its own on this line."""
    found: list[list[Link]] = []

    def descend(parent: Any, way: list[Link]) -> None:
        for field in () if way and isinstance(parent, _SCOPES) else _BLOCKS:
            block = getattr(parent, field, [])
            for place, node in enumerate(block):
                if not hasattr(node, "lineno") or spans(node, line):  # a `case` has no line
                    below = [*way, Link(field, block, place)]
                    if isinstance(node, ast.stmt) and line <= header_end(node):
                        found.append(below)
                    descend(node, below)

    descend(scope, [])
    return found


def header_end(statement: Any) -> int:
    """The last line of a simple statement, or of the header of one that has a body."""
    ends = (getattr(node, "end_lineno", None) or 0 for node in own_nodes(statement))
    is_simple = not any(hasattr(statement, field) for field in _BLOCKS)
    return int(statement.end_lineno if is_simple else max(statement.lineno, *ends, 0))


def own_nodes(statement: Any) -> Iterator[ast.AST]:
    """The nodes of a statement's expressions, without those of the statements in it."""
    for field, value in ast.iter_fields(statement):
        for child in () if field in _BLOCKS else value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from ast.walk(child)


def is_in_inner_scope(statement: Any, node: ast.AST) -> bool:
    inner = (one for one in own_nodes(statement) if isinstance(one, _INNER_SCOPES))
    return any(node in ast.walk(one) for one in inner)


def blocks_around(way: list[Link]) -> str | None:
    """As `frames.stack_values` takes them; None if the way enters an `except` or the like."""
    blocks = ""
    for above, link in zip(way, way[1:]):
        parent = above.statement
        if link.field != "body" and not isinstance(parent, ast.If):
            return None
        if isinstance(parent, ast.For):
            blocks += "f"
        elif isinstance(parent, ast.With):
            blocks += "w" * len(parent.items)
        elif not isinstance(parent, (ast.While, ast.If, ast.Try)):
            return None
    return blocks


def up_to_handler(way: list[Link]) -> list[Link]:
    """The way as far as a `try` whose `except` it enters, if the rest only leads through `if`s.

    That rest puts no iterator on the frame's stack, and has no use for the exception.
    """
    for number, link in enumerate(way):
        if link.field == "handlers" and type(way[number - 1].statement) is ast.Try:
            raises = (one for one in ast.walk(link.statement) if isinstance(one, ast.Raise))
            is_plain = all(isinstance(on.statement, ast.If) for on in way[number + 1 : -1])
            return way[:number] if is_plain and all(one.exc for one in raises) else way
    return way


def key_of(block: list[ast.stmt], place: int) -> str:
    """What finds a statement again after lines have been added, or its neighbours changed."""
    digests = [_digest(statement) for statement in block[: place + 1]]
    return f"{digests[-1]}-{digests.count(digests[-1])}"


def place_of(block: list[ast.stmt], key: str) -> int | None:
    digest, _, count = key.partition("-")
    places = [place for place, statement in enumerate(block) if _digest(statement) == digest]
    return places[int(count) - 1] if len(places) >= int(count) else None


def _digest(statement: Any) -> str:
    """Of a loop, all its code. Of an `if`, `with` or `try`, which may hold set-up, its header."""
    is_wrapper = isinstance(statement, (ast.If, ast.With, ast.Try))
    nodes = [statement, *own_nodes(statement)] if is_wrapper else ast.walk(statement)
    return digest_of(nodes)


def digest_of(nodes: Any) -> str:
    """Unlike `ast.dump`, the same in each version of Python."""
    fields = ("id", "attr", "arg", "name", "value")
    words = (
        [
            type(node).__name__,
            *(v for f in fields if not isinstance(v := getattr(node, f, 0), (ast.AST, list))),
        ]
        for node in nodes
    )
    return hashlib.sha256(repr(list(words)).encode()).hexdigest()[:12]


@cache
def _instructions(code: CodeType) -> list[tuple[dis.Instruction, int]]:
    starts, line, found = dict(dis.findlinestarts(code)), 0, []
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset, line) or 0
        found.append((instruction, line))
    return found


def is_at_start(code: CodeType, offset: int, statement: Any) -> bool:
    """Whether the instruction at `offset` is the statement's first."""
    own = (one.offset for one, line in _instructions(code) if spans(statement, line))
    return offset == min(own, default=None)


def is_at_turn(code: CodeType, offset: int, loop: ast.For) -> bool:
    """Whether the instruction at `offset` takes the loop's next item."""
    instructions = _instructions(code)
    here = next(
        one for one, _ in instructions if one.offset >= offset and one.opname != "EXTENDED_ARG"
    )
    in_header = (one for one, line in instructions if loop.lineno <= line <= header_end(loop))
    turns = (one for one in in_header if one.opname == "FOR_ITER")  # a comprehension has its own
    return here is max(turns, key=lambda one: one.argval, default=None)


def name_of(call: Any) -> str | None:
    """The last word of what it calls."""
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def names_given_by(functions: tuple[str, ...]) -> set[str]:
    """The project's variables and attributes that are assigned a reading of one of these."""

    def is_reading(value: Any) -> bool:
        if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add):  # as a deadline is
            return is_reading(value.left) or is_reading(value.right)
        return isinstance(value, ast.Call) and name_of(value) in functions

    calls = [f"{name}(".encode() for name in functions]
    files = [f for f in project_files().values() if any(call in text_of(f) for call in calls)]
    nodes = (node for file in files for node in ast.walk(tree_of(file)))
    found = (n for n in nodes if isinstance(n, (ast.Assign, ast.AnnAssign)) and is_reading(n.value))
    return {name for node in found for name in assigned_names(node)}


def assigned_names(node: ast.AST) -> set[str]:
    """The variables and attributes that are assigned, or shuffled, anywhere in it."""
    stored = [one for one in ast.walk(node) if isinstance(getattr(one, "ctx", None), ast.Store)]
    calls = (one for one in ast.walk(node) if isinstance(one, ast.Call))
    stored += [argument for call in calls if name_of(call) == "shuffle" for argument in call.args]
    return {getattr(one, "id", None) or getattr(one, "attr", "") for one in stored}
