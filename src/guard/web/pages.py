"""What the server answers: the overview, a run's page, and the charts of each. It only reads."""

import os
import threading
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from guard.runs.command_line import line_for
from guard.runs.run import RunFolder
from guard.runs.stacks import name_of
from guard.views import facts, wording
from guard.views.next_commands import next_commands
from guard.views.overview import OverviewReader
from guard.views.run_view import RunView, current_checkpoints, view_nodes
from guard.views.table.summaries import folder_of, summarize
from guard.web import details
from guard.web.address import Address
from guard.web.catalog import Catalog, read_only_view
from guard.web.chart_json import charts_json
from guard.web.charts import (
    Subject,
    add_marks,
    metric_charts,
    reading_charts,
    worth_drawing,
)
from guard.web.labels import COLOURS
from guard.web.listing import MAX_DRAWN_RUNS, NONE_PICKED, Listing
from guard.web.machine import Machine
from guard.web.render import render
from guard.web.rows import logged_names, page_columns
from guard.web.timeline import Timelines

_USUAL_CHARTS, _MAX_CHARTS = 6, 12
_LOG_LINES, _CHECKPOINT_ROWS = 200, 10
_ADVICE_S = 30  # it takes long to work out, and for an ended run it seldom changes


class Pages:
    """Any number of threads may ask for pages, but only one at a time for charts."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._timelines = catalog, Timelines()
        self._overview = OverviewReader(read_only_view)
        self._listing_lock = threading.Lock()
        self._last_listing: tuple[object, Listing] | None = None

    def overview(self, address: Address) -> str:
        with self._listing_lock:
            folders, listing = self._catalog.runs_dirs(), self._listing(address)
            machine = Machine(self._overview.read(folders), folders, self._catalog.summaries())
        columns, notes = page_columns(listing.table, listing.in_view)
        return self._render(
            "overview.html",
            address,
            machine=machine,
            listing=listing,
            columns=columns,
            notes=notes,
            metrics=(metrics := listing.metrics),
            charted=_charted(address, metrics),
            max_drawn=MAX_DRAWN_RUNS,
            none_picked=NONE_PICKED,
        )

    def overview_charts(self, address: Address) -> bytes:
        with self._listing_lock:
            listing = self._listing(address)
        metrics = _charted(address, listing.metrics)
        self._timelines.forget_oldest()
        return charts_json(
            metric_charts(self._timelines, listing.subjects, metrics, address.axis, address.windows)
        )

    def run(self, address: Address, key: str) -> str:
        """Raises GuardError for a run that is unknown or damaged."""
        view = read_only_view(self._catalog.find(key))
        found, nodes, metrics = current_checkpoints(view), view_nodes(view), _metrics_of(view.run)
        listed, attempts = found[-_CHECKPOINT_ROWS:], view.manifest.attempts
        hang = attempts[-1].hang if attempts and view.manifest.state != "completed" else None
        return self._render(
            "run.html",
            address,
            view=view,
            headline=[
                *wording.reason_facts(view),
                wording.progress_fact(view),
                wording.unscanned_fact(view),
                facts.metrics_fact(view),
            ],
            commands=_next_commands(view),
            stacks=[(name_of(stack), stack.frames) for stack in hang.stacks] if hang else None,
            run_facts=facts.run_facts(view),
            warnings=facts.all_warnings(view, nodes),
            nodes=wording.node_rows(nodes),
            checkpoint_count=len(found),
            checkpoint_rows=facts.checkpoint_rows(listed),
            checkpoint_facts=list(facts.checkpoint_facts(view, found, listed)),
            config=list(details.flat_config(view.manifest.config)),
            events=details.last_events(view.run),
            output=details.redacted_output(view.run, _LOG_LINES),
            metrics=metrics,
            charted=_charted(address, metrics),
            cwd=Path.cwd(),
        )

    def run_charts(self, address: Address, key: str) -> bytes:
        view, windows = read_only_view(self._catalog.find(key)), address.windows
        metrics = _charted(address, _metrics_of(view.run))
        subject = Subject(view.manifest.name, COLOURS[0], [view.run])
        self._timelines.forget_oldest()
        readings = self._timelines.readings(view.run, windows.get("time"))
        charts = metric_charts(self._timelines, [subject], metrics, address.axis, windows)
        charts += reading_charts(view, readings, subject._replace(colour=COLOURS[2]))
        add_marks(charts, view, readings, windows)
        return charts_json(charts)

    def problem(self, address: Address, message: str) -> str:
        return self._render("problem.html", address, message=message)

    def _listing(self, address: Address) -> Listing:
        """The last one, unless a run or the view has changed. Hold `_listing_lock`."""
        runs = self._catalog.summaries()
        asked = runs, address.without("token")
        if self._last_listing is None or self._last_listing[0] != asked:
            self._last_listing = asked, Listing(self._catalog, runs, address)
        return self._last_listing[1]

    def _render(self, template: str, address: Address, **values: object) -> str:
        catalog = self._catalog

        def link_to(run: RunFolder) -> str | None:
            path = catalog.path_of(run)
            return path and address.to(path)

        place = "all projects" if catalog.all_projects else catalog.runs_dir.parent.name
        shared = {"host": os.uname().nodename, "place": place, "link_to": link_to}
        return render(template, address=address, folder_of=folder_of, **shared, **values)


def _charted(address: Address, metrics: Sequence[str]) -> list[str]:
    """The last that the address names, or else the most important."""
    asked = [name for name in dict.fromkeys(address.all("metric")) if name in metrics]
    return asked[-_MAX_CHARTS:] or list(metrics[:_USUAL_CHARTS])


def _metrics_of(run: RunFolder) -> list[str]:
    return worth_drawing(logged_names(summarize(run, str(run.runs_dir), read_only=True)))


def _next_commands(view: RunView) -> list[str]:
    if view.live:
        return next_commands(view)
    if view.run.read_manifest().state != view.manifest.state or view.manifest.has_unscanned_saves:
        return [str(line_for("show", view.run))]  # which finishes its record, and then can tell
    return _commands_once_ended(view.run, view.manifest.ended_at, time.monotonic() // _ADVICE_S)


@lru_cache(maxsize=16)
def _commands_once_ended(run: RunFolder, ended_at: str | None, period: float) -> list[str]:
    """The other arguments only key the cache."""
    return next_commands(read_only_view(run))
