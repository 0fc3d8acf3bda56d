"""A finished table: what a query asked for, in the order asked, ready for any kind of output."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from guard.views.table.rows import Value, comparable
from guard.views.table.summaries import Summary


class Heading(NamedTuple):
    name: str
    role: Literal["field", "setting", "metric", "count"]
    subject: str  # a field's key; or the metric's name, which its `_sd` and `_n` share
    is_asked: bool  # the query named it, so it is shown however little room there is


class Group(NamedTuple):
    values: dict[str, Value]  # by name, those that its runs were grouped by
    runs: list[Summary]


class Table(NamedTuple):
    headings: list[Heading]
    rows: list[list[Value]]
    runs: list[Summary] | None  # each row's run; None if the rows are groups
    notes: list[str]  # what a reader must know, such as which runs a mean leaves out
    groups: Sequence[Group] = ()  # each row's group, if the rows are groups

    def records(self) -> list[dict[str, Value]]:
        names = [heading.name for heading in self.headings]
        return [dict(zip(names, row, strict=True)) for row in self.rows]


def sort_order(keys: Sequence[tuple[Sequence[Value], bool]], count: int) -> list[int]:
    """The numbers of `count` rows, sorted by each key: a column's values, and whether descending.

    Either way numbers come first, then text, then NaN, and last the rows with no value.
    """
    order = list(range(count))
    for values, is_descending in reversed(keys):
        plain = list(map(comparable, values))
        ranks = [3 if v is None else 2 if v == "NaN" else isinstance(v, str) for v in plain]
        pairs = list(zip(ranks, plain, strict=True))
        order.sort(key=pairs.__getitem__, reverse=is_descending)
        order.sort(key=ranks.__getitem__)
    return order
