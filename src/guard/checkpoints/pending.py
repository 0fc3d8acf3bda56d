"""Following each save from its first event until it is ready for the ledger.

`examine` opens a pending save. `advance` waits until its files have settled, and hands it to the
reader. `finish_read` has the outcome recorded. Times in seconds are monotonic.
"""

import os
import time
from collections.abc import Callable, Collection

from msgspec import Struct
from msgspec.structs import replace

from guard.checkpoints import validate
from guard.checkpoints.grouping import CheckpointKey, DiskState, FileStamp, Grouping
from guard.checkpoints.ledger import LedgerWriter
from guard.checkpoints.owners import CheckpointOwners
from guard.checkpoints.recorder import SaveRecorder
from guard.checkpoints.validate import CheckpointReader, ReadTask
from guard.core.clock import epoch_ns
from guard.core.units import MIB
from guard.formats import orbax
from guard.runs.messages import Message, WarningMessage
from guard.runs.records import Checkpoint, CheckpointState
from guard.watch.inotify import EventKind
from guard.watch.window import AttemptWindow

# How long files must stay unchanged before they are read.
CLOSED_S = 0.02  # a closed file: longer than a tick of the kernel's clock, so a rewrite shows
FINISHED_S = 0.25  # a folder with its framework's last file, or a file with no close event
FOLDER_S = 2.0  # any other folder, as another file may follow
TORN_FILE_S = 3.0  # a writer outside the tree, or one that opens the file again, may go on
TORN_FOLDER_S = 600.0  # gathering an optimizer's state from all ranks can take minutes

# How long a save counts as under way. Past these, it is a log or has been abandoned.
_IDLE_FILE_S = 10.0
_IDLE_FOLDER_S = 30.0
_SMALL_SAVE_S = 60.0
_SLOWEST_BYTES_S = MIB
_MAX_SAVE_S = 900.0

_MAX_FINAL_TRIES = 3
_MAX_DELAY_S = 2.0


class PendingSave(Struct, kw_only=True):
    """A save that is not yet in the ledger."""

    on_disk: DiskState | None
    first_seen_s: float
    changed_s: float
    due_s: float = 0.0
    previous: Checkpoint | None = None  # what was recorded at this key; it may be the same version
    created: bool = False  # a create event was seen, so it overwrote nothing
    closed: bool = False  # the last event closed it, or renamed it into place
    moved: bool = False  # the last event renamed it away
    torn: bool = False  # in its present state
    foreign: bool = False  # another run's, or not written during this attempt
    reading: bool = False  # it is with the reader
    final_tries: int = 0

    def update(self, on_disk: DiskState | None, now_s: float) -> None:
        if on_disk is not None and on_disk != self.on_disk:
            self.on_disk, self.changed_s, self.torn = on_disk, now_s, False

    def is_under_way(self, now_s: float) -> bool:
        """Whether the trainer seems to be still writing it, so that a stop should wait."""
        if self.on_disk is None or self.reading or self.foreign:
            return False
        if self.on_disk.is_file and self.torn and self.closed:
            return False
        idle_s = _IDLE_FILE_S if self.on_disk.is_file else _IDLE_FOLDER_S
        longest_s = min(_MAX_SAVE_S, _SMALL_SAVE_S + self.on_disk.size_bytes / _SLOWEST_BYTES_S)
        return now_s - self.changed_s < idle_s and now_s - self.first_seen_s < longest_s

    def schedule_check(self, now_s: float, latest_s: float = float("inf")) -> None:
        """Set `due_s`, ever further off, so that a file held open all run costs next to nothing."""
        longest_s = _IDLE_FILE_S / 4 if self.is_under_way(now_s) else 30.0
        wait_s = min(longest_s, max(0.1, (now_s - self.first_seen_s) / 10))
        self.due_s = min(latest_s, now_s + wait_s)


