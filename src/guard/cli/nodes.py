"""A run's nodes, as `status` and `show` print them."""

from typing import Any

from guard.cli import wording
from guard.cli.layout import Cell, heading, indented, section, table
from guard.core import jsonio
from guard.runs.records import LIVE_STATES, highest
from guard.workflows.nodes import NodeLook


def as_json(nodes: list[NodeLook]) -> dict[str, Any]:
    """What a record gains when the run has several nodes."""
    listed = [jsonio.to_plain(n.node) | {"status": jsonio.to_plain(n.status)} for n in nodes]
    return {"nodes": listed} if nodes else {}


def as_section(nodes: list[NodeLook]) -> list[str]:
    rows = [heading("NODE", "HOST", "STATE", "RAM", "GPU", "WHY"), *map(_row, nodes)]
    filled = [column for column in zip(*rows, strict=True) if any(c.text for c in column[1:])]
    return section("Nodes", indented(table(list(zip(*filled, strict=True)))) if nodes else [])


def as_phrases(nodes: list[NodeLook]) -> list[str]:
    return [f"node {seen.node.number} {_state(seen)}" for seen in nodes]


def _state(seen: NodeLook) -> str:
    return "stale" if seen.node.stale else seen.node.state or "not joined"


def _row(seen: NodeLook) -> list[Cell]:
    node, status = seen.node, seen.status
    ram = heat = None
    why = node.reason.message if node.reason else ""
    if status and node.stale:
        why = f"last said {status.state}, {wording.ago(status.time)}"
    elif status and node.state in LIVE_STATES:
        ram = wording.size("{}", status.ram_bytes)
        heat = wording.amount("{} °C", highest(*(gpu.temperature_c for gpu in status.gpus)))
    return [
        Cell(str(node.number)),
        Cell(node.host or ""),
        wording.state_cell(_state(seen)),
        Cell(ram or ""),
        Cell(heat or ""),
        Cell(why),
    ]
