"""`guard submit --after`: checking whether the runs that a job depends on have completed."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from guard.daemon.queue import QueueEntry
from guard.runs.records import LIVE_STATES, Attempt, State
from guard.runs.run import RecordError, RunFolder, liveness


class Obstacle(NamedTuple):
    """Why a job cannot start yet."""

    message: str
    held: bool  # it will not clear until the user acts


class _ManifestState(Struct):
    state: State
    attempts: list[Attempt] = []


class Dependencies:
    """The state of other runs at one moment. Each manifest is read at most once."""

    def __init__(self, entries: Iterable[QueueEntry]) -> None:
        self._known: dict[str, Obstacle | None] = {
            f"{entry.runs_dir}/{entry.run_id}": _waiting_for(entry.run_id) for entry in entries
        }

    def obstacle(self, folders: Iterable[str]) -> Obstacle | None:
        """What blocks a job that comes after these runs, preferring a cause that holds it."""
        for folder in folders:
            if folder not in self._known:
                self._known[folder] = _check_unqueued(RunFolder(Path(folder)))
        found = filter(None, (self._known[folder] for folder in folders))
        return max(found, key=lambda obstacle: obstacle.held, default=None)


def _waiting_for(run_id: str) -> Obstacle:
    return Obstacle(f"waits for {run_id} to complete", held=False)


def _check_unqueued(run: RunFolder) -> Obstacle | None:
    """Whether a run that is not in the queue blocks the jobs that come after it."""
    try:
        manifest = run.read_manifest_as(_ManifestState)
    except RecordError:
        what = "cannot be read" if os.path.exists(run.path) else "is gone"
        return Obstacle(f"comes after {run.id}, which {what}", held=True)
    if manifest.state == "completed":
        return None
    how = "failed" if manifest.state == "failed" else f"was {manifest.state}"
    if manifest.state in LIVE_STATES:
        supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
        if supervisor and liveness(run, supervisor) != "dead":
            return _waiting_for(run.id)
        how = "was lost" if supervisor else "is not in this machine's queue"
    return Obstacle(f"comes after {run.id}, which {how}", held=True)
