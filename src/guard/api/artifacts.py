"""The ledger of a notebook's run, which has no tracker and records only what it is asked to."""

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from guard.checkpoints import validate
from guard.checkpoints.grouping import CheckpointKey, DiskState, Grouping
from guard.checkpoints.health import HealthCheck
from guard.core import jsonio
from guard.core.clock import stamp_of_ns
from guard.core.errors import GuardError
from guard.core.hashing import Changed
from guard.core.paths import within
from guard.runs import checkpoints
from guard.runs.records import Checkpoint, CheckpointFile, Search
from guard.runs.run import RunFolder
from guard.watch.walk import SkipList, Walk


class ArtifactLedger:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._health = HealthCheck(run)
        self._versions: dict[int, Checkpoint] = {}  # by number
        self._present: dict[CheckpointKey, tuple[int, int]] = {}  # number and signature

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return list(self._versions.values())

    def add(self, path: Path, step: int | None) -> Checkpoint:
        """Record a file or folder of any name. Raises GuardError if it cannot be read."""
        return self._add(*_stat(path), step)

    def add_checkpoints_in(self, folder: Path, since_ns: int) -> None:
        """Record the checkpoints under `folder` that were saved since `since_ns`, oldest first."""
        grouping = Grouping(Search())
        found = {key: grouping.stat(key) for key in _keys_in(folder, self._run, grouping)}
        new = {key: state for key, state in found.items() if state and state.saved_ns >= since_ns}
        for key in sorted(new, key=lambda key: new[key].saved_ns):
            others = (other for other in self._present if other != key and not other.is_group)
            is_nested = any(within(key.path, other.path) for other in others)
            if not is_nested and not grouping.is_draft(key, new[key]):
                self._add(key, new[key], None)

    def record_deletions(self) -> None:
        """Mark the checkpoints that no longer exist as gone, and write SHA256SUMS."""
        for key in [key for key in self._present if not os.path.exists(key.path)]:
            self._record_gone(key)
        checkpoints.write_sums(self._run, checkpoints.artifact_hashes(self.checkpoints))

    def _add(self, key: CheckpointKey, on_disk: DiskState, step: int | None) -> Checkpoint:
        number, signature = self._present.get(key, (0, 0))
        if signature == on_disk.signature:
            known = self._versions[number]
            return known if step is None else self._record(replace(known, step=step))
        sha256, files = _digest(key, on_disk)
        validation = validate.check(key, on_disk, began_ns=0, health=self._health)
        if number:
            self._record_gone(key)
        checkpoint = Checkpoint(
            number=len(self._versions) + 1,
            path=self._run.recorded(key.path),
            step=validation.step if step is None else step,
            epoch=validation.epoch,
            role=validation.role,
            size_bytes=on_disk.size_bytes,
            sha256=sha256,
            state=validation.state,
            finite=validation.finite,
            problem=validation.problem,
            evidence="api",
            written_at=stamp_of_ns(on_disk.modified_ns),
            files=files,
        )
        self._present[key] = checkpoint.number, on_disk.signature
        return self._record(checkpoint)

    def _record_gone(self, key: CheckpointKey) -> None:
        self._record(replace(self._versions[self._present.pop(key)[0]], present=False))

    def _record(self, checkpoint: Checkpoint) -> Checkpoint:
        self._versions[checkpoint.number] = checkpoint
        jsonio.append_line(self._run.checkpoints_file, checkpoint)
        return checkpoint


def sha256_of(path: Path) -> str:
    """The hash that the file or folder would be recorded with."""
    return _digest(*_stat(path))[0]


def _stat(path: Path) -> tuple[CheckpointKey, DiskState]:
    key = CheckpointKey(os.path.realpath(path))
    if (on_disk := Grouping(Search(pattern=["*"])).stat(key)) is None:
        raise GuardError(f"cannot record {path}: it is not a file, or a folder with files in it")
    return key, on_disk


def _digest(key: CheckpointKey, on_disk: DiskState) -> tuple[str, list[CheckpointFile] | None]:
    try:
        return validate.digest(key, on_disk, lambda _: None)
    except Changed as error:
        raise GuardError(f"{error}; record it once it is written") from None
    except OSError as error:
        raise GuardError(f"cannot read {key.path}: {error.strerror}") from None


def _keys_in(folder: Path, run: RunFolder, grouping: Grouping) -> Iterator[CheckpointKey]:
    top = os.path.realpath(folder)
    if grouping.is_checkpoint_folder(top):
        yield CheckpointKey(top)
        return
    for entry in Walk([top]).files(SkipList(run.runs_dir), is_leaf=grouping.is_checkpoint_folder):
        if entry.is_dir(follow_symlinks=False):
            yield CheckpointKey(entry.path)
        elif key := grouping.key_of_file(entry.path):
            yield key
