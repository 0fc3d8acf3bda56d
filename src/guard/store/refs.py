"""Resolving a reference (a commit, a SHA-256, an added path or a run) to the files it names."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from guard.core import permissions
from guard.core.errors import GuardError, UsageError
from guard.core.progress import OnProgress
from guard.formats.inspect import inspect_file
from guard.runs import checkpoints
from guard.runs.command_line import line_in
from guard.runs.good import is_healthy
from guard.runs.lookup import find_run
from guard.runs.pick import list_numbers, rank, split_pick, why_no_number
from guard.runs.records import Checkpoint
from guard.runs.run import RecordError, RunFolder
from guard.runs.snapshots import why_no_snapshot
from guard.store.errors import NotStoredError
from guard.store.records import StoredFile
from guard.store.repository import Repository


@dataclass
class Selection:
    """Files to check out. Each belongs at `origin / file.path`: in a folder, or the one file."""

    origin: Path | None  # None if the store no longer knows where the file was
    files: list[StoredFile]
    step: int | None = None
    run: RunFolder | None = None
    in_store: bool = True  # otherwise they are unchanged at `origin`, and are copied from there
    nan_weights: bool = False
    doubt: str | None = None  # why it may be incomplete
    # The run's other checkpoints that were left torn, such as a model.pt beside its optimizer.pt.
    companions: list["Selection"] = field(default_factory=list)


def resolve(
    repository: Repository, reference: str | None, step: int | None, on_progress: OnProgress
) -> Selection:
    """Resolve `reference`, `step` or both. Raises NotStoredError or UsageError."""
    if reference == "" or (reference is None and step is None):  # "" would be the path "."
        raise UsageError("name a commit, a file's SHA-256 or a run, or give --step")
    if reference is None:
        return _by_history(repository, None, step) or _by_run(
            repository, _find_run(repository, None, step), step, on_progress
        )
    name, pick = split_pick(reference)
    if pick is not None and pick != "best":  # the store has no metrics to rank by
        if step is not None:
            raise UsageError(f"{reference} already picks a checkpoint, so leave out --step")
        if pick == "snapshot":
            return _by_snapshot(repository, find_run(repository.runs_dir, name), on_progress)
        step = None if pick == "last" else pick
        return _by_run(repository, find_run(repository.runs_dir, name), step, on_progress)
    if step is None and (by_hash := _by_hash(repository, reference)):
        return by_hash
    try:
        return _by_run(repository, _find_run(repository, reference, step), step, on_progress)
    except NotStoredError:
        path = Path(reference)
        if by_path := _by_history(repository, path, step) or _uncommitted(repository, path, step):
            return by_path
        raise


def _from_checkpoint(run: RunFolder, checkpoint: Checkpoint) -> Selection:
    origin = run.resolve(checkpoint.path)
    files = Repository(run.runs_dir).files_with_modes(run, checkpoint)
    doubt = checkpoint.problem if checkpoint.suspect else None
    return Selection(
        origin, files, checkpoint.step, run, nan_weights=not is_healthy(checkpoint), doubt=doubt
    )


def locate(
    repository: Repository, run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress
) -> Selection | None:
    """Find the checkpoint in the store, or else unchanged where the run wrote it."""
    selection = _from_checkpoint(run, checkpoint)
    selection.in_store = repository.has_checkpoint(checkpoint)
    if selection.in_store or (
        checkpoint.present and not checkpoints.differing_files(run, checkpoint, on_progress)
    ):
        return selection
    return None


def _by_snapshot(repository: Repository, run: RunFolder, on_progress: OnProgress) -> Selection:
    manifest = run.read_manifest()
    if manifest.snapshot is None:
        raise NotStoredError(why_no_snapshot(manifest))
    if selection := locate(repository, run, manifest.snapshot, on_progress):
        return selection
    raise NotStoredError(f"the snapshot of {run.id} is gone or has changed")


def _find_run(repository: Repository, reference: str | None, step: int | None) -> RunFolder:
    try:
        return find_run(repository.runs_dir, reference)
    except UsageError:
        raise
    except GuardError:
        what = "commit or run" if reference is None else f"commit, stored file or run {reference!r}"
        at = "" if step is None else f" at step {step}"
        log, ls = (line_in(repository.runs_dir, verb) for verb in ("store log", "ls"))
        raise NotStoredError(f"no {what}{at}; see {log} and {ls}") from None


def _by_hash(repository: Repository, reference: str) -> Selection | None:
    """The commit or stored file whose hash starts with `reference`."""
    prefix = reference.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{4,64}", prefix):
        return None
    repository.exists()
    commits = [commit for commit in repository.sound_commits() if commit.id.startswith(prefix)]
    hashes = [sha256 for sha256 in repository.hashes() if sha256.startswith(prefix)]
    matches = [f"commit {c.id[:16]}" for c in commits] + [f"file {sha[:16]}" for sha in hashes]
    if len(matches) > 1:
        raise UsageError(f"{reference!r} could be any of {', '.join(matches[:5])}")
    if commits:
        return _from_added(repository, commits[0].files, commits[0].step)
    if not hashes:
        return None
    sha256, originals = hashes[0], list(_originals(repository, hashes[0]))
    mode = permissions.strictest(file.mode for _, file in originals)
    if repository.version_file(sha256).exists():
        file = repository.read_version(sha256).as_file("", mode)
    else:
        size_bytes = repository.size_of(sha256) or 0
        file = StoredFile(path="", sha256=sha256, size_bytes=size_bytes, mode=mode)
    return Selection(originals[0][0] if originals else None, [file])


def _originals(repository: Repository, sha256: str) -> Iterator[tuple[Path, StoredFile]]:
    """The files from which a version was stored, the most recently added first."""
    added = [entry.file for entry in repository.sound_index()]
    for file in reversed(
        [f for commit in repository.sound_commits() for f in commit.files] + added
    ):
        if file.sha256 == sha256:
            yield repository.project / file.path, file
    for hold in repository.sound_holds():
        yield from (
            (repository.original_path(hold, file), file)
            for file in hold.files
            if file.sha256 == sha256
        )


def _by_history(repository: Repository, path: Path | None, step: int | None) -> Selection | None:
    """The newest commit with that step, that path, or both."""
    for commit in reversed(repository.read_commits()):
        files = [f for f in commit.files if path is None or repository.is_under(f.path, path)]
        if files and step in (None, commit.step):
            return _from_added(repository, files, commit.step)
    return None


def _uncommitted(repository: Repository, path: Path, step: int | None) -> Selection | None:
    """The path as it was last added, or else the newest checkpoint there that a run holds."""
    added = [
        entry
        for entry in repository.read_index().files
        if repository.is_under(entry.file.path, path)
    ]
    if added and (step is None or step in {entry.step for entry in added}):
        return _from_added(repository, [entry.file for entry in added], step)
    holds = sorted(
        repository.read_holds(), key=lambda h: (is_healthy(h.checkpoint), h.checkpoint.written_at)
    )
    for hold in reversed(holds):
        run = RunFolder(repository.runs_dir / hold.source_run_id)
        [checkpoint] = run.located([hold.checkpoint])
        paths = map(run.resolve, {checkpoint.path, *checkpoints.loose_paths(checkpoint)})
        is_there = repository.recorded(path) in map(repository.recorded, paths)
        if is_there and step in (None, checkpoint.step):
            return _from_checkpoint(run, checkpoint)
    return None


def _from_added(repository: Repository, files: list[StoredFile], step: int | None) -> Selection:
    paths = [os.path.normpath(repository.project / file.path) for file in files]
    origin = os.path.commonpath(paths)
    inside = [
        structs.replace(file, path=path.removeprefix(origin).lstrip("/"))
        for file, path in zip(files, paths, strict=True)
    ]
    return Selection(Path(origin), inside, step)


def _by_run(
    repository: Repository, run: RunFolder, step: int | None, on_progress: OnProgress
) -> Selection:
    """The run's checkpoint at `step`, or its last, from the store or else from the disk."""
    holds = (hold for hold in repository.sound_holds() if hold.source_run_id == run.id)
    held = run.located([hold.checkpoint for hold in holds])
    # A folder that gains a file keeps its number, so a hold may have an earlier state of it.
    try:
        manifest = run.read_manifest()
        recorded, attempts = checkpoints.recorded_checkpoints(run, manifest), manifest.attempts
    except RecordError:  # a damaged manifest must not prevent a checkout
        recorded, attempts = checkpoints.read_checkpoints(run), []
    known = [*recorded, *held]
    ranked = rank(known, attempts, "last" if step is None else step, available=lambda _: True)
    if step is not None:  # if that one has changed, another of its step or epoch is no answer
        first = next((c.number for c in ranked if _is_somewhere(repository, run, c)), None)
        ranked = [c for c in ranked if c.number == first]
    for checkpoint in ranked:
        if selection := locate(repository, run, checkpoint, on_progress):
            if step is None:
                selection.companions = _torn_companions(run, checkpoint, held)
            return selection
    listed = list_numbers(held)
    has = f"; the store has {' '.join(listed)}" if listed else ""
    what = "no good checkpoint" if step is None else why_no_number(known, step)
    raise NotStoredError(f"{run.id} has {what}, on disk or in the store{has}")


def _is_somewhere(repository: Repository, run: RunFolder, checkpoint: Checkpoint) -> bool:
    return checkpoints.is_on_disk(run, checkpoint) or repository.has_checkpoint(checkpoint)


def _torn_companions(run: RunFolder, chosen: Checkpoint, held: list[Checkpoint]) -> list[Selection]:
    """The newest healthy copy of each of the run's other files that is torn on disk."""
    healthy = sorted(filter(is_healthy, held), key=lambda c: c.number)
    newest = {c.path: c for c in healthy if c.path != chosen.path}
    return [
        _from_checkpoint(run, checkpoint)
        for name, checkpoint in newest.items()
        if (path := run.resolve(name)).is_file() and inspect_file(path).state == "torn"
    ]
