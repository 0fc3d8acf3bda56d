"""Other runs that save where a run does, as tomorrow's run of the same script will."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from guard.checkpoints.window import to_ns
from guard.core import jsonio
from guard.core.errors import GuardError
from guard.core.text import plural
from guard.runs import ledger, notes
from guard.runs.folder import RunFolder
from guard.runs.lookup import all_runs
from guard.runs.records import LIVE_STATES, Checkpoint
from guard.store import ChangedError, Store
from guard.supervisor.recovery import current_manifest
from guard.workflows.moving import files_of
from guard.workflows.selection import OnProgress

_SLACK_NS = 10**7  # a record's times are rounded


def saved_outside(run: RunFolder) -> list[Checkpoint]:
    """As first recorded, even if they have since been moved into its folder."""
    lines = jsonio.read_lines(run.checkpoints_file, Checkpoint)
    return [line for line in lines if os.path.isabs(line.path)]


def neighbours(run: RunFolder) -> Iterator[tuple[RunFolder, list[Checkpoint]]]:
    """Each other run with checkpoints on disk whose paths are this one's, but for numbers."""
    series = set(map(_series, saved_outside(run)))
    for other in all_runs(run.runs_dir) if series else ():
        with suppress(GuardError, OSError):  # damaged, or another user's
            theirs = ledger.read_checkpoints(other) if other.id != run.id else []
            found = [c for c in theirs if _series(c) in series and _is_there(other, c)]
            if found and not _is_guest(other):
                yield other, found


def keep_later_ones(run: RunFolder, store: Store, on_progress: OnProgress) -> Iterator[str]:
    """Store what ended runs have saved in this one's way since it ran, and yield what was done."""
    began_ns = to_ns(run.read_manifest().attempts[-1].started_at)
    for other, theirs in neighbours(run):
        later = [c for c in theirs if to_ns(c.written_at) > began_ns]
        if not later or current_manifest(other).state in LIVE_STATES:
            continue
        for checkpoint in later:
            try:
                with suppress(ChangedError):
                    store.store_checkpoint(other, checkpoint, "kept", on_progress=on_progress)
            except (GuardError, OSError) as error:
                raise GuardError(
                    f"{other.id} has since saved in the same place, and its checkpoints cannot be "
                    f"stored: {error}\nMove them out of the way, and try again."
                ) from None
        count = plural(len(later), "checkpoint")
        yield f"{other.id} has since saved in the same place, so the store now keeps its {count}."


def _series(checkpoint: Checkpoint) -> tuple[str, str]:
    folder, name = os.path.split(checkpoint.path)
    return folder, re.sub(r"\d+", "0", name)


def _is_there(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """By its date: a hundred runs may each have left out/ckpt.pt, and hashing tells no more."""
    if not (checkpoint.present and checkpoint.sha256) or checkpoint.state == "torn":
        return False
    try:
        modified_ns = max(path.stat().st_mtime_ns for path in files_of(run, checkpoint))
    except OSError:
        return False
    return abs(modified_ns - to_ns(checkpoint.written_at)) <= _SLACK_NS


def _is_guest(run: RunFolder) -> bool:
    """Its checkpoints are about to be moved out, when its parent's are put back."""
    parent = run.read_manifest().parent
    return parent is not None and os.path.exists(run.runs_dir / parent.run_id / notes.PUT_BACK)
