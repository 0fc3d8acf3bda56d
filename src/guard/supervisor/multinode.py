"""Keeping one node of a run in step with the others. Only the loop's thread calls this."""

import signal
import time
from collections.abc import Callable
from typing import cast

from msgspec.structs import replace

from guard.core import clock
from guard.policy.readings import Readings
from guard.process.shutdown import OtherNodes
from guard.runs.nodes import SILENT_S, Fault, Heartbeat, on_node
from guard.runs.records import Node, Reason, State
from guard.runs.run import this_supervisor
from guard.runs.writer import AttemptResult
from guard.supervisor.control import Action, ControlRequest, Reply
from guard.supervisor.inbox import Signalled
from guard.supervisor.job import NodeInfo
from guard.supervisor.peers import Peer, Peers, absence, decision, faults_of, foremost, standing
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.requests import STOPPED_BY_HAND, Requests
from guard.supervisor.start import ENDING_SIGNALS, Started
from guard.supervisor.state import RunState, StopCause

_HOLD_S = 3.0  # for a node that has yet to show that it has heard of a stop
_ECHO_S = 10.0  # for the node where a rank really failed to say so, once its launcher has ended
_JOIN_S = 30.0  # a run that is over sooner waits this long for a node that has not joined
_RELAYED = ("pause", "resume", "stop-after-checkpoint", "kill")  # a stop travels as a fault
_MAX_ORDERS = 8


