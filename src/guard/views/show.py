"""The output of `guard show`: what happened to a run, why, and which commands to run next."""

import shlex
from collections import deque
from datetime import datetime
from pathlib import Path
from typing import Any

from guard.core import clock, jsonio
from guard.core.paths import shown
from guard.core.text import plural
from guard.core.units import format_size
from guard.launch.advice import how_to_carry_on
from guard.launch.backup import has_pending_backup
from guard.launch.lock import lock_holder
from guard.runs.checkpoints import named_path
from guard.runs.good import is_whole
from guard.runs.pick import last_good
from guard.runs.records import Checkpoint, Event, Manifest
from guard.runs.run import RunFolder, attached_pid
from guard.runs.settings import Settings
from guard.views import wording
from guard.views.run_view import RunView, current_checkpoints, nodes_json, view_nodes
from guard.views.text import (
    Cell,
    bullet,
    field,
    heading,
    indented,
    phrases,
    section,
    styled,
    table,
)

_MAX_ROWS = 8
_EVENTS_SHOWN_ELSEWHERE = ("started", "joined", "checkpoint", "warning", "ended")
_CHECKPOINT_STYLES = {"intact": "green", "torn": "red", wording.NAN_WEIGHTS: "red"}


def show_json(view: RunView) -> dict[str, Any]:
    record: dict[str, Any] = jsonio.to_plain(view.manifest)
    return record | {"stale": view.stale} | nodes_json(view_nodes(view))


def show_lines(view: RunView) -> list[str]:
    nodes = view_nodes(view)
    of_nodes = (f"node {n.node.number}: {warning}" for n in nodes for warning in n.warnings)
    warnings = (line for text in (*view.manifest.warnings, *of_nodes) for line in bullet(text))
    return [
        *wording.headline(view),
        *wording.hang_field(view),
        *_facts(view),
        *wording.nodes_section(nodes),
        *section("Inputs", _inputs(view.manifest)),
        *section("Checkpoints", _checkpoints(view)),
        *section("Events", _events(view)),
        *section("Warnings", list(warnings)),
        *section("Next", indented(styled(command, "cyan") for command in _next_commands(view))),
    ]


def _facts(view: RunView) -> list[str]:
    manifest, env = view.manifest, view.manifest.env
    started = phrases(
        f"{_local_time(manifest.started_at):%Y-%m-%d %H:%M}",
        wording.ago(manifest.started_at),
        manifest.hardware.host and f"on {manifest.hardware.host}",
        plural(len(manifest.attempts), "attempt") if len(manifest.attempts) > 1 else None,
    )
    software = phrases(
        env.python_version and f"Python {env.python_version}",
        env.torch_version and f"torch {env.torch_version}",
        *wording.toolkits(env.cuda_version, env.rocm_version),
    )
    added = [word for words in manifest.added_arguments for word in words]
    paused_s = view.status.paused_s if view.live else sum(a.paused_s for a in manifest.attempts)
    return [
        *field("Exit status", str(manifest.exit_code or "")),
        *field("Command", [shlex.quote(argument) for argument in manifest.command]),
        *field("Then with", [shlex.quote(argument) for argument in added]),
        *field("Sweep", [manifest.sweep] if manifest.sweep else []),
        *field("Params", wording.params(manifest.params)),
        *field("Directory", [manifest.cwd]),
        *field("Record", [shown(view.run.path)]),
        *field("Started", started),
        *field("Attached", _attached(manifest)),
        *field("Resumed", _resumed(manifest)),
        *wording.snapshot_field(view),
        *wording.paused_field(paused_s),
        *field("Code", _code(manifest)),
        *field("Software", software),
        *field("Seed", "" if manifest.seed is None else str(manifest.seed)),
        *wording.peaks_field(manifest.peaks),
        *field("Metrics", wording.metric_pairs(view.status.metrics)),
    ]


def _attached(manifest: Manifest) -> str:
    process = manifest.attempts[0].attached if manifest.attempts else None
    return f"to process {process.pid}, which was going already" if process else ""


def _resumed(manifest: Manifest) -> str:
    """Whether the run is where it would have been, had it never stopped."""
    resumed = [a for a in manifest.attempts if a.exact is not None or a.resumed_from is not None]
    if reasons := dict.fromkeys(reason for a in resumed for reason in a.inexact_because):
        return f"not exactly: {'; '.join(reasons)}"
    if not all(attempt.exact for attempt in resumed):
        return "by the script's own means"
    return f"exactly, at step {', '.join(str(a.resumed_step) for a in resumed)}" if resumed else ""


def _local_time(stamp: str) -> datetime:
    return datetime.fromtimestamp(clock.epoch_s(stamp))


def _code(manifest: Manifest) -> list[str]:
    pinned = manifest.pin and "pinned at submission"
    if manifest.git_sha is None:
        return phrases(pinned)
    branch = manifest.git and manifest.git.branch
    return phrases(
        manifest.git_sha[:7] + (f" on {branch}" if branch else ""),
        {True: "with uncommitted changes", False: "clean", None: None}[manifest.git_dirty],
        pinned,
    )


