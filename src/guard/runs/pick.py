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
from guard.runs.good import is_at_hand, is_good, is_guess, is_healthy, is_own, is_whole
from guard.runs.lookup import find_run
from guard.runs.records import Attempt, Checkpoint, Role
from guard.runs.run import RunFolder

Pick = Literal["last", "best"] | int  # what follows the @; a number is a step or an epoch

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

    A torn one is never picked. One with NaN weights or of unknown owner is picked only by number.
    Among the rest, one with evidence of its owner comes before a guess; then one that guard could
    check; then a resume point; then one that is not abandoned; then the newest. "best" is the
    lowest loss among those that are not abandoned.
    """
    left_behind = abandoned(checkpoints, attempts)

    def merit(c: Checkpoint) -> tuple[int, ...]:
        trust = is_own(c), is_healthy(c), not is_guess(c), c.state == "intact"
        return *trust, _ROLES.index(c.role), c.number not in left_behind, c.number

    if isinstance(pick, int):
        wanted = numbered(checkpoints, pick)
    else:
        wanted = [c for c in checkpoints if is_own(c) and is_healthy(c)]
    ranked = sorted((c for c in wanted if is_whole(c) and available(c)), key=merit, reverse=True)
    if pick == "best":
        return _by_loss([c for c in ranked if c.number not in left_behind], losses or {})
    return ranked


def numbered(checkpoints: Sequence[Checkpoint], number: int) -> list[Checkpoint]:
    """The checkpoints of this step; if none, of this epoch; if none, with it in their names."""
    return (
        [c for c in checkpoints if c.step == number]
        or [c for c in checkpoints if c.epoch == number]
        or [c for c in checkpoints if _numbers_in_name(c) == [number]]
    )


def _numbers_in_name(checkpoint: Checkpoint) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]{1,18}", Path(checkpoint.path).stem)]


def last_good(checkpoints: Sequence[Checkpoint], attempts: Sequence[Attempt]) -> Checkpoint | None:
    """What "last" means by the records alone, if that checkpoint is good."""
    ranked = rank(checkpoints, attempts, "last", is_at_hand)
    return ranked[0] if ranked and is_good(ranked[0]) else None


def _ignored_and_not_passed(checkpoints: Sequence[Checkpoint], attempt: Attempt) -> int | None:
    """The checkpoint that the attempt started over from, unless it has saved a later step since."""
    ignored = next((c for c in checkpoints if c.number == attempt.ignored_checkpoint), None)
    if ignored is None:
        return None
    steps = (c.step or 0 for c in checkpoints if c.attempt == attempt.number)
    has_passed = ignored.step is not None and max(steps, default=0) > ignored.step
    return None if has_passed or attempt.state == "completed" else ignored.number


def abandoned(checkpoints: Sequence[Checkpoint], attempts: Sequence[Attempt]) -> set[int]:
    """The numbers of the checkpoints that the run left behind, by resuming from an earlier one."""
    if not attempts:
        return set()
    attempt_of = {c.number: c.attempt for c in checkpoints}
    began_at = {attempt.number: attempt.resumed_from for attempt in attempts}
    attempt = max(began_at)
    kept_up_to = {attempt: math.inf}
    if ignored := _ignored_and_not_passed(checkpoints, attempts[-1]):
        began_at[attempt], kept_up_to[attempt] = ignored, 0
    while (number := began_at.get(attempt)) and attempt_of.get(number, attempt) < attempt:
        attempt = attempt_of[number]
        kept_up_to[attempt] = number
    return {c.number for c in checkpoints if c.number > kept_up_to.get(c.attempt, 0)}


def _by_loss(checkpoints: list[Checkpoint], losses: Mapping[int, float]) -> list[Checkpoint]:
    """Lowest loss first. A tie goes to the earliest, which is the one that was validated."""
    models = [c for c in checkpoints if c.role != "artifact"] or checkpoints
    finite = [c for c in models if math.isfinite(losses.get(c.number, math.nan))]
    return sorted(finite, key=lambda c: (losses[c.number], c.number if c.step is None else c.step))
