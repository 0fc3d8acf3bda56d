"""Which of a run's checkpoints lead to where it is now, and which has the lowest loss."""

import math
from collections.abc import Iterable

from guard.core import clock
from guard.core.errors import GuardError
from guard.metrics import names
from guard.metrics.history import read_history
from guard.runs.folder import RunFolder
from guard.runs.records import Attempt, Checkpoint


def abandoned(attempts: list[Attempt], checkpoints: list[Checkpoint]) -> set[int]:
    """The numbers of those that the run left behind, by resuming from an earlier one."""
    attempt_of = {c.number: c.attempt for c in checkpoints}
    began_at = {attempt.number: attempt.resumed_from for attempt in attempts}
    attempt = max(began_at, default=1)
    kept_up_to = {attempt: math.inf}
    while (number := began_at.get(attempt)) and attempt_of.get(number, attempt) < attempt:
        attempt = attempt_of[number]
        kept_up_to[attempt] = number
    return {c.number for c in checkpoints if c.number > kept_up_to.get(c.attempt, 0)}


def by_loss(run: RunFolder, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Those with a loss, lowest first. Equals keep their order, but for age: of the saves that
    follow one validation, it says most about the first."""
    name = _loss_name({name for point in read_history(run) for name in point.values})
    if name is None:
        raise GuardError(f"{run.id} logged no loss, so none is best; pick a step, or last")
    models = [c for c in checkpoints if c.role != "artifact"] or checkpoints
    points = [(p.step, p.time_s, p.values[name]) for p in read_history(run) if name in p.values]
    losses = {c.number: _loss_at(c, points) for c in models}
    ranked = [c for c in models if math.isfinite(losses[c.number])]
    if not ranked:
        raise GuardError(f"no checkpoint of {run.id} has a finite {name}; pick a step, or last")
    return sorted(ranked, key=lambda c: (losses[c.number], c.number if c.step is None else c.step))


def _loss_name(logged: Iterable[str]) -> str | None:
    """The plainest: `val_loss` before `val_box_loss`. A test set is not for choosing by."""

    def rank(name: str) -> tuple[bool, bool, int, str]:
        words = names.words(name)
        return not names.is_held_out(name), "test" in words, len(words), name

    return min(filter(names.is_loss, logged), key=rank, default=None)


def _loss_at(checkpoint: Checkpoint, points: list[tuple[int | None, float, float]]) -> float:
    written_s = clock.epoch_s(checkpoint.written_at)
    for step, time_s, loss in reversed(points):
        if step is None or checkpoint.step is None:
            if time_s <= written_s:
                return loss
        elif step <= checkpoint.step:
            return loss
    return math.nan
