"""Following each save from its first sign to its line in the ledger.

One save that is not yet recorded, and how long to wait for it. Times are monotonic.
"""

import os
import time
from collections.abc import Callable, Collection

from msgspec import Struct
from msgspec.structs import replace

from guard.checkpoints import names, validate
from guard.checkpoints.grouping import DiskState, Grouping, Stamp, is_group, location, member_path
from guard.checkpoints.ledger import UNSEEN, LedgerWriter, Likeness
from guard.checkpoints.validate import Reader, Reading
from guard.core import clock
from guard.core.clock import epoch_ns, stamp_of_ns
from guard.core.units import MIB
from guard.runs.messages import Message, WarningMessage
from guard.runs.records import Checkpoint, CheckpointState
from guard.runs.run import RunFolder
from guard.watch.inotify import Kind
from guard.watch.ownership import Owner, Ownership
from guard.watch.window import Window

# How long files must lie unchanged before they are read.
CLOSED_S = 0.02  # longer than a tick of the clock that dates them, so that a rewrite shows
FINISHED_S = 0.25  # a folder with its trainer's last file; or a file that was never heard closing
FOLDER_S = 2.0  # any other folder, as another file may follow
TORN_FILE_S = 3.0  # a writer outside the tree, or one that opens the file again, may go on
TORN_FOLDER_S = 600.0  # gathering an optimizer's state from all ranks can take minutes

# How long a save counts as under way. Past these, it is a log or has been abandoned.
_IDLE_FILE_S = 10.0
_IDLE_FOLDER_S = 30.0
_SMALL_SAVE_S = 60.0
_SLOWEST_BYTES_S = MIB
_LONGEST_SAVE_S = 900.0

_FINAL_TRIES = 3
_LONGEST_QUEUING_S = 2.0


class PendingSave(Struct, kw_only=True):
    snapshot: DiskState | None
    first_seen_s: float
    changed_s: float
    due_s: float = 0.0
    previous: Checkpoint | None = None  # the version that this may turn out to be
    created: bool = False  # heard being created, so it overwrote nothing
    closed: bool = False  # heard being closed or renamed into place
    moved: bool = False  # heard being renamed away
    torn: bool = False  # as it now stands
    foreign: bool = False  # another run's
    reading: bool = False
    final_tries: int = 0

    def update(self, snapshot: DiskState | None, now_s: float) -> None:
        if snapshot is not None and snapshot != self.snapshot:
            self.snapshot, self.changed_s, self.torn = snapshot, now_s, False

    def is_under_way(self, now_s: float) -> bool:
        if self.snapshot is None or self.reading or self.foreign:
            return False
        if self.snapshot.is_file and self.torn and self.closed:
            return False
        idle_s = _IDLE_FILE_S if self.snapshot.is_file else _IDLE_FOLDER_S
        longest_s = min(
            _LONGEST_SAVE_S, _SMALL_SAVE_S + self.snapshot.size_bytes / _SLOWEST_BYTES_S
        )
        return now_s - self.changed_s < idle_s and now_s - self.first_seen_s < longest_s

    def look_again(self, now_s: float, latest_s: float = float("inf")) -> None:
        """Ever more rarely, so that a file held open for the whole run costs next to nothing."""
        longest_s = _IDLE_FILE_S / 4 if self.is_under_way(now_s) else 30.0
        wait_s = min(longest_s, max(0.1, (now_s - self.first_seen_s) / 10))
        self.due_s = min(latest_s, now_s + wait_s)