class PendingSaves:
    """An attempt's pending saves.

    `on_own_save` is called at each check of one that may be this run's, with whether it is.
    """

    def __init__(
        self,
        *,
        grouping: Grouping,
        window: AttemptWindow,
        ledger: LedgerWriter,
        owners: CheckpointOwners,
        reader: CheckpointReader,
        recorder: SaveRecorder,
        notify: Callable[[Message], None],
        on_own_save: Callable[[CheckpointKey, DiskState, bool], None],
    ) -> None:
        self._grouping = grouping
        self._window = window
        self._ledger = ledger
        self._owners = owners
        self._reader = reader
        self._recorder = recorder
        self._notify = notify
        self._on_own_save = on_own_save
        self._part_expected_until_s = 0.0
        self._dismissed: set[int] = set()  # signatures
        self._still_open: Collection[CheckpointKey] | None = None  # if the tree goes on writing
        self._delayed_since_s = self._delayed_until_s = self._checked_at_s = 0.0
        self.pending: dict[CheckpointKey, PendingSave] = {}

    def examine(self, key: CheckpointKey, events: Collection[EventKind] = ()) -> None:
        """Compare the files at `key` with the ledger, and open or update a pending save.

        `events` are the kinds of event seen for it; there are none if a scan found it.
        """
        now_s = time.monotonic()
        try:
            on_disk = self._grouping.stat(key)
        except OSError:
            return  # unreadable, or on a failing disk
        save = self.pending.get(key)
        if save is None:
            if on_disk and self._recorder.is_recorded(key, on_disk):
                return
            previous = self._ledger.mark_missing(key)
            if not self._is_new_save(key, on_disk, previous, events):
                return
            save = PendingSave(on_disk=on_disk, first_seen_s=now_s, changed_s=now_s)
            save.previous = previous
            self.pending[key] = save
            if not events:
                self._delay_after_scan_find(now_s)
        elif (
            "written" in events
            and save.closed
            and not save.reading
            and _was_rewritten(on_disk, save)
        ):
            self._record_missed(key, save, "it was overwritten before it could be read")
        save.update(on_disk, now_s)
        if events:
            save.created |= "created" in events and "arrived" not in events
            save.closed = "written" in events or "arrived" in events
            save.moved = "left" in events
            save.due_s = 0.0

    def follow_rename(self, folder: str) -> None:
        """If a folder that has just arrived is a recorded version, record its new name."""
        key = CheckpointKey(folder)
        on_disk = self._grouping.stat(key)
        moved = on_disk and self._ledger.take_missing(on_disk.signature)
        if on_disk and moved:
            self._grouping.renamed_folders.add(folder)
            self.pending.pop(key, None)
            self._recorder.record_move(key, *moved, on_disk)

    def due(self, now_s: float) -> list[CheckpointKey]:
        """The saves to check now, oldest first."""
        self._checked_at_s = now_s  # the same for all, or a newer save could settle first
        due = [(u, s) for u, s in self.pending.items() if not s.reading and s.due_s <= now_s]
        due.sort(key=lambda item: item[1].on_disk.modified_ns if item[1].on_disk else 0)
        return [key for key, _ in due]

    def advance(
        self, key: CheckpointKey, open_keys: Collection[CheckpointKey], *, final: bool
    ) -> None:
        """Check a save, and have it read if it has settled. With `final`, its writer has exited.

        `open_keys` are the checkpoints that the run's tree has open for writing.
        """
        save, now_s = self.pending[key], time.monotonic()
        try:
            on_disk = self._grouping.stat(key)
        except OSError:
            on_disk = save.on_disk  # reading it will say what is wrong
        if on_disk is None:
            self._handle_vanished(key, save)
            return
        save.update(on_disk, now_s)
        save.schedule_check(now_s)
        is_draft = self._grouping.is_draft(key, on_disk)
        if not is_draft and (moved := self._ledger.take_missing(on_disk.signature)):
            del self.pending[key]
            self._recorder.record_move(key, *moved, on_disk)
            return
        inside = self._window.contains(on_disk.saved_ns, on_disk.modified_ns)
        owner = self._owners.attribute(key, on_disk).owner if inside else "other"
        save.foreign = owner == "other"
        if not save.foreign:
            self._on_own_save(key, on_disk, owner == "run")
        if final or (key not in open_keys and self._has_settled(key, save, on_disk, now_s)):
            self._submit_or_dismiss(key, save, on_disk, is_draft=is_draft, final=final)

    def finish_read(self, result: ReadTask, *, final: bool) -> None:
        """Record what the reader found, or keep waiting if the save was torn or has changed."""
        key, save = result.key, self.pending[result.key]
        save.reading, save.due_s = False, 0.0
        is_torn = result.changed or (result.validation and result.validation.state == "torn")
        if self._still_open is not None and (is_torn or key in self._still_open):
            self._dismiss(key, result.on_disk)
        elif result.changed:
            save.final_tries += final
            if save.final_tries == _MAX_FINAL_TRIES:
                self._record_unread(result, "torn", "it was still being written when the run ended")
            elif not final and result.validation and result.validation.state == "intact":
                self.examine(key)
                if result.on_disk.is_file and save.on_disk != result.on_disk:
                    problem = "it was overwritten before it could be read"
                    self._record_missed(key, replace(save, on_disk=result.on_disk), problem)
        elif result.failure:
            problem = f"it could not be read: {result.failure}"
            self._notify(WarningMessage("checkpoint_unreadable", f"{key.path}: {problem}"))
            self._record_unread(result, "missed", problem)
        elif result.sha256 is None:
            save.torn = save.on_disk == result.on_disk
        else:
            self._record_read(result, save)
            self.examine(key)  # events during the read were applied to the old save

    def is_saving(self, now_s: float) -> bool:
        """Whether the trainer seems to be writing a save, or to be between two of its files."""
        under_way = (save.is_under_way(now_s) for save in self.pending.values())
        return now_s < self._part_expected_until_s or any(under_way)

    def drop_unfinished(self, open_keys: Collection[CheckpointKey]) -> None:
        """For a tree that outlives the attempt: a save that it has yet to finish is not torn."""
        self._still_open = open_keys

    def drop_all(self) -> None:
        """Drop what is still pending, as nothing more will be written."""
        self.pending.clear()
        self._part_expected_until_s = 0.0

    def abandon(self, key: CheckpointKey) -> None:
        """Drop a save that raised an error, so that it blocks no other. A scan finds it again."""
        self.pending.pop(key, None)

    def _delay_after_scan_find(self, now_s: float) -> None:
        """Hold back every save until the one that a scan has just found has settled.

        That takes longer than for a newer file with a close event. Checkpoint numbers must follow
        the order of writing, so all wait, and are then read oldest first.
        """
        if now_s > self._delayed_until_s:
            self._delayed_since_s = now_s
        latest_s = self._delayed_since_s + _MAX_DELAY_S
        self._delayed_until_s = min(now_s + FINISHED_S, latest_s)

    def _is_new_save(
        self,
        key: CheckpointKey,
        on_disk: DiskState | None,
        previous: Checkpoint | None,
        events: Collection[EventKind],
    ) -> bool:
        if on_disk is None:  # it may have been written and deleted between two checks
            was_there = "written" in events and "deleted" in events and not key.is_group
            return was_there and self._grouping.is_file_or_draft(key.path)
        if on_disk.signature in self._dismissed:
            return False
        if self._window.contains(on_disk.saved_ns, on_disk.modified_ns):
            return True
        if self._window.may_contain_later(on_disk.saved_ns):
            self._dismissed.add(on_disk.signature)
        # Not written by this attempt, but it may be a recorded version, moved or touched.
        return self._recorder.may_be_recorded(on_disk, previous)

    def _has_settled(
        self, key: CheckpointKey, save: PendingSave, on_disk: DiskState, now_s: float
    ) -> bool:
        if any(self._owners.is_open_elsewhere(key.file_path(name)) for name in on_disk.files):
            return False
        if on_disk.is_file:
            wait_s = CLOSED_S if save.closed else FINISHED_S
            wait_s = TORN_FILE_S if save.torn else wait_s
        elif save.torn or self._is_unfinished(key, save, on_disk):
            save.torn, wait_s = True, TORN_FOLDER_S
        else:
            layout = validate.layout_of(key, on_disk)
            is_finished = (layout and layout.last) or orbax.MARKER in on_disk.files
            wait_s = FINISHED_S if is_finished else FOLDER_S
        settled_s = max(save.changed_s + wait_s, self._delayed_until_s)
        if self._checked_at_s < settled_s:
            save.schedule_check(now_s, settled_s)
            if settled_s == self._delayed_until_s:
                save.due_s = settled_s
            return False
        return True

    def _is_unfinished(self, key: CheckpointKey, save: PendingSave, on_disk: DiskState) -> bool:
        began_ns, world_size = self._began_ns(save), self._grouping.world_size
        return validate.why_unfinished(key, on_disk, began_ns, world_size) is not None

    def _submit_or_dismiss(
        self,
        key: CheckpointKey,
        save: PendingSave,
        on_disk: DiskState,
        *,
        is_draft: bool,
        final: bool,
    ) -> None:
        unwanted = save.foreign and not self._recorder.may_be_recorded(on_disk, save.previous)
        if unwanted or (is_draft and on_disk.is_file):
            if final or not is_draft:
                self._dismiss(key, on_disk)
        elif not on_disk.files and save.previous:  # emptied, and not removed
            self._dismiss(key, on_disk)
        elif final or not is_draft:
            began_ns = self._began_ns(save)
            accept_torn = final or save.torn or save.foreign
            self._reader.submit(
                ReadTask(
                    key=key,
                    on_disk=on_disk,
                    began_ns=began_ns,
                    even_if_torn=accept_torn,
                    is_foreign=save.foreign,
                )
            )
            save.reading = True

    def _began_ns(self, save: PendingSave) -> int:
        """Files dated before this are left from an earlier save."""
        return (
            epoch_ns(save.previous.written_at) + 10**6 if save.previous else self._window.since_ns
        )

    def _dismiss(self, key: CheckpointKey, on_disk: DiskState) -> None:
        if self.pending.pop(key).foreign:
            self._owners.disown(on_disk)
        self._dismissed.add(on_disk.signature)

    def _handle_vanished(self, key: CheckpointKey, save: PendingSave) -> None:
        del self.pending[key]
        last = save.on_disk or DiskState({"": FileStamp(0, 0, time.time_ns())}, time.time_ns())
        inodes = {file.inode for file in last.files.values()}
        renamed = save.moved or any(
            file.inode in inodes and file in last.files.values()
            for other in self.pending.values()
            if other.on_disk
            for file in other.on_disk.files.values()
        )
        pruned = save.previous is not None and not last.is_file
        still_exists = not key.is_group and os.path.lexists(key.path)
        if last.files and not (renamed or pruned or still_exists):
            self._record_missed(key, save, "it was deleted before it could be read")

    def _record_missed(self, key: CheckpointKey, save: PendingSave, problem: str) -> None:
        if not save.foreign:
            self._recorder.record_missed(key, save.on_disk, problem)

    def _record_unread(self, result: ReadTask, state: CheckpointState, problem: str) -> None:
        if not self.pending.pop(result.key).foreign:
            self._recorder.record_unread(result, state, problem)

    def _record_read(self, result: ReadTask, save: PendingSave) -> None:
        if save.foreign:
            if self._recorder.record_if_known(result, save.previous):
                del self.pending[result.key]
            else:
                self._dismiss(result.key, result.on_disk)
            return
        del self.pending[result.key]
        lacks_a_part = self._recorder.record(result, save.previous, is_created=save.created)
        self._part_expected_until_s = time.monotonic() + _IDLE_FOLDER_S if lacks_a_part else 0.0


def _was_rewritten(on_disk: DiskState | None, save: PendingSave) -> bool:
    """Whether a file was written anew, rather than appended to."""
    if not (on_disk and save.on_disk and on_disk.is_file) or save.torn:
        return False
    return on_disk != save.on_disk and on_disk.size_bytes <= save.on_disk.size_bytes
