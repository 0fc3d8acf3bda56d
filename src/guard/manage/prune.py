"""Deleting the checkpoints of all but the best of some runs, and recording that they are gone."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.core.hashing import hash_files, stamp_of
from guard.core.paths import shown
from guard.core.progress import Meter, OnProgress
from guard.core.text import plural
from guard.daemon.queue import Queue
from guard.launch.lock import locked_run
from guard.launch.selection import is_stored, is_usable
from guard.manage.needs import Needs, why_in_use
from guard.manage.ranking import Direction, Ranking, rank_runs
from guard.manage.space import freeable_bytes
from guard.runs.checkpoints import (
    differing_files,
    file_hashes,
    files_of,
    is_untouched,
    recorded_checkpoints,
)
from guard.runs.good import is_guess, is_own
from guard.runs.pick import rank
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.runs.writer import (
    amend_checkpoints,
    amending,
    new_event,
    newest_checkpoint,
    protected_checkpoint,
)
from guard.store import DamagedError, Hold, Store
from guard.store.gc import reclaimable
from guard.store.repository import Repository
from guard.supervisor.recovery import read_with_all_saves

_CHANGED = "it has changed since it was recorded"


@dataclass
class Deletion:
    """What is to go of one checkpoint."""

    run: RunFolder
    checkpoint: Checkpoint
    holds: list[Hold]  # the run's own on it: its safety copy, or one that --keep asked for
    files: dict[Path, os.stat_result] = field(default_factory=dict)  # as they were when hashed


@dataclass
class PrunePlan:
    ranking: Ranking
    manifests: dict[RunFolder, Manifest]
    kept: list[RunFolder] = field(default_factory=list)
    deletions: dict[RunFolder, list[Deletion]] = field(default_factory=dict)  # for each other run
    spared_runs: dict[RunFolder, str] = field(default_factory=dict)  # why
    spared_checkpoints: list[tuple[RunFolder, Checkpoint, str]] = field(default_factory=list)

    def each_deletion(self) -> Iterator[Deletion]:
        return (deletion for deletions in self.deletions.values() for deletion in deletions)

    def paths(self) -> list[Path]:
        """The files that it would delete, with those in the store that nothing else needs."""
        found = [path for deletion in self.each_deletion() for path in deletion.files]
        for runs_dir in {run.runs_dir for run in self.deletions}:
            repository = Repository(runs_dir)
            own = (d for d in self.each_deletion() if d.run.runs_dir == runs_dir)
            found += reclaimable(
                repository, {repository.hold_file(h) for d in own for h in d.holds}
            )
        return found


def plan_pruning(
    runs: list[RunFolder],
    keep_count: int,
    on_progress: OnProgress,
    *,
    metric: str | None = None,
    direction: Direction | None = None,
    by_last: bool = False,
) -> PrunePlan:
    """Decide what to delete, which hashes those files. Raises GuardError."""
    queue, manifests = Queue(), {run: read_with_all_saves(run) for run in runs}
    earliest_first = sorted(manifests.items(), key=lambda item: item[1].started_at)  # for ties
    completed = {run: found for run, found in earliest_first if found.state == "completed"}
    if not completed:
        raise GuardError("none of these runs has completed, and prune spares those that have not")
    plan = PrunePlan(rank_runs(completed, metric, direction, by_last=by_last), manifests)
    for run in runs:
        if run not in completed:
            plan.spared_runs[run] = f"not completed ({manifests[run].state})"
        elif run not in plan.ranking.values:
            plan.spared_runs[run] = f"no finite {plan.ranking.metric}"
    for run in plan.ranking.values:
        if len(plan.kept) >= keep_count:
            if why_in_use(run, manifests[run], queue):
                plan.spared_runs[run] = "in use by another guard command"
            else:
                plan.deletions[run] = list(_recorded(run, manifests[run]))
        elif _has_good_checkpoint(run, manifests[run]):
            plan.kept.append(run)
        else:  # or a second prune, by another metric, could leave nothing
            plan.spared_runs[run] = "no good checkpoint, so not counted among the best"
    _spare(plan, _why_not_own_model)
    _spare_needed(plan)
    _check_files(plan, on_progress)
    return plan


def _has_good_checkpoint(run: RunFolder, manifest: Manifest) -> bool:
    recorded = recorded_checkpoints(run, manifest)
    return any(
        is_stored(run, c) or is_untouched(run, c) or not differing_files(run, c)
        for c in rank(recorded, manifest.attempts, "last", lambda c: is_usable(run, c))
        if not _is_beside_models(c, manifest)
    )


def _is_beside_models(checkpoint: Checkpoint, manifest: Manifest) -> bool:
    """Whether it is known to be no model, as predictions.npz is, and the run saved models too."""
    is_artifact = checkpoint.role == "artifact" and checkpoint.state == "intact"
    return is_artifact and any(other.role != "artifact" for other in manifest.checkpoints)


def _recorded(run: RunFolder, manifest: Manifest) -> Iterator[Deletion]:
    holds: dict[int, list[Hold]] = {}
    for hold in Store(run.runs_dir).holds(run):
        if hold.kind != "branch" and hold.source_run_id == run.id:
            holds.setdefault(hold.checkpoint.number, []).append(hold)
    for checkpoint in recorded_checkpoints(run, manifest):
        if (checkpoint.present and checkpoint.sha256) or checkpoint.number in holds:
            yield Deletion(run, checkpoint, holds.get(checkpoint.number, []))


def _spare(plan: PrunePlan, why: Callable[[Deletion, Manifest], str | None]) -> None:
    """Take out of the plan each checkpoint for which `why` gives a reason."""
    for run, deletions in plan.deletions.items():
        reasons = [(deletion, why(deletion, plan.manifests[run])) for deletion in deletions]
        plan.spared_checkpoints += ((run, d.checkpoint, reason) for d, reason in reasons if reason)
        deletions[:] = (deletion for deletion, reason in reasons if not reason)


def _why_not_own_model(deletion: Deletion, manifest: Manifest) -> str | None:
    checkpoint = deletion.checkpoint
    if not is_own(checkpoint):
        return "another run or program may have written it"
    has_no_evidence = checkpoint.evidence is None and os.path.isabs(checkpoint.path)  # release 0.1
    if is_guess(checkpoint) or has_no_evidence:
        return "guard only guesses that this run wrote it"
    if _is_beside_models(checkpoint, manifest):
        return "it holds no model, and may be a result"
    return None


def _spare_needed(plan: PrunePlan) -> None:
    needs = Needs(plan.deletions.keys())
    for run, checkpoint, _ in plan.spared_checkpoints:
        if checkpoint.present:
            needs.add_files(run, checkpoint)

    def why(deletion: Deletion, _: Manifest) -> str | None:
        user = needs.user_of(deletion.run, deletion.checkpoint)
        return user and f"{user} needs it"

    _spare(plan, why)


def _check_files(plan: PrunePlan, on_progress: OnProgress) -> None:
    """Fill in each deletion's files, unless one of them has changed. Its holds go even so."""
    present = [deletion for deletion in plan.each_deletion() if deletion.checkpoint.present]
    found = {}
    for path in (path for d in present for path in files_of(d.run, d.checkpoint)):
        with suppress(FileNotFoundError, NotADirectoryError):
            found[path] = path.lstat()
    sizes = {path: status.st_size for path, status in found.items() if stat.S_ISREG(status.st_mode)}
    hashes = hash_files(sizes, Meter(on_progress, sum(sizes.values())).counter("checking files"))
    changed = []
    for deletion in present:
        run, checkpoint = deletion.run, deletion.checkpoint
        recorded = {run.resolve(path): sha256 for path, sha256 in file_hashes(checkpoint).items()}
        files = {path: found[path] for path in recorded if path in found}
        if all(hashes.get(path) == recorded[path] for path in files):
            deletion.files = files
        else:
            changed.append(deletion)
    going = {path for deletion in present for path in deletion.files}
    for deletion in changed:
        if not files_of(deletion.run, deletion.checkpoint) <= going:  # as a later run's save
            plan.spared_checkpoints.append((deletion.run, deletion.checkpoint, _CHANGED))
            if not deletion.holds:
                plan.deletions[deletion.run].remove(deletion)


