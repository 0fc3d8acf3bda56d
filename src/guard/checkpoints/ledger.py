"""The writer of checkpoints.jsonl and SHA256SUMS.

The ledger is its memory: of a version that is still on disk it keeps only where its line starts
and a signature of its files, and of one that is gone, nothing.
"""

import os
from collections.abc import Callable, Iterator
from io import BufferedReader

from msgspec.structs import replace

from guard.core import jsonio
from guard.core.atomic import replacing
from guard.runs import checkpoints
from guard.runs.messages import CheckpointRecorded, Message, WarningMessage
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder

Likeness = tuple[int | None, str]  # what the ledger keeps of a snapshot: size and time

UNSEEN = 0  # the signature of a version that an earlier tracker recorded
_SIGNATURE_BITS = 64
_MAX_DEPARTED = 1024


class LedgerWriter:
    def __init__(self, run: RunFolder, notify: Callable[[Message], None]) -> None:
        self._run = run
        self._notify = notify
        self._file: BufferedReader | None = None  # held open, it outlives a deleted run folder
        self._written_bytes = 0
        self._backlog = bytearray()  # lines that a full disk has yet to take
        self._held: dict[str, int] = {}  # by unit: its line's offset, then its signature
        self._departed: dict[int, int] = {}  # offsets by signature, in case it was a rename
        self._departed_unseen: dict[Likeness, list[int]] = {}
        self._unannounced: dict[int, None] = {}
        self._last_number = 0
        self.sums_are_stale = True

    def load(self, unit_of: Callable[[Checkpoint], str]) -> None:
        """Carry on from what is already recorded."""
        if not self._run.checkpoints_file.exists():
            return
        self._file = self._run.checkpoints_file.open("rb")
        present: dict[int, int] = {}
        for line in self._file:
            offset, self._written_bytes = self._written_bytes, self._written_bytes + len(line)
            if not line.endswith(b"\n"):
                self._backlog += b"\n"
            try:
                checkpoint = jsonio.decode(line, Checkpoint)
            except ValueError:
                continue  # cut short by a crash
            self._last_number = max(self._last_number, checkpoint.number)
            present[checkpoint.number] = offset
            if not checkpoint.present:
                del present[checkpoint.number]
        for _, offset in sorted(present.items()):
            unit = unit_of(self._line(offset))
            self.depart(unit)
            self._held[unit] = offset << _SIGNATURE_BITS | UNSEEN

    def close(self) -> None:
        if self._file:
            self._file.close()

    def units(self) -> list[str]:
        return list(self._held)

    def signature(self, unit: str) -> int | None:
        held = self._held.get(unit)
        return None if held is None else held % (1 << _SIGNATURE_BITS)

    def get(self, unit: str) -> Checkpoint:
        return self._line(self._held[unit] >> _SIGNATURE_BITS)

    def confirm(self, unit: str, signature: int) -> None:
        """The recorded version is what is on disk, with this signature."""
        self._held[unit] += signature - self._held[unit] % (1 << _SIGNATURE_BITS)

    def next_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def record(self, unit: str, checkpoint: Checkpoint, signature: int) -> None:
        offset = self._append(checkpoint)
        if checkpoint.present:
            self._held[unit] = offset << _SIGNATURE_BITS | signature

    def depart(self, unit: str) -> Checkpoint | None:
        """The unit's version is no longer there. `announce` says so, unless it turns up first."""
        if unit not in self._held:
            return None
        offset, signature = divmod(self._held.pop(unit), 1 << _SIGNATURE_BITS)
        checkpoint = self._line(offset)
        self._unannounced[offset] = None
        if signature == UNSEEN:
            likeness = (checkpoint.size_bytes, checkpoint.written_at)
            self._departed_unseen.setdefault(likeness, []).append(offset)
        else:
            self._departed[signature] = offset
        if len(self._departed) > _MAX_DEPARTED:
            del self._departed[next(iter(self._departed))]
        return checkpoint

    def reclaim(self, signature: int) -> Checkpoint | None:
        """The departed version whose files these are."""
        if (offset := self._departed.pop(signature, None)) is None:
            return None
        self._unannounced.pop(offset, None)
        return self._line(offset)

    def may_reclaim(self, signature: int, likeness: Likeness) -> bool:
        return signature in self._departed or bool(self._departed_unseen.get(likeness))

    def reclaim_unseen(self, likeness: Likeness, sha256: str | None) -> Checkpoint | None:
        """The version with these bytes that left before this tracker could see its files."""
        offsets = self._departed_unseen.get(likeness, [])
        for offset in offsets:
            if (checkpoint := self._line(offset)).sha256 == sha256:
                offsets.remove(offset)
                return checkpoint
        return None

    def announce(self) -> None:
        while self._unannounced:
            offset = next(iter(self._unannounced))
            del self._unannounced[offset]
            self._append(replace(self._line(offset), present=False))

    @property
    def is_behind(self) -> bool:
        return self.sums_are_stale or bool(self._backlog)

    def save(self) -> None:
        """Make the ledger durable, and SHA256SUMS agree with it."""
        self._flush()
        try:
            if self._file:
                self._open_again_if_lost()
                os.fsync(self._file.fileno())
            with replacing(self._run.sums_file) as file:
                file.writelines(self._sum_lines())
            self.sums_are_stale = False
        except OSError as error:
            self._complain(error)

    def _sum_lines(self) -> Iterator[bytes]:
        for unit in self._held:
            for path, sha256 in checkpoints.file_hashes(self.get(unit)).items():
                yield checkpoints.sum_line(path, sha256)

    def _append(self, checkpoint: Checkpoint) -> int:
        offset = self._written_bytes + len(self._backlog)
        self._backlog += jsonio.encode(checkpoint)
        self.sums_are_stale = True
        self._flush()
        self._notify(CheckpointRecorded(checkpoint))
        return offset

    def _flush(self) -> None:
        try:
            if self._backlog:
                self._open_again_if_lost()
                with self._run.checkpoints_file.open("ab", buffering=0) as file:
                    while self._backlog:
                        count = file.write(self._backlog)
                        self._written_bytes += count
                        del self._backlog[:count]
        except OSError as error:
            self._complain(error)

    def _open_again_if_lost(self) -> None:
        """Create the ledger, with all that it held if someone has deleted it."""
        path = self._run.checkpoints_file
        if self._file and path.exists():
            return
        with replacing(path, sync=False) as file:
            if self._file:
                self._file.seek(0)
                file.writelines(self._file)
        self.close()
        self._file = path.open("rb")

    def _line(self, offset: int) -> Checkpoint:
        line = b""
        if self._file and offset < self._written_bytes:
            self._file.seek(offset)
            line = self._file.readline()
        if not line.endswith(b"\n"):
            start = max(0, offset - self._written_bytes)
            line += self._backlog[start : self._backlog.index(b"\n", start)]
        return jsonio.decode(line, Checkpoint)

    def _complain(self, error: OSError) -> None:
        message = f"cannot record checkpoints in {self._run.path}: {error.strerror}."
        self._notify(WarningMessage("checkpoint_records", f"{message} The run goes on."))
