"""A run on several nodes: each node's folder, and the heartbeat that it writes for the others.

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
Phase = Literal[
    "running",
    "stopping",  # it has heard of the stop
    "saving",  # it is finishing the save that was under way
    "ready",  # it is paused, and waits for the other nodes
    "signalled",  # its trainers have had the stop signal
    "trained",  # its trainers have exited
    "ended",
]

SILENT_S = 10.0  # a node is silent after this long without a heartbeat, which comes each second

_HEARTBEAT_FILE = ".beacon"


class Fault(Struct, frozen=True, kw_only=True):
    """Why the run cannot go on, from the node where that arose."""

    state: State
    reason: Reason
    at: str
    exit_code: int | None = None
    is_echo: bool = False  # it failed only because it lost another node, the likely cause


class Heartbeat(Struct, frozen=True, kw_only=True):
    """One node's state, as its supervisor publishes it on the shared filesystem."""

    attempt: int
    number: int
    count: int  # of nodes
    supervisor: Supervisor
    time: str = ""
    patience_s: float = SILENT_S  # how long the next heartbeat may take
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
    # Users' requests to this node, numbered across all nodes.
    orders: tuple[tuple[int, str], ...] = ()


def node_folder(run: RunFolder, number: int) -> RunFolder:
    return RunFolder(run.path / "nodes" / str(number)) if number else run


def other_nodes(run: RunFolder) -> dict[int, RunFolder]:
    """The folders of the nodes that have ever joined the run, except node 0, by number."""
    try:
        names = os.listdir(run.path / "nodes")
    except OSError:
        return {}
    numbers = sorted(int(name) for name in names if name.isdecimal())
    folders = {number: node_folder(run, number) for number in numbers if number}
    return {n: folder for n, folder in folders.items() if os.path.exists(folder.manifest_file)}


def write_heartbeat(node: RunFolder, heartbeat: Heartbeat) -> None:
    write_atomic(node.path / _HEARTBEAT_FILE, jsonio.encode(heartbeat), sync=False)


def read_heartbeat(run: RunFolder, number: int) -> Heartbeat | None:
    node = node_folder(run, number)
    # NFS remembers for up to a minute what a name led to, or that it led nowhere. Opening the
    # folder that holds the name makes it ask again.
    for folder in (node.path, node.path.parent, run.path) if number else (run.path, run.runs_dir):
        try:
            os.scandir(folder).close()
            return jsonio.decode((node.path / _HEARTBEAT_FILE).read_bytes(), Heartbeat)
        except (OSError, ValueError):
            pass
    return None


def record_guard_death(node: RunFolder, reason: Reason, *, within_s: float | None) -> None:
    """Write the heartbeat of a node whose supervisor died.

    Its tree will have stopped in `within_s` seconds or, given None, has stopped already.
    """
    with suppress(OSError, ValueError):  # a run on one node has no heartbeat
        last = jsonio.decode((node.path / _HEARTBEAT_FILE).read_bytes(), Heartbeat)
        named = on_node(reason, last.number, last.supervisor.host)
        if last.phase != "ended":
            heartbeat = replace(
                last,
                state="lost",
                reason=reason,
                phase="ended" if within_s is None else "signalled",
                patience_s=SILENT_S + (within_s or 0),
                fault=last.fault or Fault(state="lost", reason=named, at=last.time),
            )
            write_heartbeat(node, heartbeat)


def on_node(reason: Reason, number: int, host: str) -> Reason:
    """The reason, with the node on which it arose."""
    return replace(reason, message=f"node {number} ({host}): {reason.message}", node=number)
