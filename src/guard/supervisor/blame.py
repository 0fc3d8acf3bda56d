"""Which node a run's end is put down to, and how each node stands."""

from collections.abc import Iterable, Mapping

from guard.runs.nodes import Beacon, Fault, on_node
from guard.runs.records import Node, Reason
from guard.supervisor.peers import Peer

_GUARD_DIED = Reason("guard_died", "its guard is gone")
_WENT_SILENT = Reason("node_lost", "it went silent", "See whether that machine is up.")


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


def verdict(own: Fault | None, peers: Mapping[int, Peer]) -> Fault | None:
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


def _silence(number: int, last: Beacon) -> Fault:
    reason = on_node(_WENT_SILENT, number, last.supervisor.host)
    return Fault(state="failed", reason=reason, at=last.time)
