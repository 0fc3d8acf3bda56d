"""The checkpoint that a pick means on this machine, given what is on disk and in the store.

The order of preference is `guard.runs.pick.rank`'s. This adds whether the bytes can be had, and
the message when they cannot.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from guard.core.errors import GuardError
from guard.metrics.best import Best, find_best
from guard.runs.checkpoints import (
    describe,
    differing_files,
    is_on_disk,
    is_untouched,
    named_path,
    recorded_checkpoints,
)
from guard.runs.command_line import line_for
from guard.runs.good import is_healthy, is_own, may_be_whole
from guard.runs.pick import (
    Pick,
    find_run_and_pick,
    list_numbers,
    numbered,
    pick_for,
    quoted_reference,
    rank,
    why_no_number,
)
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.runs.snapshots import why_no_snapshot
from guard.store.repository import Repository
from guard.supervisor.recovery import read_with_all_saves

Say = Callable[[str], None]


class UnavailableError(GuardError):
    """A checkpoint's recorded bytes are neither where the run left them nor in the store."""

    def __init__(self, run: RunFolder, checkpoint: Checkpoint) -> None:
        is_there = os.path.exists(run.resolve(named_path(checkpoint)))
        gone = "was deleted by guard prune" if checkpoint.pruned else "is gone"
        fate = "has changed since it was recorded" if is_there else gone
        super().__init__(f"{describe(run, checkpoint)} {fate}, and the store has no copy")


def select(
    runs_dir: Path, reference: str | None, say: Say | None = None
) -> tuple[RunFolder, Checkpoint]:
    """The run and the checkpoint that RUN or RUN@PICK means. Raises GuardError."""
    run, pick = find_run_and_pick(runs_dir, reference)
    return run, choose_checkpoint(run, pick, say)


def choose_checkpoint(run: RunFolder, pick: Pick | None, say: Say | None = None) -> Checkpoint:
    """The first of `candidates` that has not changed, or else the first. Raises GuardError.

    A run whose guard died is recovered first, and a file whose date or size is new is hashed.
    """
    read_with_all_saves(run)
    found = candidates(run, pick, say)
    unchanged = (
        c for c in found if is_stored(run, c) or is_untouched(run, c) or not differing_files(run, c)
    )
    return next(unchanged, found[0])


def candidates(run: RunFolder, pick: Pick | None, say: Say | None = None) -> list[Checkpoint]:
    """The checkpoints to try for `pick`, in order. Raises GuardError, saying why, if there is none.

    It reads no checkpoint, so one of these may yet turn out to have changed. `say` is told why
    a best one is best, or a suspect is doubted.
    """
    manifest = run.read_manifest()
    if pick == "snapshot":
        if manifest.snapshot is None:
            raise GuardError(why_no_snapshot(manifest))
        if not is_usable(run, manifest.snapshot):
            raise UnavailableError(run, manifest.snapshot)
        return [manifest.snapshot]
    recorded = recorded_checkpoints(run, manifest)
    ranked = partial(rank, recorded, manifest.attempts, available=partial(is_usable, run))
    if isinstance(pick, int):
        if not (found := ranked(pick)):
            raise GuardError(_why_no_number(run, pick, recorded))
        if say and found[0].suspect:
            say(f"{_doubt(run, found[0])}.")
        return found[:1]  # the others of that step are other things, such as its weights alone
    if not (found := ranked("last")):
        other = f"\nIt has a snapshot: {quoted_reference(run, 'snapshot')}"
        raise GuardError(_why_none(run, recorded) + (other if manifest.snapshot else ""))
    if pick == "best":
        return _copies_of(run, find_best(run, recorded, manifest.attempts), say)
    return found


def _copies_of(run: RunFolder, best: Best, say: Say | None) -> list[Checkpoint]:
    """Raises GuardError if there is none: the second best is no answer."""
    found = [c for c in best.copies if is_usable(run, c)]
    if not found:
        fate = _why_unusable(run, best.checkpoint)
        raise GuardError(f"the best of {run.id} cannot be had ({best.why}): {fate}")
    if say:
        say(f"the best is {describe(run, found[0])}: {best.why}.")
    return found


def is_usable(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """Whether none of its files was found to be torn, and it is at its path or in the store."""
    return may_be_whole(checkpoint) and (is_on_disk(run, checkpoint) or is_stored(run, checkpoint))


def is_stored(run: RunFolder, checkpoint: Checkpoint) -> bool:
    return Repository(run.runs_dir).has_checkpoint(checkpoint)


def is_pruned(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """Whether `guard prune` deleted it, and nothing has brought it back."""
    return checkpoint.pruned and not (checkpoint.present or is_stored(run, checkpoint))


def _doubt(run: RunFolder, suspect: Checkpoint) -> str:
    return f"{describe(run, suspect)} may be incomplete, since {suspect.problem}"


def _why_unusable(run: RunFolder, checkpoint: Checkpoint) -> str:
    if checkpoint.suspect or checkpoint.state not in ("torn", "missed"):
        return str(UnavailableError(run, checkpoint))
    problem = f": {checkpoint.problem}" if checkpoint.problem else ""
    return f"{describe(run, checkpoint)} was {checkpoint.state}{problem}"


def _why_no_number(run: RunFolder, number: int, recorded: list[Checkpoint]) -> str:
    if wanted := numbered(recorded, number):
        why = _why_unusable(run, wanted[-1])
    else:
        why = f"{run.id} has {why_no_number(recorded, number)}"
    if listed := list_numbers([c for c in recorded if is_usable(run, c)]):
        return f"{why}. {listed[0].capitalize()} that can be had: {listed[1]}"
    return why


def _why_none(run: RunFolder, recorded: list[Checkpoint]) -> str:
    if usable := [c for c in recorded if is_usable(run, c)]:
        last = max(usable, key=lambda c: (is_healthy(c), c.number))
        if last.suspect and is_healthy(last):
            why, ask = _doubt(run, last), "to have it even so"
        elif is_own(last):
            why, ask = f"the weights of {describe(run, last)} are NaN", "to have it even so"
        else:
            why = f"another run or program may have written {describe(run, last)}"
            ask = "if it is this run's"
        number = pick_for(last, recorded)
        return (
            why
            if number is None
            else f"{why}; {ask}, ask for it as {quoted_reference(run, number)}"
        )
    if any(is_pruned(run, checkpoint) for checkpoint in recorded):
        return f"no good checkpoint of {run.id} is left: guard prune deleted them"
    if recorded:
        show = line_for("show", run)
        return f"no good checkpoint of {run.id} is left, on disk or in the store; see {show}"
    return f"{run.id} has no checkpoint"
