"""The plain output of `guard ls`: runs of any kind, each with its own settings and metrics."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from guard.core.jsonio import to_plain
from guard.core.units import format_duration
from guard.runs.records import Parent, state_word
from guard.views import wording
from guard.views.table.differing import differing_settings
from guard.views.table.query import Selection
from guard.views.table.rows import Row, setting_key
from guard.views.table.summaries import RunSummary, Summary, UnreadableRun
from guard.views.text import GAP, Cell, cells, clipped, columns, heading, table

MIN_ID_CELLS = 32  # enough for the start time, a short name and the commit
_LEADING_PAIRS, _MAX_LEADING_CELLS = {"SETTINGS": 2, "METRICS": 1}, 24  # these come before the age
_LAST_CUTS = (("RUN", 20), ("PROJECT", 12), ("SETTINGS", 8), ("METRICS", 8))  # the least cells
_MAX_SETTINGS_CELLS = 100  # even in a pipe: a framework has a hundred that other scripts lack
_MAX_INDENTS = 12  # a longer chain of branches is indented no further


class _TreeRow(NamedTuple):
    run: Summary
    parent: Parent | None
    depth: int
    last: bool  # among its parent's children


def listing_lines(selection: Selection, *, as_tree: bool) -> list[str]:
    rows = selection.sorted_rows()
    labels = [row.summary.run_id for row in rows]
    if as_tree:
        by_id, tree = dict(zip(labels, rows, strict=True)), _tree_rows([r.summary for r in rows])
        rows, labels = [by_id[row.run.run_id] for row in tree], list(_tree_labels(tree))
    runs, fixed = [row.summary for row in rows], {}
    if selection.query.all_projects:
        fixed["PROJECT"] = [Cell(str(row.field("project"))) for row in rows]
    fixed |= {"RUN": list(map(Cell, labels)), "STATE": list(map(run_state, runs))}
    fixed |= {"TOOK": list(map(_took, runs)), "AGE": list(map(_age, runs))}
    differing = enumerate(differing_settings(rows, selection.columns))
    settings = {c.key: (place, c.name.removeprefix("config.")) for place, c in differing}
    pairs = {
        "SETTINGS": [_setting_pairs(row, settings) for row in rows],
        "METRICS": [wording.metric_pairs(getattr(run, "metrics", {})) for run in runs],
    }
    shown = _fitted(fixed, {title: column for title, column in pairs.items() if any(column)})
    times = [number for number, title in enumerate(shown) if title in ("TOOK", "AGE")]
    return table([heading(*shown), *zip(*shown.values(), strict=True)], right=times)


def run_state(run: Summary) -> Cell:
    if isinstance(run, UnreadableRun):
        return Cell("unreadable", "red")
    if run.stale:
        return wording.state_cell("stale")
    if run.reason is None and run.nan_weights:
        return Cell(f"{run.state}: {wording.NAN_WEIGHTS}", "yellow")
    if run.reason and run.reason.kind == "left":  # an attached process, which goes on
        return wording.state_cell(run.state, run.reason.kind)
    if run.reason is None or run.state in ("interrupted", "lost"):  # the state says it all
        return wording.state_cell(state_word(run.state, run.reason))
    if run.reason.kind == "exit" and run.exit_code is not None:
        return wording.state_cell(run.state, f"exit {run.exit_code}")
    return wording.state_cell(run.state, run.reason.kind)


def _took(run: Summary) -> Cell:
    duration_s = run.duration_s if isinstance(run, RunSummary) else None
    return Cell("" if duration_s is None else format_duration(duration_s))


def _age(run: Summary) -> Cell:
    return Cell(wording.age(run.started_at) if isinstance(run, RunSummary) else "")


def _setting_pairs(row: Row, settings: dict[str, tuple[int, str]]) -> list[str]:
    """`settings` has each key's place and name. A sweep's values come first, as they were typed."""
    own = sorted((*settings[key], key) for key in settings.keys() & row.settings.keys())
    typed = {key: text for key, text in row.params.items() if setting_key(key) not in row.changed}
    others = {name: row.settings[key] for _, name, key in own if name not in typed}
    return [wording.params({name: value}) for name, value in (typed | others).items()]


def _fitted(
    fixed: dict[str, list[Cell]], pairs: dict[str, list[list[str]]]
) -> dict[str, list[Cell]]:
    """The columns, narrowed to the terminal. Those of `pairs` share the room that is left.

    Long ids are cut first. Then the age goes, since an id has the start time too, and the duration.
    """
    widths = {t: max(len(t), *(cells(cell.text) for cell in c)) for t, c in fixed.items()}
    wanted = {t: max(len(t), *(cells(" ".join(row)) for row in c)) for t, c in pairs.items()}
    if "SETTINGS" in wanted:
        wanted["SETTINGS"] = min(wanted["SETTINGS"], _MAX_SETTINGS_CELLS)
    for title, column in pairs.items():
        leading = (cells(" ".join(row[: _LEADING_PAIRS[title]])) for row in column)
        widths[title] = min(max(len(title), *leading), _MAX_LEADING_CELLS)

    def spare() -> int:
        return columns() - sum(widths.values()) - len(GAP) * (len(widths) - 1)

    def narrow(title: str, least: int) -> None:
        if title in widths:
            widths[title] = min(widths[title], max(least, widths[title] + spare()))

    narrow("RUN", MIN_ID_CELLS)
    for title in ("AGE", "TOOK"):
        if spare() < 0:
            del widths[title]
    for title, least in _LAST_CUTS:
        narrow(title, least)
    for number, title in enumerate(sorted(pairs, key=lambda title: wanted[title] - widths[title])):
        widths[title] = min(wanted[title], widths[title] + max(spare(), 0) // (len(pairs) - number))
    shown = {
        title: [Cell(clipped(text, widths[title]), style) for text, style in column]
        for title, column in fixed.items()
        if title in widths
    }
    return shown | {t: [Cell(_as_many_as_fit(row, widths[t])) for row in pairs[t]] for t in pairs}


def _as_many_as_fit(pairs: list[str], room: int) -> str:
    ends = accumulate(cells(pair) + 1 for pair in pairs)
    fitting = sum(end <= room + 1 for end in ends)
    return clipped(" ".join(pairs[: max(1, fitting)]), room)


def _tree_rows(runs: list[Summary]) -> list[_TreeRow]:
    """Each run, followed by its descendants. One whose parent was removed becomes a root."""
    parents = {run.run_id: run.parent if isinstance(run, RunSummary) else None for run in runs}
    children = defaultdict(list)
    roots = []
    for run in runs:
        if (parent := parents[run.run_id]) and parent.run_id in parents:
            children[parent.run_id].append(run)
        else:
            roots.append(run)
    rows: dict[str, _TreeRow] = {}
    for root in (*roots, *runs):  # renaming folders can make runs their own ancestors
        stack = [(root, 0, True)]
        while stack:
            run, depth, last = stack.pop()
            if run.run_id not in rows:
                rows[run.run_id] = _TreeRow(run, parents[run.run_id], depth, last)
                newest_first = enumerate(reversed(children[run.run_id]))
                stack += [(child, depth + 1, index == 0) for index, child in newest_first]
    return list(rows.values())


def tree_json(runs: list[Summary]) -> list[dict[str, Any]]:
    return [
        to_plain(row.run) | {"parent": row.parent, "depth": row.depth} for row in _tree_rows(runs)
    ]


def _tree_labels(rows: list[_TreeRow]) -> Iterator[str]:
    """Each row's first cell: the run's id, indented under its parent."""
    indents: list[str] = []
    for row in rows:
        del indents[max(row.depth - 1, 0) :]
        label = row.run.run_id
        if parent := row.parent:
            how = parent.kind + ("" if parent.step is None else f" @{parent.step}")
            label = f"{how}: {label}" if row.depth else f"{label} ({how} of {parent.run_id})"
        if row.depth:
            label = "".join(indents[-_MAX_INDENTS:]) + ("└ " if row.last else "├ ") + label
            indents.append("  " if row.last else "│ ")
        yield label
