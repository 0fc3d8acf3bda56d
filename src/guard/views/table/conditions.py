"""A condition on a column, as `--where` takes it: `lr=1e-3`, `best.val_acc>=0.9`, `name~resnet`."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from guard.core.errors import UsageError
from guard.views.table.columns import Column, Columns
from guard.views.table.rows import Row, Value, comparable, typed

_CONDITION = re.compile(r"([^!=<>~]+)(!=|==|<=|>=|[=<>~])(?![=<>])(.*)", re.DOTALL)
_FURTHER_CONDITION = re.compile(r"(?:,|&&|\s+(?:and|or)\s)\s*([\w./-]+)\s*[!=<>~]", re.IGNORECASE)
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Condition(NamedTuple):
    column: Column
    holds: Callable[[Value], bool]


def parse_condition(text: str, columns: Columns, rows: Sequence[Row]) -> Condition:
    """`rows` show whether the column has numbers or text. Raises UsageError."""
    if not (match := _CONDITION.fullmatch(text)):
        raise UsageError(
            f"--where takes a column, one of = != < <= > >= ~, and a value, such as "
            f"'val_loss<0.5'; not {text[:80]!r}"
        )
    column, sign, given = columns.find(match[1].strip()), match[2], match[3].strip()
    texts = {value for row in rows if isinstance(value := column.value(row), str)}
    further = _FURTHER_CONDITION.search(given)
    if further and columns.get(further[1]) and not any(given in text for text in texts):
        raise UsageError(f"give each condition its own --where; {text[:80]!r} has several")
    if sign == "~":
        return Condition(column, lambda v: v is not None and given.lower() in str(v).lower())
    if sign not in _ORDERS:
        wanted = set().union(*map(_meanings, [given, *_alternatives(given)]))
        return Condition(column, lambda value: (comparable(value) in wanted) != (sign == "!="))
    is_ordered, bound = _ORDERS[sign], _number(given)
    if bound is not None and not column.key.endswith("_at"):
        return Condition(
            column, lambda v: isinstance(n := comparable(v), int | float) and is_ordered(n, bound)
        )
    if not (texts and given):
        raise UsageError(f"--where {column.name}{sign} takes a number, and not {given[:80]!r}")
    return Condition(column, lambda value: isinstance(value, str) and is_ordered(value, given))


def _alternatives(given: str) -> list[str]:
    """The values between commas. A list, such as `[64,64]`, is one value."""
    return [] if given.startswith(("[", "{")) else [part.strip() for part in given.split(",")]


def _meanings(given: str) -> set[Value]:
    """The comparable values that the text stands for. Nothing, `none` and `null` match no value."""
    found = {typed(given)}
    if given.lower() in ("", "none", "null"):
        found.add(None)
    if given.lower().lstrip("+-") in ("nan", "inf", "infinity"):
        found.add(comparable(_number(given)))
    return found


def _number(text: str) -> float | None:
    for kind in (int, float):  # a seed can be too large for a float
        with suppress(ValueError):
            return kind(text)
    return None
