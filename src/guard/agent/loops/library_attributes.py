"""State that a script keeps in a library's module or global, as by `FLAGS.rate *= 0.5`.

A snapshot follows no library's globals, which are mostly caches. So it looks only at those of their
attributes that the project's own code assigns.
"""

from __future__ import annotations

import ast
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

from .. import project
from . import libraries, source

_UNREADABLE: Any = object()


def assigned() -> dict[str, tuple[Any, set[str]]]:
    """By a name that the project has for it, each such module or global, and those attributes."""
    files = source.project_files()
    targets = {module: _targets_in(file) for module, file in files.items()}
    all_names = {name for some in targets.values() for _, name in some}
    owners = libraries.global_owners()
    found: dict[str, tuple[Any, set[str]]] = {}
    for module, variables in project.namespaces().items():
        for dotted, name in targets.get(module, ()):
            if _is_a_librarys(holder := _look_up(variables, dotted, owners), owners):
                found.setdefault(dotted, (holder, set()))[1].add(name)
        for variable, holder in list(variables.items()):  # it may be passed on under other names
            if _is_a_librarys(holder, owners) and _is_instance(holder):
                found.setdefault(variable, (holder, set()))[1].update(all_names)
    return found


def values_of(holder: Any, names: set[str]) -> dict[str, Any]:
    """Those of these attributes that it has."""
    values = {name: _attribute(holder, name) for name in sorted(names)}
    return {name: value for name, value in values.items() if value is not _UNREADABLE}


@cache
def _targets_in(file: str) -> set[tuple[str, str]]:
    """For each `a.b.c = …` in the file, "a.b" and "c". An object's own attributes are left out."""
    stores = (
        (ast.unparse(node.value), node.attr)
        for node in ast.walk(source.parse(file))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    return {target for target in stores if target[0] != "self"}


def _look_up(variables: dict[str, Any], dotted: str, owners: dict[int, str]) -> Any:
    first, *names = dotted.split(".")
    found = variables.get(first)
    for name in names:
        found = _attribute(found, name) if _is_a_librarys(found, owners) else None
    return found


def _attribute(holder: Any, name: str) -> Any:
    with suppress(Exception):
        return getattr(holder, name)
    return _UNREADABLE


def _is_a_librarys(value: Any, owners: dict[int, str]) -> bool:
    if issubclass(type(value), ModuleType):
        is_output = libraries.is_in(libraries.OUTPUT, value.__name__)
        return not (is_output or project.is_project_module(value))
    kind: Any = type(value)
    is_plain = kind.__module__ == "builtins" or libraries.is_projects(kind)
    return id(value) in owners and not (is_plain or libraries.has_no_state(value))


def _is_instance(value: Any) -> bool:
    return not issubclass(type(value), (ModuleType, type))
