"""A view of the live page, as the query of its address holds it. The server keeps none of it."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from urllib.parse import quote, urlencode

from markupsafe import escape

from guard.views.table.query import Query
from guard.web.curves import Span
from guard.web.timeline import Axis

_AXES: tuple[Axis, ...] = ("step", "time")

Change = str | int | Sequence[str] | None


class Address:
    """Its keys are `token`, the options of `guard ls`, `pick` and `page`, and for the charts
    `metric`, `x`, `log`, `smooth`, `step` and `time`.
    """

    def __init__(self, path: str, pairs: Iterable[tuple[str, str]]) -> None:
        self.path, self._pairs = path, [(key, value) for key, value in pairs if value.strip()]

    def all(self, key: str) -> list[str]:
        return [value for name, value in self._pairs if name == key]

    def get(self, key: str) -> str:
        return next(iter(self.all(key)), "")

    def without(self, *keys: str) -> list[tuple[str, str]]:
        return [(key, value) for key, value in self._pairs if key not in keys]

    def changed(self, **changes: Change) -> str:
        """This address with other values for some keys. None removes one."""
        given = [(key.replace("_", "-"), value) for key, value in changes.items()]
        pairs = [*self.without(*(key for key, _ in given)), *((k, v) for k, v in given if v)]
        query = urlencode(pairs, doseq=True, safe=",", errors="backslashreplace")
        path = quote(self.path, errors="backslashreplace")
        return escape(f"{path}?{query}")  # so that a template does not shorten it, as it does text

    def toggled(self, key: str, value: str, current: Sequence[str]) -> str:
        others = [one for one in current if one != value]
        return self.changed(**{key: others if value in current else [*others, value]})

    def to(self, path: str, **values: Change) -> str:
        """Another page's address, with only the token of this one."""
        return Address(path, [("token", self.get("token"))]).changed(**values)

    def query(self, all_projects: bool) -> Query:
        return Query(
            sweep=self.get("sweep") or None,
            where=self.all("where"),
            sort=self.all("sort"),
            columns=self.all("columns"),
            group_by=self.all("group-by"),
            all_projects=all_projects,
        )

    @property
    def page(self) -> int:
        with suppress(ValueError):
            return max(1, int(self.get("page")))
        return 1

    @property
    def axis(self) -> Axis:
        return "time" if self.get("x") == "time" else "step"

    @property
    def windows(self) -> dict[Axis, Span]:
        """What has been zoomed to, as in `step=100,200`."""
        found = {}
        for axis in _AXES:
            with suppress(ValueError):
                first, last = map(float, self.get(axis).split(","))
                if math.isfinite(last - first) and first < last:
                    found[axis] = first, last
        return found
