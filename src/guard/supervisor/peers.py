"""Hearing from a run's other nodes, and telling them of this one, through the shared folder.

A thread does both, since a shared disk can hang.

Which node a run's end is put down to, and how each node stands.
"""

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

_BEAT_S = 1.0
_QUICKEST_POLL_S = 0.2
_POLL_S_PER_NODE = 0.025  # every node reads every other, so a large job looks less often
_LAST_WRITE_S = 5.0

_GUARD_DIED = Reason("guard_died", "its guard is gone")
_WENT_SILENT = Reason("node_lost", "it went silent", "See whether that machine is up.")


class Peer(NamedTuple):
    beacon: Heartbeat
    heard_s: float  # by this node's own clock, as the hosts' may differ
    lost: bool = False  # it is known to have died, and its keeper too

    @property
    def is_over(self) -> bool:
        return self.lost or self.beacon.phase == "ended"

    @property
    def quiet_s(self) -> float:
        return 0.0 if self.is_over else time.monotonic() - self.heard_s

    @property
    def is_stale(self) -> bool:
        return self.quiet_s > self.beacon.patience_s

    @property
    def is_active(self) -> bool:
        return not self.is_over and not self.is_stale


class Peers:
    def __init__(self, run: RunFolder, own: Heartbeat, post: Callable[[object], None]) -> None:
        self._run, self._post = run, post
        self.own = own
        # Those that have joined this attempt. It is replaced, and never changed.
        self.seen: dict[int, Peer] = {}
        self.poll_s = _poll_interval_s(own.count)
        self._due = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def tell(self, beacon: Heartbeat) -> None:
        is_news = replace(beacon, silent_s=self.own.silent_s) != self.own
        self.own = beacon
        if is_news:
            self._due.set()

    def close(self) -> None:
        self._closed = True
        self._due.set()
        self._thread.join(_LAST_WRITE_S)

    def _work(self) -> None:
        beat_due_s = 0.0
        while not self._closed:
            if self._due.is_set() or time.monotonic() >= beat_due_s:
                self._due.clear()
                self._write()
                beat_due_s = time.monotonic() + _BEAT_S
            seen = look_again(self._run, self.own, self.seen)
            if seen != self.seen:
                self.seen = seen
                self._post(None)
            self._due.wait(min(self.poll_s, _BEAT_S))
        self._write()

    def _write(self) -> None:
        try:
            beacon = replace(self.own, time=clock.stamp())
            write_heartbeat(node_folder(self._run, beacon.number), beacon)
        except OSError as error:
            message = f"cannot write to the other nodes ({error.strerror}), so a stop here may"
            self._post(WarningMessage("nodes", f"{message} not reach them. Writing is retried."))


def _poll_interval_s(count: int) -> float:
    return max(_QUICKEST_POLL_S, count * _POLL_S_PER_NODE)


def look_again(run: RunFolder, own: Heartbeat, seen: dict[int, Peer]) -> dict[int, Peer]:
    others = (number for number in range(own.count) if number != own.number)
    peers = {number: _look(run, number, own.attempt, seen.get(number)) for number in others}
    return {number: peer for number, peer in peers.items() if peer}


def outlast_others(run: RunFolder) -> dict[int, Peer]:
    """For node 0's keeper: wait until the other nodes have stopped, or gone silent."""
    own, seen = read_heartbeat(run, 0), dict[int, Peer]()
    while own:
        seen = look_again(run, own, seen)
        if not any(peer.is_active for peer in seen.values()):
            break
        time.sleep(_poll_interval_s(own.count))
    return seen


def _look(run: RunFolder, number: int, attempt: int, before: Peer | None) -> Peer | None:
    if before and before.is_over:
        return before
    # Asked first, as a guard that ends well says so before it goes.
    is_dead = (
        before is not None
        and before.quiet_s > 2 * _BEAT_S
        and liveness(node_folder(run, number), before.beacon.supervisor) == "dead"
    )
    beacon = read_heartbeat(run, number)
    if beacon and beacon.attempt > attempt:  # it gave this node up, and went on without it
        return Peer(before.beacon if before else beacon, time.monotonic(), lost=True)
    if beacon and beacon.attempt == attempt and not (before and before.beacon == beacon):
        return Peer(beacon, time.monotonic())
    return before and before._replace(lost=is_dead)


def faults_of(peers: Mapping[int, Peer]) -> list[Fault]:
    """What the peers have reported, and the deaths of their guards."""
    found = []
    for number, peer in peers.items():
        if peer.beacon.fault:
            found.append(peer.beacon.fault)
        elif peer.lost:
            reason = on_node(_GUARD_DIED, number, peer.beacon.supervisor.host)
            found.append(Fault(state="lost", reason=reason, at=peer.beacon.time))
    return found


def foremost(faults: Iterable[Fault]) -> Fault | None:
    return min(faults, key=lambda fault: (fault.is_echo, fault.at), default=None)


def decision(own: Fault | None, peers: Mapping[int, Peer]) -> Fault | None:
    """At the end. A silence may explain a failure, but not a stop that was meant."""
    fault = foremost([*faults_of(peers), *filter(None, [own])])
    if fault and fault.state != "failed":
        return fault
    silences = (_silence(number, p.beacon) for number, p in peers.items() if p.is_stale)
    return foremost([*silences, *filter(None, [fault])])


def absence(number: int, at: str) -> Fault:
    advice = "Each node needs a guard, with the same --run-id and the same shared runs folder."
    reason = Reason("node_lost", f"node {number} never joined", advice, number)
    return Fault(state="failed", reason=reason, at=at)


def standing(number: int, peer: Peer | None) -> Node:
    if peer is None:
        return Node(number=number)
    beacon = peer.beacon
    return Node(
        number=number,
        host=beacon.supervisor.host,
        state="lost" if peer.lost else beacon.state,
        reason=_GUARD_DIED if peer.lost else beacon.reason,
        exit_code=beacon.exit_code,
        stale=peer.is_stale,
    )


def _silence(number: int, last: Heartbeat) -> Fault:
    reason = on_node(_WENT_SILENT, number, last.supervisor.host)
    return Fault(state="failed", reason=reason, at=last.time)
