"""Turning each save that has been read, missed or renamed into a line of the ledger."""

import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from guard.checkpoints import names, steps, validate
from guard.checkpoints.grouping import CheckpointKey, DiskState, Grouping
from guard.checkpoints.ledger import NO_SIGNATURE, LedgerWriter, SizeAndTime
from guard.checkpoints.owners import CheckpointOwners
from guard.checkpoints.series import Series
from guard.checkpoints.siblings import Part, Siblings
from guard.checkpoints.steps import Position
from guard.checkpoints.validate import ReadTask
from guard.core.clock import stamp_of_ns
from guard.core.paths import filesystem_id
from guard.runs.good import is_guess, is_own
from guard.runs.messages import Message, WarningMessage
from guard.runs.records import Checkpoint, CheckpointFile, CheckpointState
from guard.runs.run import RunFolder


class SaveRecorder:
    """Records an attempt's saves. Each `previous` is what was last recorded at the same key."""

    def __init__(
        self,
        run: RunFolder,
        attempt: int,
        *,
        grouping: Grouping,
        ledger: LedgerWriter,
        owners: CheckpointOwners,
        notify: Callable[[Message], None],
    ) -> None:
        self._run = run
        self._attempt = attempt
        self._grouping = grouping
        self._ledger = ledger
        self._owners = owners
        self._notify = notify
        self._series = Series(run, grouping, ledger)
        self._siblings = Siblings(run, grouping, ledger, self._series)
        self._warned_of_overwriting = False

    def learn(self, checkpoint: Checkpoint) -> None:
        """Take note of a line that an earlier tracker of the run recorded."""
        self._owners.learn(checkpoint)
        self._series.learn(checkpoint)

    def is_recorded(self, key: CheckpointKey, on_disk: DiskState) -> bool:
        """Whether the ledger has this very version at this key."""
        known = self._ledger.signature(key)
        if known != NO_SIGNATURE:
            return known == on_disk.signature
        line = self._ledger.get(key)
        if file := _sibling_file(line, key):
            is_same = file.size_bytes == on_disk.size_bytes
            is_same &= stamp_of_ns(on_disk.modified_ns) <= line.written_at
        else:
            is_same = (line.size_bytes, line.written_at) == _size_and_time(on_disk)
        if is_same and on_disk.is_file and line.attempt == self._attempt and line.present:
            # The tracker that recorded it died, and its siblings may have come since.
            if line.state == "torn":
                return False
            if not line.entry:
                self._siblings.remember(key, on_disk, line)
        if is_same:
            self._ledger.confirm(key, on_disk.signature)
        return is_same

    def may_be_recorded(self, on_disk: DiskState, previous: Checkpoint | None) -> bool:
        """Whether it may be a recorded version that was moved or touched."""
        return bool(previous) or self._ledger.matches_missing(
            on_disk.signature, _size_and_time(on_disk)
        )

    def record(self, result: ReadTask, previous: Checkpoint | None, *, is_created: bool) -> bool:
        """Record a save of this attempt's. True if it is whole in itself, but still lacks a part.

        One that `is_created` overwrote nothing.
        """
        previous = self._earlier_version(result, previous)
        same = previous if previous and _is_same_version(previous, result) else None
        line = self._new_state_of(same, result) if same else self._make_line(result, number=0)
        if result.on_disk.is_file:
            stated = result.validation.stated if result.validation else Position()
            part = Part(result.key, result.on_disk, line, stated)
            recorded = self._siblings.add(part, line.number)
        else:
            recorded = self._record_folder(result, line, previous)
        if is_own(line) and not (is_created or previous):
            self._warn_of_overwriting(result.key, result.on_disk, is_guess=is_guess(line))
        return recorded.state == "torn" and line.state != "torn"

    def record_if_known(self, result: ReadTask, previous: Checkpoint | None) -> bool:
        """Record what this attempt did not write, if it is a recorded version. True if it is."""
        key, signature = result.key, result.on_disk.signature
        previous = self._earlier_version(result, previous)
        if previous is None:
            return False
        if _is_same_version(previous, result):
            line = self._new_state_of(previous, result)
            line = replace(previous, path=line.path) if previous.sha256 == result.sha256 else line
            self._ledger.record(key, line, signature)
            return True
        file = _sibling_file(previous, key)
        if file and file.sha256 == result.sha256:  # only its date has changed
            self._siblings.find_again(previous, file.path, key, signature)
        return False

    def record_missed(self, key: CheckpointKey, on_disk: DiskState | None, problem: str) -> None:
        """Record a version that was gone before it could be read, or even looked at."""
        name = os.path.basename(key.path)
        on_disk = on_disk or DiskState({}, time.time_ns())
        owner, evidence = self._owners.attribute(key, on_disk)
        if owner == "other" or names.final_name(name) != name:
            return
        step, epoch = steps.position_by_name(key.path)
        checkpoint = Checkpoint(
            number=self._ledger.next_number(),
            attempt=self._attempt,
            path=self._run.recorded(key.path),
            step=step,
            epoch=epoch,
            state="missed",
            problem=problem,
            present=False,
            owner=owner,
            evidence=evidence,
            written_at=stamp_of_ns(on_disk.modified_ns),
        )
        self._ledger.record(key, checkpoint, NO_SIGNATURE)

    def record_move(
        self, key: CheckpointKey, moved: Checkpoint, old_key: CheckpointKey, on_disk: DiskState
    ) -> None:
        """Record that the version which was at `old_key` has been renamed."""
        if moved.entry:
            name = os.path.relpath(old_key.path, self._run.resolve(moved.path))
            self._siblings.find_again(moved, name, key, on_disk.signature)
            return
        step, epoch = steps.position_by_name(key.path, Position(moved.step, moved.epoch))
        line = replace(moved, path=self._run.recorded(key.path), step=step, epoch=epoch)
        self._ledger.record(key, line, on_disk.signature)

    def record_unread(self, result: ReadTask, state: CheckpointState, problem: str) -> None:
        line = replace(self._make_line(result, self._ledger.next_number()), state=state)
        line.problem, line.sha256, line.files = problem, None, None
        self._ledger.record(result.key, line, result.on_disk.signature)

    def conclude(self, *, completed: bool) -> None:
        """Call once every save is recorded. A run that `completed` had none cut off."""
        self._siblings.record_leftovers()
        if completed:
            self._series.accept_suspects()

    def _earlier_version(self, result: ReadTask, previous: Checkpoint | None) -> Checkpoint | None:
        """The missing version that has these bytes, or else `previous`."""
        moved = self._ledger.take_missing_by_hash(_size_and_time(result.on_disk), result.sha256)
        self._ledger.record_missing()
        return moved or previous

    def _new_state_of(self, same: Checkpoint, result: ReadTask) -> Checkpoint:
        line = self._make_line(result, same.number)
        line.attempt, line.owner, line.evidence = same.attempt, same.owner, same.evidence
        line.stored = same.stored and same.sha256 == result.sha256
        return line

    def _record_folder(
        self, result: ReadTask, line: Checkpoint, previous: Checkpoint | None
    ) -> Checkpoint:
        """Record a folder or group, which may have been overwritten only in part."""
        files, stale = result.on_disk.files, set()
        was_whole = bool(line.number and previous and previous.state != "torn")
        if previous and not line.number:
            is_tensors = self._grouping.is_checkpoint_file
            tensors = {name for name in files if is_tensors(f"/{name}") or name.endswith(".pkl")}
            new = {name for name in tensors if files[name].modified_ns >= result.began_ns}
            so_far = self._series.written_so_far(previous)
            if so_far and not so_far & new:
                line.number, new = previous.number, new | so_far
            if new and (so_far or previous.state != "torn"):
                stale = tensors - new
        line.number = line.number or self._ledger.next_number()
        signatures = {result.key: result.on_disk.signature}
        return self._series.record(line, signatures, stale=stale, was_whole=was_whole)

    def _make_line(self, result: ReadTask, number: int) -> Checkpoint:
        validation = result.validation or validate.Validation(state="unchecked")
        if self._grouping.is_draft(result.key, result.on_disk):
            validation = replace(validation, state="torn", problem="it never got its final name")
        owner, evidence = self._owners.attribute(result.key, result.on_disk)
        step = validation.step
        if step is None and evidence == "agent":
            step = self._owners.reported.step_of(result.key, result.on_disk)
        return Checkpoint(
            number=number,
            attempt=self._attempt,
            path=self._run.recorded(result.key.path),
            step=step,
            epoch=validation.epoch,
            role=validation.role,
            size_bytes=result.on_disk.size_bytes,
            sha256=result.sha256,
            state=validation.state,
            finite=validation.finite,
            problem=validation.problem,
            filesystem=filesystem_id(result.key.path),
            owner="run" if owner == "run" else "unknown",
            evidence=evidence,
            written_at=stamp_of_ns(result.on_disk.modified_ns),
            files=result.files,
        )

    def _warn_of_overwriting(
        self, key: CheckpointKey, on_disk: DiskState, *, is_guess: bool
    ) -> None:
        if self._warned_of_overwriting:
            return
        paths = {key.file_path(name) for name in on_disk.files}
        if other := self._owners.overwritten_run(paths, on_disk.modified_ns):
            self._warned_of_overwriting = True
            writer = "this run, or another program," if is_guess else "this run"
            message = (
                f"{writer} overwrote {key.path}, a checkpoint of run {other}. "
                "Save under {output_dir} to give each run a folder of its own."
            )
            self._notify(WarningMessage("checkpoint_overwritten", message))


def _size_and_time(on_disk: DiskState) -> SizeAndTime:
    return on_disk.size_bytes, stamp_of_ns(on_disk.modified_ns)


def _sibling_file(line: Checkpoint, key: CheckpointKey) -> CheckpointFile | None:
    """The record of the file at `key`, if `line` is of files that were saved side by side."""
    files = line.files if line.entry and line.files else []
    fitting = (file for file in files if key.path.endswith(f"/{file.path}"))
    return max(fitting, key=lambda file: len(file.path), default=None)


def _is_same_version(previous: Checkpoint, result: ReadTask) -> bool:
    """Whether the bytes are the same, apart from files that a folder has gained or lost."""
    if not previous.files or not result.files:
        return previous.sha256 == result.sha256
    before, after = ({(f.path, f.sha256) for f in side} for side in (previous.files, result.files))
    return before <= after or after <= before
