"""Where a running script is, and which of the code before that place a resume must run again.

A *level* is one function on the way from the script's top to that place. A resume runs the set-up:
all that came before the first loop or training statement, and the start of any block that makes an
optimizer, such as a fold's. It skips everything else.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .. import project
from ..trainer import Unsavable
from . import frames, source
from .entering import Reentry
from .source import Link

# The project's frames from which something was called, outermost first, each with its line.
Site = tuple[tuple[str, str, int], ...]

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NEVER_REWRITTEN = ("torch/", "accelerate/", "tqdm/")


class Level(NamedTuple):
    frame: FrameType
    way: list[Link]
    end: str  # what it is about to do at the last statement: start, turn, call or yield

    @property
    def code(self) -> CodeType:
        return self.frame.f_code

    @property
    def loops(self) -> list[Any]:
        """The loops that are under way, outermost first."""
        around = self.way if self.end == "turn" else self.way[:-1]
        return [link.statement for link in around if isinstance(link.statement, source.LOOPS)]

    @property
    def blocks(self) -> str:
        """What is around its statement, as `frames.stack_values` takes it."""
        way = source.up_to_handler(self.way) if self.end == "yield" else self.way
        return source.blocks_around(way) or ""

    def iterators(self) -> list[Any]:
        """That of each `for` that is under way, and last that of a `yield from`."""
        last = {"turn": "f", "yield from": "y"}.get(self.end, "")
        found = frames.stack_values(self.frame, self.blocks + last)
        return [one.rest if type(one) is Reentry else one for one in found]


def site_of(frame: FrameType) -> Site:
    return _site([one for one in project.stack(frame) if _is_level(one)][::-1])


def _site(calls: Iterable[FrameType]) -> Site:
    return tuple((*_function_of(frame.f_code), frame.f_lineno) for frame in calls)


def _function_of(code: CodeType) -> tuple[str, str]:
    return project.portable(code.co_filename), code.co_name


def _is_level(frame: FrameType) -> bool:
    """A library's frame only passes the call on, unless it has a loop, as Optuna's trials are."""
    file = frame.f_code.co_filename
    if project.is_project_file(file):
        return True
    is_passed = project.is_standard_file(file) or project.portable(file).startswith(
        _NEVER_REWRITTEN
    )
    return not is_passed and _is_in_loop(frame.f_code, file, frame.f_lineno)


@cache
def _is_in_loop(code: CodeType, file: str, line: int) -> bool:
    try:
        ways = source.ways_to(source.scope_of(code, file), line)
    except (Unsavable, OSError):
        return False
    return any(isinstance(link.statement, source.LOOPS) for way in ways for link in way[:-1])


def calling_levels(frame: FrameType) -> tuple[list[Level], str | None]:
    """The levels from the top that lead to `frame`, and why they end before it, if they do."""
    stack = list(project.stack(frame))[::-1]
    levels: list[Level] = []
    for number, caller in enumerate(stack[:-1]):
        code = caller.f_code
        is_model = code.co_name == "_call_impl" or code.co_filename.endswith("/eval_frame.py")
        if is_model or code.co_flags & _SUSPENDABLE:
            callee = next(filter(_is_level, stack[number:]), caller).f_code
            return levels, f"it trains inside a model or generator, at {source.where(callee)}"
        if _is_level(caller):
            callees = tuple(below.f_code.co_name for below in stack[number + 1 :])
            try:
                way = _way_to_call(code, code.co_filename, caller.f_lineno, callees)
            except Unsavable as error:
                return levels, str(error)
            levels.append(Level(caller, way, "call"))
    return levels, None


def levels_of(frame: FrameType) -> tuple[list[Level], str | None]:
    """The levels in which a snapshot could be taken, and why a deeper loop is not among them."""
    levels, problem = calling_levels(frame)
    rest = [one for one in project.stack(frame) if _is_level(one)][::-1][len(levels) :]
    if rest and calling_levels(rest[0])[1] is None and not _is_inner_scope(rest[0].f_code):
        last = rest.pop(0)
        code = last.f_code
        ways = source.ways_to(source.scope_of(code, code.co_filename), last.f_lineno)
        way = ways[0] if ways else []
        while way and source.blocks_around(way) is None:
            way = way[:-1]
        levels.append(Level(last, way, "call"))
    has_loop = any(_is_in_loop(one.f_code, one.f_code.co_filename, one.f_lineno) for one in rest)
    return levels, problem if has_loop else None


def _is_inner_scope(code: CodeType) -> bool:
    """Whether it is a generator, a lambda or a comprehension."""
    is_nameless = code.co_name.startswith("<") and code.co_name != "<module>"
    return is_nameless or bool(code.co_flags & _SUSPENDABLE)


@cache
def _way_to_call(code: CodeType, file: str, line: int, callees: tuple[str, ...]) -> list[Link]:
    """Raises Unsavable unless running the statement again would make that call before any other."""
    ways = source.ways_to(source.scope_of(code, file), line)
    calls = [(way, n) for way in ways for n in source.own_nodes(way[-1].statement) if _is_call(n)]
    named = [(way, call) for way, call in calls if source.name_of(call) in callees]
    outermost = [(w, c) for w, c in calls if not any(c in _below(other) for _, other in calls)]
    if len(found := named or outermost) == 1:
        way, call = found[0]
        statement = way[-1].statement
        others = (c for w, c in calls if w is way and c not in ast.walk(call))
        is_first = not any(_end(other) < _end(call) for other in others)
        is_plain = not (isinstance(statement, source.LOOPS) or hasattr(statement, "items"))
        is_in_reach = source.blocks_around(way) is not None
        if is_first and is_plain and is_in_reach and not source.is_in_inner_scope(statement, call):
            return way
    raise Unsavable(f"guard cannot come back into the statement at {source.where(code, line)}")


def _is_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call)


def _below(call: ast.AST) -> list[ast.AST]:
    return list(ast.walk(call))[1:]


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def level_at_line(frame: FrameType) -> Level | None:
    """In a trace function: the frame's level, if a resume could come back to this very moment."""
    code, line = frame.f_code, frame.f_lineno
    ways = source.ways_to(source.scope_of(code, code.co_filename), line)
    if not ways or source.blocks_around(way := ways[0]) is None:
        return None
    statement = way[-1].statement
    if isinstance(statement, ast.For) and source.is_at_turn(code, frame.f_lasti, statement):
        return Level(frame, way, "turn")
    is_start = _is_first_on_its_line(way) and source.is_at_start(code, frame.f_lasti, statement)
    return Level(frame, way, "start") if is_start else None


