"""Copying checkpoints into the store: the safety copy, and those that --keep asks for."""

import os
import shutil
import time
from collections.abc import Callable

from msgspec.structs import replace

from guard.checkpoints.retention_rules import keep_setting, plan_holds, worth_storing
from guard.core import jsonio
from guard.core.errors import GuardError
from guard.policy.limits import least_free_bytes
from guard.runs.checkpoints import read_checkpoints
from guard.runs.command_line import line_in
from guard.runs.messages import CheckpointsStored, Message, Progress, WarningMessage
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.store import ChangedError, DamagedError, Hold, HoldKind, NoRoomError, Store

_CORES_PER_THREAD = 4  # while the trainer runs
_PROGRESS_EVERY_BYTES = 16 << 20
_MIN_TIMEOUT_S, _MAX_TIMEOUT_S = 0.5, 30.0  # to wait for other writers of the store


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
        self._store = Store(run.runs_dir)
        self._failed: set[tuple[int, str | None]] = set()
        self._final_plan: dict[int, HoldKind] | None = None
        self._completed = False
        self._timeout_s = _MIN_TIMEOUT_S
        self._newest_held = max((h.checkpoint.number for h in self._holds()), default=0)

    def catch_up(self) -> None:
        """Store what is wanted, newest first, and only then release what it replaces."""
        try:
            while self._store_next():
                pass
        except (GuardError, OSError) as error:
            self._notify(
                WarningMessage("store", f"cannot keep checkpoints: {error}. The run carries on.")
            )

    def attempt_ended(self, *, completed: bool) -> None:
        """Note that the ledger is final, which may cancel the copy under way. Thread-safe.

        A run that has not `completed` keeps its safety copy.
        """
        self._completed = completed
        self._final_plan = self._plan()[0]

    def mark_ledger(self) -> None:
        """Correct each ledger line's `stored`. Call only once the tracker has ended."""
        checkpoints = read_checkpoints(self._run)
        held = _held_numbers(self._holds(), checkpoints)
        wrong = [c for c in checkpoints if c.stored != (c.number in held)]
        if wrong:
            lines = (replace(c, stored=not c.stored) for c in wrong)
            jsonio.append_line(self._run.checkpoints_file, *lines)

    def _holds(self) -> list[Hold]:
        return [hold for hold in self._store.holds(self._run) if hold.kind != "branch"]

    def _plan(self) -> tuple[dict[int, HoldKind], list[Checkpoint], list[Hold]]:
        checkpoints, holds = read_checkpoints(self._run), self._holds()
        known = [self._storable_version(checkpoint, holds) for checkpoint in checkpoints]
        held, attempts = _held_numbers(holds, known), self._manifest.attempts
        return (
            plan_holds(known, self._keep, held, attempts, completed=self._completed),
            known,
            holds,
        )

    def _storable_version(self, checkpoint: Checkpoint, holds: list[Hold]) -> Checkpoint:
        """The checkpoint, or its stored version if it has since changed and cannot be stored."""
        if checkpoint.present and worth_storing(checkpoint, self._keep):
            return checkpoint
        stored = [h.checkpoint for h in holds if h.checkpoint.number == checkpoint.number]
        if not stored or any(version.sha256 == checkpoint.sha256 for version in stored):
            return checkpoint
        return replace(stored[0], present=False)

    def _store_next(self) -> bool:
        """Release unwanted holds, and make one copy. False if none was left to try."""
        plan, checkpoints, holds = self._plan()
        by_number = {c.number: c for c in checkpoints}
        have = {(h.checkpoint.number, h.checkpoint.sha256, h.kind) for h in holds}
        missing = [n for n, kind in plan.items() if (n, by_number[n].sha256, kind) not in have]
        if checkpoints:  # with no ledger, as when the run's folder was deleted, release nothing
            self._release(holds, plan, [by_number[n] for n in missing])
        self._report(checkpoints, plan)
        untried = [by_number[n] for n in missing if (n, by_number[n].sha256) not in self._failed]
        if untried:
            self._copy(untried[0], plan[untried[0].number])
        return bool(untried)

    def _release(
        self, holds: list[Hold], plan: dict[int, HoldKind], missing: list[Checkpoint]
    ) -> None:
        """Release the holds that are not in the plan, but keep one for each copy still missing."""
        # What an earlier attempt kept is released only to make room under a new --keep N.
        kinds = ("safety", "kept") if isinstance(self._keep, int) else ("safety",)
        unwanted = [h for h in holds if h.kind in kinds and plan.get(h.checkpoint.number) != h.kind]
        unwanted.sort(key=lambda hold: (hold.checkpoint.role == "resume", hold.checkpoint.number))
        for checkpoint in missing:
            same_role = [h for h in unwanted if h.checkpoint.role == checkpoint.role]
            if unwanted:
                unwanted.remove((same_role or unwanted)[-1])
        for hold in unwanted:
            self._store.release(hold)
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
        held = _held_numbers(self._holds(), checkpoints)
        before, self._newest_held = self._newest_held, max(self._newest_held, *held, 0)
        passed = (c for c in checkpoints if before < c.number < self._newest_held)
        # An earlier attempt's copies were released by that attempt; they were not skipped.
        attempt = max((a.number for a in self._manifest.attempts), default=0)
        passed = (c for c in passed if c.attempt >= attempt)
        skipped = [c for c in passed if worth_storing(c, self._keep) and c.number not in plan]
        self._notify(
            CheckpointsStored(sorted(held), [c.number for c in skipped if c.number not in held])
        )

    def _copy(self, checkpoint: Checkpoint, kind: HoldKind) -> None:
        reported_bytes = 0

        def on_progress(label: str, done_bytes: int, total_bytes: int) -> None:
            nonlocal reported_bytes
            if self._final_plan is not None and checkpoint.number not in self._final_plan:
                raise _CopyNotNeeded
            if done_bytes - reported_bytes >= _PROGRESS_EVERY_BYTES:
                reported_bytes = done_bytes
                self._notify(Progress(label, done_bytes, total_bytes))

        self._failed.add(version := (checkpoint.number, checkpoint.sha256))
        try:
            self._store_for(checkpoint).store_checkpoint(
                self._run, checkpoint, kind, delta=kind == "kept", on_progress=on_progress
            )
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

    def _store_for(self, checkpoint: Checkpoint) -> Store:
        """The store, set to leave a live trainer most of the cores and room for its next save."""
        runs_dir = self._run.runs_dir
        floor_bytes = least_free_bytes(self._manifest.limits, shutil.disk_usage(runs_dir).total)
        if self._final_plan is not None:
            return Store(runs_dir, min_free_bytes=floor_bytes)
        threads = max(1, len(os.sched_getaffinity(0)) // _CORES_PER_THREAD)
        floor_bytes += checkpoint.size_bytes or 0
        return Store(runs_dir, threads=threads, min_free_bytes=floor_bytes)


def _held_numbers(holds: list[Hold], checkpoints: list[Checkpoint]) -> set[int]:
    """The numbers of the checkpoints that the store holds in their current version.

    The hash must match too, because a folder that gains a file keeps its number.
    """
    held = {(hold.checkpoint.number, hold.checkpoint.sha256) for hold in holds}
    return {c.number for c in checkpoints if (c.number, c.sha256) in held}
