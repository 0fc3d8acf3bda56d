"""The checkpoint that a pick means on this machine, given what is on disk and in the store.

The order of preference is `guard.runs.pick.rank`'s. This adds whether the bytes can be had, and
the message when they cannot.
"""

import os
from functools import partial
from pathlib import Path

from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.metrics.history import checkpoint_losses
from guard.runs.checkpoints import (
    differing_files,
    file_hashes,
    is_untouched,
    named_path,
    recorded_checkpoints,
)
from guard.runs.good import is_whole
from guard.runs.pick import Pick, find_run_and_pick, rank
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.store.repository import Repository
from guard.supervisor.recovery import read_or_recover

_MAX_STEPS_NAMED = 10


class UnavailableError(GuardError):
    """A checkpoint's recorded bytes are neither where the run left them nor in the store."""

    def __init__(self, run: RunFolder, checkpoint: Checkpoint) -> None:
        is_there = os.path.exists(run.resolve(named_path(checkpoint)))
        fate = "has changed since it was recorded" if is_there else "is gone"
        super().__init__(f"{describe(run, checkpoint)} {fate}, and the store has no copy")


def select(runs_dir: Path, reference: str | None) -> tuple[RunFolder, Checkpoint]:
    """The run and the checkpoint that RUN or RUN@PICK means. Raises GuardError."""
    run, pick = find_run_and_pick(runs_dir, reference)
    return run, choose_checkpoint(run, pick)


def choose_checkpoint(run: RunFolder, pick: Pick | None) -> Checkpoint:
    """The first of `candidates` that has not changed, or else the first. Raises GuardError.

    A run whose guard died is recovered first, and a file whose date or size is new is hashed.
    """
    read_or_recover(run)
    found = candidates(run, pick)
    unchanged = (
        c for c in found if is_stored(run, c) or is_untouched(run, c) or not differing_files(run, c)
    )
    return next(unchanged, found[0])


def candidates(run: RunFolder, pick: Pick | None) -> list[Checkpoint]:
    """The checkpoints to try for `pick`, in order. Raises GuardError, saying why, if there is none.

    It reads no checkpoint, so one of these may yet turn out to have changed.
    """
    manifest = run.read_manifest()
    recorded = recorded_checkpoints(run, manifest)
    ranked = partial(rank, recorded, manifest.attempts, available=partial(is_usable, run))
    if isinstance(pick, int):
        if not (found := ranked(pick)):
            raise GuardError(_why_no_step(run, pick, recorded))
        return found[:1]  # the others of that step are other things, such as its weights alone
    if not (found := ranked("last")):
        raise GuardError(_why_none(run, recorded))
    if pick == "best":
        losses = checkpoint_losses(run, found)
        if not (found := ranked("best", losses=losses.by_checkpoint)):
            raise GuardError(
                f"no checkpoint of {run.id} has a finite {losses.name}; pick a step, or last"
            )
        return found[:1]  # if it has changed, the second best is no answer
    return found


def is_usable(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """Whether it was whole, as far as guard could tell, and is at its path or in the store."""
    is_there = checkpoint.present and os.path.exists(run.resolve(named_path(checkpoint)))
    return is_whole(checkpoint) and (is_there or is_stored(run, checkpoint))


def is_stored(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """Whether the store has all of its files. The record may not know, after `guard store add`."""
    store = Repository(run.runs_dir)
    return all(store.version_file(sha256).exists() for sha256 in file_hashes(checkpoint).values())


def describe(run: RunFolder, checkpoint: Checkpoint) -> str:
    """A checkpoint as messages name it: `out/ckpt.pt (step 400)`."""
    step = "" if checkpoint.step is None else f" (step {checkpoint.step})"
    return shown(run.resolve(named_path(checkpoint))) + step


def _why_no_step(run: RunFolder, step: int, recorded: list[Checkpoint]) -> str:
    last = next((c for c in reversed(recorded) if c.step == step), None)
    if last is None:
        why = f"{run.id} has no checkpoint of step {step}"
    elif last.state in ("torn", "missed"):
        problem = f": {last.problem}" if last.problem else ""
        why = f"{describe(run, last)} was {last.state}{problem}"
    else:
        why = str(UnavailableError(run, last))
    steps = sorted({c.step for c in recorded if c.step is not None and is_usable(run, c)})
    if not steps:
        return why
    more = "…, " if len(steps) > _MAX_STEPS_NAMED else ""
    return f"{why}. Steps that can be had: {more}{', '.join(map(str, steps[-_MAX_STEPS_NAMED:]))}"


def _why_none(run: RunFolder, recorded: list[Checkpoint]) -> str:
    if unowned := [c for c in recorded if is_usable(run, c)]:
        step = unowned[-1].step
        ask = "" if step is None else f"; if it is this run's, ask for it as {run.id}@{step}"
        return f"another run may have written {describe(run, unowned[-1])}{ask}"
    if recorded:
        return f"no good checkpoint of {run.id} is left, on disk or in the store; see guard show"
    return f"{run.id} has no checkpoint"
