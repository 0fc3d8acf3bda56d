"""guard status: what a run is doing now."""

import sys
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import click

from guard.cli.common import json_option, print_json, run_argument, runs_dir_option
from guard.core import clock, jsonio
from guard.core.units import format_duration
from guard.runs.lookup import find_run
from guard.runs.pick import last_good
from guard.runs.records import Gpu
from guard.views import wording
from guard.views.status import RunView, view_nodes, view_run, watch, with_current_presence
from guard.views.text import GAP, emit, field, phrases, styled
from guard.views.wording import amount, size

_LINE_EVERY_S = 5.0
_OLD_AFTER_S = 10.0  # a status is written each second


@click.command()
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep it up to date until the run ends.")
@json_option
@runs_dir_option
def status(reference: str | None, follow: bool, as_json: bool, runs_dir: Path) -> None:
    """Show what a run is doing now.

    RUN is an id, a unique prefix, a name or a folder. Left out, it is the newest run.

    \b
    Example:
      guard status --follow
    """
    run = find_run(runs_dir, reference)
    if as_json:
        _print_records(watch(run) if follow else iter([view_run(run)]), pretty=not follow)
    elif not follow:
        emit(_panel(view_run(run)))
    elif sys.stdout.isatty():
        _redraw(watch(run))
    else:
        _print_lines(watch(run))


def _print_records(looks: Iterator[RunView], *, pretty: bool) -> None:
    printed = None
    for seen in looks:
        record = jsonio.to_plain(seen.status) | {"stale": seen.stale}
        record |= wording.nodes_json(view_nodes(seen))
        if record != printed:
            print_json(printed := record, pretty=pretty)


def _redraw(looks: Iterator[RunView]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        drawn = None
        for seen in looks:
            if (panel := _panel(seen)) != drawn:
                live.update(Text.from_ansi("\n".join(drawn := panel)), refresh=True)


def _print_lines(looks: Iterator[RunView]) -> None:
    printed, due_s = None, 0.0
    for seen in looks:
        reason = seen.status.reason
        state = (seen.status.state, reason and reason.kind, seen.stale, seen.manifest.nodes)
        if state != printed or time.monotonic() >= due_s:
            printed, due_s = state, time.monotonic() + _LINE_EVERY_S
            emit([_line(seen)])


def _line(seen: RunView) -> str:
    status = seen.status
    parts = [f"{datetime.now():%H:%M:%S}", "stale" if seen.stale else status.state]
    parts.append(format_duration(status.elapsed_s))
    if seen.live and not seen.stale:
        temperatures = (amount(f"{_name(gpu)} {{}} °C", gpu.temperature_c) for gpu in status.gpus)
        parts += filter(None, [size("RAM {}", status.ram_bytes), *temperatures])
    parts += wording.node_phrases(view_nodes(seen))
    parts += wording.metric_pairs(status.metrics)
    return styled(GAP.join([*parts, status.reason.message] if status.reason else parts))


def _panel(seen: RunView) -> list[str]:
    lines = wording.headline(seen)
    if seen.live:
        lines += _readings(seen)
    else:
        lines += field("Ended", wording.ago(seen.manifest.ended_at or seen.status.time))
        lines += field("Peaks", wording.peak_phrases(seen.manifest.peaks))
    lines += _checkpoints(seen) + field("Metrics", wording.metric_pairs(seen.status.metrics))
    return lines + wording.nodes_section(view_nodes(seen))


def _readings(seen: RunView) -> list[str]:
    status, lines = seen.status, []
    if not seen.stale:
        lines += field("Host", seen.other_host or "")
        if clock.age_s(status.time) > _OLD_AFTER_S:
            lines += field("As of", wording.ago(status.time), "yellow")
    if status.paused_s:
        lines += field("Paused", f"{format_duration(status.paused_s)} in all")
    machine = status.system_ram_fraction
    ram = size("{}", status.ram_bytes)
    limit = size(" (limit {})", seen.manifest.limits.max_ram_bytes) or ""
    full = amount("machine {}% full", None if machine is None else machine * 100)
    lines += field("RAM", phrases(ram and ram + limit, full))
    lines += field("CPU", amount("{}%", status.cpu_percent) or "")
    for gpu in status.gpus:
        lines += field(_name(gpu), "lost", "red") if gpu.lost else field(_name(gpu), _gpu(gpu))
    return lines + field("Disk", size("{} free", status.disk_free_bytes) or "")


def _name(gpu: Gpu) -> str:
    return "GPU" if gpu.index is None else f"GPU {gpu.index}"


def _gpu(gpu: Gpu) -> list[str]:
    used, total = size("{}", gpu.vram_used_bytes), size("{}", gpu.vram_total_bytes)
    return phrases(
        amount("{} °C", gpu.temperature_c),
        amount("{}% busy", gpu.utilization_percent),
        amount("{} W", gpu.power_w),
        size("VRAM {}", gpu.vram_bytes),
        used and total and f"card {used} of {total}",
    ) or ["no readings"]


def _checkpoints(seen: RunView) -> list[str]:
    """The newest and, if that is not the one to go back to, the one that is."""
    recorded = with_current_presence(seen, seen.manifest.checkpoints)
    newest = seen.status.checkpoint if seen.live else None
    newest = newest or max(recorded, key=lambda checkpoint: checkpoint.number, default=None)
    if newest is None:
        return field("Checkpoint", "none yet" if seen.live else "none")
    lines = field("Checkpoint", wording.checkpoint_phrases(seen.run, newest))
    good = last_good(
        [*(c for c in recorded if c.number != newest.number), newest], seen.manifest.attempts
    )
    if good and good is not newest:
        lines += field("Last good", wording.checkpoint_phrases(seen.run, good))
    return lines
