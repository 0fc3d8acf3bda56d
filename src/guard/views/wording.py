"""Phrases that several commands print, so that a fact reads the same in all of them."""

import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from guard.core import clock
from guard.core.paths import shown
from guard.core.units import GIB, format_duration, format_size
from guard.metrics.names import importance, is_held_out, is_loss, is_result
from guard.runs.checkpoints import is_on_disk, named_path
from guard.runs.command_line import line_for
from guard.runs.good import is_at_hand, is_guess, is_healthy, is_own
from guard.runs.records import LIVE_STATES, Checkpoint, Gpu, Metrics, Peaks, Status, highest
from guard.runs.run import RunFolder
from guard.runs.stacks import where
from guard.views.run_view import NodeView, RunView
from guard.views.text import (
    GAP,
    Cell,
    Fact,
    cells,
    columns,
    fields,
    heading,
    indented,
    phrases,
    section,
    styled,
    table,
)

OWNER_UNKNOWN = "owner unknown"
OWNER_GUESSED = "owner guessed"
NAN_WEIGHTS = "NaN weights"

_STATE_STYLES = {"running": "cyan", "completed": "green", "failed": "red", "lost": "red"}


def state_cell(state: str, detail: str | None = None) -> Cell:
    return Cell(f"{state}: {detail}" if detail else state, _STATE_STYLES.get(state, "yellow"))


def headline(view: RunView) -> list[str]:
    """The run, its state, and why it is in that state."""
    state = state_cell(view.state)
    took = f" {time_taken(view)}".rstrip()
    fits = cells(view.run.id + GAP + state.text + took) <= columns()
    name, how = styled(view.run.id, "bold"), GAP + styled(*state) + took
    lines = [name + how] if fits else [name, how]
    return lines + fields(reason_facts(view))


def time_taken(view: RunView) -> str:
    """The words that follow the state, such as `for 3 min`."""
    preposition = {"running": "for", "completed": "in"}.get(view.state, "after")
    elapsed_s = view.status.elapsed_s
    return f"{preposition} {format_duration(elapsed_s)}" if elapsed_s else ""


def reason_facts(view: RunView) -> list[Fact]:
    """Why the run is in its state, and what to do about it."""
    if view.stale:
        quiet = f"{view.other_host} {_last_said(view.status)}."
        return [Fact("Why", f"{quiet} Only that host can tell whether the run is alive.")]
    if (reason := view.status.reason) is None:
        return []
    advice = reason.advice or ""
    if view.status.state in ("paused", "parked") and reason.kind == "user":
        advice = f"Carry on with: {line_for('resume', view.run)}"
    return [Fact("Why", reason.message), Fact("Advice", advice)]


def _last_said(status: Status) -> str:
    return f"last said {status.state}, {ago(status.time)}"


def age(stamp: str) -> str:
    """The time since `stamp`, in its largest unit only: "3 h"."""
    try:
        return " ".join(format_duration(int(clock.age_s(stamp))).split()[:2])
    except ValueError:
        return "?"


def ended_ago(view: RunView) -> str:
    return ago(view.manifest.ended_at or view.status.time)


def ago(stamp: str) -> str:
    return f"{age(stamp)} ago"


def paused_fact(paused_s: float) -> Fact:
    return Fact("Paused", f"{format_duration(paused_s)} in all" if paused_s else "")


def step_label(step: int | None) -> str:
    return "" if step is None else f"step {step}"


def epoch_label(epoch: int | None) -> str:
    return "" if epoch is None else f"epoch {epoch}"


def pace_phrases(status: Status) -> list[str]:
    """A live run's speed, time left and duty, as far as they are known."""
    found = []
    if speed := status.steps_per_s:
        found.append(
            f"{speed:,.1f} steps/s" if speed >= 1 else f"{format_duration(1 / speed)} a step"
        )
    if status.eta_s is not None:
        found.append(f"{format_duration(round(status.eta_s))} left")
    if status.duty_fraction is not None:
        found.append(f"held to {status.duty_fraction:.0%} by heat")
    return found


