"""Telling a diverged run from one that merely logs something infinite."""

import math

from guard.metrics import names
from guard.metrics.points import Point


class Divergence:
    def __init__(self) -> None:
        self._has_trained = False  # a finite training loss has been seen
        self._has_loss = False  # any finite loss has

    def of(self, point: Point) -> str | None:
        """A sentence about the point's first loss that is not finite, if that one counts."""
        if self._has_trained and all(map(math.isfinite, point.values.values())):
            return None
        losses = {name: value for name, value in point.values.items() if names.is_loss(name)}
        finite = [name for name, value in losses.items() if math.isfinite(value)]
        self._has_loss |= bool(finite)
        self._has_trained |= not all(map(names.is_held_out, finite))
        # A part of the loss is NaN for a batch with none of its labels, and is left out of the sum.
        whole = [name for name in losses if names.is_whole_loss(name)]
        for name in whole or losses:
            if not math.isfinite(value := losses[name]) and self._counts(name, value, point):
                when = "" if point.step is None else f" at step {point.step}"
                return f"{name} is {'NaN' if math.isnan(value) else 'infinite'}{when}"
        return None

    def _counts(self, name: str, value: float, point: Point) -> bool:
        if names.is_held_out(name) and self._has_trained:
            return False  # an empty or unmeasured set; were it the weights, training would show it
        is_starting_value = math.isinf(value) and not point.step and not self._has_loss
        return not is_starting_value
