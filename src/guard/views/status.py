"""The output of `guard status`: a panel, a single line, or JSON."""

from collections import Counter
from datetime import datetime
from typing import Any

from guard.core import clock, jsonio
from guard.core.text import first_few
from guard.core.units import format_duration
from guard.runs.command_line import line_in
from guard.runs.pick import last_good
from guard.runs.records import Gpu
from guard.runs.register import registered
from guard.runs.run import RunFolder
from guard.views import wording
from guard.views.run_view import RunView, current_checkpoints, live_runs, nodes_json, view_nodes
from guard.views.text import GAP, field, fields, phrases, styled
from guard.views.wording import amount, gpu_label, size

_OLD_AFTER_S = 10.0  # a status is written each second


def status_json(view: RunView) -> dict[str, Any]:
    record: dict[str, Any] = jsonio.to_plain(view.status)
    return record | {"stale": view.stale} | nodes_json(view_nodes(view))


def status_line(view: RunView) -> str:
    """The status on one line, for `--follow` into a pipe."""
    status = view.status
    parts = [f"{datetime.now():%H:%M:%S}", view.state]
    parts.append(format_duration(status.elapsed_s))
    if view.live and not view.stale:
        temperatures = (
            amount(gpu_label(gpu.index) + " {} °C", gpu.temperature_c) for gpu in status.gpus
        )
        parts += filter(None, [size("RAM {}", status.ram_bytes), *temperatures])
        parts += filter(None, [wording.step_label(status.step), *wording.pace_phrases(status)])
    parts += wording.node_phrases(view_nodes(view))
    parts += wording.metric_pairs(status.metrics)
    return styled(GAP.join([*parts, status.reason.message] if status.reason else parts))


def status_panel(view: RunView) -> list[str]:
    lines = wording.headline(view) + field("Params", wording.params(view.manifest.params))
    lines += fields([wording.progress_fact(view), wording.hang_fact(view)])
    if view.live:
        lines += _readings(view)
    else:
        lines += field("Ended", wording.ended_ago(view))
        lines += field(*wording.peaks_fact(view.manifest.peaks))
    lines += _checkpoints(view) + fields(
        [wording.unscanned_fact(view), wording.snapshot_fact(view)]
    )
    lines += field("Metrics", wording.metric_pairs(view.status.metrics))
    return lines + wording.nodes_section(view_nodes(view))


def others_field(run: RunFolder) -> list[str]:
    """The user's other live runs: those beside this one by name, and the rest as a count."""
    beside = [name for other, name in live_runs(run.runs_dir) if other != run]
    away = sum(len(live_runs(folder)) for folder in registered() if folder != run.runs_dir)
    names = [f"{name} ({count})" if count > 1 else name for name, count in Counter(beside).items()]
    parts = [first_few(names), f"{away:,} in other projects" if away else ""]
    command = "guard ls --all-projects" if away else line_in(run.runs_dir, "top")
    text = "; ".join(filter(None, parts))
    return field("Also live", text and f"{text}. See {command}")


def _readings(view: RunView) -> list[str]:
    status, lines = view.status, []
    if not view.stale:
        lines += field("Host", view.other_host or "")
        if clock.age_s(status.time) > _OLD_AFTER_S:
            lines += field("As of", wording.ago(status.time), "yellow")
    lines += field(*wording.paused_fact(status.paused_s))
    machine = status.system_ram_fraction
    ram = size("{}", status.ram_bytes)
    limit = size(" (limit {})", view.manifest.limits.max_ram_bytes) or ""
    full = amount("machine {}% full", None if machine is None else machine * 100)
    lines += field("RAM", phrases(ram and ram + limit, full))
    board = amount("board {} °C", status.board_temperature_c)
    cpu = amount("{}%", status.cpu_percent), amount("{} °C", status.cpu_temperature_c), board
    lines += field("CPU", phrases(*cpu))
    for gpu in status.gpus:
        label = gpu_label(gpu.index)
        lines += field(label, "lost", "red") if gpu.lost else field(label, _gpu_readings(gpu))
    return lines + field("Disk", size("{} free", status.disk_free_bytes) or "")


def _gpu_readings(gpu: Gpu) -> list[str]:
    used, total = size("{}", gpu.vram_used_bytes), size("{}", gpu.vram_total_bytes)
    return phrases(
        wording.celsius(gpu.temperature_c),
        *wording.gpu_load(gpu),
        size("VRAM {}", gpu.vram_bytes),
        used and total and f"card {used} of {total}",
    ) or ["no readings"]


def _checkpoints(view: RunView) -> list[str]:
    """The newest checkpoint, and the last good one if that is another."""
    recorded = current_checkpoints(view)
    if not recorded:
        return field("Checkpoint", wording.no_checkpoint(view))
    lines = field("Checkpoint", wording.checkpoint_phrases(view.run, recorded[-1]))
    good = last_good(recorded, view.manifest.attempts)
    if good is not recorded[-1]:
        lines += field("Last good", wording.checkpoint_phrases(view.run, good) if good else "none")
    return lines