class Nodes:
    def __init__(
        self,
        run: Started,
        node_info: NodeInfo,
        live_record: LiveRecord,
        run_state: RunState,
        requests: Requests,
        post: Callable[[object], None],
    ) -> None:
        self._node_info, self._live_record, self._run_state, self._requests = (
            node_info,
            live_record,
            run_state,
            requests,
        )
        job = run.job
        own = Heartbeat(
            attempt=live_record.attempt,
            number=node_info.number,
            count=node_info.count,
            supervisor=this_supervisor(),
            checkpoint=str(job.checkpoint) if job.checkpoint else None,
            resumed_from=job.resumed_from,
            restarts=bool(job.settings.restart),
        )
        self._peers = Peers(job.run or run.folder, own, post)
        self._others = [number for number in range(node_info.count) if number != node_info.number]
        self._obeyed: dict[int, int] = {}  # by node, the number of its last order
        self._stop_began_s: float | None = None
        self._echo_heard_s: float | None = None
        self._impatient = False

    def follow(self, readings: Readings) -> None:
        """Act on what the others say. Call it before the limits are judged."""
        peers = self._peers.seen
        self._follow_faults(peers)
        self._obey(peers)
        self._run_state.others = self._as_others(peers)
        # Most ranks print nothing, and none can get on while another node is paused.
        own_s = 0.0 if self._run_state.pause.cause else readings.silent_s
        self._tell(silent_s=round(own_s, 1))
        theirs_s = (peer.beacon.silent_s for peer in peers.values() if peer.is_active)
        readings.silent_s = min([readings.silent_s, *theirs_s])

    def publish(self) -> None:
        """Call it once the course has moved on."""
        manifest, stop, cause = (
            self._live_record.manifest,
            self._run_state.stop,
            self._run_state.cause,
        )
        own = self._peers.own
        is_ours = cause and cause.reason.node is None
        self._tell(
            state=manifest.state,
            reason=manifest.reason,
            phase=stop.phase if stop else "running",
            writing=bool(stop and stop.writing),
            fault=own.fault or (self._fault(*cause) if cause and is_ours else None),
        )
        self._record()

    def relay(self, action: Action) -> None:
        """Pass on what a user has asked of this node."""
        if action in _RELAYED:
            orders = self._peers.own.orders
            number = max([0, *self._obeyed.values(), *(number for number, _ in orders)]) + 1
            self._tell(orders=(*orders, (number, action))[-_MAX_ORDERS:])

    def report(self, ending: AttemptResult, *, is_echo: bool) -> None:
        """Say how this node's own tree ended."""
        state, reason, fault = ending.state, ending.reason, self._peers.own.fault
        if reason and reason.node is not None:
            message = f"stopped along with node {reason.node}"
            state, reason = "interrupted", Reason("node", message, node=reason.node)
        elif reason:
            fault = fault or self._fault(state, reason)
            fault = replace(fault, exit_code=ending.exit_code, is_echo=is_echo)
        code = ending.child_exit_code
        self._tell(state=state, reason=reason, exit_code=code, fault=fault, phase="ended")
        self._live_record.observe(Readings())
        if not reason and not self.settled():
            self._live_record.console.info("this node has finished, and waits for the others.")

    def settled(self) -> bool:
        """Whether there is nobody left to wait for. A node's own grace bounds its stop."""
        peers = self._peers.seen
        self._record()
        self._live_record.publish()
        if self._impatient:
            return True
        if self._peers.own.fault or faults_of(peers):
            return not any(peer.is_active for peer in peers.values())
        patience_s = max(SILENT_S, self._live_record.manifest.limits.grace_s)
        all_over = all(peer.is_over or peer.quiet_s > patience_s for peer in peers.values())
        return all_over and (not self._absent(peers) or self._live_record.elapsed_s > _JOIN_S)

    def hear_late(self, message: Signalled | ControlRequest) -> None:
        """This node's tree has ended, but through it the others can still be paused or stopped."""
        cause = None
        if isinstance(message, ControlRequest):
            self.relay(message.action)
            cause = STOPPED_BY_HAND if message.action in ("stop", "kill") else None
            is_passed_on = bool(cause) or message.action in _RELAYED
            text = "passed on to the other nodes" if is_passed_on else "this node has ended"
            message.answer(Reply(text, is_passed_on))
        elif message.number in ENDING_SIGNALS:
            has_fault = self._peers.own.fault or faults_of(self._peers.seen)
            self._impatient |= message.number == signal.SIGINT and bool(has_fault)
            cause = StopCause(
                "interrupted", Reason("signal", f"guard received {message.number.name}")
            )
        if cause and not self._peers.own.fault:
            self._tell(fault=self._fault(*cause))

    def conclude(self, ending: AttemptResult) -> AttemptResult:
        """How the run as a whole ended, on which all nodes agree."""
        self._peers.close()
        self._record()
        peers, now = self._peers.seen, clock.stamp()
        fault = decision(self._peers.own.fault, peers)
        if fault is None and (absent := self._absent(peers)):
            fault = absence(absent[0], now)
        ending = ending._replace(ended_at=now, duration_s=self._live_record.elapsed_s)
        if fault is None:
            return ending
        failed_elsewhere = (
            fault.reason.node != self._node_info.number and fault.state != "interrupted"
        )
        code = (fault.exit_code or 1) if failed_elsewhere else None
        return ending._replace(state=fault.state, reason=fault.reason, other_nodes_code=code)

    def _tell(self, **fields: object) -> None:
        self._peers.tell(replace(self._peers.own, **fields))

    def _fault(self, state: State, reason: Reason) -> Fault:
        reason = on_node(reason, self._node_info.number, self._peers.own.supervisor.host)
        return Fault(state=state, reason=reason, at=clock.stamp())

    def _absent(self, peers: dict[int, Peer]) -> list[int]:
        enough = len(peers) + 1 >= self._node_info.fewest
        return [] if enough else [number for number in self._others if number not in peers]

    def _follow_faults(self, peers: dict[int, Peer]) -> None:
        fault = foremost(faults_of(peers))
        if fault is None:
            return
        if fault.is_echo:
            self._echo_heard_s = self._echo_heard_s or time.monotonic()
            if time.monotonic() - self._echo_heard_s < _ECHO_S:
                return
        self._run_state.begin_stop(StopCause(fault.state, fault.reason))

    def _obey(self, peers: dict[int, Peer]) -> None:
        orders = [(*order, node) for node, peer in peers.items() for order in peer.beacon.orders]
        for number, action, node in sorted(orders):
            if number > self._obeyed.get(node, 0) and action in _RELAYED:
                self._obeyed[node] = number
                self._requests.on_request(ControlRequest(cast(Action, action), lambda _: None))

    def _as_others(self, peers: dict[int, Peer]) -> OtherNodes:
        if self._run_state.ending:
            self._stop_began_s = self._stop_began_s or time.monotonic()
        held_s = time.monotonic() - self._stop_began_s if self._stop_began_s else 0.0
        beacons = [peer.beacon for peer in peers.values() if peer.is_active]
        phases = {beacon.phase for beacon in beacons}
        may_yet_hear = held_s < max(_HOLD_S, 3 * self._peers.poll_s)
        return OtherNodes(
            unready="stopping" in phases or ("running" in phases and may_yet_hear),
            saving="saving" in phases,
            training=bool(phases - {"trained"}),
            writing=any(beacon.writing for beacon in beacons),
        )

    def _record(self) -> None:
        everyone = self._peers.seen | {
            self._node_info.number: Peer(self._peers.own, time.monotonic())
        }
        nodes = [standing(n, everyone.get(n)) for n in range(self._node_info.count)]
        before = self._live_record.manifest.nodes
        if nodes != before:
            self._live_record.update(nodes=nodes)
            for number in self._others:
                self._announce(before[number], nodes[number])

    def _announce(self, before: Node, node: Node) -> None:
        live_record, name = self._live_record, f"node {node.number} ({node.host})"
        if before.state is None and node.state:
            live_record.event("joined", f"{name} joined")
        if node.stale and not before.stale:
            message = f"{name} has been silent for {SILENT_S:.0f} s. The run carries on;"
            live_record.warn(
                f"stale:{node.number}", f"{message} if it hangs, end it with guard stop."
            )
        elif before.stale and not node.stale:
            live_record.event("heard", f"{name} is heard from again")
        reason = node.reason
        if node.state == "paused" != before.state and reason and reason.kind != "user":
            live_record.event("paused", f"{name}: {reason.message}", reason.kind)
            live_record.console.warn(f"waiting for {name}, which is paused: {reason.message}.")
