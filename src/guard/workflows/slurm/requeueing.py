"""Whether a batch job is worth another round, and asking Slurm for it."""

import time

from guard.core.errors import GuardError
from guard.runs.records import LIVE_STATES, Manifest
from guard.workflows.restarting import MOST_IDLE_ATTEMPTS, idle_attempts
from guard.workflows.slurm import controller
from guard.workflows.slurm.controller import Standing
from guard.workflows.slurm.lookout import TIME_LIMIT, cause_of_stop
from guard.workflows.slurm.roster import Book, Line, Roster

_TO_REQUEUE_S = 10.0
_POLL_S = 0.2


def requeue(job_id: str, job: Standing, roster: Roster, grace_s: float) -> None:
    """Raises GuardError or OSError, which says why not."""
    if not job.may_requeue:
        raise GuardError("it was submitted without --requeue")
    _await_others(roster, min(job.left_s - _TO_REQUEUE_S, grace_s))
    with roster.opened() as book:
        if book.requeued_round == roster.round:
            return  # by another of its guards
        job = controller.standing(job_id)
        cause = cause_of_stop(job, grace_s)
        if cause is None:
            raise GuardError("Slurm has ended it meanwhile, or given it more time")
        _refuse_if_futile(roster, book, job.limit_s if cause == TIME_LIMIT else None)
        book.requeued_round = roster.round
    controller.requeue(job)


def was_cut_short(manifest: Manifest) -> bool:
    """As by Slurm, and not by a person, a limit or the script itself."""
    by_signal = manifest.reason is not None and manifest.reason.kind == "signal"
    return by_signal or manifest.state in ("lost", *LIVE_STATES)


def _await_others(roster: Roster, patience_s: float) -> None:
    """A requeue ends every process of the job, and another run may still be saving."""
    deadline_s = time.monotonic() + patience_s
    with roster.opened() as book:
        lines = [line for line in book.lines if line.round == roster.round]
    while time.monotonic() < deadline_s:
        if not any(m and m.state in LIVE_STATES for m in map(roster.manifest, lines)):
            return
        time.sleep(_POLL_S)


def _refuse_if_futile(roster: Roster, book: Book, limit_s: float | None) -> None:
    runs = [(line, m) for line in book.lines if (m := roster.manifest(line))]
    began_afresh = any(line.first_round == roster.round for line in book.lines)
    for line, manifest in runs:
        if began_afresh and line.round < roster.round and was_cut_short(manifest):
            raise GuardError(
                f"its script did not come back to {line.run_id}, so it would start afresh each "
                "time. If a command differs from one time to the next, give it a --run-id"
            )
    current = [(line, manifest) for line, manifest in runs if line.round == roster.round]
    if any(_progressed(line, manifest) for line, manifest in current):
        book.idle_rounds = 0
        return
    for _, manifest in current:
        had_its_time = limit_s and (manifest.attempts[-1].duration_s or 0) > limit_s / 2
        if had_its_time and was_cut_short(manifest):
            raise GuardError("the run saved nothing further on within the time limit")
    book.idle_rounds += 1
    if book.idle_rounds >= MOST_IDLE_ATTEMPTS:
        raise GuardError(f"it made no progress {MOST_IDLE_ATTEMPTS} times in a row")


def _progressed(line: Line, manifest: Manifest) -> bool:
    attempts = len(manifest.attempts) - line.first_attempt + 1
    idle = 0 if manifest.state == "completed" else idle_attempts(manifest, line.first_attempt)
    return idle < attempts
