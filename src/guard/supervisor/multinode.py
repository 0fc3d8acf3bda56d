"""Keeping one node of a multi-node run in step with the others."""

import signal
import time
from typing import cast

from msgspec.structs import replace

from guard.core import clock
from guard.policy.readings import Readings
from guard.process.shutdown import OtherNodes
from guard.runs.nodes import SILENT_S, Fault, Heartbeat, on_node
from guard.runs.records import Node, Reason, State
from guard.runs.run import this_supervisor
from guard.runs.writer import AttemptResult
from guard.supervisor.inbox import ENDING_SIGNALS
from guard.supervisor.job import NodeInfo
from guard.supervisor.messages import Action, ControlRequest, PeersChanged, Post, Reply, Signalled
from guard.supervisor.peers import (
    HeartbeatExchange,
    Peer,
    faults_of,
    final_fault,
    first_fault,
    never_joined,
    node_record,
)
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.requests import STOPPED_BY_HAND, RequestHandler
from guard.supervisor.start import StartedAttempt
from guard.supervisor.state import RunState, StopCause

_STOP_NOTICE_S = 3.0  # for a node that has yet to show that it has heard of a stop
_ECHO_S = 10.0  # for the node where a rank really failed to say so, once its launcher has ended
_JOIN_S = 30.0  # a run that is over sooner waits this long for a node that has not joined
_RELAYED = ("pause", "resume", "stop-after-checkpoint", "kill")  # a stop travels as a fault
_MAX_ORDERS = 8


