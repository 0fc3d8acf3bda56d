"""A new attempt at an ended run, from its newest intact checkpoint."""

import os
import re
import shlex
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.launch import restore
from guard.launch.backup import least_free_disk_bytes, restore_backup
from guard.launch.drift import drift
from guard.launch.from_record import Secrets, saved_configs
from guard.launch.lock import locked_run
from guard.launch.overwrite_check import keep_later_ones
from guard.launch.restore import (
    OnProgress,
    abandoned,
    describe,
    differing_files,
    recorded_checkpoints,
)
from guard.launch.resume_args import (
    SELF_RESUMING_MARKER,
    asks_guard,
    looks_in_output,
    with_resume_args,
)
from guard.launch.starting_copy import copy_into, starting_copy
from guard.launch.unwatched import refuse_if_saved_unseen
from guard.remotes.relocate import former_path, origin_of
from guard.runs.lookup import all_runs
from guard.runs.records import LIVE_STATES, Checkpoint
from guard.runs.run import RecordError, RunFolder
from guard.store import Store
from guard.supervisor.job import Job, mentions
from guard.supervisor.recovery import read_or_recover
from guard.supervisor.session import Session

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome


def resume_once(
    session: Session,
    run: RunFolder,
    job: Job,
    secrets: Secrets,
    *,
    pick: str | None = None,
    as_now: Collection[str] = (),
    wait: Callable[[], None] = lambda: None,
) -> "Outcome":
    """Run `job`, which has the run's real command, as its next attempt. Raises GuardError.

    `pick` is what followed the @. `wait` is called once it is known that the run can be resumed,
    and before any file is touched.
    """
    with ExitStack() as stack:
        claim = stack.enter_context(ExitStack())
        claim.enter_context(locked_run(run, "resume"))
        restore_backup(session, run)
        points = resume_points(run, pick)
        if points:
            job = with_resume_args(run, job, retry=f"guard resume {reference(run, pick)}")
            _refuse_if_unfindable(run, job, points[0], pick)
        elif not job.settings.self_resuming:
            refuse_if_saved_unseen(run)
        wait()
        _refuse_if_shared(run)
        job = stack.enter_context(saved_configs(run, job, secrets, as_now=as_now))
        with session.progress() as on_progress:
            store = Store(run.runs_dir, min_free_bytes=least_free_disk_bytes(job))
            for message in keep_later_ones(run, store, on_progress):
                session.console.warn(message)
            warnings = [*job.warnings, *drift(run, job, on_progress)]
            job = _from_first_of(points, run, replace(job, warnings=warnings), session, on_progress)
        # From then on the run's own lock keeps others out, and the claim would outlast it.
        stack.enter_context(session.before_each_child(lambda _: claim.close()))
        return session.run(replace(job, run=run))


def resume_points(run: RunFolder, pick: str | None = None) -> list[Checkpoint]:
    """Those to try, the best first; none if the run has saved nothing that could be lost.

    Raises GuardError if it has, but nothing that guard would resume from unasked.
    """
    if pick is not None:
        return restore.candidates(run, pick)[:1]
    if not any(map(_may_hold_work, recorded_checkpoints(run))):
        return []
    found = restore.candidates(run, None)
    if points := [c for c in found if _is_resume_point(c)]:
        return points
    raise GuardError(
        f"{run.id} has nothing left that is known to be a resume point: "
        f"{describe(run, found[0])} {_shortcoming(found[0])}.\n"
        f"To resume from it even so: guard resume {reference(run, 'last')}"
    )


def reference(run: RunFolder, pick: str | None) -> str:
    return shlex.quote(f"{run.id}@{pick}" if pick else run.id)


def _may_hold_work(checkpoint: Checkpoint) -> bool:
    """A file with no tensors may: not every trainer's state is made of them."""
    is_named_so = re.search(r"ckpt|checkpoint", os.path.basename(checkpoint.path), re.IGNORECASE)
    is_state = checkpoint.role != "artifact" or checkpoint.step is not None or bool(is_named_so)
    return checkpoint.state == "unchecked" or (checkpoint.state == "intact" and is_state)


def _is_resume_point(checkpoint: Checkpoint) -> bool:
    return checkpoint.state == "intact" and checkpoint.role == "resume"


def _shortcoming(checkpoint: Checkpoint) -> str:
    if checkpoint.state == "unchecked":
        return "is in a format that guard cannot check"
    return "has no optimizer state that guard can see"