class PendingSaves:
    def __init__(
        self,
        run: RunFolder,
        attempt: int,
        *,
        units: Grouping,
        window: Window,
        book: LedgerWriter,
        owners: Ownership,
        reader: Reader,
        notify: Callable[[Message], None],
        on_ours: Callable[[str, DiskState], None],
    ) -> None:
        self._run = run
        self._attempt = attempt
        self._units = units
        self._window = window
        self._book = book
        self._owners = owners
        self._reader = reader
        self._notify = notify
        self._on_ours = on_ours
        self._not_ours: set[int] = set()  # signatures
        self._warned_of_overwriting = False
        self._queued_since_s = self._queued_until_s = self._looked_at_s = 0.0
        self.pending: dict[str, PendingSave] = {}

    def examine(self, unit: str, heard: Collection[Kind] = ()) -> None:
        """Compare the unit with what is known of it, given what events have said meanwhile."""
        now_s = time.monotonic()
        try:
            snapshot = self._units.snapshot(unit)
        except OSError:
            return  # closed to us, or on a disk that is failing: no news
        save = self.pending.get(unit)
        if save is None:
            if snapshot and self._is_recorded(unit, snapshot):
                return
            previous = self._book.depart(unit)
            if not self._is_news(unit, snapshot, previous, heard):
                return
            save = PendingSave(snapshot=snapshot, first_seen_s=now_s, changed_s=now_s)
            save.previous = previous
            self.pending[unit] = save
            if not heard:
                self._queue_behind_finds(now_s)
        elif "written" in heard and save.closed and not save.reading and _replaces(snapshot, save):
            self._record_missed(unit, save, "it was overwritten before it could be read")
        save.update(snapshot, now_s)
        if heard:
            save.created |= "created" in heard and "arrived" not in heard
            save.closed = "written" in heard or "arrived" in heard
            save.moved = "left" in heard
            save.due_s = 0.0

    def follow_rename(self, folder: str) -> None:
        """If a folder that has just arrived is a recorded version, record its new name."""
        snapshot = self._units.snapshot(folder)
        moved = snapshot and self._book.reclaim(snapshot.signature)
        if snapshot and moved:
            self._units.renamed_folders.add(folder)
            self._record_move(folder, moved, snapshot)

    def due(self, now_s: float) -> list[str]:
        """The saves to look at now, oldest first."""
        self._looked_at_s = now_s  # one moment for them all, or a later one could settle first
        due = [(u, s) for u, s in self.pending.items() if not s.reading and s.due_s <= now_s]
        due.sort(key=lambda item: item[1].snapshot.modified_ns if item[1].snapshot else 0)
        return [unit for unit, _ in due]

    def advance(self, unit: str, open_units: Collection[str], *, final: bool) -> None:
        """Take a save one step on. With `final`, its writer is known to be gone."""
        save, now_s = self.pending[unit], time.monotonic()
        try:
            snapshot = self._units.snapshot(unit)
        except OSError:
            snapshot = save.snapshot  # reading it will say what is wrong
        if snapshot is None:
            self._vanished(unit, save)
            return
        save.update(snapshot, now_s)
        save.look_again(now_s)
        is_draft = self._units.is_draft(unit, snapshot)
        if not is_draft and (moved := self._book.reclaim(snapshot.signature)):
            self._record_move(unit, moved, snapshot)
            return
        inside = self._window.holds(snapshot.saved_ns, snapshot.modified_ns)
        save.foreign = not inside or self._owner(unit, snapshot) == "other"
        if not save.foreign:
            self._on_ours(unit, snapshot)
        if final or (unit not in open_units and self._has_settled(unit, save, snapshot, now_s)):
            self._read(unit, save, snapshot, is_draft=is_draft, final=final)

    def conclude(self, result: Reading, *, final: bool) -> None:
        unit, save = result.unit, self.pending[result.unit]
        save.reading, save.due_s = False, 0.0
        if result.changed:
            save.final_tries += final
            if save.final_tries == _FINAL_TRIES:
                self._record_unread(result, "torn", "it was still being written when the run ended")
            elif not final and result.verdict and result.verdict.state == "intact":
                self.examine(unit)
                if result.snapshot.is_file and save.snapshot != result.snapshot:
                    problem = "it was overwritten before it could be read"
                    self._record_missed(unit, replace(save, snapshot=result.snapshot), problem)
        elif result.failure:
            problem = f"it could not be read: {result.failure}"
            self._notify(WarningMessage("checkpoint_unreadable", f"{location(unit)}: {problem}"))
            self._record_unread(result, "missed", problem)
        elif result.sha256 is None:
            save.torn = save.snapshot == result.snapshot
        else:
            self._record_read(result, save)
            self.examine(unit)  # events that came while it was read went to the old save

    def abandon(self, unit: str) -> None:
        """One save's failure must not hold up the others. The next scan finds it again."""
        self.pending.pop(unit, None)

    def _queue_behind_finds(self, now_s: float) -> None:
        """A file that a scan finds takes longer to settle than a newer one that is heard closing.

        Numbers tell which version is the newest, so all wait, and are then read oldest first.
        """
        if now_s > self._queued_until_s:
            self._queued_since_s = now_s
        latest_s = self._queued_since_s + _LONGEST_QUEUING_S
        self._queued_until_s = min(now_s + FINISHED_S, latest_s)

    def _is_recorded(self, unit: str, snapshot: DiskState) -> bool:
        known = self._book.signature(unit)
        if known == UNSEEN:
            line = self._book.get(unit)
            if (line.size_bytes, line.written_at) == _likeness(snapshot):
                self._book.confirm(unit, snapshot.signature)
                return True
        return known == snapshot.signature

    def _is_news(
        self,
        unit: str,
        snapshot: DiskState | None,
        previous: Checkpoint | None,
        heard: Collection[Kind],
    ) -> bool:
        if snapshot is None:  # come and gone between two looks?
            return "written" in heard and "deleted" in heard and not is_group(unit)
        if snapshot.signature in self._not_ours:
            return False
        if self._window.holds(snapshot.saved_ns, snapshot.modified_ns):
            return True
        if self._window.may_come_to_hold(snapshot.saved_ns):
            self._not_ours.add(snapshot.signature)
        # Not written by this attempt, but it may be a recorded version, moved or touched.
        return self._may_be_recorded(snapshot, previous)

    def _may_be_recorded(self, snapshot: DiskState, previous: Checkpoint | None) -> bool:
        return bool(previous) or self._book.may_reclaim(snapshot.signature, _likeness(snapshot))

    def _has_settled(self, unit: str, save: PendingSave, snapshot: DiskState, now_s: float) -> bool:
        if any(member_path(unit, name) in self._owners.open_elsewhere for name in snapshot.files):
            return False
        if snapshot.is_file:
            wait_s = CLOSED_S if save.closed else FINISHED_S
            wait_s = TORN_FILE_S if save.torn else wait_s
        elif save.torn or self._is_unfinished(unit, save, snapshot):
            save.torn, wait_s = True, TORN_FOLDER_S
        else:
            trainer = validate.trainer_for(unit, snapshot)
            wait_s = FINISHED_S if trainer and trainer.last else FOLDER_S
        settled_s = max(save.changed_s + wait_s, self._queued_until_s)
        if self._looked_at_s < settled_s:
            save.look_again(now_s, settled_s)
            if settled_s == self._queued_until_s:
                save.due_s = settled_s
            return False
        return True

    def _is_unfinished(self, unit: str, save: PendingSave, snapshot: DiskState) -> bool:
        began_ns, world_size = self._began_ns(save), self._units.world_size
        return validate.unfinished(unit, snapshot, began_ns, world_size) is not None

    def _read(
        self, unit: str, save: PendingSave, snapshot: DiskState, *, is_draft: bool, final: bool
    ) -> None:
        unwanted = save.foreign and not self._may_be_recorded(snapshot, save.previous)
        if unwanted or (is_draft and snapshot.is_file):
            if final or not is_draft:
                self._dismiss(unit, snapshot)
        elif not snapshot.files and save.previous:  # emptied, and not removed
            self._dismiss(unit, snapshot)
        elif final or not is_draft:
            began_ns = self._began_ns(save)
            accept_torn = final or save.torn or save.foreign
            self._reader.submit(
                Reading(unit=unit, snapshot=snapshot, began_ns=began_ns, even_if_torn=accept_torn)
            )
            save.reading = True

    def _owner(self, unit: str, snapshot: DiskState) -> Owner:
        return self._owners.owner(location(unit), snapshot.inodes, snapshot.saved_ns)

    def _began_ns(self, save: PendingSave) -> int:
        """Files dated before this are left from an earlier save."""
        return (
            epoch_ns(save.previous.written_at) + 10**6 if save.previous else self._window.since_ns
        )

    def _dismiss(self, unit: str, snapshot: DiskState) -> None:
        del self.pending[unit]
        self._not_ours.add(snapshot.signature)
        self._owners.forget(snapshot.inodes)

    def _vanished(self, unit: str, save: PendingSave) -> None:
        del self.pending[unit]
        last = save.snapshot or DiskState({"": Stamp(0, 0, time.time_ns())}, time.time_ns())
        inodes = {file.inode for file in last.files.values()}
        renamed = save.moved or any(
            file.inode in inodes and file in last.files.values()
            for other in self.pending.values()
            if other.snapshot
            for file in other.snapshot.files.values()
        )
        pruned = save.previous is not None and not last.is_file
        if last.files and not (renamed or pruned or os.path.lexists(unit.replace("\0", "/"))):
            self._record_missed(unit, save, "it was deleted before it could be read")

    def _record_missed(self, unit: str, save: PendingSave, problem: str) -> None:
        name = os.path.basename(location(unit))
        snapshot = save.snapshot or DiskState({}, time.time_ns())
        owner = self._owner(unit, snapshot)
        if save.foreign or owner == "other" or names.final_name(name) != name:
            return
        step = names.labelled_step(name)
        checkpoint = Checkpoint(
            number=self._book.next_number(),
            attempt=self._attempt,
            path=self._run.recorded(location(unit)),
            step=names.counted_step(name) if step is None else step,
            state="missed",
            problem=problem,
            present=False,
            owner=owner,
            written_at=stamp_of_ns(snapshot.modified_ns) if save.snapshot else clock.stamp(),
        )
        self._book.record(unit, checkpoint, UNSEEN)

    def _record_move(self, unit: str, moved: Checkpoint, snapshot: DiskState) -> None:
        self.pending.pop(unit, None)
        name = os.path.basename(location(unit))
        steps = (names.labelled_step(name), moved.step, names.counted_step(name))
        step = next((step for step in steps if step is not None), None)
        path = self._run.recorded(location(unit))
        self._book.record(unit, replace(moved, path=path, step=step), snapshot.signature)

    def _record_unread(self, result: Reading, state: CheckpointState, problem: str) -> None:
        save = self.pending.pop(result.unit)
        if not save.foreign:
            line = replace(self._line(result, self._book.next_number()), state=state)
            line.problem, line.sha256, line.files = problem, None, None
            self._book.record(result.unit, line, result.snapshot.signature)

    def _record_read(self, result: Reading, save: PendingSave) -> None:
        unit, snapshot = result.unit, result.snapshot
        previous = self._book.reclaim_unseen(_likeness(snapshot), result.sha256) or save.previous
        self._book.announce()
        if previous and _is_same_version(previous, result):
            line = self._line(result, previous.number)
            line.attempt, line.owner = previous.attempt, previous.owner
            if previous.sha256 == result.sha256:
                line.stored = previous.stored
                if save.foreign:
                    line = replace(previous, path=line.path)
        elif save.foreign:
            self._dismiss(unit, snapshot)
            return
        else:
            line = self._line(result, self._book.next_number())
        del self.pending[unit]
        self._book.record(unit, line, snapshot.signature)
        self._owners.forget(snapshot.inodes)
        if line.owner == "run" and not (save.created or save.foreign or previous):
            self._warn_of_overwriting(unit, snapshot)

    def _line(self, result: Reading, number: int) -> Checkpoint:
        verdict = result.verdict or validate.Validation(state="unchecked")
        if self._units.is_draft(result.unit, result.snapshot):
            verdict = replace(verdict, state="torn", problem="it never got its final name")
        known = self._owner(result.unit, result.snapshot) == "run"
        return Checkpoint(
            number=number,
            attempt=self._attempt,
            path=self._run.recorded(location(result.unit)),
            step=verdict.step,
            role=verdict.role,
            size_bytes=result.snapshot.size_bytes,
            sha256=result.sha256,
            state=verdict.state,
            problem=verdict.problem,
            owner="run" if known else "unknown",
            written_at=stamp_of_ns(result.snapshot.modified_ns),
            files=result.files,
        )

    def _warn_of_overwriting(self, unit: str, snapshot: DiskState) -> None:
        if self._warned_of_overwriting:
            return
        paths = {member_path(unit, name) for name in snapshot.files}
        if other := self._owners.overwritten(paths, snapshot.modified_ns):
            self._warned_of_overwriting = True
            message = (
                f"this run overwrote {location(unit)}, a checkpoint of run {other}. "
                "Save under {output_dir} to give each run a folder of its own."
            )
            self._notify(WarningMessage("checkpoint_overwritten", message))


def _likeness(snapshot: DiskState) -> Likeness:
    return snapshot.size_bytes, stamp_of_ns(snapshot.modified_ns)


def _replaces(snapshot: DiskState | None, save: PendingSave) -> bool:
    """Whether a file was written anew, and not added to."""
    if not (snapshot and save.snapshot and snapshot.is_file) or save.torn:
        return False
    return snapshot != save.snapshot and snapshot.size_bytes <= save.snapshot.size_bytes


def _is_same_version(previous: Checkpoint, result: Reading) -> bool:
    """Whether the bytes are the same, but for files that a folder has gained or lost."""
    if not previous.files or not result.files:
        return previous.sha256 == result.sha256
    before, after = ({(f.path, f.sha256) for f in side} for side in (previous.files, result.files))
    return before <= after or after <= before
