"""The report: one HTML page that needs no other file, no script and no network."""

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
from guard.views import plots, wording
from guard.views.reported_run import ReportedRun
from guard.views.text import clipped
from guard.views.timeline import prominence

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MAX_CHARTS = 12
_MAX_ROWS = 200
_MAX_EVENTS = 100
_LONGEST_TEXT = 1000
_KEY = (
    '<p class="key"><span><i class="pause"></i>paused</span>'
    '<span><i class="gap"></i>no record</span><span><i class="limit"></i>limit</span>'
    '<span><b class="saved">▼</b> checkpoint</span><span><b class="torn">×</b> torn</span>'
    '<span><i class="range"></i>lowest to highest reading</span></p>'
)
_ENERGY_NOTE = (
    "Energy is integrated from the power that the run's cards drew, as read every 5 s. It includes "
    "any other program on those cards, and nothing else in the machine."
)

Row = tuple[str, Sequence[str | None]]  # a label, and a text for each run


def page(subjects: Sequence[ReportedRun], opening: str) -> str:
    title = _text(", ".join(subject.label for subject in subjects))
    style = files(__package__).joinpath("report.css").read_text("utf-8")
    parts = [
        f'{opening}<html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{style}</style>',
        f"<main><header><h1>{title}</h1>",
        f"<p>guard {__version__} report, {_moment(clock.stamp())}</p></header>",
        _summary(subjects),
        _over_time(subjects),
        _metrics(subjects),
        _details(subjects),
        *map(_story, subjects),
        "</main></html>\n",
    ]
    return "\n".join(filter(None, parts))


def _text(text: object) -> str:
    """The one way by which a run's words get into the page."""
    return html.escape(clipped(printable(str(text)[: 2 * _LONGEST_TEXT]), _LONGEST_TEXT))


def _name(subject: ReportedRun) -> str:
    return f'<i class="dot" style="background:{subject.colour}"></i>{_text(subject.label)}'


def _summary(subjects: Sequence[ReportedRun]) -> str:
    columns: dict[str, Callable[[ReportedRun], str | None]] = {
        "Time": lambda s: format_duration(_duration_s(s)),
        "Paused": _paused,
        "GPU energy": lambda s: _energy(s.timeline.energy_kwh),
        "Hottest": lambda s: wording.amount("{} °C", _peak(s, "temperature")),
        "Peak VRAM": lambda s: wording.size("{}", _peak(s, "vram")),
        "Peak RAM": lambda s: wording.size("{}", _peak(s, "ram")),
        "Checkpoints": _saves,
    }
    texts = {label: list(map(value, subjects)) for label, value in columns.items()}
    texts = {label: column for label, column in texts.items() if any(column)}
    rows = ["<tr><th>Run<th>State" + "".join(f"<th>{label}" for label in texts)]
    for number, subject in enumerate(subjects):
        state = "stale" if subject.seen.stale else subject.seen.status.state
        rows.append(
            f'<tr><td class="run">{_name(subject)}<td><span class="is {state}">{state}</span>'
        )
        rows += [f"<td>{_text(column[number] or '–')}" for column in texts.values()]
    notes = [
        f"<p>{_name(subject)}: {_text(reason.message.rstrip('.'))}.</p>"
        for subject in subjects
        if (reason := subject.seen.status.reason)
    ]
    notes += [f'<p class="note">{_ENERGY_NOTE}</p>'] * ("GPU energy" in texts)
    return f'<section><table class="summary">{"".join(rows)}</table>{"".join(notes)}</section>'


def _over_time(subjects: Sequence[ReportedRun]) -> str:
    per_row = 2 if len(subjects) == 4 else min(3, len(subjects))
    figures = [
        f"<figure><figcaption>{_name(subject)}</figcaption>{svg}</figure>"
        for subject, svg in zip(subjects, plots.timelines(subjects, per_row), strict=False)
    ]
    drawn = _KEY + _grid(figures, per_row) if figures else '<p class="note">No readings yet.</p>'
    return f"<section><h2>Over time</h2>{drawn}</section>"


def _metrics(subjects: Sequence[ReportedRun]) -> str:
    logged = (name for s in subjects for name in (*s.timeline.by_time, *s.seen.status.metrics))
    names = sorted(dict.fromkeys(logged), key=prominence)
    drawable = [n for n in names if any(n in subject.timeline.by_time for subject in subjects)]
    if not names:
        return ""
    per_row = 2 if len(drawable) in (1, 2, 4) else 3
    charts = [plots.metric_chart(name, subjects, per_row) for name in drawable[:_MAX_CHARTS]]
    key = "".join(f"<span>{_name(subject)}</span>" for subject in subjects if len(subjects) > 1)
    undrawn = len(drawable) - len(charts)
    note = f'<p class="note">Not drawn: {plural(undrawn, "more metric")}.</p>' * bool(undrawn)
    note += "".join(_not_finite(s, name) for name in drawable[:_MAX_CHARTS] for s in subjects)
    last = _table("Last value", subjects, [(n, [_last(s, n) for s in subjects]) for n in names])
    grid = _grid([f"<figure>{chart}</figure>" for chart in charts], per_row)
    return f'<section><h2>Metrics</h2><p class="key">{key}</p>{grid}{note}{last}</section>'


