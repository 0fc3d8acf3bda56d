"""Whether one copy of a run has all the work of another.

An attempt has one writer, so two copies of it differ only in how far they go. Copies diverge when
each has an attempt, or checkpoints of one, that the other lacks.
"""

from collections.abc import Iterable
from typing import Literal

from guard.remotes.layout import Reach
from guard.runs.folder import RunFolder
from guard.runs.ledger import read_checkpoints
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest

Standing = Literal["same", "ahead", "behind", "diverged"]


def recorded(run: RunFolder, manifest: Manifest) -> list[Checkpoint]:
    """Oldest first. The manifest has what a full disk kept out of the ledger."""
    by_number = {c.number: c for c in (*manifest.checkpoints, *read_checkpoints(run))}
    return [by_number[number] for number in sorted(by_number)]


def history_of(
    run: RunFolder, manifest: Manifest, checkpoints: Iterable[Checkpoint]
) -> list[Reach]:
    last = {c.attempt: c.number for c in checkpoints}
    status = run.read_status()
    return [
        Reach(
            attempt.started_at,
            last.get(attempt.number, 0),
            0 if attempt.state in LIVE_STATES else 1 if attempt.state == "lost" else 2,
            attempt.ended_at or max(attempt.started_at, status.time if status else ""),
        )
        for attempt in manifest.attempts
    ]


def standing(ours: list[Reach], theirs: list[Reach]) -> Standing:
    match covers(ours, theirs), covers(theirs, ours):
        case True, False:
            return "ahead"
        case False, True:
            return "behind"
        case False, False:
            return "diverged"
    mine, other = ([(r.stage, r.seen_at) for r in side[-1:]] for side in (ours, theirs))
    return "same" if mine == other else "ahead" if mine > other else "behind"


def covers(ours: list[Reach], theirs: list[Reach]) -> bool:
    return len(ours) >= len(theirs) and all(
        mine.started_at == other.started_at and mine.last_checkpoint >= other.last_checkpoint
        for mine, other in zip(ours, theirs, strict=False)
    )


def are_strangers(ours: list[Reach], theirs: list[Reach]) -> bool:
    """Two runs that were given the same --run-id, and not copies of one."""
    return bool(ours and theirs) and ours[0].started_at != theirs[0].started_at
