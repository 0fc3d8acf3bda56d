"""Copying checkpoints into the store: the safety copy, and those that --keep asks for.

A checkpoint can be lost until its copy exists. So a large one is first stored as it is, and is
compressed only if it is kept, once nothing else is waiting.
"""

import os
import time
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from guard.checkpoints.pending import TORN_FOLDER_S
from guard.checkpoints.retention_rules import (
    LARGE_BYTES,
    keep_setting,
    plan_holds,
    room_to_leave,
    worth_storing,
)
from guard.core import jsonio
from guard.core.errors import GuardError
from guard.core.progress import OnProgress
from guard.runs.checkpoints import file_hashes, read_checkpoints
from guard.runs.command_line import line_in
from guard.runs.drafts import Drafts
from guard.runs.good import is_whole
from guard.runs.messages import CheckpointsStored, Message, Progress, WarningMessage
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.store import ChangedError, DamagedError, Hold, HoldKind, NoRoomError, Store
from guard.store.repository import Repository, listing

_CORES_PER_THREAD = 4  # while the trainer runs
_PROGRESS_EVERY_S = 0.2
_MIN_TIMEOUT_S, _MAX_TIMEOUT_S = 0.5, 30.0  # to wait for other writers of the store
_PLANNING_SHARE = 0.05  # a plan looks at every checkpoint of the run, and there may be thousands
_NEARBY_HOLDS = 8  # on each side, among which a base is sought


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


class _CopyNotNeeded(Exception):
    """The run has ended, and the checkpoint that was being copied is safe where it is."""


class _StoreBusy(Exception):
    """Another process is writing to the store, and may do so for hours."""