def _current_pace(view: RunView) -> list[str]:
    hangs = any(attempt.hang for attempt in view.manifest.attempts[-1:])
    return pace_phrases(view.status) if view.live and not hangs else []


def progress_fact(view: RunView) -> Fact:
    status, waits = view.status, view.status.data_wait_fraction
    pace = _current_pace(view)
    waiting = f"{waits:.0%} of the time waiting for data" if waits and view.live else None
    return Fact("Progress", phrases(step_label(status.step), *pace, waiting))


def activity_phrases(view: RunView) -> list[str]:
    """Where a live run is, how fast it goes, and when it last saved."""
    status = view.status
    parts = [f"on {view.other_host}"] if view.other_host else []
    if (step := status.metrics.get("step") if status.step is None else status.step) is not None:
        parts += [f"step {step}", *_current_pace(view)]
    if checkpoint := status.checkpoint:
        verb = "saved" if is_healthy(checkpoint) else f"saved {NAN_WEIGHTS}"
        if checkpoint.state in ("torn", "missed"):
            verb = f"{checkpoint.state} save"
        parts.append(f"{verb} {ago(checkpoint.written_at)}")
    return parts


def snapshot_fact(view: RunView) -> Fact:
    snapshot, because = view.manifest.snapshot, view.manifest.unresumable_because
    if snapshot is None:
        return Fact("Snapshot", f"none can be saved, because {because}" if because else "")
    present = is_on_disk(view.run, snapshot)
    return Fact("Snapshot", checkpoint_phrases(view.run, replace(snapshot, present=present)))


def hang_fact(view: RunView) -> Fact:
    """Where the last attempt's trainers were, if it seemed to hang and did not complete."""
    hang = view.manifest.attempts[-1].hang if view.manifest.attempts else None
    if hang is None or view.manifest.state == "completed":
        return Fact("Stack", "")
    return Fact("Stack", f"{ago(hang.time)}, {hang.why}: {'; '.join(where(hang.stacks))}")


def no_checkpoint(view: RunView) -> str:
    return "none yet" if view.live or view.manifest.has_unscanned_saves else "none"


def unscanned_fact(view: RunView, *, with_advice: bool = True) -> Fact:
    text = "its last saves, if it made any"
    if with_advice:
        text += f". Record them with: {line_for('show', view.run)}"
    return Fact("Not listed", text if view.manifest.has_unscanned_saves else "")


def checkpoint_phrases(run: RunFolder, checkpoint: Checkpoint) -> list[str]:
    return phrases(
        shown(run.resolve(named_path(checkpoint))),
        step_label(checkpoint.step),
        epoch_label(checkpoint.epoch),
        ago(checkpoint.written_at),
        checkpoint_caveat(checkpoint),
    )


def checkpoint_caveat(checkpoint: Checkpoint) -> str | None:
    """What is wrong with a checkpoint (torn, NaN, owner in doubt, gone), or None."""
    caveats = phrases(
        None if checkpoint.state == "intact" else checkpoint.state,
        None if is_healthy(checkpoint) else NAN_WEIGHTS,
        None if is_own(checkpoint) else OWNER_UNKNOWN,
        OWNER_GUESSED if is_guess(checkpoint) else None,
        "in the store" if checkpoint.stored and not checkpoint.present else None,
        None if is_at_hand(checkpoint) else "pruned" if checkpoint.pruned else "gone",
    )
    return " ".join(caveats) or None


def metric_pairs(metrics: Metrics) -> list[str]:
    """`name=value` for each metric. The most important come first, as a terminal shows few."""
    return [f"{name}={metric_value(metrics[name])}" for name in sorted(metrics, key=importance)]


