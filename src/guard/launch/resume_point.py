"""Choosing the checkpoint that a run resumes from, and putting it where the script will look."""

import os
import re
import shlex
from contextlib import suppress

from msgspec.structs import replace

from guard.checkpoints import names
from guard.command.places import named_places
from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.core.progress import OnProgress
from guard.launch import restore
from guard.launch.resume_args import (
    asks_guard,
    looks_in_output,
    with_resume_args,
)
from guard.launch.selection import candidates, describe, is_usable
from guard.launch.starting_copy import copy_into, starting_copy
from guard.remotes.relocate import former_path, read_origin
from guard.runs.checkpoints import differing_files, files_of, recorded_checkpoints
from guard.runs.markers import is_self_resuming
from guard.runs.pick import Pick, abandoned, quoted_reference
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.runs.writer import amend_checkpoints
from guard.supervisor.job import Job, mentions
from guard.supervisor.session import Session
from guard.watch.walk import SkipList, Walk
from guard.watch.window import AttemptWindow

_MAX_ENTRIES = 20_000  # so that a dataset cannot hold up a resume
_CHECKPOINT_LIKE_NAME = re.compile(
    r"(.*(ckpt|checkpoint|snapshot)[^.]*(\.(json|npy|tar|zip|gz|dat|state))?"
    r"|.*(ckpt|checkpoint|snapshot|model|state|weights|params|last|best|step|epoch|iter).*"
    r"\.(pkl|pickle|joblib|msgpack|eqx|pdparams|hdf5))",
    re.IGNORECASE,
)


def resume_points(run: RunFolder, pick: Pick | None = None) -> list[Checkpoint]:
    """The checkpoints to try, in order; none if the run has saved nothing that could be lost.

    Raises GuardError if it has saved something, but nothing that is known to be a resume point.
    """
    if pick is not None:
        return candidates(run, pick)
    if not any(map(_may_hold_work, recorded_checkpoints(run))):
        return []
    found = candidates(run, None)
    if points := [c for c in found if _is_resume_point(c)]:
        return points
    raise GuardError(
        f"{run.id} has nothing left that is known to be a resume point: "
        f"{describe(run, found[0])} {_shortcoming(found[0])}.\n"
        f"To resume from it even so: guard resume {quoted_reference(run, 'last')}"
    )


def _may_hold_work(checkpoint: Checkpoint) -> bool:
    """Whether it may be training state, which starting over would lose. It need not be tensors."""
    is_named_so = re.search(r"ckpt|checkpoint", os.path.basename(checkpoint.path), re.IGNORECASE)
    is_state = checkpoint.role != "artifact" or checkpoint.step is not None or bool(is_named_so)
    return checkpoint.state == "unchecked" or (checkpoint.state == "intact" and is_state)


def _is_resume_point(checkpoint: Checkpoint) -> bool:
    return checkpoint.state == "intact" and checkpoint.role == "resume"


def _shortcoming(checkpoint: Checkpoint) -> str:
    if checkpoint.state == "unchecked":
        return "is in a format that guard cannot check"
    return "has no optimizer state that guard can see"


def refuse_if_unwatched_save(run: RunFolder) -> None:
    """Raises GuardError if a file named like a checkpoint was written while the run was live."""
    manifest = run.read_manifest()
    search, cwd = manifest.search, os.path.realpath(manifest.cwd)
    windows = [AttemptWindow(attempt.started_at, attempt.ended_at) for attempt in manifest.attempts]
    tops = [str(run.output_dir), *search.watch]
    if not search.watch_only:
        tops += [*named_places(manifest.attempts[-1].command, cwd, names.is_checkpoint_folder), cwd]
    for entry in Walk(tops, budget=_MAX_ENTRIES).files(SkipList(run.runs_dir)):
        if entry.name.startswith(".") or not _CHECKPOINT_LIKE_NAME.fullmatch(entry.name):
            continue
        if names.matches(entry.path, search.ignore):
            continue
        if names.is_part_of_a_save(entry.path, search.pattern):
            continue  # it was watched, and is torn or another run's
        with suppress(OSError):
            time_ns = entry.stat().st_mtime_ns
            if entry.is_file() and any(window.contains(time_ns, time_ns) for window in windows):
                pattern = shlex.quote(re.sub(r"\d+", "*", entry.name))
                raise GuardError(
                    f"{shown(entry.path)} looks like a checkpoint of {run.id}, but guard was not "
                    "watching for that name, and the script would start again from step 0.\n"
                    f"Give it that file yourself, in a new run: guard exec --pattern {pattern} …\n"
                    "If the script finds its own, or that is no checkpoint, add --self-resuming."
                )