def _refuse_if_unfindable(run: RunFolder, job: Job, point: Checkpoint, pick: str | None) -> None:
    """A pulled record never has guard write outside the runs folder, where the script may look."""
    origin, former = origin_of(run), former_path(point)
    uses_api = (run.path / SELF_RESUMING_MARKER).exists()
    if origin is None or former is None or uses_api or not looks_in_output(job):
        return
    inside = os.path.relpath(former, origin.cwd)
    place = former if inside.startswith("..") else str(job.cwd / inside)
    if differing_files(run, replace(point, path=place)):
        source = reference(run, "last" if point.step is None else str(point.step))
        raise GuardError(
            f"the script looks for its checkpoint at {shown(place)}, and guard puts what "
            "it pulled outside the runs folder only when told to:\n"
            f"  guard store checkout {source} --to {shlex.quote(shown(place))}\n"
            f"  guard resume {reference(run, pick)}"
        )


def _refuse_if_shared(run: RunFolder) -> None:
    ours = {path for c in recorded_checkpoints(run) for path in restore.files_of(run, c)}
    for other in all_runs(run.runs_dir):
        with suppress(RecordError):
            if not os.path.exists(other.lock_file) or other.id == run.id:
                continue
            theirs = (c for c in recorded_checkpoints(other) if c.present)
            shared = next((c for c in theirs if ours & restore.files_of(other, c)), None)
            if shared and read_or_recover(other).state in LIVE_STATES:
                path = shown(other.resolve(shared.path))
                raise GuardError(
                    f"{other.id} is live and also saves to {path}, so each would overwrite the "
                    "other. Wait for it, or use guard branch with --output-args"
                )


def _from_first_of(
    points: list[Checkpoint], run: RunFolder, job: Job, session: Session, on_progress: OnProgress
) -> Job:
    """`job`, starting from the first of these whose bytes can be had."""
    chosen, failed, problems = None, [], []
    for point in points:
        try:
            for message in restore.restore(run, point, on_progress):
                session.console.warn(message)
        except GuardError as error:
            failed.append(point)
            problems.append(str(error))
        else:
            chosen = point
            break
    if points and chosen is None:
        raise GuardError(f"no checkpoint of {run.id} can be had: {problems[0]}")
    for spoiled in _spoiled(run, chosen, failed):
        session.console.warn(restore.set_aside(run, spoiled, on_progress))
        restore.amend(run, [replace(spoiled, present=False)])
    if chosen is None:
        return _from_its_start(run, job, session, on_progress)
    session.console.info(f"resuming from {describe(run, chosen)}.")
    return replace(
        job,
        checkpoint=run.resolve(chosen.path),
        resumed_from=chosen.number,
        warnings=[*job.warnings, *_doubts(run, job, chosen)],
    )


def _spoiled(
    run: RunFolder, chosen: Checkpoint | None, failed: list[Checkpoint]
) -> list[Checkpoint]:
    """Newer saves that are torn or changed. A script that finds its own would take one of them."""
    newest = chosen.number if chosen else 0
    newer = [c for c in recorded_checkpoints(run) if c.number > newest and c.owner == "run"]
    torn = [c for c in newer if c.present and c.state == "torn" and not differing_files(run, c)]
    in_use = restore.files_of(run, chosen) if chosen else set()
    return [
        c
        for c in (*failed, *torn)
        if os.path.lexists(run.resolve(c.path)) and not in_use & restore.files_of(run, c)
    ]


def _doubts(run: RunFolder, job: Job, chosen: Checkpoint) -> list[str]:
    recorded, name = recorded_checkpoints(run), describe(run, chosen)
    left_behind = abandoned(run.read_manifest().attempts, recorded)
    newer = [
        c
        for c in recorded
        if _is_resume_point(c) and c.number > chosen.number and c.number not in left_behind
    ]
    doubts = [] if _is_resume_point(chosen) else [f"{name} {_shortcoming(chosen)}."]
    if not newer:
        return doubts
    last = newer[-1]
    if last.owner != "run":
        return [*doubts, f"{describe(run, last)} is newer, but another run may have written it."]
    if not restore.is_usable(run, last):
        return [*doubts, f"{describe(run, last)} was newer, but is gone or has changed."]
    if last.present and not (mentions(job.command, "checkpoint") or asks_guard(job)):
        doubts.append(f"a script that finds its own may take {describe(run, last)} instead.")
    return doubts


def _from_its_start(run: RunFolder, job: Job, session: Session, on_progress: OnProgress) -> Job:
    copy = starting_copy(run)
    if copy is None:
        session.console.warn("the run has no good checkpoint, so it starts from the beginning.")
        return replace(job, checkpoint=None)
    if differing_files(run, copy, on_progress):
        raise GuardError(f"{describe(run, copy)} is gone or has changed; branch the parent again")
    job = with_resume_args(run, job)
    if looks_in_output(job) and not os.path.lexists(run.output_dir / os.path.basename(copy.path)):
        copy_into(run, copy, run.output_dir, on_progress)
    session.console.warn("the branch has no good checkpoint yet, so it starts from its parent's.")
    return replace(job, checkpoint=run.resolve(copy.path))
