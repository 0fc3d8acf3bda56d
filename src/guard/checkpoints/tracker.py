"""The tracker's loop, which finds a run's checkpoints as they are written and records them.

Saves are found in three ways: inotify events, scans of the folders, and polls of the files that the
run's tree has open. Each way ends in `PendingSaves.examine`.
"""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from guard.checkpoints.grouping import CheckpointKey, DiskState, Grouping, RankCount
from guard.checkpoints.health import HealthCheck
from guard.checkpoints.ledger import LedgerWriter
from guard.checkpoints.names import is_checkpoint_folder
from guard.checkpoints.owners import CheckpointOwners
from guard.checkpoints.pending import CLOSED_S, PendingSaves
from guard.checkpoints.recorder import SaveRecorder
from guard.checkpoints.retention_rules import (
    LARGE_BYTES,
    keep_setting,
    may_be_held,
    room_to_leave,
)
from guard.checkpoints.scanner import Scan, Scanner
from guard.checkpoints.validate import CheckpointReader, ReadTask
from guard.command.places import named_by_processes, named_places
from guard.core import jsonio
from guard.core.clock import epoch_ns
from guard.core.paths import within
from guard.runs.drafts import Drafts
from guard.runs.messages import (
    CheckpointRecorded,
    Message,
    OutputFolders,
    Progress,
    SaveActivity,
    WarningMessage,
    WorldSize,
)
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder, attached_pid
from guard.watch.inotify import EventKind, FileEvent, FileEvents
from guard.watch.ownership import RunPlaces
from guard.watch.throttle import Throttle, Wakeup
from guard.watch.window import AttemptWindow
from guard.watch.writes import TreeWrites

_SLICE_S = 0.05  # of CPU time spent scanning, between reads of events
_HURRIED_S = 0.2  # between checks, while a stop waits for a save
_MAX_EVENT_DELAY_S = 0.5
_FINAL_PASSES = 3


class _Notifier:
    """Sends the tracker's messages, each kind of warning only once."""

    def __init__(self, notify: Callable[[Message], None]) -> None:
        self._notify = notify
        self._warned_kinds: set[str] = set()

    def send(self, message: Message) -> None:
        if isinstance(message, WarningMessage):
            if message.kind in self._warned_kinds:
                return
            self._warned_kinds.add(message.kind)
        with suppress(OSError):  # the supervisor is gone, but the ledger still matters
            self._notify(message)

    @contextmanager
    def catch_errors(self, on_failure: Callable[[], object] | None = None) -> Iterator[None]:
        """Turn any exception in the block into a warning, and then call `on_failure`."""
        try:
            yield
        except Exception as error:
            message = f"tracking checkpoints met an error, and goes on: {error!r}"
            self.send(WarningMessage("checkpoint_tracking", message))
            if on_failure:
                on_failure()


