"""The tracker's writer of the ledger, checkpoints.jsonl, and of SHA256SUMS.

To stay small in a run with very many checkpoints, it reads lines back from the file. For a version
that is on disk it keeps only its line's offset and its `DiskState.signature`.

A version that leaves its path is first *missing*: it may have been renamed, and turn up elsewhere.
Only `record_missing` writes that it is gone.

Files that were saved side by side share a line, and each has its own key. When one leaves, the line
is gone, but the others keep their keys, so that they do not pass for new saves.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from io import BufferedReader

from msgspec.structs import replace

from guard.checkpoints.grouping import CheckpointKey
from guard.core import jsonio
from guard.core.atomic import replacing
from guard.runs import checkpoints
from guard.runs.messages import CheckpointRecorded, Message, WarningMessage
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder

SizeAndTime = tuple[int | None, str]  # a line's `size_bytes` and `written_at`

NO_SIGNATURE = 0  # for a version that an earlier tracker recorded, until it is seen on disk
_SIGNATURE_BITS = 64
_MAX_MISSING = 1024


class LedgerWriter:
    def __init__(self, run: RunFolder, notify: Callable[[Message], None]) -> None:
        self._run = run
        self._notify = notify
        self._file: BufferedReader | None = None  # kept open, in case the run folder is deleted
        self._written_bytes = 0
        self._backlog = bytearray()  # lines not yet written, as when the disk is full
        self._present: dict[CheckpointKey, int] = {}  # line offset and signature, packed together
        self._missing: dict[int, tuple[int, CheckpointKey]] = {}  # by signature, to see a rename
        self._missing_unsigned: dict[SizeAndTime, list[int]] = {}
        self._unrecorded_missing: dict[int, None] = {}  # line offsets
        self._last_number = 0
        self.sums_are_stale = True

    def load(self, key_of: Callable[[Checkpoint], CheckpointKey]) -> None:
        """Read what earlier trackers of this run recorded."""
        if not self._run.checkpoints_file.exists():
            return
        self._file = self._run.checkpoints_file.open("rb")
        present: dict[int, int] = {}
        gone_siblings: dict[int, int] = {}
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
                if checkpoint.entry:
                    gone_siblings[checkpoint.number] = offset
        for _, offset in sorted(gone_siblings.items()):
            for key in self.sibling_keys(self._read_line(offset)).values():
                if os.path.exists(key.path):
                    self._present[key] = offset << _SIGNATURE_BITS | NO_SIGNATURE
        for _, offset in sorted(present.items()):
            checkpoint = self._read_line(offset)
            for key in self.sibling_keys(checkpoint).values() or [key_of(checkpoint)]:
                self.mark_missing(key)
                self._present[key] = offset << _SIGNATURE_BITS | NO_SIGNATURE

    def sibling_keys(self, checkpoint: Checkpoint) -> dict[str, CheckpointKey]:
        """The key of each of its files by name, if they were saved side by side."""
        if not checkpoint.entry:
            return {}
        folder = self._run.absolute(checkpoint.path)
        return {f.path: CheckpointKey(os.path.join(folder, f.path)) for f in checkpoint.files or ()}

    def close(self) -> None:
        if self._file:
            self._file.close()

    def present_keys(self) -> list[CheckpointKey]:
        return list(self._present)

    def signature(self, key: CheckpointKey) -> int | None:
        packed = self._present.get(key)
        return None if packed is None else packed % (1 << _SIGNATURE_BITS)

    def get(self, key: CheckpointKey) -> Checkpoint:
        return self._read_line(self._present[key] >> _SIGNATURE_BITS)

    def number_at(self, key: CheckpointKey) -> int | None:
        return self.get(key).number if key in self._present else None

    def confirm(self, key: CheckpointKey, signature: int) -> None:
        """Note that the recorded version is the one on disk, and has this signature."""
        self._present[key] += signature - self._present[key] % (1 << _SIGNATURE_BITS)

    def next_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def record(self, key: CheckpointKey, checkpoint: Checkpoint, signature: int) -> None:
        offset = self._append(checkpoint)
        if checkpoint.present:
            self._present[key] = offset << _SIGNATURE_BITS | signature

    def record_at(self, signatures: Mapping[CheckpointKey, int], checkpoint: Checkpoint) -> None:
        """Record a version whose files have these keys."""
        self.record_missing()
        offset = self._append(checkpoint)
        for key, signature in signatures.items():
            self._present[key] = offset << _SIGNATURE_BITS | signature

    def mark_missing(self, key: CheckpointKey) -> Checkpoint | None:
        """Note that the version recorded at `key` is no longer there, and return it."""
        if key not in self._present:
            return None
        offset, signature = divmod(self._present.pop(key), 1 << _SIGNATURE_BITS)
        checkpoint = self._read_line(offset)
        if checkpoint.present:
            self._unrecorded_missing[offset] = None
        if signature == NO_SIGNATURE:
            size_and_time = (checkpoint.size_bytes, checkpoint.written_at)
            self._missing_unsigned.setdefault(size_and_time, []).append(offset)
        else:
            self._missing[signature] = offset, key
        if len(self._missing) > _MAX_MISSING:
            del self._missing[next(iter(self._missing))]
        return checkpoint

    def take_missing(self, signature: int) -> tuple[Checkpoint, CheckpointKey] | None:
        """Take back the missing version with this signature, if there is one, and its old key."""
        if signature not in self._missing:
            return None
        offset, key = self._missing.pop(signature)
        self._unrecorded_missing.pop(offset, None)
        return self._read_line(offset), key

    def matches_missing(self, signature: int, size_and_time: SizeAndTime) -> bool:
        return signature in self._missing or bool(self._missing_unsigned.get(size_and_time))

    def take_missing_by_hash(
        self, size_and_time: SizeAndTime, sha256: str | None
    ) -> Checkpoint | None:
        """Like `take_missing`, for a version that left before its signature was known."""
        offsets = self._missing_unsigned.get(size_and_time, [])
        for offset in offsets:
            if (checkpoint := self._read_line(offset)).sha256 == sha256:
                offsets.remove(offset)
                return checkpoint
        return None

    def record_missing(self) -> None:
        """Append a line with `present` false for each version that has not turned up."""
        while self._unrecorded_missing:
            offset = next(iter(self._unrecorded_missing))
            del self._unrecorded_missing[offset]
            checkpoint = self._read_line(offset)
            gone = self._append(replace(checkpoint, present=False))
            for key in self.sibling_keys(checkpoint).values():
                if self.number_at(key) == checkpoint.number:
                    self._present[key] = gone << _SIGNATURE_BITS | (self.signature(key) or 0)

    @property
    def is_behind(self) -> bool:
        """Whether `save` has anything to write."""
        return self.sums_are_stale or bool(self._backlog)

    def save(self) -> None:
        """Make the ledger durable, and SHA256SUMS agree with it."""
        self._flush()
        try:
            if self._file:
                self._recreate_if_deleted()
                os.fsync(self._file.fileno())
            with replacing(self._run.sums_file) as file:
                file.writelines(self._sum_lines())
            self.sums_are_stale = False
        except OSError as error:
            self._warn(error)

    def _sum_lines(self) -> Iterator[bytes]:
        for key in self._present:
            checkpoint = self.get(key)
            is_entry = not checkpoint.entry or key.path.endswith(f"/{checkpoint.entry}")
            if checkpoint.present and is_entry:
                for path, sha256 in checkpoints.file_hashes(checkpoint).items():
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
                self._recreate_if_deleted()
                with self._run.checkpoints_file.open("ab", buffering=0) as file:
                    while self._backlog:
                        count = file.write(self._backlog)
                        self._written_bytes += count
                        del self._backlog[:count]
        except OSError as error:
            self._warn(error)

    def _recreate_if_deleted(self) -> None:
        """Create the ledger if it does not exist, with all its lines if it was deleted."""
        path = self._run.checkpoints_file
        if self._file and path.exists():
            return
        with replacing(path, sync=False) as file:
            if self._file:
                self._file.seek(0)
                file.writelines(self._file)
        self.close()
        self._file = path.open("rb")

    def _read_line(self, offset: int) -> Checkpoint:
        line = b""
        if self._file and offset < self._written_bytes:
            self._file.seek(offset)
            line = self._file.readline()
        if not line.endswith(b"\n"):
            start = max(0, offset - self._written_bytes)
            line += self._backlog[start : self._backlog.index(b"\n", start)]
        return jsonio.decode(line, Checkpoint)

    def _warn(self, error: OSError) -> None:
        message = f"cannot record checkpoints in {self._run.path}: {error.strerror}."
        self._notify(WarningMessage("checkpoint_records", f"{message} The run goes on."))
