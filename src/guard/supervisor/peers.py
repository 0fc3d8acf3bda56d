"""A run's other nodes, as their heartbeats in the shared run folder show them."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from guard.core import clock
from guard.runs.messages import WarningMessage
from guard.runs.nodes import Fault, Heartbeat, node_folder, on_node, read_heartbeat, write_heartbeat
from guard.runs.records import Node, Reason
from guard.runs.run import RunFolder, liveness

_HEARTBEAT_S = 1.0
_MIN_POLL_S = 0.2
_POLL_S_PER_NODE = 0.025  # every node reads every other, so a large job looks less often
_LAST_WRITE_S = 5.0

_GUARD_DIED = Reason("guard_died", "its guard is gone")
_WENT_SILENT = Reason("node_lost", "it went silent", "See whether that machine is up.")


class Peer(NamedTuple):
    """Another node, with its last heartbeat."""

    heartbeat: Heartbeat
    heard_s: float  # when that came, by this node's clock: the hosts' clocks may differ
    lost: bool = False  # it is known to have died, and its keeper too

    @property
    def has_ended(self) -> bool:
        return self.lost or self.heartbeat.phase == "ended"

    @property
    def quiet_s(self) -> float:
        return 0.0 if self.has_ended else time.monotonic() - self.heard_s

    @property
    def is_stale(self) -> bool:
        return self.quiet_s > self.heartbeat.patience_s

    @property
    def is_active(self) -> bool:
        return not self.has_ended and not self.is_stale


class HeartbeatExchange:
    """Writes this node's heartbeat and reads the others', on a thread: a shared disk can hang.

    `on_change` gets the nodes that have joined this attempt, by number.
    """

    def __init__(
        self,
        run: RunFolder,
        own: Heartbeat,
        on_change: Callable[[dict[int, Peer]], None],
        warn: Callable[[WarningMessage], None],
    ) -> None:
        self._run, self._on_change, self._warn = run, on_change, warn
        self.own = own
        self.poll_s = _poll_interval_s(own.count)
        self._due = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._exchange, daemon=True)
        self._thread.start()

    def publish(self, heartbeat: Heartbeat) -> None:
        """Make this the node's heartbeat. Any change but to `silent_s` is written at once."""
        is_news = replace(heartbeat, silent_s=self.own.silent_s) != self.own
        self.own = heartbeat
        if is_news:
            self._due.set()

    def close(self) -> None:
        self._closed = True
        self._due.set()
        self._thread.join(_LAST_WRITE_S)

    def _exchange(self) -> None:
        write_due_s, peers = 0.0, dict[int, Peer]()
        while not self._closed:
            if self._due.is_set() or time.monotonic() >= write_due_s:
                self._due.clear()
                self._write()
                write_due_s = time.monotonic() + _HEARTBEAT_S
            before, peers = peers, _read_peers(self._run, self.own, peers)
            if peers != before:
                self._on_change(peers)
            self._due.wait(min(self.poll_s, _HEARTBEAT_S))
        self._write()

    def _write(self) -> None:
        try:
            heartbeat = replace(self.own, time=clock.stamp())
            write_heartbeat(node_folder(self._run, heartbeat.number), heartbeat)
        except OSError as error:
            message = f"cannot write to the other nodes ({error.strerror}), so a stop here may"
            self._warn(WarningMessage("nodes", f"{message} not reach them. Writing is retried."))


def _poll_interval_s(count: int) -> float:
    return max(_MIN_POLL_S, count * _POLL_S_PER_NODE)


def _read_peers(run: RunFolder, own: Heartbeat, peers: dict[int, Peer]) -> dict[int, Peer]:
    """The nodes that have joined this attempt, given what was known of them before."""
    others = (number for number in range(own.count) if number != own.number)
    read = {number: _read_peer(run, number, own.attempt, peers.get(number)) for number in others}
    return {number: peer for number, peer in read.items() if peer}


def wait_for_peers(run: RunFolder) -> dict[int, Peer]:
    """For node 0's keeper: wait until the other nodes have stopped, or gone silent."""
    own, peers = read_heartbeat(run, 0), dict[int, Peer]()
    while own:
        peers = _read_peers(run, own, peers)
        if not any(peer.is_active for peer in peers.values()):
            break
        time.sleep(_poll_interval_s(own.count))
    return peers


def _read_peer(run: RunFolder, number: int, attempt: int, before: Peer | None) -> Peer | None:
    if before and before.has_ended:
        return before
    # Before reading the heartbeat: a supervisor that exits normally writes its last one first.
    is_dead = (
        before is not None
        and before.quiet_s > 2 * _HEARTBEAT_S
        and liveness(node_folder(run, number), before.heartbeat.supervisor) == "dead"
    )
    heartbeat = read_heartbeat(run, number)
    if heartbeat and heartbeat.attempt > attempt:  # it gave this node up, and went on without it
        return Peer(before.heartbeat if before else heartbeat, time.monotonic(), lost=True)
    if (
        heartbeat
        and heartbeat.attempt == attempt
        and not (before and before.heartbeat == heartbeat)
    ):
        return Peer(heartbeat, time.monotonic())
    return before and before._replace(lost=is_dead)


def faults_of(peers: Mapping[int, Peer]) -> list[Fault]:
    """What the peers have reported, and the deaths of their guards."""
    found = []
    for number, peer in peers.items():
        if peer.heartbeat.fault:
            found.append(peer.heartbeat.fault)
        elif peer.lost:
            reason = on_node(_GUARD_DIED, number, peer.heartbeat.supervisor.host)
            found.append(Fault(state="lost", reason=reason, at=peer.heartbeat.time))
    return found


def first_fault(faults: Iterable[Fault]) -> Fault | None:
    """The earliest fault, preferring those that were not caused by the loss of another node."""
    return min(faults, key=lambda fault: (fault.is_echo, fault.at), default=None)


def final_fault(own: Fault | None, peers: Mapping[int, Peer]) -> Fault | None:
    """Why the run as a whole ended, or None if it completed.

    A node that went silent may explain a failure, but not a deliberate stop.
    """
    fault = first_fault([*faults_of(peers), *filter(None, [own])])
    if fault and fault.state != "failed":
        return fault
    silences = (_went_silent(number, p.heartbeat) for number, p in peers.items() if p.is_stale)
    return first_fault([*silences, *filter(None, [fault])])


def never_joined(number: int, at: str) -> Fault:
    advice = "Each node needs a guard, with the same --run-id and the same shared runs folder."
    reason = Reason("node_lost", f"node {number} never joined", advice, number)
    return Fault(state="failed", reason=reason, at=at)


def node_record(number: int, peer: Peer | None) -> Node:
    """The manifest's entry for a node. `peer` is None if it has not joined."""
    if peer is None:
        return Node(number=number)
    heartbeat = peer.heartbeat
    return Node(
        number=number,
        host=heartbeat.supervisor.host,
        state="lost" if peer.lost else heartbeat.state,
        reason=_GUARD_DIED if peer.lost else heartbeat.reason,
        exit_code=heartbeat.exit_code,
        stale=peer.is_stale,
    )


def _went_silent(number: int, last: Heartbeat) -> Fault:
    reason = on_node(_WENT_SILENT, number, last.supervisor.host)
    return Fault(state="failed", reason=reason, at=last.time)
