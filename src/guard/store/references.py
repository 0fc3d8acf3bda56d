"""What a user means by REF: a commit, a file's SHA-256, an added path, or a run's checkpoint."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from guard.core.errors import GuardError, UsageError
from guard.runs import ledger
from guard.runs.folder import RunFolder
from guard.runs.lookup import find_run
from guard.runs.records import Checkpoint
from guard.store.disk import Disk, OnProgress, listing
from guard.store.errors import NotStoredError
from guard.store.files import sha256_of
from guard.store.history import is_under
from guard.store.holds import files_of, place_of
from guard.store.records import Commit, StoredFile


@dataclass
class Selection:
    """Files to check out. Each belongs at `home / file.path`; that is a folder or the one file."""

    home: Path | None  # None if the store no longer knows where the file was
    files: list[StoredFile]
    step: int | None = None
    run: RunFolder | None = None
    in_store: bool = True  # otherwise they are whole at home, and can be copied from there


def resolve(
    disk: Disk, reference: str | None, step: int | None, on_progress: OnProgress
) -> Selection:
    if reference is None and step is None:
        raise UsageError("name a commit, a file's SHA-256 or a run, or give --step")
    if reference is None:
        return _by_history(disk, None, step) or _by_run(
            disk, _run(disk, None, step), step, on_progress
        )
    if picked := re.fullmatch(r"(.*)@(last|[0-9]{1,18})", reference):
        if step is not None:
            raise UsageError(f"{reference} already picks a checkpoint, so leave out --step")
        step = None if picked[2] == "last" else int(picked[2])
        return _by_run(disk, find_run(disk.runs_dir, picked[1] or None), step, on_progress)
    if step is None and (by_hash := _by_hash(disk, reference)):
        return by_hash
    try:
        return _by_run(disk, _run(disk, reference, step), step, on_progress)
    except NotStoredError:
        if by_path := _by_history(disk, Path(reference), step):
            return by_path
        raise


def from_checkpoint(run: RunFolder, checkpoint: Checkpoint) -> Selection:
    return Selection(run.resolve(checkpoint.path), files_of(checkpoint), checkpoint.step, run)


def _run(disk: Disk, reference: str | None, step: int | None) -> RunFolder:
    try:
        return find_run(disk.runs_dir, reference)
    except UsageError:
        raise
    except GuardError:
        what = "commit or run" if reference is None else f"commit, stored file or run {reference!r}"
        at = "" if step is None else f" at step {step}"
        raise NotStoredError(f"no {what}{at}; see guard store log and guard ls") from None


def _by_hash(disk: Disk, reference: str) -> Selection | None:
    prefix = reference.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{4,64}", prefix):
        return None
    commits = [commit for commit in disk.read_commits() if commit.id.startswith(prefix)]
    hashes = [path.name for path in listing(disk.versions_dir) if path.name.startswith(prefix)]
    matches = [f"commit {c.id[:16]}" for c in commits] + [f"file {sha[:16]}" for sha in hashes]
    if len(matches) > 1:
        raise UsageError(f"{reference!r} could be any of {', '.join(matches[:5])}")
    if commits:
        return _from_commit(disk, commits[0], commits[0].files)
    if not hashes:
        return None
    version = disk.read_version(hashes[0])
    lossy_of = version.lossy.original_sha256 if version.lossy else None
    file = StoredFile(
        path="", sha256=version.sha256, size_bytes=version.size_bytes, lossy_of=lossy_of
    )
    return Selection(next(_homes(disk, version.sha256), None), [file])


def _homes(disk: Disk, sha256: str) -> Iterator[Path]:
    added = [entry.file for entry in disk.read_index().files]
    for file in reversed([f for commit in disk.read_commits() for f in commit.files] + added):
        if file.sha256 == sha256:
            yield disk.project / file.path
    for hold in disk.read_holds():
        yield from (place_of(disk, hold, file) for file in hold.files if file.sha256 == sha256)


def _by_history(disk: Disk, path: Path | None, step: int | None) -> Selection | None:
    """The newest commit with that step, that path, or both."""
    for commit in reversed(disk.read_commits()):
        files = [f for f in commit.files if path is None or is_under(disk, f.path, path)]
        if files and step in (None, commit.step):
            return _from_commit(disk, commit, files)
    return None


def _from_commit(disk: Disk, commit: Commit, files: list[StoredFile]) -> Selection:
    places = [os.path.normpath(disk.project / file.path) for file in files]
    home = os.path.commonpath(places)
    inside = [
        structs.replace(file, path=place.removeprefix(home).lstrip("/"))
        for file, place in zip(files, places, strict=True)
    ]
    return Selection(Path(home), inside, commit.step)


def _by_run(disk: Disk, run: RunFolder, step: int | None, on_progress: OnProgress) -> Selection:
    """The best checkpoint that can be had, from the store or else from where the run left it."""
    held = {
        h.checkpoint.number: h.checkpoint for h in disk.read_holds() if h.source_run_id == run.id
    }
    known = held | {checkpoint.number: checkpoint for checkpoint in ledger.read_checkpoints(run)}
    usable = [
        checkpoint
        for number, checkpoint in known.items()
        if number in held or (checkpoint.present and checkpoint.state == "intact")
    ]
    wanted = [c for c in usable if (c.owner == "run" if step is None else c.step == step)]
    wanted.sort(key=lambda c: (c.state == "intact", c.role == "resume", c.number), reverse=True)
    for checkpoint in wanted:
        selection = from_checkpoint(run, checkpoint)
        selection.in_store = checkpoint.number in held
        if selection.in_store or _is_at_home(run, checkpoint, on_progress):
            return selection
    steps = sorted({c.step for c in held.values() if c.step is not None})
    has = f"; the store has steps {', '.join(map(str, steps[-10:]))}" if steps else ""
    what = "no good checkpoint" if step is None else f"no checkpoint of step {step}"
    raise NotStoredError(f"{run.id} has {what}, on disk or in the store{has}")


def _is_at_home(run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress) -> bool:
    paths = {run.resolve(name): sha256 for name, sha256 in ledger.file_hashes(checkpoint).items()}
    return all(
        path.is_file() and sha256_of(path, on_progress) == sha for path, sha in paths.items()
    )
