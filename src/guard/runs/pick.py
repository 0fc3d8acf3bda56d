"""Which of a run's checkpoints a user means by RUN, RUN@last, RUN@best or RUN@STEP.

Every command and message that names one checkpoint gets it from `rank`, so that they all agree.
"""

import math
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from guard.core.errors import GuardError, UsageError
from guard.runs.lookup import find_run
from guard.runs.records import Attempt, Checkpoint, Role
from guard.runs.run import RunFolder

Pick = Literal["last", "best"] | int  # what follows the @; a number is a step

_ROLES: tuple[Role, ...] = ("artifact", "weights", "resume")  # the least useful first


def split_pick(reference: str | None) -> tuple[str | None, Pick | None]:
    """`RUN@PICK` as its two parts. Either may be left out, and is then None."""
    match = re.fullmatch(r"(?is)(.*)@\s*(last|best|[0-9]{1,18})\s*", reference or "")
    if match is None:
        return reference, None
    name, word = match[1] or None, match[2].lower()
    if word.isdecimal():
        return name, int(word)
    return name, "best" if word == "best" else "last"


def find_run_and_pick(runs_dir: Path, reference: str | None) -> tuple[RunFolder, Pick | None]:
    """As `split_pick`, with the run looked up. Raises GuardError."""
    name, pick = split_pick(reference)
    try:
        return find_run(runs_dir, name), pick
    except GuardError:
        if pick is None and name and "@" in name:  # tried whole first: a name may hold an @ too
            raise UsageError(f"{reference}: after the @, write a step, last or best") from None
        raise


def quoted_reference(run: RunFolder, pick: Pick | None = None) -> str:
    """`RUN@PICK` as one word for a shell, for a command that guard suggests."""
    return shlex.quote(run.id if pick is None else f"{run.id}@{pick}")


def rank(
    checkpoints: Sequence[Checkpoint],
    attempts: Sequence[Attempt],
    pick: Pick,
    available: Callable[[Checkpoint], bool],
    losses: Mapping[int, float] | None = None,
) -> list[Checkpoint]:
    """The checkpoints that would do for `pick`, the most fitting first.

    `checkpoints` are all of the run's, and `available` says whether the caller can get one's bytes.
    `losses`, by checkpoint number, is needed for "best" only.

    A torn one is never picked, and one of unknown owner only by its step. Among the rest, one that
    guard could check comes first; then a resume point; then one that is not abandoned; then the
    newest. "best" is the lowest loss among those that are not abandoned.
    """
    left_behind = abandoned(checkpoints, attempts)

    def merit(c: Checkpoint) -> tuple[int, ...]:
        is_current = c.number not in left_behind
        return c.owner == "run", c.state == "intact", _ROLES.index(c.role), is_current, c.number

    wanted = (
        c for c in checkpoints if (c.step == pick if isinstance(pick, int) else c.owner == "run")
    )
    ranked = sorted((c for c in wanted if is_whole(c) and available(c)), key=merit, reverse=True)
    if pick == "best":
        return _by_loss([c for c in ranked if c.number not in left_behind], losses or {})
    return ranked


def last_good(checkpoints: Sequence[Checkpoint], attempts: Sequence[Attempt]) -> Checkpoint | None:
    """What "last" means by the records alone, if that checkpoint is known to be intact."""
    ranked = rank(checkpoints, attempts, "last", lambda c: c.present or c.stored)
    return ranked[0] if ranked and ranked[0].state == "intact" else None


def is_whole(checkpoint: Checkpoint) -> bool:
    """Whether it was hashed, and not found to be torn."""
    return checkpoint.state in ("intact", "unchecked") and checkpoint.sha256 is not None


def abandoned(checkpoints: Sequence[Checkpoint], attempts: Sequence[Attempt]) -> set[int]:
    """The numbers of the checkpoints that the run left behind, by resuming from an earlier one."""
    if not attempts:
        return set()
    attempt_of = {c.number: c.attempt for c in checkpoints}
    began_at = {attempt.number: attempt.resumed_from for attempt in attempts}
    attempt = max(began_at)
    kept_up_to = {attempt: math.inf}
    while (number := began_at.get(attempt)) and attempt_of.get(number, attempt) < attempt:
        attempt = attempt_of[number]
        kept_up_to[attempt] = number
    return {c.number for c in checkpoints if c.number > kept_up_to.get(c.attempt, 0)}


def _by_loss(checkpoints: list[Checkpoint], losses: Mapping[int, float]) -> list[Checkpoint]:
    """Lowest loss first. A tie goes to the earliest, which is the one that was validated."""
    models = [c for c in checkpoints if c.role != "artifact"] or checkpoints
    finite = [c for c in models if math.isfinite(losses.get(c.number, math.nan))]
    return sorted(finite, key=lambda c: (losses[c.number], c.number if c.step is None else c.step))
