"""A run's nodes, for whoever looks at them or controls them from outside."""

from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.runs.folder import RecordError, RunFolder
from guard.runs.nodes import node_folder, other_nodes
from guard.runs.records import LIVE_STATES, Node, Status
from guard.workflows.looking import Look, look


class NodeLook(Struct):
    node: Node
    status: Status | None = None  # in the run's last attempt
    warnings: list[str] = []  # those that are not the run's own


def look_at_nodes(seen: Look) -> list[NodeLook]:
    """Nothing, for a run on one node."""
    return [_look_at(seen, node) for node in seen.manifest.nodes]


def log_folder(run: RunFolder, number: int) -> RunFolder:
    known = [0, *other_nodes(run)]
    if number not in known:
        raise GuardError(f"{run.id} has no node {number}, only {', '.join(map(str, known))}")
    return node_folder(run, number)


def _look_at(seen: Look, node: Node) -> NodeLook:
    """Node 0's word for it, brought up to date from the node's own records."""
    with suppress(RecordError):
        own = look(node_folder(seen.run, node.number)) if node.number else seen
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
            return NodeLook(node, own.status, warnings)
    return NodeLook(node)
