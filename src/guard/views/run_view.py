"""Reads the current state of a run, and of its nodes, from outside its supervisor."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.launch.selection import is_stored
from guard.runs.checkpoints import differing_files, is_on_disk, is_untouched, recorded_checkpoints
from guard.runs.good import is_at_hand, is_whole
from guard.runs.lookup import all_runs
from guard.runs.moves import moved_checkpoint
from guard.runs.nodes import node_folder
from guard.runs.pick import rank
from guard.runs.records import (
    LIVE_STATES,
    Checkpoint,
    Manifest,
    Node,
    Status,
    state_word,
)
from guard.runs.run import RecordError, RunFolder, liveness
from guard.supervisor.recovery import read_or_recover, read_without_recovery

POLL_S = 0.2
_STALE_AFTER_S = 120  # NFS may show a file as it was a minute ago, and the hosts' clocks differ


@dataclass
class RunView:
    """A run's manifest and status at one moment."""

    run: RunFolder
    manifest: Manifest
    status: Status  # agrees with the manifest about whether, and how, the run ended
    other_host: str | None  # the host it runs on, if it is live and that is another host
    read_only: bool = False  # further reading must not change a record, or hash a checkpoint

    @property
    def live(self) -> bool:
        return self.manifest.state in LIVE_STATES

    @property
    def stale(self) -> bool:
        """Whether it has gone silent on another host. Only that host can tell if it is lost."""
        return self.other_host is not None and clock.age_s(self.status.time) > _STALE_AFTER_S

    @property
    def state(self) -> str:
        """The state to show, which is "stale" if the recorded one cannot be trusted."""
        return "stale" if self.stale else state_word(self.status.state, self.status.reason)


def view_run(run: RunFolder, *, read_only: bool = False) -> RunView:
    """Read a run's state. Unless `read_only`, first close its record if its supervisor has died."""
    manifest = read_without_recovery(run) if read_only else read_or_recover(run)
    supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
    other_host = None
    if manifest.state in LIVE_STATES and supervisor and liveness(run, supervisor) == "elsewhere":
        other_host = supervisor.host
    return RunView(run, manifest, _current_status(run, manifest), other_host, read_only)


def live_runs(runs_dir: Path) -> list[tuple[RunFolder, str]]:
    """Each run that has started and is known to be going, with its name. It changes no record."""
    found = []
    with suppress(OSError):
        for run in (run for run in all_runs(runs_dir) if os.path.exists(run.lock_file)):
            with suppress(RecordError):
                manifest = run.read_manifest()
                supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
                if manifest.state in LIVE_STATES - {"queued"} and supervisor:
                    where, status = liveness(run, supervisor), _current_status(run, manifest)
                    is_heard = clock.age_s(status.time) <= _STALE_AFTER_S
                    if where == "alive" or (where == "elsewhere" and is_heard):
                        found.append((run, manifest.name))
    return found


def watch(run: RunFolder) -> Iterator[RunView]:
    """Yield a view several times a second. The last one is of the ended run."""
    while (view := view_run(run)).live:
        yield view
        time.sleep(POLL_S)
    yield view


def current_checkpoints(view: RunView) -> list[Checkpoint]:
    """All of the run's checkpoints, with `present` and `stored` as they are now.

    Another writer may have replaced a file since the run ended. So the one that would be picked
    is hashed, if its date or size is new and the store has no copy.
    """
    run = view.run
    found = [
        replace(
            c,
            present=c.present if view.live else is_on_disk(run, c),
            stored=is_whole(c) and is_stored(run, c),
        )
        for c in recorded_checkpoints(run, view.manifest)
    ]
    if view.live or view.read_only:
        return found
    for c in rank(found, view.manifest.attempts, "last", is_at_hand):
        if c.present and not is_untouched(run, c):
            c.present = not c.stored and not differing_files(run, c)
        if is_at_hand(c):
            break
    return found


def _current_status(run: RunFolder, manifest: Manifest) -> Status:
    """status.json is not synced, so after a crash it may be missing, or behind the manifest."""
    attempt = manifest.attempts[-1] if manifest.attempts else None
    number = attempt.number if attempt else 1
    status = run.read_status()
    if status is None or status.attempt != number:
        started_at = attempt.started_at if attempt else manifest.started_at
        status = Status(
            run_id=run.id,
            attempt=number,
            state=manifest.state,
            reason=manifest.reason,
            time=manifest.ended_at or started_at,
        )
    if manifest.moves:
        last, protected = (
            c and moved_checkpoint(c, manifest.moves)
            for c in (status.checkpoint, status.protected_checkpoint)
        )
        status = replace(status, checkpoint=last, protected_checkpoint=protected)
    if manifest.state in LIVE_STATES:
        return replace(status, metrics=status.metrics or manifest.metrics)
    return replace(
        status,
        state=manifest.state,
        reason=manifest.reason,
        elapsed_s=manifest.duration_s or status.elapsed_s,
        metrics=manifest.metrics or status.metrics,
    )


class NodeView(Struct):
    """One node of a multi-node run."""

    node: Node
    status: Status | None = None  # in the run's last attempt
    warnings: list[str] = []  # this node's, without those that the run has too


def view_nodes(view: RunView) -> list[NodeView]:
    """A view of each node, or an empty list for a single-node run."""
    return [_view_node(view, node) for node in view.manifest.nodes]


def _view_node(view: RunView, node: Node) -> NodeView:
    """The node as node 0's manifest lists it, updated from the node's own record."""
    with suppress(RecordError):
        folder = node_folder(view.run, node.number)
        own = view_run(folder, read_only=view.read_only) if node.number else view
        if own.status.attempt == view.status.attempt:
            if node.state is None or node.state in LIVE_STATES:
                supervisor = own.manifest.attempts[-1].supervisor
                node = replace(
                    node,
                    host=supervisor and supervisor.host,
                    state=own.status.state,
                    reason=own.status.reason,
                    stale=own.live and (node.stale or own.stale),
                )
            warnings = [w for w in own.manifest.warnings if w not in view.manifest.warnings]
            return NodeView(node, own.status, warnings)
    return NodeView(node)


def nodes_json(nodes: list[NodeView]) -> dict[str, Any]:
    """The `nodes` key that `--json` adds for a multi-node run."""
    listed = [jsonio.to_plain(n.node) | {"status": jsonio.to_plain(n.status)} for n in nodes]
    return {"nodes": listed} if nodes else {}
