"""A run's facts in words, the same in every command that looks at one.

A run's nodes, as `status` and `show` print them.
"""

import os
from pathlib import Path
from typing import Any

from guard.core import clock, jsonio
from guard.core.units import format_duration, format_size
from guard.runs.records import LIVE_STATES, Checkpoint, Metrics, Peaks, highest
from guard.runs.run import RunFolder
from guard.views.status import NodeView, RunView
from guard.views.text import (
    GAP,
    Cell,
    cells,
    columns,
    field,
    heading,
    indented,
    phrases,
    section,
    styled,
    table,
)

_STATE_STYLES = {"running": "cyan", "completed": "green", "failed": "red", "lost": "red"}


def state_cell(state: str, detail: str | None = None) -> Cell:
    return Cell(f"{state}: {detail}" if detail else state, _STATE_STYLES.get(state, "yellow"))


def headline(seen: RunView) -> list[str]:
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


def nodes_json(nodes: list[NodeView]) -> dict[str, Any]:
    """What a record gains when the run has several nodes."""
    listed = [jsonio.to_plain(n.node) | {"status": jsonio.to_plain(n.status)} for n in nodes]
    return {"nodes": listed} if nodes else {}


def nodes_section(nodes: list[NodeView]) -> list[str]:
    rows = [heading("NODE", "HOST", "STATE", "RAM", "GPU", "WHY"), *map(_row, nodes)]
    filled = [column for column in zip(*rows, strict=True) if any(c.text for c in column[1:])]
    return section("Nodes", indented(table(list(zip(*filled, strict=True)))) if nodes else [])


def node_phrases(nodes: list[NodeView]) -> list[str]:
    return [f"node {seen.node.number} {_state(seen)}" for seen in nodes]


def _state(seen: NodeView) -> str:
    return "stale" if seen.node.stale else seen.node.state or "not joined"


def _row(seen: NodeView) -> list[Cell]:
    node, status = seen.node, seen.status
    ram = heat = None
    why = node.reason.message if node.reason else ""
    if status and node.stale:
        why = f"last said {status.state}, {ago(status.time)}"
    elif status and node.state in LIVE_STATES:
        ram = size("{}", status.ram_bytes)
        heat = amount("{} °C", highest(*(gpu.temperature_c for gpu in status.gpus)))
    return [
        Cell(str(node.number)),
        Cell(node.host or ""),
        state_cell(_state(seen)),
        Cell(ram or ""),
        Cell(heat or ""),
        Cell(why),
    ]