class Nodes:
    """Pauses, stops and ends this node along with the others. Only the loop's thread calls it."""

    def __init__(
        self,
        started: StartedAttempt,
        node_info: NodeInfo,
        record: LiveRecord,
        state: RunState,
        requests: RequestHandler,
        post: Post,
    ) -> None:
        self._node_info, self._requests = node_info, requests
        self._record, self._state = record, state
        job = started.job
        own = Heartbeat(
            attempt=record.attempt,
            number=node_info.number,
            count=node_info.count,
            supervisor=this_supervisor(),
            checkpoint=str(job.checkpoint) if job.checkpoint else None,
            resumed_from=job.resumed_from,
            restarts=bool(job.settings.restart),
        )
        self._exchange = HeartbeatExchange(
            job.run or started.folder, own, lambda peers: post(PeersChanged(peers)), post
        )
        self.peers: dict[int, Peer] = {}  # those that have joined, by number
        self._others = [number for number in range(node_info.count) if number != node_info.number]
        self._obeyed: dict[int, int] = {}  # by node, the number of its last order
        self._stop_began_s: float | None = None
        self._echo_heard_s: float | None = None
        self._gave_up_waiting = False

    def apply(self, readings: Readings) -> None:
        """Act on the other nodes' heartbeats. Call it before the policies decide."""
        peers = self.peers
        self._stop_on_fault(peers)
        self._obey_orders(peers)
        self._state.other_nodes = self._summarize(peers)
        # Most ranks print nothing, and none can progress while another node is paused.
        own_s = 0.0 if self._state.pause.reason else readings.silent_s
        self._update_heartbeat(silent_s=round(own_s, 1))
        theirs_s = (peer.heartbeat.silent_s for peer in peers.values() if peer.is_active)
        readings.silent_s = min([readings.silent_s, *theirs_s])

    def publish(self) -> None:
        """Tell the other nodes this one's state. Call it after the decision has been applied."""
        manifest, own = self._record.manifest, self._exchange.own
        shutdown, cause = self._state.shutdown, self._state.stop_cause
        is_ours = cause and cause.reason.node is None
        self._update_heartbeat(
            state=manifest.state,
            reason=manifest.reason,
            phase=shutdown.phase if shutdown else "running",
            writing=bool(shutdown and shutdown.writing),
            fault=own.fault or (self._fault(*cause) if cause and is_ours else None),
        )
        self.update_record()

    def relay(self, action: Action) -> None:
        """Pass on what a user has asked of this node."""
        if action in _RELAYED:
            orders = self._exchange.own.orders
            number = max([0, *self._obeyed.values(), *(number for number, _ in orders)]) + 1
            self._update_heartbeat(orders=(*orders, (number, action))[-_MAX_ORDERS:])

    def report_end(self, result: AttemptResult, *, is_echo: bool) -> None:
        """Tell the other nodes how this one's tree ended."""
        state, reason, fault = result.state, result.reason, self._exchange.own.fault
        if reason and reason.node is not None:
            message = f"stopped along with node {reason.node}"
            state, reason = "interrupted", Reason("node", message, node=reason.node)
        elif reason:
            fault = fault or self._fault(state, reason)
            fault = replace(fault, exit_code=result.exit_code, is_echo=is_echo)
        code = result.child_exit_code
        self._update_heartbeat(
            state=state, reason=reason, exit_code=code, fault=fault, phase="ended"
        )
        self._record.observe(Readings())
        self.update_record()
        if not reason and not self.all_ended():
            self._record.console.info("this node has finished, and waits for the others.")

    def all_ended(self) -> bool:
        """Whether no node is left to wait for. Each node's own grace bounds its stop."""
        peers = self.peers
        if self._gave_up_waiting:
            return True
        if self._exchange.own.fault or faults_of(peers):
            return not any(peer.is_active for peer in peers.values())
        timeout_s = max(SILENT_S, self._record.manifest.limits.grace_s)
        all_over = all(peer.has_ended or peer.quiet_s > timeout_s for peer in peers.values())
        return all_over and (not self._absent(peers) or self._record.elapsed_s > _JOIN_S)

    def handle_after_end(self, message: Signalled | ControlRequest) -> None:
        """This node's tree has ended, but through it the others can still be paused or stopped."""
        cause = None
        if isinstance(message, ControlRequest):
            self.relay(message.action)
            cause = STOPPED_BY_HAND if message.action in ("stop", "kill") else None
            is_passed_on = bool(cause) or message.action in _RELAYED
            text = "passed on to the other nodes" if is_passed_on else "this node has ended"
            message.answer(Reply(text, is_passed_on))
        elif message.number in ENDING_SIGNALS:
            has_fault = self._exchange.own.fault or faults_of(self.peers)
            self._gave_up_waiting |= message.number == signal.SIGINT and bool(has_fault)
            cause = StopCause(
                "interrupted", Reason("signal", f"guard received {message.number.name}")
            )
        if cause and not self._exchange.own.fault:
            self._update_heartbeat(fault=self._fault(*cause))

    def conclude(self, result: AttemptResult) -> AttemptResult:
        """How the run as a whole ended, on which all nodes agree."""
        self._exchange.close()
        self.update_record()
        peers, now = self.peers, clock.stamp()
        fault = final_fault(self._exchange.own.fault, peers)
        if fault is None and (absent := self._absent(peers)):
            fault = never_joined(absent[0], now)
        result = result._replace(ended_at=now, duration_s=self._record.elapsed_s)
        if fault is None:
            return result
        failed_elsewhere = (
            fault.reason.node != self._node_info.number and fault.state != "interrupted"
        )
        code = (fault.exit_code or 1) if failed_elsewhere else None
        return result._replace(state=fault.state, reason=fault.reason, other_nodes_code=code)

    def _update_heartbeat(self, **fields: object) -> None:
        self._exchange.publish(replace(self._exchange.own, **fields))

    def _fault(self, state: State, reason: Reason) -> Fault:
        reason = on_node(reason, self._node_info.number, self._exchange.own.supervisor.host)
        return Fault(state=state, reason=reason, at=clock.stamp())

    def _absent(self, peers: dict[int, Peer]) -> list[int]:
        enough = len(peers) + 1 >= self._node_info.min_count
        return [] if enough else [number for number in self._others if number not in peers]

    def _stop_on_fault(self, peers: dict[int, Peer]) -> None:
        fault = first_fault(faults_of(peers))
        if fault is None:
            return
        if fault.is_echo:
            self._echo_heard_s = self._echo_heard_s or time.monotonic()
            if time.monotonic() - self._echo_heard_s < _ECHO_S:
                return
        self._state.begin_stop(StopCause(fault.state, fault.reason))

    def _obey_orders(self, peers: dict[int, Peer]) -> None:
        orders = [(*order, node) for node, peer in peers.items() for order in peer.heartbeat.orders]
        for number, action, node in sorted(orders):
            if number > self._obeyed.get(node, 0) and action in _RELAYED:
                self._obeyed[node] = number
                self._requests.on_request(ControlRequest(cast(Action, action), lambda _: None))

    def _summarize(self, peers: dict[int, Peer]) -> OtherNodes:
        if self._state.ending:
            self._stop_began_s = self._stop_began_s or time.monotonic()
        stopping_s = time.monotonic() - self._stop_began_s if self._stop_began_s else 0.0
        heartbeats = [peer.heartbeat for peer in peers.values() if peer.is_active]
        phases = {heartbeat.phase for heartbeat in heartbeats}
        may_yet_hear = stopping_s < max(_STOP_NOTICE_S, 3 * self._exchange.poll_s)
        return OtherNodes(
            unready="stopping" in phases or ("running" in phases and may_yet_hear),
            saving="saving" in phases,
            training=bool(phases - {"trained"}),
            writing=any(heartbeat.writing for heartbeat in heartbeats),
        )

    def update_record(self) -> None:
        """Bring the manifest's list of nodes up to date."""
        everyone = self.peers | {self._node_info.number: Peer(self._exchange.own, time.monotonic())}
        nodes = [node_record(n, everyone.get(n)) for n in range(self._node_info.count)]
        before = self._record.manifest.nodes
        if nodes != before:
            self._record.update(nodes=nodes)
            for number in self._others:
                self._report_change(before[number], nodes[number])

    def _report_change(self, before: Node, node: Node) -> None:
        record, name = self._record, f"node {node.number} ({node.host})"
        if before.state is None and node.state:
            record.event("joined", f"{name} joined")
        if node.stale and not before.stale:
            message = f"{name} has been silent for {SILENT_S:.0f} s. The run carries on;"
            record.warn(f"stale:{node.number}", f"{message} if it hangs, end it with guard stop.")
        elif before.stale and not node.stale:
            record.event("heard", f"{name} is heard from again")
        reason = node.reason
        if node.state == "paused" != before.state and reason and reason.kind != "user":
            record.event("paused", f"{name}: {reason.message}", reason.kind)
            record.console.warn(f"waiting for {name}, which is paused: {reason.message}.")
