"""--after: whether the runs that a job waits for have completed."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from guard.runs.folder import RecordError, RunFolder
from guard.runs.liveness import liveness
from guard.runs.records import LIVE_STATES, Attempt, State
from guard.service.queue import Entry


class Obstacle(NamedTuple):
    message: str
    held: bool  # it will not go away by itself


class _Outline(Struct):
    state: State
    attempts: list[Attempt] = []


class Dependencies:
    """One look at them: each run is read at most once."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._known: dict[str, Obstacle | None] = {
            f"{entry.runs_dir}/{entry.run_id}": _waiting_for(entry.run_id) for entry in entries
        }

    def obstacle(self, folders: Iterable[str]) -> Obstacle | None:
        for folder in folders:
            if folder not in self._known:
                self._known[folder] = _outside_the_queue(RunFolder(Path(folder)))
        found = filter(None, (self._known[folder] for folder in folders))
        return max(found, key=lambda obstacle: obstacle.held, default=None)


def _waiting_for(run_id: str) -> Obstacle:
    return Obstacle(f"waits for {run_id} to complete", held=False)


def _outside_the_queue(run: RunFolder) -> Obstacle | None:
    try:
        outline = run.read_manifest_as(_Outline)
    except RecordError:
        what = "cannot be read" if os.path.exists(run.path) else "is gone"
        return Obstacle(f"comes after {run.id}, which {what}", held=True)
    if outline.state == "completed":
        return None
    how = "failed" if outline.state == "failed" else f"was {outline.state}"
    if outline.state in LIVE_STATES:
        supervisor = outline.attempts[-1].supervisor if outline.attempts else None
        if supervisor and liveness(run, supervisor) != "dead":
            return _waiting_for(run.id)
        how = "was lost" if supervisor else "is not in this machine's queue"
    return Obstacle(f"comes after {run.id}, which {how}", held=True)
