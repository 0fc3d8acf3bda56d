"""The columns that some runs offer, and the name by which each is asked for."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import chain
from typing import Literal, NamedTuple

from guard.core.errors import UsageError
from guard.core.text import first_few
from guard.metrics import names
from guard.metrics.ranges import best_end
from guard.views.table.rows import FIELDS, Row, Value, setting_key

# What stands before the dot in a column's full name. The last three are of a metric's history.
Kind = Literal["run", "config", "metrics", "best", "min", "max"]
_EXTREMES: tuple[Kind, ...] = ("best", "min", "max")


class Column(NamedTuple):
    name: str  # its key alone, or its full name if another column has the better claim to that
    kind: Kind
    key: str

    @property
    def full_name(self) -> str:
        return f"{self.kind}.{self.key}"

    @property
    def is_metric(self) -> bool:
        return self.kind not in ("run", "config")

    @property
    def has_mean(self) -> bool:
        return self.is_metric or self.full_name == "run.duration_s"

    def value(self, row: Row) -> Value:
        if self.kind == "config":
            return row.settings.get(self.key)
        if self.kind == "run":
            return row.field(self.key)
        if self.kind == "metrics" or (found := row.ranges.get(self.key)) is None:
            return row.metrics.get(self.key)  # with no range it is absent, or was never finite
        return best_end(self.key, found) if self.kind == "best" else found[self.kind == "max"]


class Columns:
    """Every field, setting and metric of these runs."""

    def __init__(self, rows: Sequence[Row]) -> None:
        grid = {setting_key(name): name for name in _keys(row.params for row in rows)}
        settings = _keys(row.settings for row in rows)
        metrics = sorted(_keys(row.metrics for row in rows), key=names.importance)
        self._by_name: dict[str, Column] = {}
        self._by_full_name: dict[str, Column] = {}
        # In the order of their claims to a name.
        self._add("run", FIELDS[:2])
        self._add("config", grid, grid)
        self._add("run", FIELDS)
        self._add("metrics", filter(_is_surely_a_metric, metrics))
        self._add("config", settings)
        self._add("metrics", metrics)
        self.grid = [self.of("config", key) for key in grid]
        self.settings = [self.of("config", key) for key in dict.fromkeys([*grid, *settings])]
        self.metrics = [self.of("metrics", key) for key in metrics]  # the most important first

    def _add(self, kind: Kind, keys: Iterable[str], spelled: dict[str, str] | None = None) -> None:
        for key in keys:
            if (full_name := f"{kind}.{key}") not in self._by_full_name:
                name = spelled[key] if spelled else key
                column = Column(full_name if name in self._by_name else name, kind, key)
                self._by_name[column.name] = self._by_full_name[full_name] = column

    def of(self, kind: Kind, key: str) -> Column:
        return self._by_full_name[f"{kind}.{key}"]

    def get(self, name: str) -> Column | None:
        found = self._by_name.get(name) or self._by_full_name.get(name)
        prefix, _, key = name.partition(".")
        for kind in _EXTREMES:
            if not found and kind == prefix and f"metrics.{key}" in self._by_full_name:
                return Column(name, kind, key)
        setting = setting_key(name.removeprefix("config."))
        return found or self._by_full_name.get(f"config.{setting}")

    def find(self, name: str) -> Column:
        """Raises UsageError if there is no such column."""
        if (column := self.get(name)) is None:
            raise UsageError(f"no column {name[:80]!r}; {self._suggestion(name[:80])}")
        if column.kind in _EXTREMES and column.key == "step":
            raise UsageError("only the last step is kept; ask for step")
        if column.kind == "best" and not names.has_direction(column.key):
            raise UsageError(
                f"guard cannot tell which way {column.key} is better; "
                f"ask for min.{column.key} or max.{column.key}"
            )
        return column

    def matching(self, pattern: str) -> list[Column]:
        """The column with this name or, for one with a `*`, all that fit. Raises UsageError."""
        found = []
        if "*" in pattern and not self.get(pattern):
            candidates = [*self._by_name]
            if (prefix := pattern.partition(".")[0]) in _EXTREMES:
                keys = [column.key for column in self.metrics if column.key != "step"]
                keys = list(filter(names.has_direction, keys)) if prefix == "best" else keys
                candidates += [f"{prefix}.{key}" for key in keys]
            elif prefix in ("run", "config", "metrics"):
                candidates += self._by_full_name
            found = [name for name in candidates if fnmatchcase(name, pattern)]
        return [self.find(name) for name in found or [pattern]]

    def ambiguity(self, column: Column) -> str | None:
        """A note if a setting and a result have this name, so that either may have been meant."""
        other = "metrics" if column.kind == "config" else "config"
        is_ambiguous = column.name == column.key and f"{other}.{column.key}" in self._by_full_name
        if not (is_ambiguous and column.kind != "run" and names.is_result(column.key)):
            return None
        this, that = ("setting", "metric") if other == "metrics" else ("metric", "setting")
        return f"{column.name} is the {this}; the {that} of that name is {other}.{column.key}"

    def _suggestion(self, name: str) -> str:
        prefix, _, key = name.partition(".")
        if prefix in _EXTREMES:
            near = [f"{prefix}.{n}" for n in _near(key, [column.key for column in self.metrics])]
        else:
            near = _near(name, list(self._by_name))
        if near:
            return f"did you mean {' or '.join(near[:3])}?"
        settings = first_few([column.name for column in self.settings]) or "none"
        metrics = first_few([column.name for column in self.metrics]) or "none yet"
        return f"the settings are {settings}; the metrics are {metrics}"


def _keys(mappings: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(mappings)))


def _is_surely_a_metric(name: str) -> bool:
    """A script with no parser has its variables taken for settings, such as `val_loss = 0`."""
    return names.is_result(name) or names.is_step(name) or names.is_epoch(name)


def _near(name: str, known: list[str]) -> list[str]:
    """Names that have all of its words, as `optim.lr` has `lr`, and then those spelled alike."""
    words = set(names.words(name))
    longer = [other for other in known if words and words <= set(names.words(other))]
    return list(dict.fromkeys([*longer, *get_close_matches(name, known, cutoff=0.65)]))