def _inputs(manifest: Manifest) -> list[str]:
    """What --input named: each path, with its whole hash under it."""
    later = {path: sha for a in manifest.attempts for path, sha in a.changed_inputs.items()}
    lines = []
    for entry in (entry for entry in manifest.inputs if entry.kind == "data"):
        facts = phrases(
            wording.size("{}", entry.size_bytes),
            None if entry.file_count is None else plural(entry.file_count, "file"),
            entry.problem,
            "changed while it was read" if entry.changed else None,
            "changed before a later attempt" if entry.path in later else None,
        )
        lines.append(f"{styled(shown(entry.path))}  {styled(' '.join(facts), 'dim')}")
        lines += indented([styled(f"SHA-256 {entry.sha256 or 'unknown'}", "dim")])
    return indented(lines)


def _checkpoints(view: RunView) -> list[str]:
    found = current_checkpoints(view)
    if not found:
        return indented([wording.no_checkpoint(view)])
    listed = found[-_MAX_ROWS:]
    rows = [heading("STEP", "EPOCH", "SIZE", "SHA-256", "STATE", "PATH")]
    rows += (_checkpoint_row(checkpoint) for checkpoint in listed)
    if all(checkpoint.epoch is None for checkpoint in listed):
        rows = [[step, *rest] for step, _, *rest in rows]
    lines = indented(table(rows, right=range(len(rows[0]) - 3)))
    lines += _earlier(len(found) - len(listed), "checkpoints.jsonl")
    for checkpoint in listed:
        if checkpoint.problem and checkpoint.present:
            problem = f"{Path(named_path(checkpoint)).name}: {checkpoint.problem}"
            lines += field("NaN" if is_whole(checkpoint) else checkpoint.state.title(), problem)
    good = last_good(found, view.manifest.attempts)
    return lines + field(
        "Last good", wording.checkpoint_phrases(view.run, good) if good else "none"
    )


def _checkpoint_row(checkpoint: Checkpoint) -> list[Cell]:
    state = wording.checkpoint_caveat(checkpoint) or checkpoint.state
    return [
        Cell("-" if checkpoint.step is None else str(checkpoint.step)),
        Cell("-" if checkpoint.epoch is None else str(checkpoint.epoch)),
        Cell("-" if checkpoint.size_bytes is None else format_size(checkpoint.size_bytes)),
        Cell((checkpoint.sha256 or "-")[:8], "dim"),
        Cell(state, _CHECKPOINT_STYLES.get(state, "yellow" if checkpoint.present else "dim")),
        # A path in the run's folder stays relative to it: the folder's name would fill the line.
        Cell(shown(Path(named_path(checkpoint)))),
    ]


def _events(view: RunView) -> list[str]:
    events = jsonio.read_lines(view.run.events_file, Event)
    notable = enumerate(
        (event for event in events if event.event not in _EVENTS_SHOWN_ELSEWHERE), 1
    )
    listed = deque(notable, maxlen=_MAX_ROWS)
    lines = [line for _, e in listed for line in field(wording.ago(e.time), _event_text(e))]
    return lines + _earlier(listed[0][0] - 1 if listed else 0, "events.jsonl")


def _event_text(event: Event) -> str:
    named = event.message.startswith(event.event)
    return event.message if named else f"{event.event}: {event.message}"


def _earlier(count: int, file: str) -> list[str]:
    """A line saying how many older rows were left out, and which file has them."""
    return indented([styled(f"and {count:,} earlier, in {file}", "dim")]) if count else []


def _next_commands(view: RunView) -> list[str]:
    commands = _commands_for_state(view)
    if not (view.manifest.attempts and (attempt := view.manifest.attempts[-1]).attached):
        return commands
    again = [f"guard attach {pid}"] if not view.live and (pid := attached_pid(attempt)) else []
    return again + [command for command in commands if not command.startswith("guard logs")]


def _commands_for_state(view: RunView) -> list[str]:
    here = view.run.runs_dir == Settings({}, Path.cwd()).runs_dir
    run = shlex.quote(view.run.id if here else shown(view.run.path))
    status = view.status
    if view.stale:
        return [f"guard logs {run}"]
    if view.live:
        by_hand = status.state == "paused" and status.reason and status.reason.kind == "user"
        if by_hand and not view.other_host:
            return [f"guard resume {run}"]
        return [f"guard status --follow {run}", f"guard logs -f {run}"]
    verify = (
        [f"guard verify {run}"] if view.manifest.artifact_hashes or view.manifest.snapshot else []
    )
    node = f" --node {status.reason.node}" if status.reason and status.reason.node else ""
    logs = [] if verify and status.state == "completed" else [f"guard logs {run}{node}"]
    return [*_resume_commands(view.run, view.manifest, run), *logs, *verify]


def _resume_commands(run: RunFolder, manifest: Manifest, name: str) -> list[str]:
    """The commands that would resume the run, typed as `name`. None that guard would refuse."""
    if holder := lock_holder(run):
        return [f"guard stop {name}"] if holder.purpose == "resume" else []
    commands = [f"guard branch --put-back {name}"] if has_pending_backup(run) else []
    if advice := how_to_carry_on(run, manifest):
        note = "  # and its like on each other node" if "exec" in advice.command.head else ""
        commands.append(f"{advice.command}{note}")
    return commands
