"""Which checkpoint a user means, and its bytes as they were recorded.

run, checkpoint = select(runs_dir, "baseline@400")
with materialized(run, checkpoint) as path:
    ...
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from guard.checkpoints.hashing import hash_files
from guard.core import procfs
from guard.core.errors import GuardError, UsageError
from guard.runs.folder import RunFolder
from guard.runs.ledger import file_hashes, read_checkpoints
from guard.runs.lookup import find_run
from guard.runs.records import Checkpoint
from guard.store import Store
from guard.store.disk import Disk
from guard.supervisor.recovery import current_manifest
from guard.workflows.ranking import abandoned, by_loss

OnProgress = Callable[[str, int, int], None]  # label, bytes done, bytes in all

_MOST_STEPS_NAMED = 10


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
    left_behind = abandoned(current_manifest(run).attempts, recorded)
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
    by_number = {c.number: c for c in (*current_manifest(run).checkpoints, *read_checkpoints(run))}
    return [by_number[number] for number in sorted(by_number)]


def is_usable(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """Whether it was whole, as far as guard could tell, and may still be had."""
    if checkpoint.state not in ("intact", "unchecked") or not checkpoint.sha256:
        return False
    there = checkpoint.present and os.path.exists(run.resolve(checkpoint.path))
    return there or is_stored(run, checkpoint)


def is_stored(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """The store is asked, not the record: `guard store add` may have kept it too."""
    disk = Disk(run.runs_dir)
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


def shown(path: Path | str) -> str:
    """A path for a message: relative, if it lies under the current directory."""
    try:
        return os.fspath(Path(path).relative_to(Path.cwd()))
    except (OSError, ValueError):
        return os.fspath(path)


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
    named = "…, " * (len(steps) > _MOST_STEPS_NAMED) + ", ".join(
        map(str, steps[-_MOST_STEPS_NAMED:])
    )
    return why + f". Steps that can be had: {named}" * bool(steps)


def _why_none(run: RunFolder, recorded: list[Checkpoint], usable: list[Checkpoint]) -> str:
    if usable:
        step = usable[0].step
        ask = "" if step is None else f"; if it is this run's, ask for it as {run.id}@{step}"
        return f"another run may have written {describe(run, usable[0])}{ask}"
    if recorded:
        return f"no good checkpoint of {run.id} is left, on disk or in the store; see guard show"
    return f"{run.id} has no checkpoint"
