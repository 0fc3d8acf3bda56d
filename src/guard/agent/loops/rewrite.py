"""Rewriting a function so that one call of it can go straight to the place where it was.

The new code asks `__guard__`, which is entering.py, whether it is that call. Any other call runs
as written, and so does this one once it has arrived. Every line keeps its number. For example:

    for epoch in range(9):            for epoch in GUARD.loop(None) if GUARD.here() else range(9):
        model.train()                     if not GUARD.here(): model.train()
        for x in loader:                  for x in GUARD.turn() if GUARD.here() else loader:
"""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, Any

from . import source

if TYPE_CHECKING:
    from typing import TypeGuard

GUARD = "__guard__"
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal)
_JUMPS = (ast.Raise, ast.Continue, ast.Break, ast.Return)
_UPDATES = ("pop", "popleft", "popitem", "append", "next")
_FILE_TESTS = ("exists", "isdir", "is_dir", "isfile", "is_file", "listdir", "iterdir")


class CodeChanged(Exception):
    """A statement on the way is no longer in the file as it was."""


def find(scope: Any, level: dict[str, Any]) -> list[source.Link]:
    """The way in a function that `position.describe` gave. Raises CodeChanged."""
    parent, way = scope, []
    for step in level["way"]:
        block = getattr(parent, step["field"], [])
        place = source.place_of(block, step["key"])
        if place is None or None in [source.place_of(block, key) for key in step["trained"]]:
            raise CodeChanged(f"the code at {level['file']}:{step['line']} has changed")
        way.append(source.Link(step["field"], block, place))
        parent = block[place]
    return way


def rewrite(way: list[source.Link], level: dict[str, Any]) -> None:
    """Change the tree in place."""
    changes = []
    for above, link, step in zip([way[0], *way], way, level["way"]):
        field, block, place = link
        if field == "handlers":
            _enter_handler(above.statement, place)
            continue
        trained: list[Any] = [source.place_of(block, key) for key in step["trained"]]
        is_set_up = step["makes"] or not step["is_late"]
        first_skipped = min(trained, default=place) if is_set_up else 0
        before: list[ast.stmt] = block[:first_skipped]
        for check in filter(_is_check, before):
            if step["is_late"] or _tested_paths(check):
                _decide(check, isinstance(check, ast.Assert), check.test)
        if step["is_late"] and before:
            before = _folds_start(before)
            before.insert(_first_code(block), _statement("restore()", block[0]))
        before += _skipped(block[first_skipped:place], [block[n] for n in trained])
        end = level["end"] if link is way[-1] else None
        before += _enter(link.statement, end, step["is_late"] or bool(trained), way)
        changes.append((block, place, before))
    for block, place, before in changes:
        block[:place] = before


def announce_entry(scope: Any, depth: int) -> None:
    """Have the function say when it is called, so that the right call can be picked."""
    place = _first_code(scope.body)
    scope.body.insert(place, _statement(f"enter({depth})", scope.body[place]))


def _first_code(block: list[ast.stmt]) -> int:
    """The place after any docstring and `from __future__` import, which must come first."""
    return next(
        place
        for place, statement in enumerate(block)
        if not (_is_constant(statement) or getattr(statement, "module", None) == "__future__")
    )


def _is_constant(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _is_check(statement: Any) -> TypeGuard[ast.If | ast.Assert]:
    """Whether it only leaves on some condition, as `if os.path.exists(out): continue` does."""
    if isinstance(statement, ast.If) and not statement.orelse:
        last = statement.body[-1]
        call = getattr(last, "value", None)
        exits = isinstance(call, ast.Call) and source.name_of(call) in ("exit", "error")
        return exits or isinstance(last, _JUMPS)
    return isinstance(statement, ast.Assert)


def _tested_paths(statement: Any) -> list[str]:
    """The expressions that name the files for which its test looks."""
    calls = (node for node in ast.walk(statement.test) if isinstance(node, ast.Call))
    tests = (call for call in calls if source.name_of(call) in _FILE_TESTS)
    return [ast.unparse((call.args or [getattr(call.func, "value", call)])[0]) for call in tests]


def _decide(statement: Any, outcome: bool, otherwise: ast.expr) -> None:
    """Have a test come out as in the first attempt, which has since made the files it looks for."""
    text = f"{outcome} if {GUARD}.owns({_tested_paths(statement)!r}) else None"
    statement.test = _located(ast.parse(text, mode="eval").body, statement.test)
    statement.test.orelse = otherwise


def _folds_start(statements: list[ast.stmt]) -> list[ast.stmt]:
    """It runs with the state of the snapshot, in which `fold += 1` has been done already."""
    found, assigned = list[ast.stmt](), set[str]()
    for statement in statements:
        is_done = _updated_by(statement) - assigned
        found += _skipped([statement], []) if is_done else [_tolerant(statement)]
        stores = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), ast.Store))
        assigned.update(() if is_done else map(ast.unparse, stores))
    return found