def refuse_if_unfindable(run: RunFolder, job: Job, point: Checkpoint, pick: Pick | None) -> None:
    """Raises GuardError if a pulled run's script would look for `point` outside the runs folder.

    A record that came from a remote is not trusted to say where guard should write.
    """
    origin, former = read_origin(run), former_path(point)
    if origin is None or former is None or is_self_resuming(run.path) or not looks_in_output(job):
        return
    inside = os.path.relpath(former, origin.cwd)
    place = former if inside.startswith("..") else str(job.cwd / inside)
    if differing_files(run, replace(point, path=place)):
        source = quoted_reference(run, "last" if point.step is None else point.step)
        raise GuardError(
            f"the script looks for its checkpoint at {shown(place)}, and guard puts what "
            "it pulled outside the runs folder only when told to:\n"
            f"  guard store checkout {source} --to {shlex.quote(shown(place))}\n"
            f"  guard resume {quoted_reference(run, pick)}"
        )


def restore_resume_point(
    session: Session, run: RunFolder, job: Job, points: list[Checkpoint], on_progress: OnProgress
) -> Job:
    """Restore the first of `points` whose bytes can be had, and return `job` as starting from it.

    With no points, the job starts where the run first did. Raises GuardError.
    """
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
    for damaged in _damaged_newer(run, chosen, failed):
        session.console.warn(restore.set_aside(run, damaged, on_progress))
        amend_checkpoints(run, [replace(damaged, present=False)])
    if chosen is None:
        return _without_resume_point(run, job, session, on_progress)
    session.console.info(f"resuming from {describe(run, chosen)}.")
    return replace(
        job,
        checkpoint=run.resolve(chosen.path),
        resumed_from=chosen.number,
        warnings=[*job.warnings, *_warnings(run, job, chosen)],
    )


def _damaged_newer(
    run: RunFolder, chosen: Checkpoint | None, failed: list[Checkpoint]
) -> list[Checkpoint]:
    """Newer saves that are torn or changed. A script that finds its own would take one of them."""
    newest = chosen.number if chosen else 0
    newer = [c for c in recorded_checkpoints(run) if c.number > newest and c.owner == "run"]
    torn = [c for c in newer if c.present and c.state == "torn" and not differing_files(run, c)]
    in_use = files_of(run, chosen) if chosen else set()
    return [
        c
        for c in (*failed, *torn)
        if os.path.lexists(run.resolve(c.path)) and not in_use & files_of(run, c)
    ]


def _warnings(run: RunFolder, job: Job, chosen: Checkpoint) -> list[str]:
    """Warnings for a choice that is no resume point, or is not the newest."""
    recorded, name = recorded_checkpoints(run), describe(run, chosen)
    left_behind = abandoned(recorded, run.read_manifest().attempts)
    as_good = (c for c in recorded if c.state == "intact" and c.role in ("resume", chosen.role))
    newer = [c for c in as_good if c.number > chosen.number and c.number not in left_behind]
    warnings = [] if _is_resume_point(chosen) else [f"{name} {_shortcoming(chosen)}."]
    if not newer:
        return warnings
    last = newer[-1]
    if last.owner != "run":
        return [*warnings, f"{describe(run, last)} is newer, but another run may have written it."]
    if not is_usable(run, last):
        return [*warnings, f"{describe(run, last)} was newer, but is gone or has changed."]
    if last.present and not (mentions(job.command, "checkpoint") or asks_guard(job)):
        warnings.append(f"a script that finds its own may take {describe(run, last)} instead.")
    return warnings


def _without_resume_point(
    run: RunFolder, job: Job, session: Session, on_progress: OnProgress
) -> Job:
    """`job`, starting as the run first did: from nothing or, for a branch, from its parent."""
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
