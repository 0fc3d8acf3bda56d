"""What a run is doing now, for whoever looks at it from outside.

A run's nodes, for whoever looks at them or controls them from outside.

Runs in the order of their family tree.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from guard.core import clock
from guard.core.errors import GuardError
from guard.runs.lookup import all_runs, start_order
from guard.runs.nodes import node_folder, other_nodes
from guard.runs.records import (
    LIVE_STATES,
    Checkpoint,
    Manifest,
    Metrics,
    Node,
    Parent,
    Reason,
    State,
    Status,
)
from guard.runs.run import RecordError, RunFolder, liveness
from guard.supervisor.recovery import read_or_recover

POLL_S = 0.2
_STALE_AFTER_S = 120  # NFS may show a file as it was a minute ago, and the hosts' clocks differ


@dataclass
class RunView:
    run: RunFolder
    manifest: Manifest
    status: Status  # agrees with the manifest about whether, and how, the run ended
    other_host: str | None  # where it is live, if that is not here

    @property
    def live(self) -> bool:
        return self.manifest.state in LIVE_STATES

    @property
    def stale(self) -> bool:
        """It has gone quiet on another host, which alone can tell whether it is lost."""
        return self.other_host is not None and clock.age_s(self.status.time) > _STALE_AFTER_S


class Summary(Struct, kw_only=True):
    """A run in a listing: the few fields of its manifest that are quick to read."""

    run_id: str
    name: str
    state: State
    stale: bool = False
    reason: Reason | None = None
    exit_code: int | None = None
    started_at: str
    ended_at: str | None = None
    duration_s: float | None = None
    git_sha: str | None = None
    git_dirty: bool | None = None
    metrics: Metrics = {}
    parent: Parent | None = None


class Unreadable(Struct, kw_only=True):
    run_id: str
    state: None = None
    problem: str


def view_run(run: RunFolder) -> RunView:
    manifest = read_or_recover(run)
    _check_time(run, manifest.started_at)
    supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
    other_host = None
    if manifest.state in LIVE_STATES and supervisor and liveness(run, supervisor) == "elsewhere":
        other_host = supervisor.host
    return RunView(run, manifest, _status(run, manifest), other_host)


def watch(run: RunFolder) -> Iterator[RunView]:
    """A look several times a second. The last is at the run once it has ended."""
    while (seen := view_run(run)).live:
        yield seen
        time.sleep(POLL_S)
    yield seen


def with_current_presence(seen: RunView, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """An ended run's record does not know what has been deleted since."""
    if seen.live:
        return checkpoints
    return [
        replace(c, present=c.present and os.path.exists(seen.run.resolve(c.path)))
        for c in checkpoints
    ]


def summaries(runs_dir: Path) -> list[Summary | Unreadable]:
    """Every run, oldest first."""
    found = [_summary(run) for run in all_runs(runs_dir)]
    return sorted(found, key=lambda s: start_order(s.run_id, getattr(s, "started_at", "")))


def _summary(run: RunFolder) -> Summary | Unreadable:
    try:
        summary = run.read_manifest_as(Summary)
        _check_time(run, summary.started_at)
        summary.run_id = run.id  # a folder that was copied or renamed goes by its own name
        if summary.state not in LIVE_STATES:
            return summary
        seen = view_run(run)
    except RecordError as error:
        return Unreadable(run_id=run.id, problem=str(error))
    return replace(
        summary,
        state=seen.status.state,
        stale=seen.stale,
        reason=seen.status.reason,
        exit_code=seen.manifest.exit_code,
        ended_at=seen.manifest.ended_at,
        duration_s=seen.status.elapsed_s or None,
        metrics=seen.status.metrics,
    )


def _status(run: RunFolder, manifest: Manifest) -> Status:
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
    _check_time(run, status.time)
    if manifest.state in LIVE_STATES:
        return replace(status, metrics=status.metrics or manifest.metrics)
    return replace(
        status,
        state=manifest.state,
        reason=manifest.reason,
        elapsed_s=manifest.duration_s or status.elapsed_s,
        metrics=manifest.metrics or status.metrics,
    )


def _check_time(run: RunFolder, stamp: str) -> None:
    try:
        clock.epoch_s(stamp)
    except ValueError:
        raise RecordError(f"the record of {run.id} is damaged: {stamp!r} is not a time") from None


class NodeView(Struct):
    node: Node
    status: Status | None = None  # in the run's last attempt
    warnings: list[str] = []  # those that are not the run's own


def view_nodes(seen: RunView) -> list[NodeView]:
    """Nothing, for a run on one node."""
    return [_look_at(seen, node) for node in seen.manifest.nodes]


def log_folder(run: RunFolder, number: int) -> RunFolder:
    known = [0, *other_nodes(run)]
    if number not in known:
        raise GuardError(f"{run.id} has no node {number}, only {', '.join(map(str, known))}")
    return node_folder(run, number)


def _look_at(seen: RunView, node: Node) -> NodeView:
    """Node 0's word for it, brought up to date from the node's own records."""
    with suppress(RecordError):
        own = view_run(node_folder(seen.run, node.number)) if node.number else seen
        if own.status.attempt == seen.status.attempt:
            if node.state is None or node.state in LIVE_STATES:
                supervisor = own.manifest.attempts[-1].supervisor
                node = replace(
                    node,
                    host=supervisor and supervisor.host,
                    state=own.status.state,
                    reason=own.status.reason,
                    stale=own.live and (node.stale or own.stale),
                )
            warnings = [w for w in own.manifest.warnings if w not in seen.manifest.warnings]
            return NodeView(node, own.status, warnings)
    return NodeView(node)


class LineageRow(NamedTuple):
    run: Summary | Unreadable
    parent: Parent | None
    depth: int
    last: bool  # among its parent's children


def lineage(runs: list[Summary | Unreadable]) -> list[LineageRow]:
    """Each run, followed by its descendants. One whose parent is gone stands on its own."""
    parents = {run.run_id: run.parent if isinstance(run, Summary) else None for run in runs}
    children = defaultdict(list)
    roots = []
    for run in runs:
        if (parent := parents[run.run_id]) and parent.run_id in parents:
            children[parent.run_id].append(run)
        else:
            roots.append(run)
    places: dict[str, LineageRow] = {}
    for root in (*roots, *runs):  # renaming folders can make runs their own ancestors
        waiting = [(root, 0, True)]
        while waiting:
            run, depth, last = waiting.pop()
            if run.run_id not in places:
                places[run.run_id] = LineageRow(run, parents[run.run_id], depth, last)
                newest_first = enumerate(reversed(children[run.run_id]))
                waiting += [(child, depth + 1, index == 0) for index, child in newest_first]
    return list(places.values())
