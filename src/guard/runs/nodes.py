"""A run on several nodes: their folders, and what each one's guard tells the others.

Node 0's records are the run's own. Each other node has a small run folder, nodes/N/.
"""

import os
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.runs.records import Reason, State, Supervisor
from guard.runs.run import RunFolder

# A stop goes through these in order, but may skip any, and goes back from "ready" to "stopping"
# while another node finishes a save.
Phase = Literal["running", "stopping", "saving", "ready", "signalled", "trained", "ended"]

SILENT_S = 10.0  # a beacon is written each second

_BEACON = ".beacon"


class Fault(Struct, frozen=True, kw_only=True):
    """Why the run cannot go on, from the node where that arose."""

    state: State
    reason: Reason
    at: str
    exit_code: int | None = None
    is_echo: bool = False  # it failed only for want of a peer, so the cause is likely elsewhere


class Heartbeat(Struct, frozen=True, kw_only=True):
    attempt: int
    number: int
    count: int  # of nodes
    supervisor: Supervisor
    time: str = ""
    patience_s: float = SILENT_S  # how long the next may take
    checkpoint: str | None = None  # that the attempt started from
    resumed_from: int | None = None
    restarts: bool = False
    state: State = "running"
    reason: Reason | None = None
    exit_code: int | None = None
    phase: Phase = "running"
    writing: bool = False  # in a stop, a save is growing
    silent_s: float = 0.0  # since the last output, metric or checkpoint
    fault: Fault | None = None
    orders: tuple[tuple[int, str], ...] = ()  # what users asked here, numbered across all nodes


def node_folder(run: RunFolder, number: int) -> RunFolder:
    return RunFolder(run.path / "nodes" / str(number)) if number else run


def other_nodes(run: RunFolder) -> dict[int, RunFolder]:
    """Those but node 0 that have ever joined the run."""
    try:
        names = os.listdir(run.path / "nodes")
    except OSError:
        return {}
    numbers = sorted(int(name) for name in names if name.isdecimal())
    folders = {number: node_folder(run, number) for number in numbers if number}
    return {n: folder for n, folder in folders.items() if os.path.exists(folder.manifest_file)}


def write_heartbeat(node: RunFolder, beacon: Heartbeat) -> None:
    write_atomic(node.path / _BEACON, jsonio.encode(beacon), sync=False)


def read_heartbeat(run: RunFolder, number: int) -> Heartbeat | None:
    node = node_folder(run, number)
    # NFS remembers for up to a minute what a name led to, or that it led nowhere. Opening the
    # folder that holds the name makes it ask again.
    for folder in (node.path, node.path.parent, run.path) if number else (run.path, run.runs_dir):
        try:
            os.scandir(folder).close()
            return jsonio.decode((node.path / _BEACON).read_bytes(), Heartbeat)
        except (OSError, ValueError):
            pass
    return None


def record_guard_death(node: RunFolder, reason: Reason, *, within_s: float | None) -> None:
    """For a dead guard. Its tree stops `within_s` or, given None, has stopped."""
    with suppress(OSError, ValueError):  # a run on one node has no beacon
        last = jsonio.decode((node.path / _BEACON).read_bytes(), Heartbeat)
        named = on_node(reason, last.number, last.supervisor.host)
        if last.phase != "ended":
            beacon = replace(
                last,
                state="lost",
                reason=reason,
                phase="ended" if within_s is None else "signalled",
                patience_s=SILENT_S + (within_s or 0),
                fault=last.fault or Fault(state="lost", reason=named, at=last.time),
            )
            write_heartbeat(node, beacon)


def on_node(reason: Reason, number: int, host: str) -> Reason:
    return replace(reason, message=f"node {number} ({host}): {reason.message}", node=number)