def _is_first_on_its_line(way: list[Link]) -> bool:
    _, block, place = way[-1]
    return place == 0 or block[place - 1].end_lineno != block[place].lineno


def level_at_yield(frame: FrameType) -> Level:
    """Of a suspended generator. Raises Unsavable unless its statement is the yield and no more."""
    code = frame.f_code
    ways = source.ways_to(source.scope_of(code, code.co_filename), frame.f_lineno)
    kinds = (ast.Yield, ast.YieldFrom)
    found = [w for w in ways if isinstance(getattr(w[-1].statement, "value", None), kinds)]
    if len(found) == 1:
        way = found[0]
        is_from = isinstance(way[-1].statement.value, ast.YieldFrom)
        if source.blocks_around(way if is_from else source.up_to_handler(way)) is not None:
            return Level(frame, way, "yield from" if is_from else "yield")
    raise Unsavable(f"guard cannot come back to {source.where(code, frame.f_lineno)}")


def describe(level: Level, blocks: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    """A level as JSON, for rewrite.py. By default, nothing before its statement runs again."""
    code = level.code
    return {
        "file": project.portable(code.co_filename),
        "module": level.frame.f_globals["__name__"],
        "name": code.co_name,
        "line": code.co_firstlineno,
        "end": level.end,
        "blocks": level.blocks,
        "counts": [_count_of(loop) for loop in level.loops if isinstance(loop, ast.For)],
        "way": [
            {"field": field, "key": source.key_of(block, place), "line": block[place].lineno}
            | (blocks[number] if blocks else {"is_late": True, "makes": False, "trained": []})
            for number, (field, block, place) in enumerate(level.way)
        ],
    }


def _count_of(loop: ast.For) -> list[str] | None:
    """The text of its variable and range, which new arguments may lengthen, if it has those."""
    names = {source.name_of(node) for node in ast.walk(loop.iter) if _is_call(node)}
    is_count = names & {"range", "trange"} and isinstance(loop.target, ast.Name)
    return [ast.unparse(loop.target), ast.unparse(loop.iter)] if is_count else None


def plan(levels: list[Level], steps: set[Site], optimizers: set[Site]) -> list[dict[str, Any]]:
    """Describe each level, given the sites at which steps were taken and optimizers were made.

    For each block on the way, `trained` has the earlier statements that took steps. What comes
    before them is set-up if it `makes` an optimizer, or unless it `is_late`: in or after a loop.
    """
    described, is_past_set_up = [], False
    for depth, level in enumerate(levels):
        stepped, made = (_lines_at(levels, depth, sites) for sites in (steps, optimizers))
        blocks = []
        for _, block, place in level.way:
            trained = [n for n in range(place) if _has_line(block[n], stepped)]
            makers = [*block[: min(trained, default=place)], *([] if trained else [block[place]])]
            makes = any(_has_line(statement, made) for statement in makers)
            keys = [source.key_of(block, n) for n in trained]
            blocks.append({"is_late": is_past_set_up, "makes": makes, "trained": keys})
            is_past_set_up |= bool(trained) or isinstance(block[place], source.LOOPS)
        described.append(describe(level, blocks))
    return described


def _lines_at(levels: list[Level], depth: int, sites: set[Site]) -> set[int]:
    """The lines of one level in those sites that were reached by the same calls as it was."""
    above = _site(level.frame for level in levels[:depth])
    function = _function_of(levels[depth].code)
    alike = (site for site in sites if len(site) > depth and site[:depth] == above)
    return {site[depth][2] for site in alike if site[depth][:2] == function}


def _has_line(statement: ast.stmt, lines: set[int]) -> bool:
    return any(source.spans(statement, line) for line in lines)
