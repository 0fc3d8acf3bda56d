"""Telling a diverged run from one that merely logs something infinite."""

import math

from guard.metrics import names
from guard.metrics.points import Point


def divergence(point: Point) -> str | None:
    """A sentence about the point's first loss that is not finite, if it has one."""
    if all(map(math.isfinite, point.values.values())):
        return None
    losses = {name: value for name, value in point.values.items() if names.is_loss(name)}
    # Beside a sound training loss, a NaN for validation stands for "not measured at this step".
    trained = {name: value for name, value in losses.items() if not names.is_held_out(name)}
    for name, value in (trained or losses).items():
        if not math.isfinite(value):
            when = "" if point.step is None else f" at step {point.step}"
            return f"{name} is {'NaN' if math.isnan(value) else 'infinite'}{when}"
    return None
