"""The output of `guard report`: one HTML page that needs no other file, script or network."""

import html
import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from guard.core import __version__, clock
from guard.core.text import plural, printable
from guard.core.units import format_duration
from guard.runs.good import is_healthy
from guard.views import plots, wording
from guard.views.text import clipped
from guard.views.timeline import ReportedRun

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MAX_CHARTS = 12
_MAX_ROWS = 200
_MAX_EVENTS = 100
_MAX_TEXT_LENGTH = 1000
_LEGEND = (
    '<p class="key"><span><i class="pause"></i>paused</span>'
    '<span><i class="gap"></i>no record</span><span><i class="limit"></i>limit</span>'
    '<span><b class="saved">▼</b> checkpoint</span>'
    '<span><b class="torn">×</b> torn or NaN</span>'
    '<span><i class="range"></i>lowest to highest reading</span></p>'
)
_ENERGY_NOTE = (
    "Energy is integrated from the power that the run's cards drew, as read every 5 s. It includes "
    "any other program on those cards, and nothing else in the machine."
)

_Row = tuple[str, Sequence[str | None]]  # a label, and a text for each run


def report_page(runs: Sequence[ReportedRun], marker: str, note: str | None = None) -> str:
    """The whole page. It starts with `marker`, which includes the doctype, and `note` heads it."""
    title = _escaped(", ".join(run.label for run in runs))
    style = files(__package__).joinpath("report.css").read_text("utf-8")
    parts = [
        f'{marker}<html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{style}</style>',
        f"<main><header><h1>{title}</h1>",
        f"<p>guard {__version__} report, {_utc_time(clock.stamp())}</p></header>",
        note and f"<p>{_escaped(note)}</p>",
        _summary(runs),
        _over_time(runs),
        _metrics(runs),
        _details(runs),
        *map(_events_and_output, runs),
        "</main></html>\n",
    ]
    return "\n".join(filter(None, parts))


def _escaped(text: object) -> str:
    """Escape and shorten text. Everything that comes from a run must pass through this."""
    return html.escape(clipped(printable(str(text)[: 2 * _MAX_TEXT_LENGTH]), _MAX_TEXT_LENGTH))


def _name(run: ReportedRun) -> str:
    return f'<i class="dot" style="background:{run.colour}"></i>{_escaped(run.label)}'


def _summary(runs: Sequence[ReportedRun]) -> str:
    columns: dict[str, Callable[[ReportedRun], str | None]] = {
        "Time": lambda r: format_duration(_duration_s(r)),
        "Paused": _paused,
        "GPU energy": lambda r: _energy(r.timeline.energy_kwh),
        "Hottest": lambda r: wording.celsius(_peak(r, "temperature")),
        "Peak VRAM": lambda r: wording.size("{}", _peak(r, "vram")),
        "Peak RAM": lambda r: wording.size("{}", _peak(r, "ram")),
        "Checkpoints": _checkpoint_count,
    }
    texts = {label: list(map(value, runs)) for label, value in columns.items()}
    texts = {label: column for label, column in texts.items() if any(column)}
    rows = ["<tr><th>Run<th>State" + "".join(f"<th>{label}" for label in texts)]
    for number, run in enumerate(runs):
        state = run.view.state
        rows.append(f'<tr><td class="run">{_name(run)}<td><span class="is {state}">{state}</span>')
        rows += [f"<td>{_escaped(column[number] or '–')}" for column in texts.values()]
    notes = [
        f"<p>{_name(run)}: {_escaped(reason.message.rstrip('.'))}.</p>"
        for run in runs
        if (reason := run.view.status.reason)
    ]
    if "GPU energy" in texts:
        notes.append(f'<p class="note">{_ENERGY_NOTE}</p>')
    return f'<section><table class="summary">{"".join(rows)}</table>{"".join(notes)}</section>'


def _over_time(runs: Sequence[ReportedRun]) -> str:
    per_row = 2 if len(runs) == 4 else min(3, len(runs))
    figures = [
        f"<figure><figcaption>{_name(run)}</figcaption>{svg}</figure>"
        for run, svg in zip(runs, plots.timelines(runs, per_row), strict=False)
    ]
    drawn = _LEGEND + _grid(figures, per_row) if figures else '<p class="note">No readings yet.</p>'
    return f"<section><h2>Over time</h2>{drawn}</section>"


def _metrics(runs: Sequence[ReportedRun]) -> str:
    logged = (name for r in runs for name in (*r.timeline.by_time, *r.view.status.metrics))
    names = sorted(dict.fromkeys(logged), key=wording.prominence)
    drawable = [n for n in names if any(n in run.timeline.by_time for run in runs)]
    if not names:
        return ""
    per_row = 2 if len(drawable) in (1, 2, 4) else 3
    charts = [plots.metric_chart(name, runs, per_row) for name in drawable[:_MAX_CHARTS]]
    key = "".join(f"<span>{_name(run)}</span>" for run in runs if len(runs) > 1)
    undrawn = len(drawable) - len(charts)
    note = f'<p class="note">Not drawn: {plural(undrawn, "more metric")}.</p>' if undrawn else ""
    note += "".join(_not_finite_note(r, name) for name in drawable[:_MAX_CHARTS] for r in runs)
    last = _table("Last value", runs, [(n, [_last_value(r, n) for r in runs]) for n in names])
    grid = _grid([f"<figure>{chart}</figure>" for chart in charts], per_row)
    return f'<section><h2>Metrics</h2><p class="key">{key}</p>{grid}{note}{last}</section>'


