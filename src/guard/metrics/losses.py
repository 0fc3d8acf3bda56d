"""The loss that a run had logged when it saved each checkpoint, by which RUN@best is chosen."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from guard.core import clock
from guard.core.errors import GuardError
from guard.metrics import names
from guard.metrics.history import Point, read_history
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder


class Losses(NamedTuple):
    name: str  # of the metric
    by_checkpoint: dict[int, float]  # by its number; NaN where none had been logged yet


def checkpoint_losses(run: RunFolder, checkpoints: Iterable[Checkpoint]) -> Losses:
    """The validation loss, or else the training loss. Raises GuardError if there is neither."""
    name = _loss_name({name for point in read_history(run) for name in point.values})
    if name is None:
        raise GuardError(f"{run.id} logged no loss, so none is best; pick a step, or last")
    points = [point for point in read_history(run) if name in point.values]
    return Losses(name, {c.number: _loss_at(c, name, points) for c in checkpoints})


def _loss_name(logged: Iterable[str]) -> str | None:
    """The plainest: `val_loss` before `val_box_loss`. A test set is not for choosing by."""

    def order(name: str) -> tuple[bool, bool, int, str]:
        words = names.words(name)
        return not names.is_held_out(name), "test" in words, len(words), name

    return min(filter(names.is_loss, logged), key=order, default=None)


def _loss_at(checkpoint: Checkpoint, name: str, points: list[Point]) -> float:
    written_s = clock.epoch_s(checkpoint.written_at)
    for point in reversed(points):
        if point.step is None or checkpoint.step is None:
            if point.time_s <= written_s:
                return point.values[name]
        elif point.step <= checkpoint.step:
            return point.values[name]
    return math.nan