def metric_value(value: float | str) -> str:
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return "NaN"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def setting_value(value: object) -> str:
    """Never rounded, so that --where finds what is shown."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def leading_metric(metrics: Iterable[str]) -> str | None:
    """The metric to plot if there is room for only one."""
    return min((name for name in metrics if name != "step"), key=prominence, default=None)


def prominence(name: str) -> tuple[bool, bool, bool]:
    """A sort key for plots: the training loss, other losses, other results, and then the rest."""
    return not is_loss(name), not is_result(name), is_held_out(name)


def peaks_fact(peaks: Peaks) -> Fact:
    machine = peaks.system_ram_fraction
    known = phrases(
        size("RAM {}", peaks.ram_bytes),
        amount("machine RAM {}%", None if machine is None else machine * 100),
        amount("CPU {}%", peaks.cpu_percent),
        amount("GPU {} °C", peaks.temperature_c),
        size("VRAM {}", peaks.vram_bytes),
        watts(peaks.power_w),
    )
    return Fact("Peaks", known)


def size(template: str, size_bytes: float | None) -> str | None:
    """`template` filled with a formatted size, or None if the size is unknown."""
    return None if size_bytes is None else template.format(format_size(size_bytes))


def used_of(used_bytes: float | None, limit_bytes: float | None) -> str | None:
    """Memory against its limit: "3.2/12 GiB"."""
    if used_bytes is None or not limit_bytes:
        return size("{}", used_bytes)
    if not GIB <= limit_bytes < 1024 * GIB or 0 < used_bytes < GIB:
        return f"{format_size(used_bytes)}/{format_size(limit_bytes)}"
    return (
        f"{used_bytes / GIB:.{1 if 0 < used_bytes < 100 * GIB else 0}f}/{format_size(limit_bytes)}"
    )


def amount(template: str, value: float | None) -> str | None:
    """`template` filled with a rounded number, or None if the number is unknown."""
    return None if value is None else template.format(f"{value:.0f}")


def celsius(temperature_c: float | None) -> str | None:
    return amount("{} °C", temperature_c)


def watts(power_w: float | None) -> str | None:
    return amount("{} W", power_w)


def gpu_label(index: int | None) -> str:
    return "GPU" if index is None else f"GPU {index}"


def gpu_load(gpu: Gpu) -> list[str]:
    """A card's utilization and power draw, where it reports them."""
    return list(filter(None, [amount("{}% busy", gpu.utilization_percent), watts(gpu.power_w)]))


def toolkits(cuda_version: str | None, rocm_version: str | None) -> list[str]:
    """The GPU toolkits that torch was built with."""
    versions = {"CUDA": cuda_version, "ROCm": rocm_version}
    return [f"{name} {version}" for name, version in versions.items() if version]


def nodes_section(nodes: list[NodeView]) -> list[str]:
    return section("Nodes", indented(table(node_rows(nodes))))


def node_rows(nodes: list[NodeView]) -> list[Sequence[Cell]]:
    """The table of a multi-node run's nodes, without its empty columns."""
    rows = [heading("NODE", "HOST", "STATE", "RAM", "GPU", "WHY"), *map(_node_row, nodes)]
    filled = [column for column in zip(*rows, strict=True) if any(c.text for c in column[1:])]
    return list(zip(*filled, strict=True))


def node_phrases(nodes: list[NodeView]) -> list[str]:
    return [f"node {view.node.number} {_node_state(view)}" for view in nodes]


def _node_state(view: NodeView) -> str:
    return "stale" if view.node.stale else view.node.state or "not joined"


def _node_row(view: NodeView) -> list[Cell]:
    node, status = view.node, view.status
    ram = heat = None
    why = node.reason.message if node.reason else ""
    if status and node.stale:
        why = _last_said(status)
    elif status and node.state in LIVE_STATES:
        ram = size("{}", status.ram_bytes)
        heat = celsius(highest(*(gpu.temperature_c for gpu in status.gpus)))
    return [
        Cell(str(node.number)),
        Cell(node.host or ""),
        state_cell(_node_state(view)),
        Cell(ram or ""),
        Cell(heat or ""),
        Cell(why),
    ]


def params(values: Mapping[str, object]) -> str:
    """A sweep's parameters, or other settings: `lr=1e-3 seed=0`."""
    return " ".join(f"{key}={setting_value(value)}" for key, value in values.items())
