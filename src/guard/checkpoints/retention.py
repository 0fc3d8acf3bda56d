"""Deciding what a run holds in the store: its safety copy, and those that --keep asks for.

retention_rules.py says which checkpoints those are, and copier.py stores them.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from guard.checkpoints.copier import Copier
from guard.checkpoints.holds import RunHolds, held_numbers
from guard.checkpoints.pending import TORN_FOLDER_S
from guard.checkpoints.retention_rules import keep_setting, plan_holds, worth_storing
from guard.core import jsonio
from guard.core.errors import GuardError
from guard.runs.checkpoints import file_hashes, read_checkpoints
from guard.runs.drafts import Drafts
from guard.runs.good import is_whole
from guard.runs.messages import CheckpointsStored, Message, WarningMessage
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.store import DamagedError, Hold, HoldKind

_PLANNING_SHARE = 0.05  # a plan looks at every checkpoint of the run, and there may be thousands


class Retention:
    """Keeps the run's holds in the store in line with `plan_holds`."""

    def __init__(
        self, run: RunFolder, manifest: Manifest, notify: Callable[[Message], None]
    ) -> None:
        self._run, self._manifest, self._notify = run, manifest, notify
        self._keep = keep_setting(manifest)
        self._holds, self._drafts = RunHolds(run), Drafts(run)
        self._copier = Copier(run, manifest, self._holds, notify)
        self._completed = False
        self._newest_held = max((h.checkpoint.number for h in self._holds.refresh()), default=0)
        self.rest_s = 0.0  # to wait before the next `catch_up`, so that planning costs little

    def catch_up(self) -> None:
        """Store what is wanted, newest first, and only then release what it replaces."""
        with self._warning_of_errors():
            while self._store_some():
                pass

    def compress_next(self) -> bool:
        """Compress the oldest kept checkpoint that has plain copies. False if there is none."""
        with self._warning_of_errors():
            return self._copier.compress_next()
        return False

    def stop_compressing(self) -> None:
        """Leave the plain copies as they are, since guard must end soon. Thread-safe."""
        self._copier.stop_compressing()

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
        self._copier.attempt_ended(self._plan(list(self._holds.known))[0].keys())

    def mark_ledger(self) -> None:
        """Correct each ledger line's `stored`. Call only once the tracker has ended."""
        checkpoints = read_checkpoints(self._run)
        held = held_numbers(self._holds.refresh(), checkpoints)
        wrong = [c for c in checkpoints if c.stored != (c.number in held)]
        if wrong:
            lines = (replace(c, stored=not c.stored) for c in wrong)
            jsonio.append_line(self._run.checkpoints_file, *lines)

    def _plan(self, holds: list[Hold]) -> tuple[dict[int, HoldKind], list[Checkpoint]]:
        stored = defaultdict[int, list[Checkpoint]](list)
        for hold in holds:
            stored[hold.checkpoint.number].append(hold.checkpoint)
        checkpoints, drafted = read_checkpoints(self._run), self._drafts.made_at_s().keys()
        for checkpoint in checkpoints if drafted else ():  # a draft outlasts its file
            checkpoint.present |= not drafted.isdisjoint(file_hashes(checkpoint).values())
        known = [self._storable_version(c, stored[c.number]) for c in checkpoints]
        held, attempts = held_numbers(holds, known), self._manifest.attempts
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
        began_s, holds = time.thread_time(), self._holds.refresh()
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
        untried = [c for c in missing if not self._copier.has_failed(c)]
        self._discard_drafts(checkpoints, untried)
        self._copier.copy_until(time.monotonic() + self.rest_s, untried, plan)
        return bool(untried)

    def _discard_drafts(self, checkpoints: list[Checkpoint], wanted: list[Checkpoint]) -> None:
        """One may be of a save that is about to be recorded, or that still lacks a part."""
        if made_at_s := self._drafts.made_at_s():
            settled = checkpoints[:-1] + list(filter(is_whole, checkpoints[-1:]))
            known, needed = (
                {sha256 for c in some for sha256 in file_hashes(c).values()}
                for some in (settled, wanted)
            )
            for sha256 in made_at_s.keys() - needed:
                if sha256 in known or time.time() - made_at_s[sha256] > TORN_FOLDER_S:
                    self._drafts.discard(sha256)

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
            self._holds.release(hold)
        try:
            if unwanted:
                self._holds.reclaim(patiently=self._copier.has_attempt_ended)
        except DamagedError as error:
            self._notify(WarningMessage("store_damaged", f"cannot free older copies: {error}."))

    def _report(self, checkpoints: list[Checkpoint], plan: dict[int, HoldKind]) -> None:
        held = held_numbers(self._holds.known, checkpoints)
        before, self._newest_held = self._newest_held, max(self._newest_held, *held, 0)
        passed = (c for c in checkpoints if before < c.number < self._newest_held)
        # An earlier attempt's copies were released by that attempt; they were not skipped.
        attempt = max((a.number for a in self._manifest.attempts), default=0)
        passed = (c for c in passed if c.attempt >= attempt)
        skipped = [c for c in passed if worth_storing(c, self._keep) and c.number not in plan]
        self._notify(
            CheckpointsStored(sorted(held), [c.number for c in skipped if c.number not in held])
        )