class Retention:
    """Keeps the run's holds in the store in line with `plan_holds`."""

    def __init__(
        self, run: RunFolder, manifest: Manifest, notify: Callable[[Message], None]
    ) -> None:
        self._run, self._manifest, self._notify = run, manifest, notify
        self._keep = keep_setting(manifest)
        self._store, self._repository = Store(run.runs_dir), Repository(run.runs_dir)
        self._failed: set[tuple[int, str | None]] = set()
        self._compression_tried: set[int] = set()  # numbers: each gets one try
        self._final_plan: dict[int, HoldKind] | None = None
        self._completed, self._may_compress = False, True
        self._timeout_s = _MIN_TIMEOUT_S
        self._progress_at_s, self._most_left_bytes = 0.0, 0
        self._known_holds: list[Hold] = []  # in order of number. Nothing else changes them
        self._newest_held = max((h.checkpoint.number for h in self._holds()), default=0)
        self.rest_s = 0.0  # to wait before the next `catch_up`, so that planning costs little

    def catch_up(self) -> None:
        """Store what is wanted, newest first, and only then release what it replaces."""
        with self._warning_of_errors():
            while self._store_some():
                pass

    def compress_next(self) -> bool:
        """Compress the oldest kept checkpoint that has plain copies. False if there is none."""
        with self._warning_of_errors():
            plain = {path.name for path in listing(self._repository.plain_dir)}
            for hold in self._holds() if plain and self._may_compress else ():
                checkpoint, hashes = hold.checkpoint, (file.sha256 for file in hold.files)
                is_wanted = hold.kind == "kept" and checkpoint.number not in self._compression_tried
                if is_wanted and not plain.isdisjoint(hashes):
                    self._compression_tried.add(checkpoint.number)
                    with suppress(NoRoomError, _CopyNotNeeded):
                        self._compress(hold)
                    return True
        return False

    def _compress(self, hold: Hold) -> None:
        def on_progress(label: str, done_bytes: int, total_bytes: int) -> None:
            if not self._may_compress:
                raise _CopyNotNeeded
            self._progress_of(hold.checkpoint)(label, done_bytes, total_bytes)

        size_bytes = hold.checkpoint.size_bytes or 0
        store, bases = self._store_for(size_bytes), self._nearby_holds(hold.checkpoint)
        store.compress(hold, delta=bases, on_progress=on_progress)

    def stop_compressing(self) -> None:
        """Leave the plain copies as they are, since guard must end soon. Thread-safe."""
        self._may_compress = False

    @contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except (GuardError, OSError) as error:
            self._notify(
                WarningMessage("store", f"cannot keep checkpoints: {error}. The run carries on.")
            )

    def attempt_ended(self, *, completed: bool) -> None:
        """Note that the ledger is final, which may cancel the copy under way. Thread-safe.

        A run that has not `completed` keeps its safety copy.
        """
        self._completed = completed
        self._final_plan = self._plan(list(self._known_holds))[0]

    def mark_ledger(self) -> None:
        """Correct each ledger line's `stored`. Call only once the tracker has ended."""
        checkpoints = read_checkpoints(self._run)
        held = _held_numbers(self._holds(), checkpoints)
        wrong = [c for c in checkpoints if c.stored != (c.number in held)]
        if wrong:
            lines = (replace(c, stored=not c.stored) for c in wrong)
            jsonio.append_line(self._run.checkpoints_file, *lines)

    def _holds(self) -> list[Hold]:
        """They are read again only if the store has other ones, as when it was deleted."""
        names = (path.name for path in self._repository.hold_files(self._run.id))
        if sum(not name.startswith("branch") for name in names) != len(self._known_holds):
            self._known_holds = [h for h in self._store.holds(self._run) if h.kind != "branch"]
        return list(self._known_holds)

    def _plan(self, holds: list[Hold]) -> tuple[dict[int, HoldKind], list[Checkpoint]]:
        stored = defaultdict[int, list[Checkpoint]](list)
        for hold in holds:
            stored[hold.checkpoint.number].append(hold.checkpoint)
        checkpoints, drafted = read_checkpoints(self._run), Drafts(self._run).made_at_s().keys()
        for checkpoint in checkpoints if drafted else ():  # a draft outlasts its file
            checkpoint.present |= not drafted.isdisjoint(file_hashes(checkpoint).values())
        known = [self._storable_version(c, stored[c.number]) for c in checkpoints]
        held, attempts = _held_numbers(holds, known), self._manifest.attempts
        return plan_holds(known, self._keep, held, attempts, completed=self._completed), known

    def _storable_version(self, checkpoint: Checkpoint, stored: list[Checkpoint]) -> Checkpoint:
        """The checkpoint, or its stored version if it has since changed and cannot be stored."""
        if checkpoint.present and worth_storing(checkpoint, self._keep):
            return checkpoint
        if not stored or any(version.sha256 == checkpoint.sha256 for version in stored):
            return checkpoint
        return replace(stored[0], present=False)

    def _store_some(self) -> bool:
        """Release unwanted holds, and copy until a new plan is due. False if none was left."""
        began_s, holds = time.thread_time(), self._holds()
        plan, checkpoints = self._plan(holds)
        by_number = {c.number: c for c in checkpoints}
        have = {(h.checkpoint.number, h.checkpoint.sha256, h.kind) for h in holds}
        missing = [
            c for n, kind in plan.items() if (n, (c := by_number[n]).sha256, kind) not in have
        ]
        self.rest_s = (time.thread_time() - began_s) / _PLANNING_SHARE
        if checkpoints:  # with no ledger, as when the run's folder was deleted, release nothing
            self._release(holds, plan, missing)
        self._report(checkpoints, plan)
        untried = [c for c in missing if (c.number, c.sha256) not in self._failed]
        self._discard_drafts(checkpoints, untried)
        due_s, left_bytes = time.monotonic() + self.rest_s, sum(c.size_bytes or 0 for c in untried)
        self._most_left_bytes = max(self._most_left_bytes, left_bytes)
        store = self._store_for(max((c.size_bytes or 0 for c in untried), default=0))
        for checkpoint in untried:
            self._copy(store, checkpoint, plan[checkpoint.number])
            left_bytes -= checkpoint.size_bytes or 0
            most_bytes = self._most_left_bytes
            self._show_progress("storing checkpoints", most_bytes - left_bytes, most_bytes)
            if time.monotonic() > due_s:
                break
        return bool(untried)

    def _discard_drafts(self, checkpoints: list[Checkpoint], wanted: list[Checkpoint]) -> None:
        """One may be of a save that is about to be recorded, or that still lacks a part."""
        drafts = Drafts(self._run)
        if made_at_s := drafts.made_at_s():
            settled = checkpoints[:-1] + list(filter(is_whole, checkpoints[-1:]))
            known, needed = (
                {sha256 for c in some for sha256 in file_hashes(c).values()}
                for some in (settled, wanted)
            )
            for sha256 in made_at_s.keys() - needed:
                if sha256 in known or time.time() - made_at_s[sha256] > TORN_FOLDER_S:
                    drafts.discard(sha256)

    def _release(
        self, holds: list[Hold], plan: dict[int, HoldKind], missing: list[Checkpoint]
    ) -> None:
        """Release the holds that are not in the plan, but keep one for each copy still missing."""
        # What an earlier attempt kept is released only to make room under a new --keep N.
        kinds = ("safety", "kept") if isinstance(self._keep, int) else ("safety",)
        unwanted = [h for h in holds if h.kind in kinds and plan.get(h.checkpoint.number) != h.kind]
        unwanted.sort(key=lambda hold: (hold.checkpoint.role == "resume", hold.checkpoint.number))
        for checkpoint in missing[: len(unwanted)]:
            same_role = [h for h in unwanted if h.checkpoint.role == checkpoint.role]
            unwanted.remove((same_role or unwanted)[-1])
        for hold in unwanted:
            self._store.release(hold)
            self._known_holds.remove(hold)
        if unwanted:
            self._reclaim()

    def _reclaim(self) -> None:
        """Free released space, but give up on a busy store: the next copy matters more."""
        timeout_s = self._timeout_s if self._final_plan is None else _MAX_TIMEOUT_S
        deadline = time.monotonic() + timeout_s

        def while_waiting(label: str, done_bytes: int, total_bytes: int) -> None:
            if time.monotonic() > deadline:
                raise _StoreBusy

        try:
            self._store.reclaim(on_progress=while_waiting)
            self._timeout_s = _MIN_TIMEOUT_S
        except _StoreBusy:
            self._timeout_s = min(2 * timeout_s, _MAX_TIMEOUT_S)
        except DamagedError as error:
            self._notify(WarningMessage("store_damaged", f"cannot free older copies: {error}."))

    def _report(self, checkpoints: list[Checkpoint], plan: dict[int, HoldKind]) -> None:
        held = _held_numbers(self._known_holds, checkpoints)
        before, self._newest_held = self._newest_held, max(self._newest_held, *held, 0)
        passed = (c for c in checkpoints if before < c.number < self._newest_held)
        # An earlier attempt's copies were released by that attempt; they were not skipped.
        attempt = max((a.number for a in self._manifest.attempts), default=0)
        passed = (c for c in passed if c.attempt >= attempt)
        skipped = [c for c in passed if worth_storing(c, self._keep) and c.number not in plan]
        self._notify(
            CheckpointsStored(sorted(held), [c.number for c in skipped if c.number not in held])
        )

    def _copy(self, store: Store, checkpoint: Checkpoint, kind: HoldKind) -> None:
        self._failed.add(version := (checkpoint.number, checkpoint.sha256))
        try:
            bases = self._nearby_holds(checkpoint) if kind == "kept" else []
            on_progress = self._progress_of(checkpoint)
            self._note(store_quickly(store, self._run, checkpoint, kind, on_progress, bases))
            self._failed.remove(version)
        except (ChangedError, _CopyNotNeeded):
            pass  # overwritten or no longer needed; the next plan takes that into account
        except NoRoomError:
            message = (
                f"there is no room to store a copy of {self._run.resolve(checkpoint.path)}. Older "
                "copies stay, and the run carries on. See --keep, and: "
                f"{line_in(self._run.runs_dir, 'store size')}"
            )
            self._notify(WarningMessage("store_full", message))

    def _note(self, hold: Hold) -> None:
        """It takes the place of a hold of the same kind on an earlier state of its checkpoint."""
        holds, number = self._known_holds, hold.checkpoint.number
        start, end = (bisect(holds, n, key=_number_of) for n in (number - 1, number))
        holds[start:end] = [hold, *(one for one in holds[start:end] if one.kind != hold.kind)]

    def _nearby_holds(self, checkpoint: Checkpoint) -> list[Hold]:
        """The nearest last, since the least training lies between."""
        place = bisect(self._known_holds, checkpoint.number, key=_number_of)
        nearby = self._known_holds[max(0, place - _NEARBY_HOLDS) : place + _NEARBY_HOLDS]
        return sorted(nearby, key=lambda hold: -abs(_number_of(hold) - checkpoint.number))

    def _progress_of(self, checkpoint: Checkpoint) -> OnProgress:
        def on_progress(label: str, done_bytes: int, total_bytes: int) -> None:
            if self._final_plan is not None and checkpoint.number not in self._final_plan:
                raise _CopyNotNeeded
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
        if self._final_plan is not None:
            return Store(run.runs_dir, min_free_bytes=room_to_leave(run, manifest, 0))
        threads = max(1, len(os.sched_getaffinity(0)) // _CORES_PER_THREAD)
        floor_bytes = room_to_leave(run, manifest, next_save_bytes)
        return Store(run.runs_dir, threads=threads, min_free_bytes=floor_bytes)


def _number_of(hold: Hold) -> int:
    return hold.checkpoint.number


def _held_numbers(holds: list[Hold], checkpoints: list[Checkpoint]) -> set[int]:
    """The numbers of the checkpoints that the store holds in their current version.

    The hash must match too, because a folder that gains a file keeps its number.
    """
    held = {(hold.checkpoint.number, hold.checkpoint.sha256) for hold in holds}
    return {c.number for c in checkpoints if (c.number, c.sha256) in held}
