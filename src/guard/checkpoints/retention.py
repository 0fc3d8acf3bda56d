"""Which of a run's checkpoints belong in the store. Pure."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from guard.runs.records import Checkpoint

if TYPE_CHECKING:
    from guard.store import HoldKind

Keep = int | str  # a number of versions, "all", "auto" or "none"


def worth_storing(checkpoint: Checkpoint, keep: Keep) -> bool:
    """An unchecked file may be torn, so it can be kept, but never stands in for a safety copy."""
    if keep == "none" or checkpoint.owner != "run":
        return False
    if keep == "auto":
        return checkpoint.state == "intact" and checkpoint.role != "artifact"
    return checkpoint.state in ("intact", "unchecked")


def wanted(
    checkpoints: Sequence[Checkpoint], keep: Keep, held: Collection[int], *, ended: bool
) -> "dict[int, HoldKind]":
    """By number, the most urgent first. `checkpoints` are oldest first; `held` are numbers."""
    to_be_had = [c for c in reversed(checkpoints) if c.present or c.number in held]
    safe = [c for c in to_be_had if worth_storing(c, "auto")]
    # Weights saved after the resume point are newer, but no substitute for it.
    safety = [c for c in safe if c.role == "resume"][:1] + safe[:1]
    if ended:
        versions = Counter(c.path for c in checkpoints)
        safety = [c for c in safety if not c.present or _gets_overwritten(c, versions[c.path])]
    holds: dict[int, HoldKind] = {c.number: "safety" for c in safety}
    if keep == "auto":
        return holds
    kept = [c for c in to_be_had if worth_storing(c, keep)]
    if isinstance(keep, int):
        kept = ([c for c in kept if c.role != "artifact"] or kept)[:keep]
    return holds | {c.number: "kept" for c in kept}


def _gets_overwritten(checkpoint: Checkpoint, versions: int) -> bool:
    """It was in this run; or it has a fixed name, in a folder that the next run will share."""
    numbered = any(letter.isdigit() for letter in os.path.basename(checkpoint.path).rsplit(".")[0])
    return versions > 1 or (os.path.isabs(checkpoint.path) and not numbered)
