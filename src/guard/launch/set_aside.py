"""Before a resume: moving away newer files that a script might take in place of its checkpoint."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from guard.checkpoints.names import RANK, is_checkpoint_file
from guard.command.parse import script_text
from guard.command.places import mentioned_paths
from guard.core.clock import epoch_ns, stamp
from guard.core.errors import GuardError
from guard.core.paths import shown, within
from guard.core.progress import OnProgress
from guard.launch import restore
from guard.launch.resume_args import looks_in_output
from guard.launch.save_paths import SavePaths
from guard.runs.checkpoints import (
    differing_files,
    files_of,
    loose_paths,
    named_path,
    read_checkpoints,
    recorded_checkpoints,
)
from guard.runs.good import is_guess, is_healthy, is_own
from guard.runs.lookup import all_runs
from guard.runs.records import LIVE_STATES, Checkpoint
from guard.runs.run import RunFolder
from guard.runs.writer import amend_checkpoints
from guard.supervisor.job import Job
from guard.supervisor.recovery import read_or_recover


def set_aside_newer(
    run: RunFolder,
    job: Job,
    chosen: Checkpoint | None,
    changed: list[Checkpoint],
    on_progress: OnProgress,
) -> Iterator[str]:
    """Move away what is newer than `chosen` and is not good. Yields a message for each.

    That is the run's own saves that are torn, NaN or `changed`; and, if the script finds its own
    checkpoint, files beside it that are not the run's.
    """
    for bad in _bad_saves(run, chosen, changed):
        why = f" It is torn: {bad.problem}." if bad.state == "torn" and bad.problem else ""
        yield restore.set_aside(run, bad, on_progress) + why
        amend_checkpoints(run, [replace(bad, present=False)])
    if chosen is None or not looks_in_output(job):
        return
    for path, live_run in _foreign_saves(run, job, chosen):
        if live_run:
            yield f"a script that finds its own may take {shown(path)}, of {live_run.id}, instead."
            continue
        unrecorded = Checkpoint(number=0, path=str(path), state="unchecked", written_at=stamp())
        message = restore.set_aside(run, unrecorded, on_progress)
        yield f"nothing shows that this run wrote it, and the script might take it, so {message}"
        gone = [c for c in recorded_checkpoints(run) if c.present and _is_at(run, c, path)]
        amend_checkpoints(run, [replace(c, present=False) for c in gone])


def _bad_saves(
    run: RunFolder, chosen: Checkpoint | None, changed: list[Checkpoint]
) -> list[Checkpoint]:
    newest = chosen.number if chosen else 0
    newer = [c for c in recorded_checkpoints(run) if c.number > newest and is_own(c) and c.present]
    bad = [c for c in newer if c.state == "torn" or not is_healthy(c)]
    in_use = files_of(run, chosen) if chosen else set()
    return [
        c
        for c in (*changed, *(c for c in bad if not differing_files(run, c)))
        if any(map(os.path.lexists, files_of(run, c))) and not in_use & files_of(run, c)
    ]


def _foreign_saves(
    run: RunFolder, job: Job, chosen: Checkpoint
) -> Iterator[tuple[Path, RunFolder | None]]:
    """What is not the run's and could pass for a later save, each with the live run that has it.

    One that is named like the run's saves could. So could any newer checkpoint file of the same
    type, unless it is another run's, or the command or the script names it.
    """
    recorded = recorded_checkpoints(run)
    own = [c for c in recorded if is_own(c) and (is_guess(chosen) or not is_guess(c))]
    own_files = {file for c in own if c.present for file in files_of(run, c)}
    series, path = SavePaths(run, own), run.resolve(named_path(chosen))
    inputs, text = mentioned_paths(job.command, str(job.cwd)), script_text(job.command, job.cwd)
    parts = [run.resolve(part) for part in loose_paths(chosen)]
    for found in sorted({found for part in parts for found in _similar_paths(part)}):
        if found.is_symlink() or any(within(str(file), str(found)) for file in own_files):
            continue
        is_newer = found.stat().st_mtime_ns > epoch_ns(chosen.written_at)
        if str(found) in series:
            if is_newer or _numbers(found) > _numbers(path):
                owner = _run_with(run, found)
                is_live = owner and read_or_recover(owner).state in LIVE_STATES
                yield found, owner if is_live else None
        elif is_newer and found.parent == path.parent and is_checkpoint_file(str(found), ()):
            is_named = str(found) in inputs or found.name in text
            if not is_named and _run_with(run, found) is None:
                yield found, None


def _similar_paths(path: Path) -> set[Path]:
    """What has this path but for its last numbers, or lies beside it and has its suffix."""
    folder = glob.escape(str(path.parent.parent))
    last_parts = glob.escape(f"{path.parent.name}/{path.name}")
    found = glob.glob(f"{folder}/{re.sub('[0-9]+', '[0-9]*', last_parts)}")
    if path.is_file() and path.suffix:
        found += glob.glob(f"{glob.escape(str(path.parent))}/*{glob.escape(path.suffix)}")
    return set(map(Path, found))


def _numbers(path: Path) -> list[int]:
    """The numbers in a path that may count its saves, which a rank does not."""
    without_ranks = RANK.sub("", str(path).lower())
    return [int(digits) for digits in re.findall("[0-9]+", without_ranks)]


def _is_at(run: RunFolder, checkpoint: Checkpoint, path: Path) -> bool:
    return any(file.is_relative_to(path) for file in files_of(run, checkpoint))


def _run_with(run: RunFolder, path: Path) -> RunFolder | None:
    """The newest other run that has a checkpoint at `path`."""
    for other in reversed(all_runs(run.runs_dir)):
        with suppress(GuardError, OSError):  # damaged, or another user's
            theirs = read_checkpoints(other) if other != run else []
            if any(c.present and is_own(c) and _is_at(other, c, path) for c in theirs):
                return other
    return None