def prune_runs(plan: PrunePlan, warn: Callable[[str], None], on_progress: OnProgress) -> int:
    """Carry out the plan, less what has changed or come to be needed. Returns the bytes freed."""
    known = len(plan.spared_checkpoints)
    _spare_needed(plan)
    _spare(plan, lambda deletion, _: None if _is_as_hashed(deletion) else _CHANGED)
    for run, checkpoint, why in plan.spared_checkpoints[known:]:
        warn(f"{shown(run.resolve(checkpoint.path))} stays: {why}")
    paths = plan.paths()
    before_bytes = freeable_bytes(paths)
    for run, deletions in plan.deletions.items():
        try:
            if deletions:
                _prune_run(run, plan, warn)
        except (GuardError, OSError) as error:
            warn(f"{run.id} is not all pruned: {error}")
    for runs_dir in {run.runs_dir for run in plan.deletions}:
        try:
            Store(runs_dir).reclaim(on_progress=on_progress)
        except DamagedError as error:
            warn(f"the space in the store stays: {error}")
    return before_bytes - freeable_bytes(paths)


def _is_as_hashed(deletion: Deletion) -> bool:
    for path, status in deletion.files.items():
        with suppress(FileNotFoundError):
            if stamp_of(path.lstat()) != stamp_of(status):
                return False
    return True


