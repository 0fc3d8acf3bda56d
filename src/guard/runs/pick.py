"""Which of a run's checkpoints a user means by RUN, RUN@last, RUN@best or RUN@NUMBER.

Every command and message that names one checkpoint gets it from `rank`, so that they all agree.
For RUN@best, metrics/best.py first narrows them down to one save.
"""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, cast

from guard.core.errors import GuardError, UsageError
from guard.runs.checkpoints import named_path
from guard.runs.good import (
    is_at_hand,
    is_good,
    is_guess,
    is_healthy,
    is_own,
    is_whole,
    may_be_whole,
)
from guard.runs.lookup import find_run
from guard.runs.records import ROLES, Attempt, Checkpoint
from guard.runs.run import RunFolder

Pick = Literal["last", "best", "snapshot"] | int  # after the @; a number is a step or an epoch

_MAX_NUMBERS_LISTED = 10
_SUFFIX = re.compile(r"\.[a-z]\w*$")
_NUMBER = re.compile(r"[0-9]{1,18}(?:\.[0-9]+)?")


def split_pick(reference: str | None) -> tuple[str | None, Pick | None]:
    """`RUN@PICK` as its two parts. Either may be left out, and is then None."""
    match = re.fullmatch(r"(?is)(.*)@\s*(last|best|snapshot|[0-9]{1,18})\s*", reference or "")
    if match is None:
        return reference, None
    name, word = match[1] or None, match[2].lower()
    if word.isdecimal():
        return name, int(word)
    return name, cast(Pick, word)


def find_run_and_pick(runs_dir: Path, reference: str | None) -> tuple[RunFolder, Pick | None]:
    """As `split_pick`, with the run looked up. Raises GuardError."""
    name, pick = split_pick(reference)
    try:
        return find_run(runs_dir, name), pick
    except GuardError:
        if pick is None and name and "@" in name:  # tried whole first: a name may hold an @ too
            raise UsageError(
                f"{reference}: after the @, write a step, last, best or snapshot"
            ) from None
        raise


def quoted_reference(run: RunFolder, pick: Pick | None = None) -> str:
    """`RUN@PICK` as one word for a shell, for a command that guard suggests."""
    return shlex.quote(run.id if pick is None else f"{run.id}@{pick}")


def rank(
    checkpoints: Sequence[Checkpoint],
    attempts: Sequence[Attempt],
    pick: Literal["last"] | int,
    available: Callable[[Checkpoint], bool],
) -> list[Checkpoint]:
    """The checkpoints that would do for `pick`, the most fitting first.

    `checkpoints` are all of the run's, and `available` says whether the caller can get one's bytes.

    One that is suspect, has NaN weights or is of unknown owner is picked only by number, and any
    other torn one never. Among the rest, a guess comes last if what may be a model has evidence of
    its owner. Then comes one that guard could check; then a resume point; then one that is not
    abandoned; then the newest.
    """
    if isinstance(pick, int):
        wanted = [c for c in numbered(checkpoints, pick) if may_be_whole(c)]
    else:
        wanted = [c for c in checkpoints if is_whole(c) and is_own(c) and is_healthy(c)]
    wanted = list(filter(available, wanted))
    left_behind = abandoned(checkpoints, attempts)
    models = (c for c in wanted if c.role != "artifact" or c.state == "unchecked")
    has_evidence = any(is_own(c) and not is_guess(c) for c in models)

    def merit(c: Checkpoint) -> tuple[int, ...]:
        trust = is_own(c), is_healthy(c), not (has_evidence and is_guess(c))
        kind = c.state == "intact", is_whole(c), ROLES.index(c.role), not is_guess(c)
        return *trust, *kind, c.number not in left_behind, c.number

    return sorted(wanted, key=merit, reverse=True)


