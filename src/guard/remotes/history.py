"""Comparing two copies of a run, to tell whether one may replace the other.

An attempt has one writer, so two copies of it differ only in how far they go. Copies diverge when
each has an attempt, or checkpoints of one, that the other lacks.
"""

from collections.abc import Iterable
from typing import Literal

from guard.core.errors import GuardError
from guard.remotes.format import AttemptProgress
from guard.runs.records import LIVE_STATES, Attempt, Checkpoint, Manifest
from guard.runs.run import RunFolder

Relation = Literal["same", "ahead", "behind", "diverged"]


class DivergedError(GuardError):
    """The copy that would be replaced has work that the other lacks."""


def history_of(
    run: RunFolder, manifest: Manifest, checkpoints: Iterable[Checkpoint]
) -> list[AttemptProgress]:
    """How far each attempt got in this copy of the run."""
    last = {c.attempt: c.number for c in checkpoints}
    status = run.read_status()
    # An attempt is closed before the rest of its record is, and the last push must still differ.
    is_recording = manifest.state in LIVE_STATES - {"queued"}
    unfinished = manifest.attempts[-1] if is_recording and manifest.attempts else None
    return [
        AttemptProgress(
            attempt.started_at,
            last.get(attempt.number, 0),
            0 if attempt is unfinished else _stage(attempt),
            attempt.ended_at or max(attempt.started_at, status.time if status else ""),
        )
        for attempt in manifest.attempts
    ]


def compare(ours: list[AttemptProgress], theirs: list[AttemptProgress]) -> Relation:
    """How our copy relates to theirs. If each covers the other, the last attempt decides."""
    match covers(ours, theirs), covers(theirs, ours):
        case True, False:
            return "ahead"
        case False, True:
            return "behind"
        case False, False:
            return "diverged"
    mine, other = ([(a.stage, a.seen_at) for a in side[-1:]] for side in (ours, theirs))
    return "same" if mine == other else "ahead" if mine > other else "behind"


def covers(ours: list[AttemptProgress], theirs: list[AttemptProgress]) -> bool:
    """Whether our copy has every attempt and checkpoint that theirs has."""
    return len(ours) >= len(theirs) and all(
        mine.started_at == other.started_at and mine.last_checkpoint >= other.last_checkpoint
        for mine, other in zip(ours, theirs, strict=False)
    )


def are_different_runs(ours: list[AttemptProgress], theirs: list[AttemptProgress]) -> bool:
    """Whether these are two runs that were given the same --run-id, and not copies of one."""
    return bool(ours and theirs) and ours[0].started_at != theirs[0].started_at


def _stage(attempt: Attempt) -> Literal[0, 1, 2]:
    if attempt.state in LIVE_STATES:
        return 0
    return 1 if attempt.state == "lost" else 2