def _not_finite_note(run: ReportedRun, name: str) -> str:
    """A note of where a metric first is NaN or infinite, which a plot shows only as a hole."""
    series = run.timeline.by_step.get(name)
    points = zip(series.x, series.values, strict=True) if series else ()
    if (step := next((x for x, value in points if not math.isfinite(value)), None)) is None:
        return ""
    return f"<p>{_name(run)}: {_escaped(name)} is first NaN or infinite at step {step:,.0f}.</p>"


def _details(runs: Sequence[ReportedRun]) -> str:
    manifests = [run.view.manifest for run in runs]
    rows: list[_Row] = [
        ("Id", [run.view.run.id for run in runs]),
        ("Command", [shlex.join(m.command) for m in manifests]),
        ("Started", [_utc_time(m.started_at) for m in manifests]),
        ("Attempts", [str(len(m.attempts)) for m in manifests]),
        (
            "Commit",
            [m.git_sha and m.git_sha[:7] + (" + edits" if m.git_dirty else "") for m in manifests],
        ),
        ("Seed", [None if m.seed is None else str(m.seed) for m in manifests]),
        (
            "GPUs",
            [", ".join(g.name or g.uuid for g in r.timeline.cards.values()) for r in runs],
        ),
        ("torch", [m.env.torch_version for m in manifests]),
    ]
    configs = [dict(_flattened(manifest.config)) for manifest in manifests]
    keys = dict.fromkeys(key for config in configs for key in config)
    settings: list[_Row] = [(key, [config.get(key) for config in configs]) for key in keys]
    if len(runs) > 1:
        settings = [row for row in settings if len(set(row[1])) > 1]
    config = _table("Config that differs" if len(runs) > 1 else "Config", runs, settings)
    return f"<section><h2>Details</h2>{_table('', runs, rows)}{config}</section>"


def _events_and_output(run: ReportedRun) -> str:
    events = run.events[-_MAX_EVENTS:]
    rows = "".join(
        f"<tr><td>{_utc_time(event.time)}<td>{_escaped(event.event)}<td>{_escaped(event.message)}"
        for event in events
    )
    count = plural(len(run.events), "event")
    count = f"The last {len(events)} of {count}" if len(events) < len(run.events) else count
    output = "\n".join(map(_escaped, run.output))
    parts = []
    if events:
        table = f'<table class="events">{rows}</table>'
        parts.append(f"<details><summary>{count}</summary>{table}</details>")
    if output:
        parts.append(
            f"<details><summary>The end of its output</summary><pre>{output}</pre></details>"
        )
    return f"<section><h2>{_name(run)}</h2>{''.join(parts)}</section>" if parts else ""


def _grid(figures: Iterable[str], per_row: int) -> str:
    return f'<div class="grid" style="--columns:{per_row}">{"".join(figures)}</div>'


def _table(corner: str, runs: Sequence[ReportedRun], rows: Sequence[_Row]) -> str:
    rows = [row for row in rows if any(row[1])]
    lines = [f"<tr><th>{corner}" + "".join(f"<th>{_name(run)}" for run in runs)]
    for label, texts in rows[:_MAX_ROWS]:
        lines += [f"<tr><th>{_escaped(label)}", *(f"<td>{_escaped(text or '–')}" for text in texts)]
    if len(rows) > _MAX_ROWS:
        lines.append(f"<tr><th>… {len(rows) - _MAX_ROWS:,} more")
    return f'<table class="facts">{"".join(lines)}</table>' if rows else ""


def _flattened(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value)


def _last_value(run: ReportedRun, name: str) -> str | None:
    metrics = run.view.status.metrics
    return wording.metric_value(metrics[name]) if name in metrics else None


def _peak(run: ReportedRun, quantity: str) -> float | None:
    series = run.timeline.readings.get(quantity)
    return max(filter(math.isfinite, series.peaks)) if series else None


def _duration_s(run: ReportedRun) -> float:
    view = run.view
    earlier_s = sum(attempt.duration_s or 0 for attempt in view.manifest.attempts)
    return view.status.elapsed_s + (earlier_s if view.live else 0)


def _paused(run: ReportedRun) -> str | None:
    pauses = run.timeline.pauses
    paused_s = sum(end_s - start_s for start_s, end_s in pauses)
    return f"{format_duration(paused_s)}, {len(pauses):,}×" if pauses else None


def _checkpoint_count(run: ReportedRun) -> str:
    torn = sum(checkpoint.state == "torn" for checkpoint in run.checkpoints)
    nan = sum(not is_healthy(checkpoint) for checkpoint in run.checkpoints)
    faults = [f"{torn} torn" if torn else "", f"{nan} with {wording.NAN_WEIGHTS}" if nan else ""]
    return ", ".join(filter(None, [f"{len(run.checkpoints):,}", *faults]))


def _energy(kwh: float | None) -> str | None:
    if kwh is None:
        return None
    return f"{kwh * 1000:.3g} Wh" if kwh < 0.999 else f"{kwh:,.{2 if kwh < 10 else 1}f} kWh"


def _utc_time(stamp: str) -> str:
    with suppress(ValueError):
        return clock.stamp(clock.epoch_s(stamp))[:19].replace("T", " ") + " UTC"
    return "?"
