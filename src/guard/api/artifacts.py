"""The ledger of a run with no supervisor, which knows only of the files that it is told of."""

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from guard.checkpoints import validate
from guard.checkpoints.grouping import DiskState, Grouping, location
from guard.core import jsonio
from guard.core.clock import stamp_of_ns
from guard.core.errors import GuardError
from guard.core.hashing import Changed
from guard.core.paths import within
from guard.runs import checkpoints
from guard.runs.records import Checkpoint, CheckpointFile, Search
from guard.runs.run import RunFolder


class ArtifactLedger:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._versions: dict[int, Checkpoint] = {}  # by number
        self._held: dict[str, tuple[int, int]] = {}  # by unit: its number and its signature

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return list(self._versions.values())

    def add(self, path: Path, step: int | None) -> Checkpoint:
        return self._add(*_snapshot(path), step)

    def add_checkpoints_in(self, folder: Path, since_ns: int) -> None:
        units = Grouping(Search())
        found = {unit: units.snapshot(unit) for unit in _units_in(folder, self._run, units)}
        new = {u: s for u, s in found.items() if s and s.saved_ns >= since_ns}
        for unit in sorted(new, key=lambda unit: new[unit].saved_ns):
            in_a_held_folder = any(h != unit and within(location(unit), h) for h in self._held)
            if not in_a_held_folder and not units.is_draft(unit, new[unit]):
                self._add(unit, new[unit], None)

    def record_deletions(self) -> None:
        for unit in [unit for unit in self._held if not os.path.exists(location(unit))]:
            self._depart(unit)
        checkpoints.write_sums(self._run, checkpoints.artifact_hashes(self.checkpoints))

    def _add(self, unit: str, snapshot: DiskState, step: int | None) -> Checkpoint:
        number, signature = self._held.get(unit, (0, 0))
        if signature == snapshot.signature:
            known = self._versions[number]
            return known if step is None else self._record(replace(known, step=step))
        sha256, files = _digest(unit, snapshot)
        verdict = validate.check(unit, snapshot, began_ns=0)
        if number:
            self._depart(unit)
        checkpoint = Checkpoint(
            number=len(self._versions) + 1,
            path=self._run.recorded(location(unit)),
            step=verdict.step if step is None else step,
            role=verdict.role,
            size_bytes=snapshot.size_bytes,
            sha256=sha256,
            state=verdict.state,
            problem=verdict.problem,
            written_at=stamp_of_ns(snapshot.modified_ns),
            files=files,
        )
        self._held[unit] = checkpoint.number, snapshot.signature
        return self._record(checkpoint)

    def _depart(self, unit: str) -> None:
        self._record(replace(self._versions[self._held.pop(unit)[0]], present=False))

    def _record(self, checkpoint: Checkpoint) -> Checkpoint:
        self._versions[checkpoint.number] = checkpoint
        jsonio.append_line(self._run.checkpoints_file, checkpoint)
        return checkpoint


def sha256_of(path: Path) -> str:
    """The hash that the file or folder would be recorded with."""
    return _digest(*_snapshot(path))[0]


def _snapshot(path: Path) -> tuple[str, DiskState]:
    unit = os.path.realpath(path)
    if (snapshot := Grouping(Search(pattern=["*"])).snapshot(unit)) is None:
        raise GuardError(f"cannot record {path}: it is not a file, or a folder with files in it")
    return unit, snapshot


def _digest(unit: str, snapshot: DiskState) -> tuple[str, list[CheckpointFile] | None]:
    try:
        return validate.digest(unit, snapshot, lambda _: None)
    except Changed as error:
        raise GuardError(f"{error}; record it once it is written") from None
    except OSError as error:
        raise GuardError(f"cannot read {location(unit)}: {error.strerror}") from None


def _units_in(top: Path, run: RunFolder, units: Grouping) -> Iterator[str]:
    for folder, subfolders, files in os.walk(os.path.realpath(top)):
        if units.is_checkpoint_folder(folder):
            subfolders.clear()
            yield folder
            continue
        subfolders[:] = [
            name for name in subfolders if name[0] != "." and Path(folder, name) != run.runs_dir
        ]
        yield from filter(None, (units.of_file(f"{folder}/{name}") for name in files))
