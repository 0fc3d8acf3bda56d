"""Changing a saved state before it is restored: for time that has passed, and for new arguments."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from . import functions
from .baseline import as_setting
from .describe import node
from .graph import Graph
from .restore import Restoration

_MONTH_S = 31 * 86400
_NAMESPACES = ("variables", "class")  # kinds of node


def move_clocks(
    graph: Graph, clock_names: list[str], began_s: float, wall_s: float, monotonic_s: float
) -> None:
    """Move each reading of a clock on by the time since the snapshot, so that none has elapsed.

    The run began at `began_s`, and the snapshot was taken at the other two. The monotonic clock
    gives ordinary numbers, so only those count that have one of `clock_names`.
    """
    wall_shift_s, monotonic_shift_s = time.time() - wall_s, time.monotonic() - monotonic_s
    names = {v[0]: k for one in graph.nodes for k, v in one.parts.items() if type(v) is tuple}
    for number, one in enumerate(graph.nodes):
        for key, value in one.fields().items() if len(one.keys) < 100 else ():
            if type(value) is not float or value.is_integer():
                continue
            name = str(key or names.get(number)).rpartition(":")[2]
            if began_s <= value <= wall_s + _MONTH_S:
                one.set_field(key, value + wall_shift_s)
            elif 0 <= monotonic_s - value <= wall_s - began_s and name in clock_names:
                one.set_field(key, value + monotonic_shift_s)


def take_new_settings(
    saved: Graph,
    live: Graph,
    pairs: dict[int, int],
    settings: Iterable[tuple[int, Any]],
    restoration: Restoration,
) -> None:
    """Of the fields that training never changed, take those that the set-up now makes otherwise."""
    for number, key in settings:
        if number not in pairs:
            continue
        fields, now = saved.nodes[number].fields(), live.nodes[pairs[number]].fields()
        text = as_setting(live, now[key]) if key in now else None
        is_unset = text == "None" and str(key).startswith("_")  # as what is made on first use is
        if text is None or is_unset or key == "num_workers":  # those under way keep their number
            continue
        new = now[key]
        if key == "initial_lr" and fields[key] and (number, "lr") not in settings:
            saved.nodes[number].set_field("lr", fields["lr"] * new / fields[key])
        if type(new) is tuple:
            restoration.keep_live(len(saved.nodes), live.objects[new[0]])
            saved.nodes.append(node("kept"))
            new = (len(saved.nodes) - 1,)
        saved.nodes[number].set_field(key, new)


def take_new_definitions(saved: Graph, live: Graph, pairs: dict[int, int]) -> None:
    """Leave out each function and method that an edit has removed, or has decorated otherwise."""
    for number, other in pairs.items():
        holder = saved.nodes[number]
        for label, value in list(holder.parts.items()) if holder.kind in _NAMESPACES else ():
            if type(value) is not tuple or value[0] in pairs:
                continue
            one = saved.nodes[value[0]]
            is_def = one.kind == "function" and one.parts["__name__"] == label.rpartition(":")[2]
            if is_def and (label in live.nodes[other].parts or not functions.is_defined(one.facts)):
                del holder.parts[label]


def rest_of_range(counted: Any, current: Any) -> Any:
    """Given a loop's `range` or progress bar as it is now, what follows `current`."""
    numbers = getattr(counted, "iterable", counted)
    if type(numbers) is not range or type(current) is not int:
        return None
    done = max(0, (current - numbers.start) // numbers.step + 1)
    if numbers is counted:
        return iter(numbers[done:])
    counted.iterable, counted.n = numbers[done:], done
    return iter(counted)
