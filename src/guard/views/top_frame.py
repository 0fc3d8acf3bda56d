"""One frame of guard top, fitted to the terminal.

Series as rows of bars.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby

from guard.core.text import plural
from guard.core.units import GIB, format_duration, format_size
from guard.daemon.queue import QueueEntry
from guard.policy.gpu import temperatures
from guard.runs.records import Gpu, Limits, highest
from guard.views import wording
from guard.views.status import RunView
from guard.views.text import GAP, Cell, cells, clipped, styled
from guard.views.top import WINDOW_S, Scene
from guard.views.wording import amount

_BARS = "▁▂▃▄▅▆▇█"
_NO_READING = "·"
_NEAR_LIMIT = 0.9
_LATE_S = 3  # a new stretch is shown only once a reading can have come for it

Line = list[Cell]

_COOL_C = 30  # the foot of a temperature's bars
_WIDEST_BARS = 50  # a run's history has a reading each 5 s, and every bar needs one
_CELLS_BESIDE_BARS = 52
_FIGURE_CELLS = 18
_NAME_CELLS = 24


def by_time(readings: Mapping[int, float], end_s: float, span_s: float, width: int) -> list[float]:
    """The highest reading in each of `width` stretches, or NaN.

    The stretches are fixed to the clock, so that the bars move along and do not flicker.
    """
    stretch_s, bins = span_s / width, [math.nan] * width
    first = int((end_s - _LATE_S) / stretch_s) - width + 1
    for at_s, value in readings.items():
        if (index := min(width - 1, int(at_s / stretch_s) - first)) >= 0:
            bins[index] = value if math.isnan(bins[index]) else max(bins[index], value)
    return bins


def gauge(values: Sequence[float], floor: float, limit: float | None) -> list[Cell]:
    """Only a value at the limit makes a full bar. With no limit, the highest does."""
    top = limit or max(filter(math.isfinite, values), default=floor)

    def bar(value: float) -> Cell:
        if not math.isfinite(value):
            return Cell(_NO_READING, "dim")
        share = (value - floor) / (top - floor) if top > floor else float(bool(limit))
        style = "red" if share >= 1 else "yellow" if share >= _NEAR_LIMIT else "green"
        return Cell(_bar(share), style if limit else "cyan")

    return _joined([bar(value) for value in values])


def curve(values: Sequence[float], width: int) -> list[Cell]:
    """From the lowest to the highest, in means if there are more values than bars."""
    count = min(width, len(values))
    parts = (
        values[n * len(values) // count : (n + 1) * len(values) // count] for n in range(count)
    )
    means = [sum(value / len(part) for value in part) for part in parts]
    finite = [
        mean / 2 for mean in means if math.isfinite(mean)
    ]  # halved, so that no span overflows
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
    alike = groupby(bars, key=lambda bar: bar.style)
    return [Cell("".join(bar.text for bar in group), style) for style, group in alike]


def frame(scene: Scene, columns: int, rows: int | None) -> list[str]:
    """With `rows`, it is for a screen of that size; without, it is whole and no line is cut."""
    drawing = _Drawing(scene, columns)
    if rows is None:
        return [_rendered(line, None) for line in drawing.lines(None)]
    return [_rendered(line, columns) for line in drawing.lines(rows)[:rows]]


class _Drawing:
    def __init__(self, scene: Scene, columns: int) -> None:
        self._scene, self._columns = scene, columns
        self._bars = max(4, min(_WIDEST_BARS, (columns - _CELLS_BESIDE_BARS) // 2))
        names = [seen.manifest.name for seen in (*scene.live, *scene.ended)]
        names += [entry.name for entry in scene.queued[:100]]
        self._name_cells = min(_NAME_CELLS, max(map(cells, names), default=0))

    def lines(self, rows: int | None) -> list[Line]:
        """What does not fit gives way in turn: ended runs, the queue's end, and then details."""
        scene, room = self._scene, rows or 10**9
        queue = [self._queued(entry) for entry in scene.queued[:room]]
        least_queue = min(len(queue), 2) + 2 * bool(queue)
        for run_detail, card_detail in ((True, True), (True, False), (False, False)):
            lines = [self._header(rows is not None), [], *self._machine(card_detail)]
            runs = [x for seen in scene.live for x in self._run(seen)[: None if run_detail else 1]]
            if len(lines) + 2 + len(runs) + least_queue <= room:
                break
        runs = runs or [[Cell("None is live. Start one with: guard exec train.py", "dim")]]
        lines += _section("Runs", runs, len(runs), room - len(lines) - least_queue)
        lines += _section("Queue", queue, len(scene.queued), room - len(lines))
        ended = [self._ended(seen) for seen in scene.ended][: max(0, room - len(lines) - 2)]
        return lines + _section("Ended", ended, len(ended), room - len(lines))

    def _header(self, is_live: bool) -> Line:
        scene = self._scene
        facts = [f"{datetime.fromtimestamp(scene.now_s):%H:%M:%S}", f"{len(scene.live)} live"]
        facts += [f"{len(scene.queued):,} queued"] * bool(scene.queued)
        line = [Cell("guard top", "bold"), Cell(GAP + GAP.join(facts) + GAP)]
        trouble = "yellow" if scene.queued else "dim"
        line.append(Cell("daemon up", "green") if scene.daemon else Cell("no daemon", trouble))
        hint = f"bars: {format_duration(WINDOW_S)}" + "  q quits" * is_live
        room = self._columns - sum(cells(cell.text) for cell in line)
        return line + [Cell(hint.rjust(room), "dim")] * (room > len(hint))

    def _machine(self, in_detail: bool) -> Iterator[Line]:
        scene, limit = self._scene, self._scene.limits.max_system_ram_fraction
        used = _of(scene.machine.used_bytes, scene.machine.total_bytes)
        line = self._gauge("RAM", "machine", "ram", limit or 1, used, indent="")
        yield [*line, Cell(f"runs pause at {limit:.0%}" if limit else "", "dim")]
        if scene.gpu_problem:
            yield [Cell("GPU".ljust(8), "bold"), Cell(scene.gpu_problem, "red")]
        for gpu in scene.cards:
            users = [s for s in scene.live if any(_uses(gpu, own) for own in s.status.gpus)]
            if in_detail or gpu.lost:
                yield self._card_title(gpu, users)
            if not gpu.lost:
                limits = users[0].manifest.limits if users else scene.limits
                yield self._card_gauges(gpu, limits, in_detail)

    def _card_title(self, gpu: Gpu, users: list[RunView]) -> Line:
        line = [Cell(f"GPU {gpu.index}".ljust(8), "bold"), Cell(gpu.name or gpu.uuid)]
        if gpu.lost:
            return [*line, Cell(f"{GAP}lost", "red")]
        load = [amount("{}% busy", gpu.utilization_percent), amount("{} W", gpu.power_w)]
        daemon, names = self._scene.daemon, ", ".join(seen.manifest.name for seen in users)
        names = names or (daemon.users.get(gpu.uuid, "") if daemon else "")
        return line + [Cell(GAP + text) for text in load if text] + [Cell(GAP + names, "dim")]

    def _card_gauges(self, gpu: Gpu, limits: Limits, in_detail: bool) -> Line:
        limit_c = _heat_limit(limits, gpu)
        heat = amount("{}" + (amount("/{}", limit_c) or "") + " °C", gpu.temperature_c)
        vram = _of(gpu.vram_used_bytes, gpu.vram_total_bytes)
        label, indent = ("heat", GAP) if in_detail else (f"GPU {gpu.index}", "")
        line = self._gauge(label, gpu.uuid, "heat", limit_c, heat, indent=indent)
        return line + self._gauge("VRAM", gpu.uuid, "vram", gpu.vram_total_bytes, vram)

    def _run(self, seen: RunView) -> list[Line]:
        status, limits, run_id = seen.status, seen.manifest.limits, seen.run.id
        title = self._title(seen, format_duration(status.elapsed_s), "bold")
        if status.reason:
            title.append(Cell(GAP + status.reason.message))
        else:
            title.append(Cell(GAP + _progress(seen)))
        ram = _of(status.ram_bytes, limits.max_ram_bytes)
        gauges = self._gauge("RAM", run_id, "ram", limits.max_ram_bytes, ram)
        if (held := highest(*(gpu.vram_bytes for gpu in status.gpus))) is not None:
            total = max(status.gpus, key=lambda gpu: gpu.vram_bytes or 0).vram_total_bytes
            limit = limits.max_vram_bytes or (total and total * (limits.max_vram_fraction or 1))
            gauges += self._gauge("VRAM", run_id, "vram", limit, _of(held, limit))
        lines = [title, gauges]
        if run_id in self._scene.curves:
            name, values = self._scene.curves[run_id]
            others = {k: v for k, v in status.metrics.items() if k not in (name, "step")}
            pairs = wording.metric_pairs({name: status.metrics[name]}) + wording.metric_pairs(
                others
            )
            bars = curve(values, self._bars)
            label = Cell(_padded(GAP + name, 7) + " ", "dim")
            lines.append([label, *bars, Cell(" " + GAP.join(pairs))])
        return lines

    def _title(self, seen: RunView, when: str, style: str | None) -> Line:
        state = wording.state_cell("stale" if seen.stale else seen.status.state)
        name = Cell(_padded(seen.manifest.name, self._name_cells) + GAP, style)
        return [name, Cell(state.text.ljust(9) + " ", state.style), Cell(when)]

    def _ended(self, seen: RunView) -> Line:
        line = self._title(seen, wording.ago(seen.manifest.ended_at or seen.status.time), None)
        reason, pairs = seen.status.reason, wording.metric_pairs(seen.status.metrics)
        return [*line, Cell(GAP + (reason.message if reason else GAP.join(pairs)), "dim")]

    def _queued(self, entry: QueueEntry) -> Line:
        daemon = self._scene.daemon
        facts = [plural(entry.gpus, "GPU") if entry.gpus else "no GPU"]
        facts += [f"priority {entry.priority}"] * bool(entry.priority)
        facts += [f"queued {wording.ago(entry.submitted_at)}"]
        why = daemon.waiting.get(entry.run_id, "") if daemon else ""
        name = _padded(entry.name, self._name_cells)
        return [Cell(name + GAP + ", ".join(facts)), Cell(GAP + why, "dim")]

    def _gauge(
        self,
        label: str,
        subject: str,
        quantity: str,
        limit: float | None,
        figure: str | None,
        indent: str = GAP,
    ) -> Line:
        readings = self._scene.history.get((subject, quantity), {})
        values = by_time(readings, self._scene.now_s, WINDOW_S, self._bars)
        bars = gauge(values, _COOL_C if quantity == "heat" else 0, limit)
        name = Cell((indent + label).ljust(8), "dim" if indent else "bold")
        return [name, *bars, Cell(f" {figure or '?'}".ljust(_FIGURE_CELLS))]


