"""Which checkpoint a user means, and its bytes as they were recorded.

run, checkpoint = select(runs_dir, "baseline@400")
with materialized(run, checkpoint) as path:
    ...

Moving an ended run's checkpoints, and bringing them back, with its records kept true.

No one's file is deleted or overwritten here: what is in the way is renamed.

Which of a run's checkpoints lead to where it is now, and which has the lowest loss.
"""

import errno
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from guard.checkpoints.names import is_checkpoint_folder, undrafted
from guard.core import clock, jsonio, procfs
from guard.core.errors import GuardError, UsageError
from guard.core.hashing import hash_files
from guard.core.paths import shown
from guard.metrics import names
from guard.metrics.history import read_history
from guard.runs.checkpoints import artifact_hashes, file_hashes, read_checkpoints, write_sums
from guard.runs.lookup import all_runs, find_run
from guard.runs.records import Attempt, Checkpoint
from guard.runs.run import RunFolder, take_lock
from guard.runs.writer import RunWriter
from guard.store import Store
from guard.store.repository import Repository
from guard.supervisor.recovery import read_or_recover
from guard.watch.window import to_ns

OnProgress = Callable[[str, int, int], None]  # label, bytes done, bytes in all

_MAX_STEPS_NAMED = 10


def abandoned(attempts: list[Attempt], checkpoints: list[Checkpoint]) -> set[int]:
    """The numbers of those that the run left behind, by resuming from an earlier one."""
    attempt_of = {c.number: c.attempt for c in checkpoints}
    began_at = {attempt.number: attempt.resumed_from for attempt in attempts}
    attempt = max(began_at, default=1)
    kept_up_to = {attempt: math.inf}
    while (number := began_at.get(attempt)) and attempt_of.get(number, attempt) < attempt:
        attempt = attempt_of[number]
        kept_up_to[attempt] = number
    return {c.number for c in checkpoints if c.number > kept_up_to.get(c.attempt, 0)}


