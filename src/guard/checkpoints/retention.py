"""Making the store hold a run's safety copy, and the versions that --keep asks for."""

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
from guard.runs.messages import CheckpointsStored, Message, Progress, WarningMessage
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.store import ChangedError, DamagedError, Hold, HoldKind, NoRoomError, Store

_CORES_FOR_EACH_THREAD = 4  # while the trainer runs
_PROGRESS_EVERY_BYTES = 16 << 20
_LEAST_TIMEOUT_S, _MAX_TIMEOUT_S = 0.5, 30.0  # with others who are writing to the store


class _Superfluous(Exception):
    """The run has ended, and left safely on disk the file that was being copied."""


class _Busy(Exception):
    """Someone else is writing to the store, and may be for hours."""


class Retention:
    def __init__(
        self, run: RunFolder, manifest: Manifest, notify: Callable[[Message], None]
    ) -> None:
        self._run, self._manifest, self._notify = run, manifest, notify
        self._keep = keep_setting(manifest)
        self._store = Store(run.runs_dir)
        self._failed: set[tuple[int, str | None]] = set()
        self._at_exit: dict[int, HoldKind] | None = None
        self._patience_s = _LEAST_TIMEOUT_S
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

    def run_ended(self) -> None:
        """The ledger is final. For any thread."""
        self._at_exit = self._plan(ended=True)[0]

    def mark_ledger(self) -> None:
        """Make `stored` true to the store. Only once the tracker has ended."""
        checkpoints = read_checkpoints(self._run)
        held = _numbers(self._holds(), checkpoints)
        wrong = [c for c in checkpoints if c.stored != (c.number in held)]
        if wrong:
            lines = (replace(c, stored=not c.stored) for c in wrong)
            jsonio.append_line(self._run.checkpoints_file, *lines)

    def _holds(self) -> list[Hold]:
        return [hold for hold in self._store.holds(self._run) if hold.kind != "branch"]

    def _plan(self, *, ended: bool) -> tuple[dict[int, HoldKind], list[Checkpoint], list[Hold]]:
        checkpoints, holds = read_checkpoints(self._run), self._holds()
        known = [self._best_form(checkpoint, holds) for checkpoint in checkpoints]
        return plan_holds(known, self._keep, _numbers(holds, known), ended=ended), known, holds

    def _best_form(self, checkpoint: Checkpoint, holds: list[Hold]) -> Checkpoint:
        """A folder as it was stored, if what it has since grown into cannot be."""
        if checkpoint.present and worth_storing(checkpoint, self._keep):
            return checkpoint
        forms = [h.checkpoint for h in holds if h.checkpoint.number == checkpoint.number]
        if not forms or any(form.sha256 == checkpoint.sha256 for form in forms):
            return checkpoint
        return replace(forms[0], present=False)

    def _store_next(self) -> bool:
        plan, checkpoints, holds = self._plan(ended=self._at_exit is not None)
        by_number = {c.number: c for c in checkpoints}
        have = {(h.checkpoint.number, h.checkpoint.sha256, h.kind) for h in holds}
        lacking = [n for n, kind in plan.items() if (n, by_number[n].sha256, kind) not in have]
        if checkpoints:  # with no ledger, as when the run's folder was deleted, nothing is spare
            self._release(holds, plan, [by_number[n] for n in lacking])
        self._report(checkpoints, plan)
        untried = [by_number[n] for n in lacking if (n, by_number[n].sha256) not in self._failed]
        if untried:
            self._copy(untried[0], plan[untried[0].number])
        return bool(untried)

    def _release(
        self, holds: list[Hold], plan: dict[int, HoldKind], lacking: list[Checkpoint]
    ) -> None:
        """Each copy that is lacking keeps one of those that it would replace."""
        # What an earlier attempt kept for good goes only to make room under a new --keep N.
        kinds = ("safety", "kept") if isinstance(self._keep, int) else ("safety",)
        spare = [h for h in holds if h.kind in kinds and plan.get(h.checkpoint.number) != h.kind]
        spare.sort(key=lambda hold: (hold.checkpoint.role == "resume", hold.checkpoint.number))
        for checkpoint in lacking:
            if alike := [h for h in spare if h.checkpoint.role == checkpoint.role] or spare:
                spare.remove(alike[-1])
        for hold in spare:
            self._store.release(hold)
        if spare:
            self._reclaim()

    def _reclaim(self) -> None:
        """The next copy matters more than the space, which any later reclaim will free."""
        patience_s = self._patience_s if self._at_exit is None else _MAX_TIMEOUT_S
        deadline = time.monotonic() + patience_s

        def while_waiting(label: str, done_bytes: int, total_bytes: int) -> None:
            if time.monotonic() > deadline:
                raise _Busy

        try:
            self._store.reclaim(on_progress=while_waiting)
            self._patience_s = _LEAST_TIMEOUT_S
        except _Busy:
            self._patience_s = min(2 * patience_s, _MAX_TIMEOUT_S)
        except DamagedError as error:
            self._notify(WarningMessage("store_damaged", f"cannot free older copies: {error}."))

    def _report(self, checkpoints: list[Checkpoint], plan: dict[int, HoldKind]) -> None:
        held = _numbers(self._holds(), checkpoints)
        before, self._newest_held = self._newest_held, max(self._newest_held, *held, 0)
        passed = (c for c in checkpoints if before < c.number < self._newest_held)
        skipped = [c for c in passed if worth_storing(c, self._keep) and c.number not in plan]
        self._notify(
            CheckpointsStored(sorted(held), [c.number for c in skipped if c.number not in held])
        )

    def _copy(self, checkpoint: Checkpoint, kind: HoldKind) -> None:
        reported_bytes = 0

        def on_progress(label: str, done_bytes: int, total_bytes: int) -> None:
            nonlocal reported_bytes
            if self._at_exit is not None and checkpoint.number not in self._at_exit:
                raise _Superfluous
            if done_bytes - reported_bytes >= _PROGRESS_EVERY_BYTES:
                reported_bytes = done_bytes
                self._notify(Progress(label, done_bytes, total_bytes))

        self._failed.add(version := (checkpoint.number, checkpoint.sha256))
        try:
            self._store_for(checkpoint).store_checkpoint(
                self._run, checkpoint, kind, delta=kind == "kept", on_progress=on_progress
            )
            self._failed.remove(version)
        except (ChangedError, _Superfluous):
            pass  # the trainer has moved on, and the next look finds where to
        except NoRoomError:
            message = (
                f"there is no room to store a copy of {self._run.resolve(checkpoint.path)}. Older "
                "copies stay, and the run carries on; see guard store size, and --keep."
            )
            self._notify(WarningMessage("store_full", message))

    def _store_for(self, checkpoint: Checkpoint) -> Store:
        """While the run lives, most cores, and room for its next save, are the trainer's."""
        runs_dir = self._run.runs_dir
        floor_bytes = least_free_bytes(self._manifest.limits, shutil.disk_usage(runs_dir).total)
        if self._at_exit is not None:
            return Store(runs_dir, min_free_bytes=floor_bytes)
        threads = max(1, len(os.sched_getaffinity(0)) // _CORES_FOR_EACH_THREAD)
        floor_bytes += checkpoint.size_bytes or 0
        return Store(runs_dir, threads=threads, min_free_bytes=floor_bytes)


def _numbers(holds: list[Hold], checkpoints: list[Checkpoint]) -> set[int]:
    """Those whose present bytes are held: a folder that gains a file keeps its number."""
    held = {(hold.checkpoint.number, hold.checkpoint.sha256) for hold in holds}
    return {c.number for c in checkpoints if (c.number, c.sha256) in held}