def numbered(checkpoints: Sequence[Checkpoint], number: int) -> list[Checkpoint]:
    """The checkpoints of this step; if none, of this epoch; if none, with it in their names."""
    in_names = numbers_in_names(checkpoints)
    return (
        [c for c in checkpoints if c.step == number]
        or [c for c in checkpoints if c.epoch == number]
        or [c for c in checkpoints if in_names.get(c.number) == number]
        or [c for c in checkpoints if _numbers(Path(named_path(c)).name)[-1:] == [str(number)]]
    )


def pick_for(checkpoint: Checkpoint, checkpoints: Sequence[Checkpoint]) -> int | None:
    """The N for which RUN@N means this checkpoint, if there is one."""
    in_name = numbers_in_names(checkpoints).get(checkpoint.number)
    for number in (checkpoint.step, checkpoint.epoch, in_name):
        if number is not None and rank(checkpoints, [], number, is_at_hand)[:1] == [checkpoint]:
            return number
    return None


def name_pattern(checkpoint: Checkpoint) -> str:
    """Its path without the numbers, which the saves of one series share."""
    return _NUMBER.sub("#", named_path(checkpoint))


def numbers_in_names(checkpoints: Sequence[Checkpoint]) -> dict[int, int]:
    """By checkpoint number, the whole number that varies in its series, in its name or a folder."""
    by_series = defaultdict(list)
    for checkpoint in checkpoints:
        by_series[name_pattern(checkpoint)].append(checkpoint)
    found: dict[int, int] = {}
    for series in by_series.values():
        paths = [Path(named_path(c)) for c in series]
        rows = ([*_numbers(path.name), *_numbers(f"{path.parent}/")[::-1]] for path in paths)
        for column in zip(*rows, strict=False):
            if len(set(column)) > 1 and all(map(str.isdecimal, column)):
                found |= {c.number: int(digits) for c, digits in zip(series, column, strict=True)}
                break
    return found


def _numbers(path: str) -> list[str]:
    """The numbers in a path, without leading zeros. The 5 of .h5 is none."""
    return [digits.lstrip("0") or "0" for digits in _NUMBER.findall(_SUFFIX.sub("", path))]


def why_no_number(checkpoints: Sequence[Checkpoint], number: int) -> str:
    """As in "no checkpoint of step 5", for a number that none of them has."""
    has_epochs = any(c.epoch is not None for c in checkpoints)
    return f"no checkpoint of step {'or epoch ' if has_epochs else ''}{number}"


def list_numbers(checkpoints: Sequence[Checkpoint]) -> tuple[str, str] | None:
    """What these can be picked by, and the last few of those: ("steps", "…, 90, 100")."""
    for unit, numbers in (
        ("steps", {c.step for c in checkpoints if c.step is not None}),
        ("epochs", {c.epoch for c in checkpoints if c.epoch is not None}),
        ("numbers", set(numbers_in_names(checkpoints).values())),
    ):
        if numbers:
            more = "…, " if len(numbers) > _MAX_NUMBERS_LISTED else ""
            return unit, more + ", ".join(map(str, sorted(numbers)[-_MAX_NUMBERS_LISTED:]))
    return None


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
    by_number = {c.number: c for c in checkpoints}
    began_at = {a.number: a.from_snapshot or by_number.get(a.resumed_from or 0) for a in attempts}
    attempt = max(began_at)
    kept_up_to = {attempt: math.inf}
    if ignored := _ignored_and_not_passed(checkpoints, attempts[-1]):
        began_at[attempt], kept_up_to[attempt] = by_number[ignored], 0
    while (start := began_at.get(attempt)) and start.attempt < attempt:
        attempt = start.attempt
        kept_up_to[attempt] = start.number
        if start is not by_number.get(start.number):  # a snapshot, which is numbered apart
            before = (c.number for c in checkpoints if c.written_at <= start.written_at)
            kept_up_to[attempt] = max(before, default=0)
    return {c.number for c in checkpoints if c.number > kept_up_to.get(c.attempt, 0)}
