"""What `guard show` and the pages say of one run, before any of it is laid out."""

import shlex
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from guard.core import clock, jsonio
from guard.core.paths import shown
from guard.core.text import plural
from guard.core.units import format_size
from guard.runs.checkpoints import is_untouched, named_path
from guard.runs.good import is_whole
from guard.runs.pick import last_good
from guard.runs.records import Checkpoint, Event, Manifest
from guard.runs.run import RunFolder
from guard.views import wording
from guard.views.run_view import NodeView, RunView
from guard.views.text import (
    Cell,
    Fact,
    heading,
    phrases,
)

_EVENTS_SHOWN_ELSEWHERE = ("started", "joined", "checkpoint", "warning", "ended")
_CHECKPOINT_STYLES = {"intact": "green", "torn": "red", wording.NAN_WEIGHTS: "red"}


def run_facts(view: RunView) -> list[Fact]:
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
        Fact("Exit status", str(manifest.exit_code or "")),
        Fact("Command", [shlex.quote(argument) for argument in manifest.command]),
        Fact("Then with", [shlex.quote(argument) for argument in added]),
        Fact("Sweep", [manifest.sweep] if manifest.sweep else []),
        Fact("Params", wording.params(manifest.params)),
        Fact("Directory", [manifest.cwd]),
        Fact("Record", [shown(view.run.path)]),
        Fact("Started", started),
        Fact("Attached", _attached(manifest)),
        Fact("Resumed", _resumed(manifest)),
        wording.snapshot_fact(view),
        wording.paused_fact(paused_s),
        Fact("Code", _code(manifest)),
        Fact("Software", software),
        Fact("Seed", "" if manifest.seed is None else str(manifest.seed)),
        wording.peaks_fact(manifest.peaks),
    ]


def metrics_fact(view: RunView) -> Fact:
    return Fact("Metrics", wording.metric_pairs(view.status.metrics))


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


def all_warnings(view: RunView, nodes: list[NodeView]) -> list[str]:
    of_nodes = (f"node {n.node.number}: {warning}" for n in nodes for warning in n.warnings)
    return [*view.manifest.warnings, *of_nodes]


def checkpoint_rows(listed: list[Checkpoint]) -> list[list[Cell]]:
    """A heading, and a row for each."""
    rows = [heading("STEP", "EPOCH", "SIZE", "SHA-256", "STATE", "PATH")]
    rows += map(_checkpoint_row, listed)
    if all(checkpoint.epoch is None for checkpoint in listed):
        return [[step, *rest] for step, _, *rest in rows]
    return rows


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


def checkpoint_facts(
    view: RunView, found: list[Checkpoint], listed: list[Checkpoint]
) -> Iterator[Fact]:
    """What is wrong with any that is `listed`, and which of all those `found` is the last good."""
    for checkpoint in listed:
        if checkpoint.problem and checkpoint.present:
            problem = f"{Path(named_path(checkpoint)).name}: {checkpoint.problem}"
            yield Fact("NaN" if is_whole(checkpoint) else checkpoint.state.title(), problem)
    good = last_good(found, view.manifest.attempts)
    yield Fact("Last good", wording.checkpoint_phrases(view.run, good) if good else "none")
    is_unhashed = good and view.read_only and not (view.live or good.stored)
    if good and is_unhashed and not is_untouched(view.run, good):
        yield Fact("In doubt", "its date or size has changed since; guard show checks its bytes")


def notable_events(run: RunFolder) -> Iterator[Event]:
    """Those that no other fact about the run repeats."""
    events = jsonio.read_lines(run.events_file, Event)
    return (event for event in events if event.event not in _EVENTS_SHOWN_ELSEWHERE)


def event_text(event: Event) -> str:
    named = event.message.startswith(event.event)
    return event.message if named else f"{event.event}: {event.message}"
