"""Runs in the order of their family tree."""

from collections import defaultdict
from typing import NamedTuple

from guard.runs.records import Parent
from guard.workflows.looking import Summary, Unreadable


class Place(NamedTuple):
    run: Summary | Unreadable
    parent: Parent | None
    depth: int
    last: bool  # among its parent's children


def lineage(runs: list[Summary | Unreadable]) -> list[Place]:
    """Each run, followed by its descendants. One whose parent is gone stands on its own."""
    parents = {run.run_id: run.parent if isinstance(run, Summary) else None for run in runs}
    children = defaultdict(list)
    roots = []
    for run in runs:
        if (parent := parents[run.run_id]) and parent.run_id in parents:
            children[parent.run_id].append(run)
        else:
            roots.append(run)
    places: dict[str, Place] = {}
    for root in (*roots, *runs):  # renaming folders can make runs their own ancestors
        waiting = [(root, 0, True)]
        while waiting:
            run, depth, last = waiting.pop()
            if run.run_id not in places:
                places[run.run_id] = Place(run, parents[run.run_id], depth, last)
                newest_first = enumerate(reversed(children[run.run_id]))
                waiting += [(child, depth + 1, index == 0) for index, child in newest_first]
    return list(places.values())
