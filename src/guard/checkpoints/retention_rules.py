"""The rules for which of a run's checkpoints belong in the store.

They are apart from retention.py so that the supervisor can use them without importing the store.
"""

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from guard.checkpoints.steps import Position, position_by_name
from guard.core.paths import without_numbers
from guard.policy.limits import least_free_bytes
from guard.runs.checkpoints import loose_paths
from guard.runs.good import is_healthy, is_own, was_good
from guard.runs.nan_weights import newest_if_nan
from guard.runs.options import OPTIONS
from guard.runs.pick import rank
from guard.runs.records import Attempt, Checkpoint, Manifest, Role
from guard.runs.run import RunFolder

if TYPE_CHECKING:
    from guard.store.records import HoldKind

Keep = int | str  # a number of versions, "all", "auto" or "none"

LARGE_BYTES = 16 << 20  # a smaller checkpoint is compressed at once, since that takes no time


def keep_setting(manifest: Manifest) -> Keep:
    try:
        keep: Keep = OPTIONS["keep"].parse(str(manifest.options.get("keep", "auto")))
    except ValueError:  # the record is damaged
        return "auto"
    return keep


def worth_storing(checkpoint: Checkpoint, keep: Keep) -> bool:
    """Whether this --keep setting could store the checkpoint.

    An unchecked file may be torn, so it can be kept, but never serves as the safety copy. NaN
    weights are kept only by "all", where they take no other's place.
    """
    if keep == "none" or not is_own(checkpoint):
        return False
    if keep == "auto":
        return was_good(checkpoint) and checkpoint.role != "artifact"
    return checkpoint.state in ("intact", "unchecked") and (keep == "all" or is_healthy(checkpoint))


def may_be_held(save: Checkpoint, keep: Keep, *, completed: bool) -> bool:
    """Whether `plan_holds` will probably want a save that is not yet in the ledger.

    Without the other checkpoints, only its name can say whether it `_gets_overwritten`. A wrong
    answer costs a needless draft or a second read.
    """
    is_safe_in_place = completed and keep == "auto" and _has_position(save.path)
    return worth_storing(save, keep) and not is_safe_in_place


def room_to_leave(run: RunFolder, manifest: Manifest, next_save_bytes: int) -> int:
    """The space that a copy must leave free: --min-disk, and that for a save. Raises OSError."""
    disk = os.statvfs(run.runs_dir)
    return least_free_bytes(manifest.limits, disk.f_blocks * disk.f_frsize) + next_save_bytes


def plan_holds(
    checkpoints: Sequence[Checkpoint],
    keep: Keep,
    held: Collection[int],
    attempts: Sequence[Attempt] = (),
    *,
    completed: bool = False,
) -> "dict[int, HoldKind]":
    """The holds that the run should have, by checkpoint number, the most urgent first.

    `checkpoints` are oldest first. `held` are the numbers of those already in the store. A run
    that has `completed` with healthy weights needs copies only of what may be overwritten.
    """
    available = [c for c in reversed(checkpoints) if c.present or c.number in held]
    safe = {c.number for c in available if worth_storing(c, "auto")}
    ranked = rank(checkpoints, attempts, "last", lambda c: c.number in safe)
    # Weights are no substitute for a resume point, which may in turn need weights beside it.
    resume, weights = (_first_and_newest(ranked, role) for role in ("resume", "weights"))
    safety = resume + [
        c for c in weights if not resume or c is ranked[0] or _still_matters(c, checkpoints)
    ]
    if completed and not newest_if_nan(checkpoints):
        safety = [c for c in safety if not c.present or _gets_overwritten(c, checkpoints)]
    holds: dict[int, HoldKind] = {c.number: "safety" for c in safety}
    if keep == "auto":
        return holds
    kept = [c for c in available if worth_storing(c, keep)]
    if isinstance(keep, int):
        kept = ([c for c in kept if c.role != "artifact"] or kept)[:keep]
    return holds | {c.number: "kept" for c in kept}


def _first_and_newest(ranked: Sequence[Checkpoint], role: Role) -> list[Checkpoint]:
    """The one that a resume would take, and the newest, which may be a guess or abandoned."""
    found = [c for c in ranked if c.role == role]
    return [found[0], max(found, key=lambda c: c.number)] if found else []


def _still_matters(weights: Checkpoint, checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether weights may be part of the same save as the last resume point, or be overwritten."""
    points = (c for c in checkpoints if c.role == "resume" and was_good(c))
    later = [c for c in points if c.number > weights.number]
    return len(later) < 2 or _gets_overwritten(weights, checkpoints)


def _gets_overwritten(checkpoint: Checkpoint, checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether the run reused its path, or it is a fixed name that the next run will also write."""
    others = {path for c in checkpoints if c is not checkpoint for path in loose_paths(c)}
    shapes = set(map(without_numbers, others))

    def is_numbered(path: str) -> bool:
        return without_numbers(path) in shapes or _has_position(path)

    paths = loose_paths(checkpoint)
    return any(path in others or (os.path.isabs(path) and not is_numbered(path)) for path in paths)


def _has_position(path: str) -> bool:
    """Whether the name gives a step or an epoch."""
    return position_by_name(path) != Position()