def _updated_by(statement: ast.stmt) -> set[str]:
    """What it moves on from its earlier value, as `n += 1`, `n = n + 1` and `todo.pop()` do."""
    if isinstance(statement, ast.AugAssign):
        return {ast.unparse(statement.target)}
    if not isinstance(statement, (ast.Assign, ast.Expr)):
        return set()
    value, targets = statement.value, map(ast.unparse, getattr(statement, "targets", ()))
    found = {ast.unparse(value.left)}.intersection(targets) if type(value) is ast.BinOp else set()
    for call in (node for node in ast.walk(value) if isinstance(node, ast.Call)):
        subject = getattr(call.func, "value", None) or next(iter(call.args), None)
        if source.name_of(call) in _UPDATES and isinstance(subject, (ast.Name, ast.Attribute)):
            found.add(ast.unparse(subject))
    return found - {"np", "numpy"}


def _tolerant(statement: ast.stmt) -> ast.stmt:
    """Whatever it fails to make, with the state of the snapshot, is made from the snapshot."""
    if isinstance(statement, _DEFINITIONS) or _is_constant(statement):
        return statement
    text = f"try: pass\nexcept Exception:\n if not {GUARD}.here(): raise"
    wrapper = _located(ast.parse(text).body[0], statement)
    wrapper.body = [statement]
    return wrapper  # type: ignore[no-any-return]


def _skipped(statements: list[ast.stmt], trained: list[ast.stmt]) -> list[ast.stmt]:
    """Definitions still run. So does assigning what a snapshot cannot hold, like a writer."""
    found: list[ast.stmt] = []
    for statement in statements:
        if isinstance(statement, _DEFINITIONS) or _is_constant(statement):
            found.append(statement)
            continue
        test = f"not {GUARD}.here()"
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement not in trained:
            names = [ast.unparse(one) for t in targets if t for one in getattr(t, "elts", [t])]
            test += f" or {GUARD}.lacks({names!r})"
        wrapper = _located(ast.parse(f"if {test}: pass").body[0], statement)
        wrapper.body = [statement]
        found.append(wrapper)
    return found


def _enter(
    statement: Any, end: str | None, is_past_set_up: bool, way: list[source.Link]
) -> list[ast.stmt]:
    """Make the statement lead on to the next on the way. Returns what to run before it."""
    if end == "start":
        return [_statement("arrive()", statement)]
    if end == "call":
        return [_statement(f"call({is_past_set_up})", statement)]
    if end in ("yield", "yield from"):
        first = "delegate()" if end == "yield from" else "arrive()"
        statement.value.value = _if_here(f"{GUARD}.{first}", statement.value.value, statement)
    elif isinstance(statement, ast.For):
        call = "turn()" if end else f"loop({_placeholder(statement.target)})"
        statement.iter = _if_here(f"{GUARD}.{call}", statement.iter, statement.iter)
    elif isinstance(statement, ast.While):
        statement.test = _if_here("True", statement.test, statement.test)
    elif isinstance(statement, ast.If):
        test, is_body = statement.test, any(link.block is statement.body for link in way)
        call = _located(ast.parse(f"{GUARD}.branch({is_body})", mode="eval").body, test)
        call.args.append(test)
        if is_past_set_up or _tested_paths(statement):
            _decide(statement, is_body, call)
        else:
            statement.test = call
    elif isinstance(statement, ast.With) and is_past_set_up:
        return [_statement("restore()", statement)]
    return []


def _enter_handler(statement: ast.Try, place: int) -> None:
    """Make the `try` raise at once, and only that one of its handlers catch it."""
    first = statement.body[0]
    statement.body.insert(
        0, _located(ast.parse(f"if {GUARD}.here(): raise Exception").body[0], first)
    )
    for number, handler in enumerate(statement.handlers[: place + 1]):
        caught = handler.type or _located(ast.parse("BaseException", mode="eval").body, handler)
        handler.type = _if_here("Exception" if number == place else "()", caught, handler)


def _placeholder(target: ast.expr) -> str:
    """A value that the loop's target can be assigned, until the variables are restored."""
    if isinstance(target, (ast.Tuple, ast.List)):
        return f"[{', '.join(map(_placeholder, target.elts))}]"
    return "None"


def _statement(call: str, beside: Any) -> ast.stmt:
    found: ast.stmt = _located(ast.parse(f"{GUARD}.{call}").body[0], beside)
    return found


def _if_here(value: str, otherwise: ast.expr | None, beside: Any) -> ast.expr:
    choice = _located(ast.parse(f"{value} if {GUARD}.here() else None", mode="eval").body, beside)
    choice.orelse = otherwise or choice.orelse
    return choice  # type: ignore[no-any-return]


def _located(new: Any, beside: Any) -> Any:
    for node in ast.walk(new):
        if isinstance(node, (ast.stmt, ast.expr)):  # all trees share the others, such as Load()
            node.lineno = node.end_lineno = source.first_line(beside)
            node.col_offset = node.end_col_offset = beside.col_offset
    return new
