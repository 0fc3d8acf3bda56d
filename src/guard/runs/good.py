"""Whether a recorded checkpoint is good: whole, healthy, the run's own, and at hand.

Every command and message asks here, so that they all agree. pick.py chooses among the good ones.
"""

from collections.abc import Iterable

from guard.runs.records import Checkpoint


def is_good(checkpoint: Checkpoint) -> bool:
    """Whether its record shows all four. Its files may since have changed."""
    return was_good(checkpoint) and is_at_hand(checkpoint)


def was_good(checkpoint: Checkpoint) -> bool:
    """Whether it was good when it was recorded, wherever its bytes are now."""
    return checkpoint.state == "intact" and is_healthy(checkpoint) and is_own(checkpoint)


def is_whole(checkpoint: Checkpoint) -> bool:
    """Whether it was hashed, and not found to be torn. It may be one that guard could not check."""
    return checkpoint.state in ("intact", "unchecked") and checkpoint.sha256 is not None


def may_be_whole(checkpoint: Checkpoint) -> bool:
    """Whether it is whole, or is only suspected of lacking a part. None of its files is torn."""
    return is_whole(checkpoint) or (checkpoint.suspect and checkpoint.sha256 is not None)


def is_healthy(checkpoint: Checkpoint) -> bool:
    """Whether its weights are not known to have turned NaN."""
    return checkpoint.finite is not False


def is_own(checkpoint: Checkpoint) -> bool:
    """Whether guard takes it for the run's, if only by a guess."""
    return checkpoint.owner == "run"


def is_guess(checkpoint: Checkpoint) -> bool:
    """Whether guard takes it for the run's only because it was new and nearby."""
    return checkpoint.evidence == "guess"


def most_surely_own(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """The run's own among them. Guesses count only if there is nothing else."""
    own = list(filter(is_own, checkpoints))
    return [checkpoint for checkpoint in own if not is_guess(checkpoint)] or own


def is_at_hand(checkpoint: Checkpoint) -> bool:
    return checkpoint.present or checkpoint.stored