def _not_finite(subject: ReportedRun, name: str) -> str:
    """A plot can show such values only as a hole."""
    series = subject.timeline.by_step.get(name)
    points = zip(series.x, series.values, strict=True) if series else ()
    if (step := next((x for x, value in points if not math.isfinite(value)), None)) is None:
        return ""
    return f"<p>{_name(subject)}: {_text(name)} is first NaN or infinite at step {step:,.0f}.</p>"


def _details(subjects: Sequence[ReportedRun]) -> str:
    manifests = [subject.seen.manifest for subject in subjects]
    rows: list[Row] = [
        ("Id", [subject.seen.run.id for subject in subjects]),
        ("Command", [shlex.join(m.command) for m in manifests]),
        ("Started", [_moment(m.started_at) for m in manifests]),
        ("Attempts", [str(len(m.attempts)) for m in manifests]),
        (
            "Commit",
            [m.git_sha and m.git_sha[:7] + " + edits" * bool(m.git_dirty) for m in manifests],
        ),
        ("Seed", [None if m.seed is None else str(m.seed) for m in manifests]),
        (
            "GPUs",
            [", ".join(g.name or g.uuid for g in s.timeline.cards.values()) for s in subjects],
        ),
        ("torch", [m.env.torch_version for m in manifests]),
    ]
    configs = [dict(_flattened(manifest.config)) for manifest in manifests]
    keys = dict.fromkeys(key for config in configs for key in config)
    settings: list[Row] = [(key, [config.get(key) for config in configs]) for key in keys]
    if len(subjects) > 1:
        settings = [row for row in settings if len(set(row[1])) > 1]
    config = _table("Config that differs" if len(subjects) > 1 else "Config", subjects, settings)
    return f"<section><h2>Details</h2>{_table('', subjects, rows)}{config}</section>"


def _story(subject: ReportedRun) -> str:
    events = subject.events[-_MAX_EVENTS:]
    rows = "".join(
        f"<tr><td>{_moment(event.time)}<td>{_text(event.event)}<td>{_text(event.message)}"
        for event in events
    )
    count = plural(len(subject.events), "event")
    count = f"The last {len(events)} of {count}" if len(events) < len(subject.events) else count
    output = "\n".join(map(_text, subject.output))
    parts = [f'<details><summary>{count}</summary><table class="events">{rows}</table></details>']
    parts *= bool(events)
    if output:
        parts.append(
            f"<details><summary>The end of its output</summary><pre>{output}</pre></details>"
        )
    return f"<section><h2>{_name(subject)}</h2>{''.join(parts)}</section>" * bool(parts)


def _grid(figures: Iterable[str], per_row: int) -> str:
    return f'<div class="grid" style="--columns:{per_row}">{"".join(figures)}</div>'


def _table(corner: str, subjects: Sequence[ReportedRun], rows: Sequence[Row]) -> str:
    rows = [row for row in rows if any(row[1])]
    lines = [f"<tr><th>{corner}" + "".join(f"<th>{_name(subject)}" for subject in subjects)]
    for label, texts in rows[:_MAX_ROWS]:
        lines += [f"<tr><th>{_text(label)}", *(f"<td>{_text(text or '–')}" for text in texts)]
    lines += [f"<tr><th>… {len(rows) - _MAX_ROWS:,} more"] * (len(rows) > _MAX_ROWS)
    return f'<table class="facts">{"".join(lines)}</table>' * bool(rows)


def _flattened(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value)


def _last(subject: ReportedRun, name: str) -> str | None:
    metrics = subject.seen.status.metrics
    return wording.metric_pairs({"": metrics[name]})[0][1:] if name in metrics else None


def _peak(subject: ReportedRun, quantity: str) -> float | None:
    series = subject.timeline.readings.get(quantity)
    return max(filter(math.isfinite, series.peaks)) if series else None


def _duration_s(subject: ReportedRun) -> float:
    seen = subject.seen
    earlier_s = sum(attempt.duration_s or 0 for attempt in seen.manifest.attempts) * seen.live
    return earlier_s + seen.status.elapsed_s


def _paused(subject: ReportedRun) -> str | None:
    pauses = subject.timeline.pauses
    paused_s = sum(end_s - start_s for start_s, end_s in pauses)
    return f"{format_duration(paused_s)}, {len(pauses):,}×" if pauses else None


def _saves(subject: ReportedRun) -> str:
    torn = sum(checkpoint.state == "torn" for checkpoint in subject.checkpoints)
    return f"{len(subject.checkpoints):,}" + f", {torn} torn" * bool(torn)


def _energy(kwh: float | None) -> str | None:
    if kwh is None:
        return None
    return f"{kwh * 1000:.3g} Wh" if kwh < 0.999 else f"{kwh:,.{2 if kwh < 10 else 1}f} kWh"


def _moment(stamp: str) -> str:
    with suppress(ValueError):
        return clock.stamp(clock.epoch_s(stamp))[:19].replace("T", " ") + " UTC"
    return "?"
