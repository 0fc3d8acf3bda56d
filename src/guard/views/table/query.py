"""What a user asks of the table, and the answer: runs filtered, grouped and sorted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse

from guard.core.errors import GuardError, UsageError
from guard.core.text import first_few, plural
from guard.metrics import names
from guard.views.table.columns import Column, Columns
from guard.views.table.conditions import parse_condition
from guard.views.table.differing import differing_settings
from guard.views.table.groups import COUNTS, SUFFIXES, Groups
from guard.views.table.result import Heading, Table, sort_order
from guard.views.table.rows import Row, Value, comparable
from guard.views.table.summaries import RunSummary, Summary


@dataclass(frozen=True)
class Query:
    """As the options of `guard ls` were typed. Names may be in lists, with commas."""

    sweep: str | None = None
    where: Sequence[str] = ()
    sort: Sequence[str] = ()  # `-NAME` is descending
    columns: Sequence[str] = ()
    group_by: Sequence[str] = ()
    all_projects: bool = False  # the runs are of any project, so each row names its own


def build_table(runs: Sequence[Summary], query: Query) -> Table:
    """Raises GuardError for an unknown sweep, and UsageError for a bad column or condition."""
    selection = Selection(runs, query)
    return selection.groups_table() if query.group_by else selection.runs_table()


class Selection:
    """The runs that pass a query's filters, and the columns that it names."""

    def __init__(self, runs: Sequence[Summary], query: Query) -> None:
        rows = [Row(run) for run in _of_sweep(runs, query.sweep)]
        self.query, self.columns = query, Columns(rows)
        conditions = [parse_condition(text, self.columns, rows) for text in query.where]
        self._filtered_on = [condition.column for condition in conditions]
        self.rows = [row for row in rows if all(c.holds(c.column.value(row)) for c in conditions)]
        self._sorts = [(n.removeprefix("-"), n[0] == "-") for n in _names("--sort", query.sort)]
        self._chosen = list(_names("--columns", query.columns))

    def notes(self, *named: Column) -> list[str]:
        """What ambiguous names mean, in the filters or `named`, and which params are in doubt."""
        ambiguities = map(self.columns.ambiguity, [*named, *self._filtered_on])
        notes = list(dict.fromkeys(filter(None, ambiguities)))
        for key, count in Counter(key for row in self.rows for key in row.contradicted).items():
            notes.append(f"{key} is the grid's value, but {plural(count, 'run')} recorded another")
        return notes

    def _table_notes(self, asked: list[Column]) -> list[str]:
        notes = self.notes(*asked)
        if resumed := [row.changed for row in self.rows if row.changed]:
            keys = first_few(list(dict.fromkeys(chain.from_iterable(resumed))))
            count = plural(len(resumed), "run")
            notes.append(f"a resume changed {keys} in {count}; the table goes by the new values")
        return notes

    def sorted_rows(self) -> list[Row]:
        keys = [
            (list(map(self.columns.find(name).value, self.rows)), is_descending)
            for name, is_descending in self._sorts
        ]
        return [self.rows[number] for number in sort_order(keys, len(self.rows))]

    def runs_table(self) -> Table:
        rows = self.sorted_rows()
        shown = [column for name in self._chosen for column in self.columns.matching(name)]
        asked = [*shown, *(self.columns.find(name) for name, _ in self._sorts), *self._filtered_on]
        shown = list(dict.fromkeys(shown or self._default_columns(asked)))
        headings = [_heading(column, column in asked) for column in shown]
        values = [[column.value(row) for column in shown] for row in rows]
        return Table(headings, values, [row.summary for row in rows], self._table_notes(asked))

    def _default_columns(self, asked: list[Column]) -> list[Column]:
        def fields(*keys: str) -> list[Column]:
            return [self.columns.of("run", key) for key in keys]

        sweeps = {row.field("sweep") for row in self.rows}
        return [
            *fields("run_id", "name"),
            *(fields("project") if self.query.all_projects else ()),
            *(fields("sweep") if len(sweeps) > 1 else ()),
            *fields("state"),
            *differing_settings(self.rows, self.columns),
            *(column for column in asked if column.kind == "config"),
            *(column for column in asked if column.is_metric),
            *self._logged_metrics(),
            *fields("duration_s", "started_at"),
            *asked,
        ]

    def _logged_metrics(self) -> list[Column]:
        logged = set().union(*(row.metrics for row in self.rows))
        return [column for column in self.columns.metrics if column.key in logged]

    def keys_across_seeds(self) -> list[str]:
        """The fewest names to group by, so that a group's runs differ only in their seeds.

        There are none unless the runs have several seeds.
        """
        settings = differing_settings(self.rows, self.columns)
        seeds = ({seed.value(row) for row in self.rows} for seed in filter(_is_seed, settings))
        if not any(len(values) > 1 for values in seeds):
            return []
        if all(row.params for row in self.rows):  # any other setting may follow from the seed
            settings = [column for column in settings if column in self.columns.grid]
        origins = [self.columns.of("run", key) for key in ("project", "sweep")]
        keys, groups = list[str](), [0] * len(self.rows)
        for column in (*origins, *filterfalse(_is_seed, settings)):
            numbers: dict[tuple[int, Value], int] = {}
            pairs = zip(groups, (comparable(column.value(row)) for row in self.rows), strict=True)
            finer = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
            if len(numbers) > max(groups) + 1:
                keys, groups = [*keys, column.name], finer
        return keys or ["sweep" if self.rows[0].params else "project"]

    def best_first(self) -> list[str]:
        """As `--sort`: the most important metric, if its name says which way is better."""
        for column in self.columns.metrics[:1]:
            if names.has_direction(column.key) and "," not in column.key:
                return [f"-{column.name}" if names.is_higher_better(column.key) else column.name]
        return []

    def groups_table(self) -> Table:
        keys = [self.columns.find(name) for name in _names("--group-by", self.query.group_by)]
        groups, settings = Groups(self.rows, keys), differing_settings(self.rows, self.columns)
        chosen = [column for name in self._chosen for column in self._in_group(name)]
        sorted_on = [column for name, _ in self._sorts for column in self._in_group(name)]
        asked = [*keys, *chosen, *sorted_on]
        shown = [*chosen, *sorted_on]
        if not self._chosen:
            constant = [column for column in settings if not groups.varies(column)]
            shown = [*constant, *sorted_on, *self._logged_metrics()]
        cells = groups.cells(list(dict.fromkeys(shown)), asked)
        by_name = {heading.name: values for heading, values in cells.items()}
        sort_keys = [(by_name[self._heading_of(name, cells)], d) for name, d in self._sorts]
        order = sort_order(sort_keys, len(groups))
        rows = [[values[number] for values in cells.values()] for number in order]
        origins = [self.columns.of("run", key) for key in ("project", "sweep", "git_sha")]
        notes = [*self._table_notes(asked), *groups.notes([*origins, *settings])]
        return Table(list(cells), rows, None, notes, [groups[number] for number in order])

    def _in_group(self, name: str) -> list[Column]:
        """The runs' columns behind a name in a table of groups: `val_loss` for `val_loss_sd`."""
        if name in COUNTS:
            return []
        measure = self._measure_of(name)
        return [measure] if measure else self.columns.matching(name)

    def _measure_of(self, name: str) -> Column | None:
        for stem in (name.removesuffix(suffix) for suffix in SUFFIXES if name.endswith(suffix)):
            column = self.columns.get(stem)
            if column and column.has_mean:
                return self.columns.find(stem)
        return None

    def _heading_of(self, name: str, headings: Iterable[Heading]) -> str:
        """The heading that --sort means, which may spell the column's name another way."""
        known = [heading.name for heading in headings]
        spellings = [name]
        if name not in COUNTS:
            measure = self._measure_of(name)
            column = measure or self.columns.find(name)
            suffix = name[name.rindex("_") :] if measure else ""
            spellings = [column.full_name + suffix, column.name + suffix]
        if found := next(filter(known.__contains__, spellings), None):
            return found
        raise UsageError(f"no column {name!r} in these groups; they have {first_few(known)}")


def _is_seed(column: Column) -> bool:
    return "seed" in column.key.lower()


def _of_sweep(runs: Sequence[Summary], sweep: str | None) -> Sequence[Summary]:
    if sweep is None:
        return runs
    readable = [run for run in runs if isinstance(run, RunSummary)]
    if found := [run for run in readable if run.sweep == sweep]:
        return found
    known = first_few(list(dict.fromkeys(run.sweep for run in readable if run.sweep)))
    raise GuardError(f"no sweep {sweep!r}" + (f"; the sweeps are {known}" if known else ""))


def _names(option: str, given: Sequence[str]) -> Iterator[str]:
    for text in given:
        for name in map(str.strip, text.split(",")):
            if not name.removeprefix("-"):
                raise UsageError(f"{option} takes names with commas between, and not {text[:80]!r}")
            yield name


def _heading(column: Column, is_asked: bool) -> Heading:
    if column.kind == "run":
        return Heading(column.name, "field", column.key, is_asked)
    return Heading(column.name, "metric" if column.is_metric else "setting", column.name, is_asked)