def _prune_run(run: RunFolder, plan: PrunePlan, warn: Callable[[str], None]) -> None:
    """Delete, and only then record: on a full disk, nothing could be recorded before."""
    deletions, store = plan.deletions[run], Store(run.runs_dir)
    done: list[Deletion] = []
    plan.deletions[run] = done
    with locked_run(run, "protect"):
        if len(run.read_manifest().attempts) != len(plan.manifests[run].attempts):
            raise GuardError("it was resumed meanwhile")
        try:
            for deletion in deletions:
                try:
                    _delete_files(deletion, plan.manifests[run])
                except OSError as error:
                    warn(f"cannot delete {shown(error.filename)}: {error.strerror}")
                    continue
                for hold in deletion.holds:
                    store.release(hold)
                done.append(deletion)
        finally:
            if done:
                _record(run, done, plan)


def _delete_files(deletion: Deletion, manifest: Manifest) -> None:
    """Also the folders of a checkpoint that is a folder, if that leaves them empty."""
    run, checkpoint = deletion.run, deletion.checkpoint
    for path in deletion.files:
        path.unlink(missing_ok=True)
    if not checkpoint.entry:
        top, kept = run.resolve(checkpoint.path), {run.output_dir, Path(manifest.cwd)}
        folders = {f for path in deletion.files for f in path.parents if f.is_relative_to(top)}
        for folder in sorted(folders - kept, reverse=True):
            with suppress(OSError):
                folder.rmdir()


def _record(run: RunFolder, done: list[Deletion], plan: PrunePlan) -> None:
    gone = [
        replace(d.checkpoint, present=False, stored=False, pruned=bool(d.files or d.holds))
        for d in done
    ]
    amend_checkpoints(run, gone)
    with amending(run) as writer:
        manifest = run.read_manifest()
        if status := run.read_status():
            newest, protected = newest_checkpoint(manifest), protected_checkpoint(manifest)
            writer.write_status(replace(status, checkpoint=newest, protected_checkpoint=protected))
        if count := sum(checkpoint.pruned for checkpoint in gone):
            kept = f"{plural(len(plan.kept), 'other run')} kept, by {plan.ranking}"
            message = f"pruned {plural(count, 'checkpoint')}; {kept}"
            writer.append_event(new_event(len(manifest.attempts), "pruned", message))
