"""guard show: what happened to a run, why, and what to do next."""

import shlex
from collections import deque
from datetime import datetime
from pathlib import Path

import click

from guard.cli.common import json_option, print_json, run_argument, runs_dir_option
from guard.core import clock, jsonio
from guard.core.text import plural
from guard.core.units import format_duration, format_size
from guard.runs.checkpoints import read_checkpoints
from guard.runs.lookup import find_run
from guard.runs.pick import last_good
from guard.runs.records import Checkpoint, Event, Manifest
from guard.runs.settings import Settings
from guard.views import wording
from guard.views.next_steps import next_commands
from guard.views.status import RunView, view_nodes, view_run, with_current_presence
from guard.views.text import (
    Cell,
    bullet,
    emit,
    field,
    heading,
    indented,
    phrases,
    section,
    styled,
    table,
)

_MAX_ROWS = 8
_TOLD_ELSEWHERE = ("started", "joined", "checkpoint", "warning", "ended")
_CHECKPOINT_STYLES = {"intact": "green", "torn": "red"}


@click.command()
@run_argument
@json_option
@runs_dir_option
def show(reference: str | None, as_json: bool, runs_dir: Path) -> None:
    """Tell what happened to a run, why, and what to do next.

    RUN is an id, a unique prefix, a name or a folder. Left out, it is the newest run.

    \b
    Example:
      guard show baseline
    """
    seen = view_run(find_run(runs_dir, reference))
    on_nodes = view_nodes(seen)
    if as_json:
        print_json(
            jsonio.to_plain(seen.manifest) | {"stale": seen.stale} | wording.nodes_json(on_nodes)
        )
        return
    theirs = (f"node {n.node.number}: {warning}" for n in on_nodes for warning in n.warnings)
    warnings = (line for warning in (*seen.manifest.warnings, *theirs) for line in bullet(warning))
    emit(
        [
            *wording.headline(seen),
            *_facts(seen),
            *wording.nodes_section(on_nodes),
            *section("Checkpoints", _checkpoints(seen)),
            *section("Events", _events(seen)),
            *section("Warnings", list(warnings)),
            *section("Next", indented(styled(command, "cyan") for command in _next(seen))),
        ]
    )


def _facts(seen: RunView) -> list[str]:
    manifest, env = seen.manifest, seen.manifest.env
    started = phrases(
        f"{_local(manifest.started_at):%Y-%m-%d %H:%M}",
        wording.ago(manifest.started_at),
        manifest.hardware.host and f"on {manifest.hardware.host}",
        plural(len(manifest.attempts), "attempt") if len(manifest.attempts) > 1 else None,
    )
    software = phrases(
        env.python_version and f"Python {env.python_version}",
        env.torch_version and f"torch {env.torch_version}",
        env.cuda_version and f"CUDA {env.cuda_version}",
        env.rocm_version and f"ROCm {env.rocm_version}",
    )
    paused_s = seen.status.paused_s if seen.live else sum(a.paused_s for a in manifest.attempts)
    return [
        *field("Exit status", str(manifest.exit_code or "")),
        *field("Command", [shlex.quote(argument) for argument in manifest.command]),
        *field("Directory", [manifest.cwd]),
        *field("Record", [wording.place(seen.run.path)]),
        *field("Started", started),
        *field("Paused", f"{format_duration(paused_s)} in all" if paused_s else ""),
        *field("Code", _code(manifest)),
        *field("Software", software),
        *field("Seed", "" if manifest.seed is None else str(manifest.seed)),
        *field("Peaks", wording.peak_phrases(manifest.peaks)),
        *field("Metrics", wording.metric_pairs(seen.status.metrics)),
    ]


def _local(stamp: str) -> datetime:
    return datetime.fromtimestamp(clock.epoch_s(stamp))


def _code(manifest: Manifest) -> list[str]:
    if manifest.git_sha is None:
        return []
    branch = manifest.git and manifest.git.branch
    return phrases(
        manifest.git_sha[:7] + (f" on {branch}" if branch else ""),
        {True: "with uncommitted changes", False: "clean", None: None}[manifest.git_dirty],
    )


def _checkpoints(seen: RunView) -> list[str]:
    # A live manifest lists only the newest.
    found = (seen.live and read_checkpoints(seen.run)) or with_current_presence(
        seen, seen.manifest.checkpoints
    )
    if not found:
        return indented(["none yet" if seen.live else "none"])
    shown = found[-_MAX_ROWS:]
    rows = [heading("STEP", "SIZE", "SHA-256", "STATE", "PATH")]
    rows += (_checkpoint_row(checkpoint) for checkpoint in shown)
    lines = indented(table(rows, right=(0, 1)))
    lines += _earlier(len(found) - len(shown), "checkpoints.jsonl")
    for checkpoint in shown:
        if checkpoint.problem and checkpoint.present:
            problem = f"{Path(checkpoint.path).name}: {checkpoint.problem}"
            lines += field(checkpoint.state.title(), problem)
    good = last_good(found, seen.manifest.attempts)
    return lines + field(
        "Last good", wording.checkpoint_phrases(seen.run, good) if good else "none"
    )


def _checkpoint_row(checkpoint: Checkpoint) -> list[Cell]:
    state = wording.checkpoint_caveat(checkpoint) or checkpoint.state
    return [
        Cell("-" if checkpoint.step is None else str(checkpoint.step)),
        Cell("-" if checkpoint.size_bytes is None else format_size(checkpoint.size_bytes)),
        Cell((checkpoint.sha256 or "-")[:8], "dim"),
        Cell(state, _CHECKPOINT_STYLES.get(state, "yellow" if checkpoint.present else "dim")),
        # As recorded when inside the run's folder, whose name would fill the line.
        Cell(wording.place(Path(checkpoint.path))),
    ]


def _events(seen: RunView) -> list[str]:
    events = jsonio.read_lines(seen.run.events_file, Event)
    notable = enumerate((event for event in events if event.event not in _TOLD_ELSEWHERE), 1)
    shown = deque(notable, maxlen=_MAX_ROWS)
    lines = [line for _, e in shown for line in field(wording.ago(e.time), _event_text(e))]
    return lines + _earlier(shown[0][0] - 1 if shown else 0, "events.jsonl")


def _event_text(event: Event) -> str:
    named = event.message.startswith(event.event)
    return event.message if named else f"{event.event}: {event.message}"


def _earlier(count: int, file: str) -> list[str]:
    return indented([styled(f"and {count:,} earlier, in {file}", "dim")]) if count else []


def _next(seen: RunView) -> list[str]:
    here = seen.run.runs_dir == Settings({}, Path.cwd()).runs_dir
    run = shlex.quote(seen.run.id if here else wording.place(seen.run.path))
    status = seen.status
    if seen.stale:
        return [f"guard logs {run}"]
    if seen.live:
        by_hand = status.state == "paused" and status.reason and status.reason.kind == "user"
        if by_hand and not seen.other_host:
            return [f"guard resume {run}"]
        return [f"guard status --follow {run}", f"guard logs -f {run}"]
    verify = [f"guard verify {run}"] if seen.manifest.artifact_hashes else []
    node = f" --node {status.reason.node}" if status.reason and status.reason.node else ""
    logs = [] if verify and status.state == "completed" else [f"guard logs {run}{node}"]
    return [*next_commands(seen.run, seen.manifest, run), *logs, *verify]
