"""Copying a run's checkpoints into the store, and compressing them there.

A checkpoint can be lost until its copy exists. So a large one is first stored as it is, and is
compressed only if it is kept, once nothing else is waiting.
"""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from guard.checkpoints.holds import RunHolds
from guard.checkpoints.retention_rules import LARGE_BYTES, room_to_leave
from guard.core.progress import OnProgress
from guard.runs.command_line import line_in
from guard.runs.messages import Message, Progress, WarningMessage
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.store import ChangedError, Hold, HoldKind, NoRoomError, Store

_CORES_PER_THREAD = 4  # while the trainer runs
_PROGRESS_EVERY_S = 0.2


def store_quickly(
    store: Store,
    run: RunFolder,
    checkpoint: Checkpoint,
    kind: HoldKind,
    on_progress: OnProgress,
    bases: Sequence[Hold] = (),
) -> Hold:
    """As plain copies if it is large. If it is small or they do not fit, it is compressed."""
    if (checkpoint.size_bytes or 0) >= LARGE_BYTES:
        with suppress(NoRoomError):
            return store.store_checkpoint(
                run, checkpoint, kind, compress=False, on_progress=on_progress
            )
    return store.store_checkpoint(run, checkpoint, kind, delta=bases, on_progress=on_progress)


class _Cancelled(Exception):
    """The copy or compression that is under way is no longer wanted."""


class Copier:
    """Does the slow work for `Retention`. Another thread may cancel it."""

    def __init__(
        self, run: RunFolder, manifest: Manifest, holds: RunHolds, notify: Callable[[Message], None]
    ) -> None:
        self._run, self._manifest, self._holds, self._notify = run, manifest, holds, notify
        self._failed: set[tuple[int, str | None]] = set()  # numbers and hashes
        self._compression_tried: set[int] = set()  # numbers
        self._may_compress = True
        self._final_numbers: Collection[int] | None = None
        self._progress_at_s, self._most_left_bytes = 0.0, 0

    @property
    def has_attempt_ended(self) -> bool:
        return self._final_numbers is not None

    def attempt_ended(self, wanted_numbers: Collection[int]) -> None:
        """Cancel work on any other checkpoint, and use all cores from now on. Thread-safe."""
        self._final_numbers = wanted_numbers

    def stop_compressing(self) -> None:
        """Thread-safe."""
        self._may_compress = False

    def has_failed(self, checkpoint: Checkpoint) -> bool:
        return (checkpoint.number, checkpoint.sha256) in self._failed

    def copy_until(
        self, due_s: float, checkpoints: list[Checkpoint], kinds: Mapping[int, HoldKind]
    ) -> None:
        """Copy them in order, until that monotonic time has passed. `kinds` is by number."""
        sizes = [checkpoint.size_bytes or 0 for checkpoint in checkpoints]
        store, left_bytes = self._store_for(max(sizes, default=0)), sum(sizes)
        total_bytes = self._most_left_bytes = max(self._most_left_bytes, left_bytes)
        for checkpoint, size_bytes in zip(checkpoints, sizes, strict=True):
            self._copy(store, checkpoint, kinds[checkpoint.number])
            left_bytes -= size_bytes
            self._show_progress("storing checkpoints", total_bytes - left_bytes, total_bytes)
            if time.monotonic() > due_s:
                break

    def compress_next(self) -> bool:
        """Compress the oldest kept checkpoint that has plain copies. Each gets one try."""
        for hold in self._holds.with_plain_copies() if self._may_compress else ():
            if hold.kind == "kept" and hold.checkpoint.number not in self._compression_tried:
                self._compression_tried.add(hold.checkpoint.number)
                with suppress(NoRoomError, _Cancelled):
                    self._compress(hold)
                return True
        return False

    def _copy(self, store: Store, checkpoint: Checkpoint, kind: HoldKind) -> None:
        self._failed.add(version := (checkpoint.number, checkpoint.sha256))
        try:
            bases = self._holds.near(checkpoint) if kind == "kept" else []
            on_progress = self._progress_of(checkpoint)
            self._holds.add(store_quickly(store, self._run, checkpoint, kind, on_progress, bases))
            self._failed.remove(version)
        except (ChangedError, _Cancelled):
            pass  # overwritten or no longer needed; the next plan takes that into account
        except NoRoomError:
            message = (
                f"there is no room to store a copy of {self._run.resolve(checkpoint.path)}. Older "
                "copies stay, and the run carries on. See --keep, and: "
                f"{line_in(self._run.runs_dir, 'store size')}"
            )
            self._notify(WarningMessage("store_full", message))

    def _compress(self, hold: Hold) -> None:
        def on_progress(label: str, done_bytes: int, total_bytes: int) -> None:
            if not self._may_compress:
                raise _Cancelled
            self._progress_of(hold.checkpoint)(label, done_bytes, total_bytes)

        store = self._store_for(hold.checkpoint.size_bytes or 0)
        store.compress(hold, delta=self._holds.near(hold.checkpoint), on_progress=on_progress)

    def _progress_of(self, checkpoint: Checkpoint) -> OnProgress:
        def on_progress(label: str, done_bytes: int, total_bytes: int) -> None:
            if self._final_numbers is not None and checkpoint.number not in self._final_numbers:
                raise _Cancelled
            if total_bytes >= LARGE_BYTES:
                self._show_progress(label, done_bytes, total_bytes)

        return on_progress

    def _show_progress(self, label: str, done_bytes: int, total_bytes: int) -> None:
        if time.monotonic() - self._progress_at_s >= _PROGRESS_EVERY_S:
            self._progress_at_s = time.monotonic()
            self._notify(Progress(label, done_bytes, total_bytes))

    def _store_for(self, next_save_bytes: int) -> Store:
        """The store, set to leave a live trainer most of the cores and room for its next save."""
        run, manifest = self._run, self._manifest
        if self.has_attempt_ended:
            return Store(run.runs_dir, min_free_bytes=room_to_leave(run, manifest, 0))
        threads = max(1, len(os.sched_getaffinity(0)) // _CORES_PER_THREAD)
        floor_bytes = room_to_leave(run, manifest, next_save_bytes)
        return Store(run.runs_dir, threads=threads, min_free_bytes=floor_bytes)