class Tracker:
    """Writes the run's checkpoints.jsonl and SHA256SUMS, continuing from what they hold.

    `pids` lists the live tree, below the process `keeper_pid`. `notify` is called only on the
    thread that calls `run`. For a lost run, files written after `alive_until` are of unknown
    owner, and those after `until` are left out.
    """

    def __init__(
        self,
        run: RunFolder,
        manifest: Manifest,
        *,
        pids: Callable[[], list[int]],
        notify: Callable[[Message], None],
        keeper_pid: int | None = None,
        until: str | None = None,
        alive_until: str | None = None,
    ) -> None:
        attempt, search = manifest.attempts[-1], manifest.search
        cwd = os.path.realpath(manifest.cwd)
        given = [os.path.realpath(folder) for folder in (str(run.output_dir), *search.watch)]
        named = named_places(attempt.command, cwd, is_checkpoint_folder)
        self._run, self._manifest = run, manifest
        # Another node's writes are in no count here.
        self._writes = TreeWrites(pids, keeper_pid if manifest.node is None else None)
        self._is_live = until is None
        self._notifier = _Notifier(notify)
        self._given_folders = given
        self._guesses_folders = not search.watch_only
        self._finished = self._completed = self._hurried = self._saving = False
        self._wakeup = Wakeup()
        self._known_pids: set[int] = set()
        self._open_keys: set[CheckpointKey] = set()
        self._reported_folders: tuple[list[str], list[str]] = [], []
        self._doubted_folders: set[str] = set()
        self._idle_events = 0  # reads of events in a row that concerned no checkpoint
        self._scans: deque[Scan] = deque()
        self._full_scan: Scan | None = None
        # Full scans and polls of the tree take 0.03% of a core together. Events find most saves.
        self._full_scan_schedule = Throttle(share=0.0001, shortest_s=5.0)
        self._poll_schedule = Throttle(share=0.0002, shortest_s=0.1, longest_s=30.0, eager=True)
        self._sync_schedule = Throttle(share=0.02, shortest_s=0.2)
        if manifest.node is not None:  # what another machine writes raises no event here
            self._full_scan_schedule.speed_up(share=0.005, shortest_s=1.0)

        self._grouping = Grouping(search)
        self._rank_count = RankCount(manifest)
        self._window = AttemptWindow(attempt.started_at, until)
        self._events = FileEvents(self._fall_back_to_scans)
        roots = [*given, *named, cwd] if self._guesses_folders else given
        first_ns = epoch_ns(manifest.attempts[0].started_at)
        self._scanner = Scanner(
            roots, self._grouping, self._window, self._events, first_ns, run.runs_dir
        )
        self._ledger = LedgerWriter(run, self._on_ledger_message)
        self._owners = CheckpointOwners(
            run,
            manifest,
            RunPlaces(cwd, {*given, *named}),
            self._writes,
            self._window.since_ns,
            epoch_ns(alive_until) if alive_until else math.inf,
        )
        self._reader = CheckpointReader(
            self._grouping, HealthCheck(run), self._wakeup.wake, self._drafts_for
        )
        self._recorder = SaveRecorder(
            run,
            attempt.number,
            grouping=self._grouping,
            ledger=self._ledger,
            owners=self._owners,
            notify=self._notifier.send,
        )
        self._saves = PendingSaves(
            grouping=self._grouping,
            window=self._window,
            ledger=self._ledger,
            owners=self._owners,
            reader=self._reader,
            recorder=self._recorder,
            notify=self._notifier.send,
            on_own_save=self._watch_save,
        )

    def run(self) -> None:
        """Track until `finish`, then scan once more and leave the records final."""
        with self._notifier.catch_errors():
            self._count_ranks([])
            self._ledger.load(self._key_of_line)
            for key in self._ledger.present_keys():
                self._scanner.add_save_folder(key.save_folder)
            for checkpoint in jsonio.read_lines(self._run.checkpoints_file, Checkpoint):
                self._recorder.learn(checkpoint)
        while not self._finished:
            with self._notifier.catch_errors(lambda: self._wakeup.wait(1.0)):
                self._step()
                self._sleep()
        self._finalize()
        self._ledger.close()
        self._reader.close()
        self._events.close()

    def finish(self, *, completed: bool = False) -> None:
        """End `run`. If the tree is gone, whatever is still incomplete is torn. Thread-safe."""
        self._completed = completed
        self._finished = True
        self._wakeup.wake()

    def hurry(self) -> None:
        """Check often from now on, because a stop is waiting for a save. Thread-safe."""
        self._hurried = True
        self._wakeup.wake()

    def _step(self) -> None:
        self._read_events()
        if self._hurried:
            for throttle in (self._full_scan_schedule, self._poll_schedule):
                throttle.speed_up(share=0.1, shortest_s=_HURRIED_S)
        if self._full_scan is None and self._full_scan_schedule.is_due():
            self._full_scan = self._scan_everything()
        self._continue_scans()
        self._collect(final=False)
        self._advance(final=False)
        if not self._scans:
            self._ledger.record_missing()
        self._report()
        if self._ledger.is_behind and self._sync_schedule.is_due():
            with self._sync_schedule.measure():
                self._ledger.save()
            self._sync_schedule.schedule_next(at_least_s=5.0 if self._ledger.is_behind else 0.0)

    def _sleep(self) -> None:
        if self._scans or self._full_scan:
            return
        now_s = time.monotonic()
        times = [self._full_scan_schedule.due_s, self._poll_schedule.due_s]
        if self._ledger.is_behind:
            times.append(self._sync_schedule.due_s)
        if self._saving:
            times.append(now_s + 1.0)
        if not self._reader.is_full:
            times += (save.due_s for save in self._saves.pending.values() if not save.reading)
        wait_s = max(0.0, min(times) - now_s)
        # A log that is opened and closed at every step must not wake the tracker each time.
        delay_s = min(
            wait_s, self._idle_events / 500, _HURRIED_S if self._hurried else _MAX_EVENT_DELAY_S
        )
        if not (delay_s and self._wakeup.wait(delay_s)):
            self._wakeup.wait(wait_s - delay_s, self._events.descriptor)

    def _read_events(self) -> None:
        if self._window.read_clocks(time.time_ns(), time.clock_gettime_ns(time.CLOCK_BOOTTIME)):
            self._full_scan_schedule.run_soon()
        seen: dict[CheckpointKey, set[EventKind]] = {}
        arrivals = []
        any_event = False
        for event in self._events.read():
            any_event = True
            if event.is_folder and event.kind == "arrived":
                arrivals.append(event.path)
            for key in self._keys_touched(event, seen):
                seen.setdefault(key, set()).add(event.kind)
        self._idle_events = 0 if seen else self._idle_events + any_event
        for key, kinds in seen.items():
            self._saves.examine(key, kinds)
        if any("left" in kinds for kinds in seen.values()):
            for folder in arrivals:
                if CheckpointKey(folder) not in seen:
                    self._saves.follow_rename(folder)

    def _keys_touched(
        self, event: FileEvent, seen: dict[CheckpointKey, set[EventKind]]
    ) -> list[CheckpointKey]:
        """The checkpoints that an event may concern. A changed folder also gets a scan."""
        if event.kind == "lost":
            self._full_scan_schedule.run_soon()
            return []
        key = self._scanner.key_of(event.path, is_folder=event.is_folder)
        appeared = event.kind in ("created", "arrived")
        if key and event.is_folder and appeared:
            self._events.watch_temporarily(event.path)
        elif not key and (event.is_folder or (appeared and os.path.islink(event.path))):
            self._scans.append(self._scanner.scan_changed(event.path))
            if event.kind == "left":
                known = (*self._ledger.present_keys(), *self._saves.pending, *seen)
                return [key for key in known if within(key.path, event.path)]
        return [key] if key else []

    def _scan_everything(self) -> Scan:
        yield from self._ledger.present_keys()  # first, or a rename would look like a new save
        yield from self._scanner.scan_all()

    def _continue_scans(self) -> None:
        end_s = time.thread_time() + _SLICE_S
        while self._scans and self._scan(self._scans[0], end_s):
            self._scans.popleft()
        if self._full_scan:
            with self._full_scan_schedule.measure():
                done = self._scan(self._full_scan, time.thread_time() + _SLICE_S)
            if done:
                self._full_scan = None
                self._full_scan_schedule.schedule_next()

    def _scan(self, scan: Scan, end_s: float) -> bool:
        """Continue a scan until this thread's CPU time reaches `end_s`. True if it has finished."""
        groups = set()  # each member yields its group, which is costly to examine
        for key in scan:
            if key and key not in groups:
                self._saves.examine(key)
                if key.is_group:
                    groups.add(key)
            if time.thread_time() > end_s:
                return False
        return True

    def _poll_tree(self) -> None:
        """Learn which checkpoints the tree has open, and which folders its new processes name."""
        pids, open_paths = self._writes.poll()
        if self._guesses_folders and (new := set(pids) - self._known_pids):
            for place in named_by_processes(new, is_checkpoint_folder):
                if self._scanner.add_root(place):
                    self._owners.places.named.add(place)
                    self._scans.append(self._scanner.scan_changed(place))
        # A rank that was first seen between its fork and its exec still had its parent's variables.
        recheck_all = self._rank_count.size is None and bool(self._saves.pending)
        self._count_ranks(set(pids) if recheck_all else set(pids) - self._known_pids)
        self._known_pids = set(pids)
        keys = (self._scanner.key_of(path, anywhere=self._guesses_folders) for path in open_paths)
        self._open_keys = set(filter(None, keys))
        for key in self._open_keys:
            self._saves.examine(key)

    def _count_ranks(self, pids: Iterable[int]) -> None:
        self._rank_count.learn(pids)
        if (size := self._rank_count.size) and size != self._grouping.world_size:
            self._grouping.world_size = size
            self._notifier.send(WorldSize(size))

    def _advance(self, *, final: bool) -> None:
        now_s = float("inf") if final else time.monotonic()
        waiting = any(not s.reading and s.due_s <= now_s for s in self._saves.pending.values())
        if not final and (waiting or self._poll_schedule.is_due()):
            with self._notifier.catch_errors(), self._poll_schedule.measure():
                self._poll_tree()
            self._poll_schedule.schedule_next()
        if due := self._saves.due(now_s):
            with self._notifier.catch_errors():
                self._owners.refresh()
        for key in due:
            if not self._reader.is_full:
                with self._notifier.catch_errors(partial(self._saves.abandon, key)):
                    self._saves.advance(key, self._open_keys, final=final)
                if self._hurried and (save := self._saves.pending.get(key)):
                    save.due_s = min(save.due_s, now_s + _HURRIED_S)
        if self._writes.has_new_file:  # part its bytes from those of whatever is written next
            self._poll_schedule.due_s = min(self._poll_schedule.due_s, now_s + CLOSED_S)

    def _collect(self, *, final: bool) -> None:
        for result in self._reader.collect():
            with self._notifier.catch_errors(partial(self._saves.abandon, result.key)):
                self._saves.finish_read(result, final=final)
            if result.on_disk.is_file and result.sha256 and not final:
                self._events.watch_temporarily(result.key.path, is_folder=False)

    def _drafts_for(self, task: ReadTask) -> Drafts | None:
        """None unless the store will probably want this save. Called on the reader's thread."""
        found, size_bytes = task.validation, task.on_disk.size_bytes
        if found is None or task.is_foreign or size_bytes < LARGE_BYTES or not self._is_live:
            return None
        save = Checkpoint(number=0, path=task.key.path, written_at="", state=found.state)
        save.role, save.finite = found.role, found.finite
        if not may_be_held(save, keep_setting(self._manifest), completed=self._completed):
            return None
        with suppress(OSError):
            return Drafts(self._run, room_to_leave(self._run, self._manifest, size_bytes))
        return None

    def _on_ledger_message(self, message: Message) -> None:
        if isinstance(message, CheckpointRecorded):
            self._owners.learn(message.checkpoint)
        self._notifier.send(message)

    def _watch_save(self, key: CheckpointKey, on_disk: DiskState, is_own: bool) -> None:
        """Watch the folders that one of this run's saves is written in."""
        if self._is_live:
            with suppress(OSError):  # should all be killed now, this shows that the run was alive
                os.utime(self._run.lock_file)
        if not (on_disk.is_file or key.is_group):
            self._events.watch_temporarily(key.path)
        folder = key.save_folder
        if is_own:
            self._doubted_folders.discard(folder)
        else:
            self._doubted_folders.add(folder)
        if self._scanner.add_save_folder(folder) and not self._scanner.covers(folder):
            self._scans.append(self._scanner.scan_save_folder(folder))

    def _report(self) -> None:
        """Tell the supervisor if saving has started or stopped, or the output folders changed."""
        now_s = time.monotonic()
        saving = self._saves.is_saving(now_s)
        if saving != self._saving:
            self._saving = saving
            self._notifier.send(SaveActivity(saving))
        places = sorted({*filter(os.path.isdir, self._given_folders), *self._scanner.save_folders})
        doubted = [place for place in places if place in self._doubted_folders]
        if (places, doubted) != self._reported_folders:
            self._reported_folders = places, doubted
            self._notifier.send(OutputFolders(list(filter(os.path.isdir, places)), doubted))

    def _finalize(self) -> None:
        """Scan everything once more, and record every save that is still pending."""
        start_bytes = self._reader.done_bytes
        with self._notifier.catch_errors():
            self._read_events()
            if attached_pid(self._manifest.attempts[-1]):
                self._poll_tree()
                self._saves.drop_unfinished(self._open_keys)
            else:
                self._writes.poll()
        self._scans = deque([self._scan_everything(), *self._scans])
        self._full_scan = None
        for _ in range(_FINAL_PASSES):  # a second pass has work only after an error
            with self._notifier.catch_errors():
                while self._scans or self._saves.pending:
                    self._continue_scans()
                    if not self._scans:  # only then is the order of the saves known
                        self._collect(final=True)
                        self._advance(final=True)
                        self._report_progress(start_bytes)
                        self._wakeup.wait(0.1 if self._reader.outstanding else 0.0)
        with self._notifier.catch_errors():
            self._recorder.conclude(completed=self._completed)
            self._ledger.record_missing()
            self._ledger.save()
        self._saves.drop_all()
        self._report()

    def _report_progress(self, start_bytes: int) -> None:
        waiting = (s.on_disk for s in self._saves.pending.values() if not s.reading)
        total_bytes = self._reader.total_bytes + sum(s.size_bytes for s in waiting if s)
        done_bytes = min(self._reader.done_bytes, total_bytes)
        if total_bytes > start_bytes:
            label = "hashing checkpoints"
            self._notifier.send(
                Progress(label, done_bytes - start_bytes, total_bytes - start_bytes)
            )

    def _key_of_line(self, checkpoint: Checkpoint) -> CheckpointKey:
        path = self._run.absolute(checkpoint.path)
        if checkpoint.files and not self._grouping.is_checkpoint_folder(path):
            if group := self._grouping.group_of(path, [file.path for file in checkpoint.files]):
                return group
            self._grouping.renamed_folders.add(path)
        return CheckpointKey(path)

    def _fall_back_to_scans(self) -> None:
        self._full_scan_schedule.speed_up(share=0.005, shortest_s=1.0)
        if not self._finished:
            message = (
                "the system is out of inotify watches, so checkpoints are found by slower scans. "
                "Raise fs.inotify.max_user_watches or max_user_instances."
            )
            self._notifier.send(WarningMessage("inotify", message))