def _section(title: str, lines: list[Line], count: int, room: int) -> list[Line]:
    if not lines or room < 3:
        return []
    if count > room - 2:
        lines = [*lines[: room - 3], [Cell(f"… {count - room + 3:,} more", "dim")]]
    return [[], [Cell(title, "dim")], *lines]


def _progress(seen: RunView) -> str:
    status = seen.status
    parts = [f"on {seen.other_host}"] * bool(seen.other_host)
    parts += [f"step {status.metrics.get('step')}"] * ("step" in status.metrics)
    if checkpoint := status.checkpoint:
        verb = (
            "saved" if checkpoint.state in ("intact", "unchecked") else f"{checkpoint.state} save"
        )
        parts.append(f"{verb} {wording.ago(checkpoint.written_at)}")
    return GAP.join(parts)


def _uses(card: Gpu, own: Gpu) -> bool:
    """A run lists every card that it can see, until it is seen on one."""
    return own.uuid == card.uuid and own.vram_bytes != 0


def _heat_limit(limits: Limits, gpu: Gpu) -> float | None:
    pause_c, _, abort_c = temperatures(limits, gpu)
    return pause_c or abort_c or gpu.slowdown_temperature_c


def _of(used_bytes: float | None, limit_bytes: float | None) -> str | None:
    if used_bytes is None or not limit_bytes:
        return wording.size("{}", used_bytes)
    if not GIB <= limit_bytes < 1024 * GIB or 0 < used_bytes < GIB:
        return f"{format_size(used_bytes)}/{format_size(limit_bytes)}"
    return (
        f"{used_bytes / GIB:.{1 if 0 < used_bytes < 100 * GIB else 0}f}/{format_size(limit_bytes)}"
    )


def _padded(text: str, room: int) -> str:
    text = clipped(text, room)
    return text + " " * (room - cells(text))


def _rendered(line: Line, columns: int | None) -> str:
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
