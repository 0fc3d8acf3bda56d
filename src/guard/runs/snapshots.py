"""A run's snapshots on disk: snapshots/NUMBER/, with a part for each trainer."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from guard.core import jsonio
from guard.runs.records import Checkpoint, Manifest, Reason
from guard.runs.run import RunFolder

CTRL_C = Reason("user", "Ctrl-C was pressed")
# Of a run whose snapshot a stop would have saved.
CTRL_C_UNSAVED = Reason(CTRL_C.kind, CTRL_C.message, "Ctrl-C saves no snapshot; guard stop does.")


class Part(Struct):
    """What one trainer says of the files that it saved."""

    parts: int  # how many the snapshot has
    step: int
    entry: str  # the path in the part's folder that a person would load
    framework: str | None = None  # None for a plain loop
    inexact_because: list[str] = []


def snapshot_numbers(run: RunFolder) -> list[int]:
    """The numbers of the folders that are there, whole or not, newest first."""
    with suppress(OSError):
        return sorted(map(int, filter(str.isdecimal, os.listdir(run.snapshots_dir))), reverse=True)
    return []


def snapshot_folder(run: RunFolder, number: int) -> Path:
    return run.snapshots_dir / str(number)


def whole_parts(folder: Path) -> dict[str, Part]:
    """A snapshot's parts, by the names of their folders. Empty unless all are there."""
    try:
        files = sorted(folder.glob("*.json"))
        parts = {file.stem: jsonio.decode(file.read_bytes(), Part) for file in files}
    except (OSError, ValueError):
        return {}
    return parts if all(part.parts == len(parts) for part in parts.values()) else {}


def current_snapshot(manifest: Manifest) -> Checkpoint | None:
    """The run's snapshot, unless a later attempt has left it behind by starting elsewhere."""
    if (snapshot := manifest.snapshot) is None:
        return None
    later = (a for a in manifest.attempts if a.number > snapshot.attempt and not a.was_refused)
    return snapshot if all(attempt.from_snapshot for attempt in later) else None


def is_ahead_of(checkpoint: Checkpoint, snapshot: Checkpoint) -> bool:
    """Whether it is further on. A set-up that runs again may save too, which is only later."""
    is_behind = checkpoint.step is not None and checkpoint.step <= (snapshot.step or 0)
    return checkpoint.written_at > snapshot.written_at and not is_behind


def agent_saves_at_stop(manifest: Manifest) -> bool:
    """Whether the agent saw the last attempt train, and would save it if a stop asked."""
    has_trained = manifest.attempts[-1].last_step is not None
    return has_trained and not (manifest.unresumable_because or manifest.handles_stop)


def why_no_snapshot(manifest: Manifest) -> str:
    if manifest.state == "completed":
        return f"{manifest.run_id} has no snapshot: a run keeps one only until it completes"
    because = f", because {manifest.unresumable_because}" if manifest.unresumable_because else ""
    return f"{manifest.run_id} has no snapshot{because}"
