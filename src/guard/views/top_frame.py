"""Draws one frame of `guard top`, fitted to the terminal, with readings as sparklines."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby

from guard.core.text import plural
from guard.core.units import format_duration
from guard.daemon.queue import QueueEntry
from guard.policy.limits import vram_limit_bytes
from guard.runs.records import Manifest, highest
from guard.views import wording
from guard.views.overview import CardView
from guard.views.run_view import RunView
from guard.views.text import GAP, Cell, cells, clipped, styled
from guard.views.top import WINDOW_S, TopData
from guard.views.wording import amount, gpu_label, used_of

_BARS = "▁▂▃▄▅▆▇█"
_NO_READING = "·"
_NEAR_LIMIT = 0.9
_READING_DELAY_S = 3  # a new bar appears only once a reading for it can have arrived

_Line = list[Cell]
_Job = Manifest | QueueEntry

_MIN_TEMPERATURE_C = 30  # the temperature of the lowest bar
_MAX_BARS = 50  # a run's history has a reading each 5 s, and every bar needs one
_CELLS_BESIDE_BARS = 52
_FIGURE_CELLS = 18
_NAME_CELLS = 24


def _peaks_per_bar(
    readings: Mapping[int, float], end_s: float, span_s: float, width: int
) -> list[float]:
    """The highest reading in each of `width` intervals, or NaN for one that has none.

    The intervals are aligned to the clock, so that the bars scroll and do not flicker.
    """
    bar_s, bins = span_s / width, [math.nan] * width
    first = int((end_s - _READING_DELAY_S) / bar_s) - width + 1
    for at_s, value in readings.items():
        if (index := min(width - 1, int(at_s / bar_s) - first)) >= 0:
            bins[index] = value if math.isnan(bins[index]) else max(bins[index], value)
    return bins


def gauge(values: Sequence[float], floor: float, limit: float | None) -> list[Cell]:
    """A sparkline whose full bar is a value at `limit` or, with no limit, the highest value."""
    top = limit or max(filter(math.isfinite, values), default=floor)

    def bar(value: float) -> Cell:
        if not math.isfinite(value):
            return Cell(_NO_READING, "dim")
        share = (value - floor) / (top - floor) if top > floor else float(bool(limit))
        style = "red" if share >= 1 else "yellow" if share >= _NEAR_LIMIT else "green"
        return Cell(_bar(share), style if limit else "cyan")

    return _joined([bar(value) for value in values])


def curve(values: Sequence[float], width: int) -> list[Cell]:
    """A sparkline scaled to the range of `values`, averaged if there are more of them than bars."""
    count = min(width, len(values))
    parts = (
        values[n * len(values) // count : (n + 1) * len(values) // count] for n in range(count)
    )
    means = [sum(value / len(part) for value in part) for part in parts]
    # Halved, so that the difference of the highest and the lowest cannot overflow.
    finite = [mean / 2 for mean in means if math.isfinite(mean)]
    low, span = min(finite, default=0), max(finite, default=0) - min(finite, default=0)
    bars = [
        Cell(_bar((mean / 2 - low) / (span or 1)), "cyan")
        if math.isfinite(mean)
        else Cell("!", "red")
        for mean in means
    ]
    return _joined([Cell(_NO_READING, "dim")] * (width - count) + bars)


def _bar(share: float) -> str:
    return _BARS[int(min(max(share, 0), 1) * (len(_BARS) - 1))]


def _joined(bars: list[Cell]) -> list[Cell]:
    """Merge adjacent bars of one style, so that they share their escape codes."""
    alike = groupby(bars, key=lambda bar: bar.style)
    return [Cell("".join(bar.text for bar in group), style) for style, group in alike]


def frame(data: TopData, columns: int, rows: int | None) -> list[str]:
    """The lines for a screen of this size or, if `rows` is None, all of them, uncut."""
    drawing = _Frame(data, columns)
    if rows is None:
        return [_rendered(line, None) for line in drawing.lines(None)]
    return [_rendered(line, columns) for line in drawing.lines(rows)[:rows]]


class _Frame:
    def __init__(self, data: TopData, columns: int) -> None:
        self._data, self._columns = data, columns
        self._now = now = data.overview
        self._bars = max(4, min(_MAX_BARS, (columns - _CELLS_BESIDE_BARS) // 2))
        jobs: list[_Job] = [view.manifest for view in (*now.live, *now.ended)]
        jobs += now.queued[:100]
        self._name_cells = min(_NAME_CELLS, max((cells(_name(job)) for job in jobs), default=0))
        widest = max((cells(wording.params(job.params)) for job in jobs), default=0)
        self._params_cells = min(widest, max(_NAME_CELLS, columns // 3))

    def lines(self, rows: int | None) -> list[_Line]:
        """To fit `rows`, drop ended runs first, then the end of the queue, then details."""
        now, room = self._now, rows or 10**9
        queue = [self._queued(entry) for entry in now.queued[:room]]
        min_queue_rows = min(len(queue), 2) + 2 if queue else 0
        for run_detail, card_detail in ((True, True), (True, False), (False, False)):
            lines = [self._header(rows is not None), [], *self._machine(card_detail)]
            runs = [x for view in now.live for x in self._run(view)[: None if run_detail else 1]]
            if len(lines) + 2 + len(runs) + min_queue_rows <= room:
                break
        runs = runs or [[Cell("None is live. Start one with: guard exec train.py", "dim")]]
        lines += _section("Runs", runs, len(runs), room - len(lines) - min_queue_rows)
        lines += _section("Queue", queue, len(now.queued), room - len(lines))
        ended = [self._ended(view) for view in now.ended][: max(0, room - len(lines) - 2)]
        return lines + _section("Ended", ended, len(ended), room - len(lines))

    def _header(self, is_live: bool) -> _Line:
        now = self._now
        facts = [f"{datetime.fromtimestamp(self._data.now_s):%H:%M:%S}", f"{len(now.live)} live"]
        if now.queued:
            facts.append(f"{len(now.queued):,} queued")
        line = [Cell("guard top", "bold"), Cell(GAP + GAP.join(facts) + GAP)]
        no_daemon_style = "yellow" if now.queued else "dim"
        line.append(
            Cell("daemon up", "green") if now.daemon else Cell("no daemon", no_daemon_style)
        )
        hint = f"bars: {format_duration(WINDOW_S)}" + ("  q quits" if is_live else "")
        room = self._columns - sum(cells(cell.text) for cell in line)
        return [*line, Cell(hint.rjust(room), "dim")] if room > len(hint) else line

    def _machine(self, in_detail: bool) -> Iterator[_Line]:
        now, limit = self._now, self._now.limits.max_system_ram_fraction
        used = used_of(now.ram.used_bytes, now.ram.total_bytes)
        line = self._gauge("RAM", "machine", "ram", limit or 1, used, indent="")
        yield [*line, Cell(f"runs pause at {limit:.0%}" if limit else "", "dim")]
        if now.gpu_problem:
            yield [Cell("GPU".ljust(8), "bold"), Cell(now.gpu_problem, "red")]
        for card in now.cards:
            if in_detail or card.gpu.lost:
                yield self._card_title(card)
            if not card.gpu.lost:
                yield self._card_gauges(card, in_detail)

    def _card_title(self, card: CardView) -> _Line:
        gpu = card.gpu
        line = [Cell(gpu_label(gpu.index).ljust(8), "bold"), Cell(gpu.name or gpu.uuid)]
        if gpu.lost:
            return [*line, Cell(f"{GAP}lost", "red")]
        load = [Cell(GAP + text) for text in wording.gpu_load(gpu)]
        names = filter(None, [card.other_user, *(view.manifest.name for view in card.runs)])
        return [*line, *load, Cell(GAP + ", ".join(names), "dim")]

    def _card_gauges(self, card: CardView, in_detail: bool) -> _Line:
        gpu, limit_c = card.gpu, card.heat_limit_c
        heat = amount("{}" + (amount("/{}", limit_c) or "") + " °C", gpu.temperature_c)
        vram = used_of(gpu.vram_used_bytes, gpu.vram_total_bytes)
        label, indent = ("heat", GAP) if in_detail else (gpu_label(gpu.index), "")
        line = self._gauge(label, gpu.uuid, "heat", limit_c, heat, indent=indent)
        return line + self._gauge("VRAM", gpu.uuid, "vram", gpu.vram_total_bytes, vram)

    def _run(self, view: RunView) -> list[_Line]:
        status, limits, run_id = view.status, view.manifest.limits, view.run.id
        title = self._title(view, format_duration(status.elapsed_s), "bold")
        if status.reason:
            title.append(Cell(GAP + status.reason.message))
        else:
            title.append(Cell(GAP + GAP.join(wording.activity_phrases(view))))
        ram = used_of(status.ram_bytes, limits.max_ram_bytes)
        gauges = self._gauge("RAM", run_id, "ram", limits.max_ram_bytes, ram)
        if (held := highest(*(gpu.vram_bytes for gpu in status.gpus))) is not None:
            total = max(status.gpus, key=lambda gpu: gpu.vram_bytes or 0).vram_total_bytes
            limit = vram_limit_bytes(limits, total) or total
            gauges += self._gauge("VRAM", run_id, "vram", limit, used_of(held, limit))
        lines = [title, gauges]
        if run_id in self._data.curves:
            name, values = self._data.curves[run_id]
            others = {k: v for k, v in status.metrics.items() if k not in (name, "step")}
            pairs = wording.metric_pairs({name: status.metrics[name]})
            pairs += wording.metric_pairs(others)
            bars = curve(values, self._bars)
            label = Cell(_padded(GAP + name, 7) + " ", "dim")
            lines.append([label, *bars, Cell(" " + GAP.join(pairs))])
        return lines

    def _title(self, view: RunView, when: str, style: str | None) -> _Line:
        state = wording.state_cell(view.state)
        name = Cell(self._label(view.manifest), style)
        return [name, Cell(state.text.ljust(9) + " ", state.style), Cell(when)]

    def _label(self, job: _Job) -> str:
        label = _padded(_name(job), self._name_cells) + GAP
        if self._params_cells:
            label += _padded(wording.params(job.params), self._params_cells) + GAP
        return label

    def _ended(self, view: RunView) -> _Line:
        line = self._title(view, wording.ended_ago(view), None)
        reason, pairs = view.status.reason, wording.metric_pairs(view.status.metrics)
        return [*line, Cell(GAP + (reason.message if reason else GAP.join(pairs)), "dim")]

    def _queued(self, entry: QueueEntry) -> _Line:
        daemon = self._now.daemon
        facts = [plural(entry.gpus, "GPU") if entry.gpus else "no GPU"]
        if entry.priority:
            facts.append(f"priority {entry.priority}")
        facts.append(f"queued {wording.ago(entry.submitted_at)}")
        why = daemon.waiting.get(entry.run_id, "") if daemon else ""
        return [Cell(self._label(entry) + ", ".join(facts)), Cell(GAP + why, "dim")]

    def _gauge(
        self,
        label: str,
        source: str,
        quantity: str,
        limit: float | None,
        figure: str | None,
        indent: str = GAP,
    ) -> _Line:
        readings = self._data.history.get((source, quantity), {})
        values = _peaks_per_bar(readings, self._data.now_s, WINDOW_S, self._bars)
        bars = gauge(values, _MIN_TEMPERATURE_C if quantity == "heat" else 0, limit)
        name = Cell((indent + label).ljust(8), "dim" if indent else "bold")
        return [name, *bars, Cell(f" {figure or '?'}".ljust(_FIGURE_CELLS))]


def _section(title: str, lines: list[_Line], count: int, room: int) -> list[_Line]:
    if not lines or room < 3:
        return []
    if count > room - 2:
        lines = [*lines[: room - 3], [Cell(f"… {count - room + 3:,} more", "dim")]]
    return [[], [Cell(title, "dim")], *lines]


def _name(job: _Job) -> str:
    """Without the parameters that a sweep puts in a name, since they are shown beside it."""
    return job.name.removesuffix("".join(f",{key}={value}" for key, value in job.params.items()))


def _padded(text: str, room: int) -> str:
    text = clipped(text, room)
    return text + " " * (room - cells(text))


def _rendered(line: _Line, columns: int | None) -> str:
    """A line's cells as styled text, cut to `columns`."""
    parts, room = [], columns or 10**9
    while line and not line[-1].text.strip():
        line = line[:-1]
    is_cut = cells("".join(cell.text for cell in line).rstrip()) > room
    for text, style in line:
        if is_cut and cells(text) >= room:
            parts.append(styled(clipped(text + " ", room), style))
            break
        parts.append(styled(text if is_cut or cells(text) <= room else text.rstrip(), style))
        room -= cells(text)
    return "".join(parts).rstrip()