def by_loss(run: RunFolder, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Those with a loss, lowest first. Equals keep their order, but for age: of the saves that
    follow one validation, it says most about the first."""
    name = _loss_name({name for point in read_history(run) for name in point.values})
    if name is None:
        raise GuardError(f"{run.id} logged no loss, so none is best; pick a step, or last")
    models = [c for c in checkpoints if c.role != "artifact"] or checkpoints
    points = [(p.step, p.time_s, p.values[name]) for p in read_history(run) if name in p.values]
    losses = {c.number: _loss_at(c, points) for c in models}
    ranked = [c for c in models if math.isfinite(losses[c.number])]
    if not ranked:
        raise GuardError(f"no checkpoint of {run.id} has a finite {name}; pick a step, or last")
    return sorted(ranked, key=lambda c: (losses[c.number], c.number if c.step is None else c.step))


def _loss_name(logged: Iterable[str]) -> str | None:
    """The plainest: `val_loss` before `val_box_loss`. A test set is not for choosing by."""

    def rank(name: str) -> tuple[bool, bool, int, str]:
        words = names.words(name)
        return not names.is_held_out(name), "test" in words, len(words), name

    return min(filter(names.is_loss, logged), key=rank, default=None)


def _loss_at(checkpoint: Checkpoint, points: list[tuple[int | None, float, float]]) -> float:
    written_s = clock.epoch_s(checkpoint.written_at)
    for step, time_s, loss in reversed(points):
        if step is None or checkpoint.step is None:
            if time_s <= written_s:
                return loss
        elif step <= checkpoint.step:
            return loss
    return math.nan


class UnavailableError(GuardError):
    """A checkpoint's recorded bytes are neither where the run left them nor in the store."""


def no_progress(label: str, done_bytes: int, total_bytes: int) -> None:
    pass


def select(runs_dir: Path, reference: str | None) -> tuple[RunFolder, Checkpoint]:
    """The run and checkpoint of RUN, RUN@last, RUN@STEP or RUN@best. RUN may be left out.

    It goes by the records and reads no checkpoint. A torn one is never picked, and one whose owner
    is unknown only by its step. The best has the lowest validation loss, or else the lowest loss.
    """
    run, pick = split_reference(runs_dir, reference)
    return run, candidates(run, pick)[0]


def split_reference(runs_dir: Path, reference: str | None) -> tuple[RunFolder, str | None]:
    """The run, and what follows the `@`, if anything: `last`, `best` or a step."""
    name, at, pick = (reference or "").rpartition("@")
    pick = pick.strip().lower()
    if at and re.fullmatch(r"last|best|[0-9]{1,18}", pick):
        return find_run(runs_dir, name or None), pick
    try:
        return find_run(runs_dir, reference), None  # a name or a folder may hold an @ too
    except GuardError:
        if at:
            raise UsageError(f"{reference}: after the @, write a step, last or best") from None
        raise


def candidates(run: RunFolder, pick: str | None) -> list[Checkpoint]:
    """The checkpoints that would do for `pick`, the most fitting first. Never empty."""
    recorded = recorded_checkpoints(run)
    left_behind = abandoned(read_or_recover(run).attempts, recorded)
    usable = [c for c in recorded if is_usable(run, c)]
    usable.sort(key=lambda c: _merit(c, c.number not in left_behind), reverse=True)
    if pick is not None and pick.isdecimal():
        if found := [c for c in usable if c.step == int(pick)]:
            return found
        raise GuardError(_why_no_step(run, int(pick), recorded, usable))
    own = [c for c in usable if c.owner == "run"]
    if not own:
        raise GuardError(_why_none(run, recorded, usable))
    if pick == "best":
        return by_loss(run, [c for c in own if c.number not in left_behind])
    return own


def recorded_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """Every version, oldest first. The manifest has what a full disk kept out of the ledger."""
    by_number = {c.number: c for c in (*read_or_recover(run).checkpoints, *read_checkpoints(run))}
    return [by_number[number] for number in sorted(by_number)]


def is_usable(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """Whether it was whole, as far as guard could tell, and may still be had."""
    if checkpoint.state not in ("intact", "unchecked") or not checkpoint.sha256:
        return False
    there = checkpoint.present and os.path.exists(run.resolve(checkpoint.path))
    return there or is_stored(run, checkpoint)


def is_stored(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """The store is asked, not the record: `guard store add` may have kept it too."""
    disk = Repository(run.runs_dir)
    return all(disk.version_file(sha256).exists() for sha256 in file_hashes(checkpoint).values())


def differing_files(
    run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress = no_progress
) -> list[Path]:
    """Those of its files that no longer have their recorded hash, or are gone."""
    wanted = {run.resolve(path): sha256 for path, sha256 in file_hashes(checkpoint).items()}
    label, done_bytes = f"checking {os.path.basename(checkpoint.path)}", 0

    def advance(count: int) -> None:
        nonlocal done_bytes
        done_bytes += count
        on_progress(label, done_bytes, checkpoint.size_bytes or 0)

    return [path for path, found in hash_files(wanted, advance).items() if found != wanted[path]]


@contextmanager
def materialized(
    run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress = no_progress
) -> Iterator[Path]:
    """Yield a file or folder with the recorded bytes, to be read and not changed.

    It is the run's own if that still has them, and otherwise a copy from the store, which goes
    when the block ends. Raises UnavailableError.
    """
    if not differing_files(run, checkpoint, on_progress):
        yield run.resolve(checkpoint.path)
        return
    with scratch_folder(run) as scratch:
        yield restore_into(run, checkpoint, scratch, on_progress)


@contextmanager
def scratch_folder(run: RunFolder) -> Iterator[Path]:
    """A place for copies, on the run's disk. What a killed guard left in one is removed."""
    for leftover in run.path.glob(".scratch-[0-9]*-*"):
        if not procfs.running(int(leftover.name.split("-")[1])):
            shutil.rmtree(leftover, ignore_errors=True)
    scratch = run.path / f".scratch-{os.getpid()}-{os.urandom(4).hex()}"
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def restore_into(
    run: RunFolder, checkpoint: Checkpoint, folder: Path, on_progress: OnProgress = no_progress
) -> Path:
    """Write the store's copy into `folder`, under its own name. Raises UnavailableError."""
    if not is_stored(run, checkpoint):
        raise UnavailableError(unavailable(run, checkpoint))
    path = folder / os.path.basename(checkpoint.path)
    Store(run.runs_dir).restore(run, checkpoint, path, on_progress=on_progress)
    return path


def unavailable(run: RunFolder, checkpoint: Checkpoint) -> str:
    there = os.path.exists(run.resolve(checkpoint.path))
    fate = "has changed since it was recorded" if there else "is gone"
    return f"{describe(run, checkpoint)} {fate}, and the store has no copy"


def describe(run: RunFolder, checkpoint: Checkpoint) -> str:
    """`out/ckpt.pt (step 400)`."""
    step = "" if checkpoint.step is None else f" (step {checkpoint.step})"
    return shown(run.resolve(checkpoint.path)) + step


def _merit(checkpoint: Checkpoint, is_current: bool) -> tuple[int, ...]:
    role = ("artifact", "weights", "resume").index(checkpoint.role)
    sure = checkpoint.owner == "run", checkpoint.state == "intact"
    return *sure, role, is_current, checkpoint.number


def _why_no_step(
    run: RunFolder, step: int, recorded: list[Checkpoint], usable: list[Checkpoint]
) -> str:
    last = next((c for c in reversed(recorded) if c.step == step), None)
    if last is None:
        why = f"{run.id} has no checkpoint of step {step}"
    elif last.state in ("torn", "missed"):
        why = f"{describe(run, last)} was {last.state}" + f": {last.problem}" * bool(last.problem)
    else:
        why = unavailable(run, last)
    steps = sorted({c.step for c in usable if c.step is not None})
    named = "…, " * (len(steps) > _MAX_STEPS_NAMED) + ", ".join(map(str, steps[-_MAX_STEPS_NAMED:]))
    return why + f". Steps that can be had: {named}" * bool(steps)


def _why_none(run: RunFolder, recorded: list[Checkpoint], usable: list[Checkpoint]) -> str:
    if usable:
        step = usable[0].step
        ask = "" if step is None else f"; if it is this run's, ask for it as {run.id}@{step}"
        return f"another run may have written {describe(run, usable[0])}{ask}"
    if recorded:
        return f"no good checkpoint of {run.id} is left, on disk or in the store; see guard show"
    return f"{run.id} has no checkpoint"


def restore(run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress) -> Iterator[str]:
    """See that the recorded bytes are where the run wrote them, and yield what that took.

    Raises GuardError if they cannot be had.
    """
    home = run.resolve(checkpoint.path)
    if differing := differing_files(run, checkpoint, on_progress):
        if not is_stored(run, checkpoint):
            raise UnavailableError(unavailable(run, checkpoint))
        _remove_drafts({path.parent for path in differing})
        if any(map(os.path.lexists, differing)):
            yield set_aside(run, checkpoint, on_progress)
        Store(run.runs_dir).restore(run, checkpoint, home, on_progress=on_progress)
        date_as_written(home, checkpoint)
    if differing or not checkpoint.present:
        displaced = [replace(c, present=False) for c in _sharing_files(run, checkpoint)]
        amend(run, [*displaced, replace(checkpoint, present=True)])


def set_aside(run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress) -> str:
    """Move whatever is in the checkpoint's place out of the way, and say where to."""
    _keep_for_its_own_run(run, checkpoint, on_progress)
    place = move(run, checkpoint, run.path / "set-aside")
    return f"what was at {shown(run.resolve(checkpoint.path))} is kept as {shown(place)}."


def move(run: RunFolder, checkpoint: Checkpoint, folder: Path) -> Path:
    """Rename what is at the checkpoint's path into `folder`, and return its new path.

    From another filesystem it goes to a hidden folder beside it, as a copy might not fit.
    """
    try:
        return _rename(run, checkpoint, folder)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    return _rename(run, checkpoint, place_of(run, checkpoint) / f".guard-{run.id}")


def place_of(run: RunFolder, checkpoint: Checkpoint) -> Path:
    """The folder in which a trainer would write the next one."""
    path = run.resolve(checkpoint.path)
    return path if _is_group(checkpoint) else path.parent


def files_of(run: RunFolder, checkpoint: Checkpoint) -> set[Path]:
    return set(map(run.resolve, file_hashes(checkpoint) or [checkpoint.path]))


def date_as_written(path: Path, checkpoint: Checkpoint) -> None:
    """Trainers prune by date, and guard tells a new save from an old one by it."""
    written_ns = to_ns(checkpoint.written_at)
    for file in [*(path / file.path for file in checkpoint.files or ()), path]:
        with suppress(PermissionError):  # a group's folder may be someone else's
            os.utime(file, ns=(written_ns, written_ns))


def amend(run: RunFolder, changed: list[Checkpoint]) -> None:
    """Record new facts about an ended run's checkpoints."""
    by_number = {c.number: c for c in (*recorded_checkpoints(run), *changed)}
    if (lock := take_lock(run)) is None:
        raise GuardError(f"{run.id} is live")
    try:
        jsonio.append_line(run.checkpoints_file, *changed)
        checkpoints = list(by_number.values())
        hashes = artifact_hashes(checkpoints)
        manifest = replace(run.read_manifest(), checkpoints=checkpoints, artifact_hashes=hashes)
        RunWriter(run).write_manifest(manifest)
        write_sums(run, hashes)
    finally:
        run.lock_file.unlink(missing_ok=True)
        os.close(lock)


def _remove_drafts(folders: set[Path]) -> None:
    """Those of a guard that was killed while it restored a file."""
    for draft in (draft for folder in folders for draft in folder.glob(".guard-[0-9]*-*-*.tmp")):
        pid = draft.name.split("-")[1]
        if pid.isdecimal() and not procfs.running(int(pid)):
            draft.unlink(missing_ok=True)


def _is_group(checkpoint: Checkpoint) -> bool:
    """Its folder may hold other things, which are none of its business."""
    name = undrafted(os.path.basename(checkpoint.path))
    return checkpoint.files is not None and not (is_checkpoint_folder(name) or name.isdigit())


def _rename(run: RunFolder, checkpoint: Checkpoint, folder: Path) -> Path:
    source = run.resolve(checkpoint.path)
    folders = (folder if number == 1 else folder / str(number) for number in count(1))
    target = next(f / source.name for f in folders if not os.path.lexists(f / source.name))
    names = [file.path for file in checkpoint.files or ()] if _is_group(checkpoint) else [""]
    for name in names:
        if os.path.lexists(source / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(source / name, target / name)
    return target


def _sharing_files(run: RunFolder, checkpoint: Checkpoint) -> list[Checkpoint]:
    files = files_of(run, checkpoint)
    others = (c for c in recorded_checkpoints(run) if c.present and c.number != checkpoint.number)
    return [c for c in others if files & files_of(run, c)]


def _keep_for_its_own_run(run: RunFolder, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
    """Another run's checkpoint goes into the store, where that run will look for it."""
    files = files_of(run, checkpoint)
    for other in all_runs(run.runs_dir) if os.path.isabs(checkpoint.path) else ():
        with suppress(GuardError, OSError):  # it has changed, or there is no room: it is still kept
            for theirs in read_checkpoints(other) if other.id != run.id else ():
                if theirs.present and theirs.state == "intact" and files & files_of(other, theirs):
                    store = Store(run.runs_dir)
                    store.store_checkpoint(other, theirs, "kept", on_progress=on_progress)
