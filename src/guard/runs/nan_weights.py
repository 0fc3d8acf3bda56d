"""Whether a run's weights, as it last saved them, have turned NaN."""

from collections.abc import Sequence

from guard.runs.good import is_healthy, most_surely_own
from guard.runs.records import Checkpoint


def newest_if_nan(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """The run's newest checkpoint with NaN weights, unless it has saved finite ones since.

    `checkpoints` are oldest first. Guesses count only if there is nothing else.
    """
    judged = most_surely_own(c for c in checkpoints if c.finite is not None)
    last = next((c for c in reversed(judged) if not is_healthy(c)), None)
    if last is None:
        return None
    # Finite weights alone may be an export of the best so far, or statistics of the data.
    has_recovered = any(c.number > last.number and c.role in ("resume", last.role) for c in judged)
    return None if has_recovered else last
