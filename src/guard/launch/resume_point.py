"""Choosing the checkpoint that a run resumes from, and putting it where the script will look."""

import os
import re
from contextlib import suppress

from msgspec.structs import replace

from guard.checkpoints import names
from guard.command.places import named_places
from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.core.progress import OnProgress
from guard.launch import restore
from guard.launch.command_lines import exec_line, from_folder, retry_line
from guard.launch.resume_args import (
    asks_guard,
    looks_in_output,
    with_resume_args,
)
from guard.launch.selection import candidates, is_usable
from guard.launch.set_aside import set_aside_newer
from guard.launch.starting_copy import copy_into, starting_copy
from guard.remotes.relocate import former_path, read_origin
from guard.runs.checkpoints import describe, differing_files, named_path, recorded_checkpoints
from guard.runs.command_line import line_for
from guard.runs.good import is_guess, is_healthy, is_own
from guard.runs.markers import is_self_resuming
from guard.runs.pick import Pick, abandoned
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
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


class NoResumePointError(GuardError):
    """RUN@last can be had, but is not known to be a resume point, so the user must ask for it."""


def resume_points(run: RunFolder, pick: Pick | None = None) -> list[Checkpoint]:
    """The checkpoints to try, in order; none if the run has saved nothing that could be lost.

    Raises GuardError if it has saved something, but nothing that is known to be a resume point.
    """
    if pick is not None:
        return candidates(run, pick)
    if not any(map(_may_hold_work, recorded_checkpoints(run))):
        return []
    found = candidates(run, None)
    if _is_resume_point(found[0]):
        return [c for c in found if _is_resume_point(c)]
    raise NoResumePointError(
        f"{run.id} has nothing left that is known to be its resume point: "
        f"{describe(run, found[0])} {_shortcoming(found[0])}."
    )


def _may_hold_work(checkpoint: Checkpoint) -> bool:
    """Whether it may be training state, which starting over would lose. It need not be tensors."""
    is_named_so = re.search(
        r"ckpt|checkpoint", os.path.basename(named_path(checkpoint)), re.IGNORECASE
    )
    is_state = checkpoint.role != "artifact" or checkpoint.step is not None or bool(is_named_so)
    return checkpoint.state == "unchecked" or (checkpoint.state == "intact" and is_state)


def _is_resume_point(checkpoint: Checkpoint) -> bool:
    return checkpoint.state == "intact" and checkpoint.role == "resume"


def _shortcoming(checkpoint: Checkpoint) -> str:
    if checkpoint.suspect:
        return f"may be incomplete, since {checkpoint.problem}"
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
        tops += [*named_places(manifest.command, cwd, names.is_checkpoint_folder), cwd]
    for entry in Walk(tops, budget=_MAX_ENTRIES).files(SkipList(run.runs_dir)):
        if entry.name.startswith(".") or not _CHECKPOINT_LIKE_NAME.fullmatch(entry.name):
            continue
        if names.matches(entry.path, search.ignore):
            continue
        if names.is_part_of_a_save(entry.path, search.globs):
            continue  # it was watched, and is torn or another run's
        with suppress(OSError):
            time_ns = entry.stat().st_mtime_ns
            if entry.is_file() and any(window.contains(time_ns, time_ns) for window in windows):
                pattern = re.sub(r"\d+", "*", entry.name)
                line = exec_line(manifest.command, manifest.options).adding("--pattern", pattern)
                raise GuardError(
                    f"{shown(entry.path)} looks like a checkpoint of {run.id}, but guard was not "
                    "watching for that name, and the script would start again from step 0.\n"
                    "Give it that file yourself, among the arguments of a new run: "
                    f"{from_folder(line, manifest.cwd)}\n"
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
        checkout = line_for("store checkout", run, "last" if point.step is None else point.step)
        raise GuardError(
            f"the script looks for its checkpoint at {shown(place)}, and guard puts what "
            "it pulled outside the runs folder only when told to:\n"
            f"  {checkout.adding('--to', shown(place))}\n"
            f"  {retry_line('resume', run, job, pick)}"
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
    for message in set_aside_newer(run, job, chosen, failed, on_progress):
        session.console.warn(message)
    if chosen is None:
        return _without_resume_point(run, job, session, on_progress)
    session.console.info(f"resuming from {describe(run, chosen)}.")
    return replace(
        job,
        checkpoint=run.resolve(named_path(chosen)),
        resumed_from=chosen.number,
        warnings=[*job.warnings, *_warnings(run, job, chosen)],
    )


def _warnings(run: RunFolder, job: Job, chosen: Checkpoint) -> list[str]:
    """Warnings for a choice that is not known to be good, or is not the newest."""
    name, warnings = describe(run, chosen), []
    if not _is_resume_point(chosen):
        warnings.append(f"{name} {_shortcoming(chosen)}.")
    if not is_healthy(chosen):
        warnings.append(f"{name} has NaN weights.")
    if not is_own(chosen):
        warnings.append(f"another run or program may have written {name}.")
    elif is_guess(chosen):
        warnings.append(f"guard is guessing that this run wrote {name}: it was new and nearby.")
    return warnings + _why_not_newer(run, job, chosen)


def _why_not_newer(run: RunFolder, job: Job, chosen: Checkpoint) -> list[str]:
    recorded = recorded_checkpoints(run)
    left_behind = abandoned(recorded, run.read_manifest().attempts)
    as_good = (c for c in recorded if c.state == "intact" and c.role in ("resume", chosen.role))
    newer = [c for c in as_good if c.number > chosen.number and c.number not in left_behind]
    if not newer:
        return []
    last, name = newer[-1], describe(run, newer[-1])
    if not is_own(last):
        return [f"{name} is newer, but another run or program may have written it."]
    if not is_healthy(last):
        return [f"{name} is newer, but has NaN weights."]
    if is_guess(last) and not is_guess(chosen):
        return [f"{name} is newer, but nothing shows that this run wrote it."]
    if not is_usable(run, last):
        return [f"{name} was newer, but is gone or has changed."]
    if last.present and not (mentions(job.command, "checkpoint") or asks_guard(job)):
        return [f"a script that finds its own may take {name} instead."]
    return []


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
    in_output = run.output_dir / (copy.entry or os.path.basename(copy.path))
    if looks_in_output(job) and not os.path.lexists(in_output):
        copy_into(run, copy, run.output_dir, on_progress)
    session.console.warn("the branch has no good checkpoint yet, so it starts from its parent's.")
    return replace(job, checkpoint=run.resolve(named_path(copy)))
