"""A run's facts in words, the same in every command that looks at one."""

import os
from pathlib import Path

from guard.cli.layout import GAP, Cell, cells, columns, field, phrases, styled
from guard.core import clock
from guard.core.units import format_duration, format_size
from guard.runs.folder import RunFolder
from guard.runs.records import Checkpoint, Metrics, Peaks
from guard.workflows.looking import Look

_STATE_STYLES = {"running": "cyan", "completed": "green", "failed": "red", "lost": "red"}


def state_cell(state: str, detail: str | None = None) -> Cell:
    return Cell(f"{state}: {detail}" if detail else state, _STATE_STYLES.get(state, "yellow"))


def headline(seen: Look) -> list[str]:
    """The run, its state, and why it is in that state."""
    state = state_cell("stale" if seen.stale else seen.status.state)
    took = ""
    if seen.status.elapsed_s:
        joint = {"running": "for", "completed": "in"}.get(state.text, "after")
        took = f" {joint} {format_duration(seen.status.elapsed_s)}"
    fits = cells(seen.run.id + GAP + state.text + took) <= columns()
    name, how = styled(seen.run.id, "bold"), GAP + styled(*state) + took
    lines = [name + how] if fits else [name, how]
    if seen.stale:
        quiet = f"{seen.other_host} last said {seen.status.state}, {ago(seen.status.time)}."
        return lines + field("Why", f"{quiet} Only that host can tell whether the run is alive.")
    if reason := seen.status.reason:
        lines += field("Why", reason.message) + field("Advice", reason.advice or "")
    return lines


def age(stamp: str) -> str:
    """The time since then, in its largest unit."""
    try:
        return " ".join(format_duration(int(clock.age_s(stamp))).split()[:2])
    except ValueError:
        return "?"


def ago(stamp: str) -> str:
    return f"{age(stamp)} ago"


def place(path: Path) -> str:
    """The path as one would type it here."""
    return os.fspath(path).removeprefix(os.path.join(os.getcwd(), ""))


def checkpoint_phrases(run: RunFolder, checkpoint: Checkpoint) -> list[str]:
    return phrases(
        place(run.resolve(checkpoint.path)),
        None if checkpoint.step is None else f"step {checkpoint.step}",
        ago(checkpoint.written_at),
        checkpoint_caveat(checkpoint),
    )


def checkpoint_caveat(checkpoint: Checkpoint) -> str | None:
    caveats = phrases(
        None if checkpoint.state == "intact" else checkpoint.state,
        None if checkpoint.owner == "run" else "owner unknown",
        None if checkpoint.present else "in the store" if checkpoint.stored else "gone",
    )
    return " ".join(caveats) or None


def metric_pairs(metrics: Metrics) -> list[str]:
    """Losses first, since a narrow terminal shows only the first few."""
    names = sorted(metrics, key=lambda name: (name != "loss", "loss" not in name.lower()))
    return [f"{name}={_number(metrics[name])}" for name in names]


def peak_phrases(peaks: Peaks) -> list[str]:
    machine = peaks.system_ram_fraction
    return phrases(
        size("RAM {}", peaks.ram_bytes),
        amount("machine RAM {}%", None if machine is None else machine * 100),
        amount("CPU {}%", peaks.cpu_percent),
        amount("GPU {} °C", peaks.temperature_c),
        size("VRAM {}", peaks.vram_bytes),
        amount("{} W", peaks.power_w),
    )


def size(template: str, size_bytes: float | None) -> str | None:
    return None if size_bytes is None else template.format(format_size(size_bytes))


def amount(template: str, value: float | None) -> str | None:
    return None if value is None else template.format(f"{value:.0f}")


def _number(value: float | str) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
