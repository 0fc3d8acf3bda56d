"""Finding and recording a run's checkpoints as they are written."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from guard.checkpoints.grouping import DiskState, Grouping, World, is_group, location, parent
from guard.checkpoints.ledger import LedgerWriter
from guard.checkpoints.names import is_checkpoint_folder
from guard.checkpoints.outlet import Outlet
from guard.checkpoints.pending import PendingSaves
from guard.checkpoints.validate import Reader
from guard.command.places import named_by, named_places
from guard.core.clock import epoch_ns
from guard.core.paths import within
from guard.runs.messages import (
    Message,
    OutputFolders,
    Progress,
    SaveActivity,
    WarningMessage,
    WorldSize,
)
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.watch.inotify import FileEvent, FileEvents, Kind
from guard.watch.open_files import open_for_writing
from guard.watch.ownership import Ownership
from guard.watch.scanner import Scan, Scanner
from guard.watch.throttle import Throttle, Wakeup
from guard.watch.window import Window

_SLICE_S = 0.05  # of scanning, between looks at events
_HURRIED_S = 0.2
_LONGEST_NAP_S = 0.5
_FINAL_FAILURES = 3


class Tracker:
    """Writes the run's checkpoints.jsonl and SHA256SUMS, carrying on from what they hold.

    `pids` lists the live tree. Files written after `until` are not the run's. `notify` is called
    only on the thread that calls `run`.
    """

    def __init__(
        self,
        run: RunFolder,
        manifest: Manifest,
        *,
        pids: Callable[[], list[int]],
        notify: Callable[[Message], None],
        until: str | None = None,
    ) -> None:
        attempt, search = manifest.attempts[-1], manifest.search
        cwd = os.path.realpath(manifest.cwd)
        asked = [os.path.realpath(folder) for folder in (str(run.output_dir), *search.watch)]
        named = named_places(attempt.command, cwd, is_checkpoint_folder)
        self._run = run
        self._pids = pids
        self._outlet = Outlet(notify)
        self._asked = asked
        self._guessing = not search.watch_only
        self._finished = self._hurried = self._saving = False
        self._bell = Wakeup()
        self._known_pids: set[int] = set()
        self._open_units: set[str] = set()
        self._places: list[str] = []
        self._idle_events = 0
        self._scans: deque[Scan] = deque()
        self._sweep: Scan | None = None
        # Together, a few ten-thousandths of a core. Events do most of the finding.
        self._sweeps = Throttle(share=0.0001, shortest_s=5.0)
        self._polls = Throttle(share=0.0002, shortest_s=0.1, longest_s=30.0, eager=True)
        self._sums = Throttle(share=0.02, shortest_s=0.2)
        if manifest.node is not None:  # what another machine writes raises no event here
            self._sweeps.quicken(share=0.005, shortest_s=1.0)

        self._units = Grouping(search)
        self._world = World(manifest)
        self._window = Window(attempt.started_at, until)
        self._events = FileEvents(self._go_blind)
        roots = [*asked, *named, cwd] if self._guessing else asked
        first_ns = epoch_ns(manifest.attempts[0].started_at)
        runs_dir = os.path.realpath(run.runs_dir)
        self._finder = Scanner(roots, self._units, self._window, self._events, first_ns, runs_dir)
        self._book = LedgerWriter(run, self._outlet.send)
        self._owners = Ownership(run, [*asked, *named], self._window.since_ns, is_checkpoint_folder)
        self._reader = Reader(self._units, self._bell.ring)
        self._saves = PendingSaves(
            run,
            attempt.number,
            units=self._units,
            window=self._window,
            book=self._book,
            owners=self._owners,
            reader=self._reader,
            notify=self._outlet.send,
            on_ours=self._follow,
        )

    def run(self) -> None:
        """Track until `finish`, then scan once more and leave the records final."""
        with self._outlet.surviving():
            self._count_ranks([])
            self._book.load(self._unit_of_line)
            for unit in self._book.units():
                self._finder.add_home(parent(unit))
        while not self._finished:
            with self._outlet.surviving(lambda: self._bell.wait(1.0)):
                self._look()
                self._sleep()
        self._conclude()
        self._book.close()
        self._reader.close()
        self._events.close()

    def finish(self) -> None:
        """The tree is gone, so whatever is still incomplete is torn. For any thread."""
        self._finished = True
        self._bell.ring()

    def hurry(self) -> None:
        """A stop is waiting on a save: look often from now on. For any thread."""
        self._hurried = True
        self._bell.ring()

    def _look(self) -> None:
        self._hear()
        if self._hurried:
            for pace in (self._sweeps, self._polls):
                pace.quicken(share=0.1, shortest_s=_HURRIED_S)
        if self._sweep is None and self._sweeps.is_due():
            self._sweep = self._sweep_everything()
        self._scan_awhile()
        self._collect(final=False)
        self._advance(final=False)
        if not self._scans:
            self._book.announce()
        self._report()
        if self._book.is_behind and self._sums.is_due():
            with self._sums.working():
                self._book.save()
            self._sums.rest(at_least_s=5.0 * self._book.is_behind)

    def _sleep(self) -> None:
        if self._scans or self._sweep:
            return
        now_s = time.monotonic()
        times = [self._sweeps.due_s, self._polls.due_s]
        times += [self._sums.due_s] * self._book.is_behind
        times += [now_s + 1.0] * self._saving
        if not self._reader.is_full:
            times += (save.due_s for save in self._saves.pending.values() if not save.reading)
        wait_s = max(0.0, min(times) - now_s)
        # A log that is opened and closed at every step must not wake the tracker each time.
        nap_s = min(
            wait_s, self._idle_events / 500, _HURRIED_S if self._hurried else _LONGEST_NAP_S
        )
        if not (nap_s and self._bell.wait(nap_s)):
            self._bell.wait(wait_s - nap_s, self._events.descriptor)

    def _hear(self) -> None:
        if self._window.follow(time.time_ns(), time.clock_gettime_ns(time.CLOCK_BOOTTIME)):
            self._sweeps.hasten()
        heard: dict[str, set[Kind]] = {}
        arrivals = []
        any_event = False
        for event in self._events.read():
            any_event = True
            if event.is_folder and event.kind == "arrived":
                arrivals.append(event.path)
            for unit in self._units_touched(event, heard):
                heard.setdefault(unit, set()).add(event.kind)
        self._idle_events = 0 if heard else self._idle_events + any_event
        for unit, kinds in heard.items():
            self._saves.examine(unit, kinds)
        if any("left" in kinds for kinds in heard.values()):
            for folder in arrivals:
                if folder not in heard:
                    self._saves.follow_rename(folder)

    def _units_touched(self, event: FileEvent, heard: dict[str, set[Kind]]) -> list[str]:
        if event.kind == "lost":
            self._sweeps.hasten()
            return []
        unit = self._finder.unit_of(event.path, is_folder=event.is_folder)
        came = event.kind in ("created", "arrived")
        if unit and event.is_folder and came:
            self._events.watch_awhile(event.path)
        elif not unit and (event.is_folder or (came and os.path.islink(event.path))):
            self._scans.append(self._finder.scan_changed(event.path))
            if event.kind == "left":
                known = (*self._book.units(), *self._saves.pending, *heard)
                return [unit for unit in known if within(location(unit), event.path)]
        return [unit] if unit else []

    def _sweep_everything(self) -> Scan:
        yield from self._book.units()  # first, so that a rename is seen to leave before it arrives
        yield from self._finder.scan_all()

    def _scan_awhile(self) -> None:
        end_s = time.thread_time() + _SLICE_S
        while self._scans and self._scan(self._scans[0], end_s):
            self._scans.popleft()
        if self._sweep:
            with self._sweeps.working():
                done = self._scan(self._sweep, time.thread_time() + _SLICE_S)
            if done:
                self._sweep = None
                self._sweeps.rest()

    def _scan(self, scan: Scan, end_s: float) -> bool:
        """Follow a scan until this thread's CPU time is `end_s`. True if it is over."""
        groups = set()  # each member yields its group, which is costly to examine
        for unit in scan:
            if unit and unit not in groups:
                self._saves.examine(unit)
                if is_group(unit):
                    groups.add(unit)
            if time.thread_time() > end_s:
                return False
        return True

    def _poll_tree(self) -> None:
        """Learn from the tree what it is writing, and where else it may."""
        pids = self._pids()
        if self._guessing and (new := set(pids) - self._known_pids):
            for place in named_by(new, is_checkpoint_folder):
                if self._finder.add_root(place):
                    self._owners.named.add(place)
                    self._scans.append(self._finder.scan_changed(place))
        # A rank that was first seen between its fork and its exec still had its parent's variables.
        look_again = self._world.size is None and bool(self._saves.pending)
        self._count_ranks(set(pids) if look_again else set(pids) - self._known_pids)
        self._known_pids = set(pids)
        self._open_units = set()
        for path, found in dict(open_for_writing(pids)).items():
            if unit := self._finder.unit_of(path, anywhere=self._guessing):
                self._open_units.add(unit)
                self._owners.note_open(found.st_ino, "run")
        for unit in self._open_units:
            self._saves.examine(unit)

    def _count_ranks(self, pids: Iterable[int]) -> None:
        self._world.learn(pids)
        if (size := self._world.size) and size != self._units.world_size:
            self._units.world_size = size
            self._outlet.send(WorldSize(size))

    def _advance(self, *, final: bool) -> None:
        now_s = float("inf") if final else time.monotonic()
        waiting = any(not s.reading and s.due_s <= now_s for s in self._saves.pending.values())
        if not final and (waiting or self._polls.is_due()):
            with self._outlet.surviving(), self._polls.working():
                self._poll_tree()
            self._polls.rest()
        if due := self._saves.due(now_s):
            with self._outlet.surviving():
                self._owners.refresh()
        for unit in due:
            if not self._reader.is_full:
                with self._outlet.surviving(partial(self._saves.abandon, unit)):
                    self._saves.advance(unit, self._open_units, final=final)
                if self._hurried and (save := self._saves.pending.get(unit)):
                    save.due_s = min(save.due_s, now_s + _HURRIED_S)

    def _collect(self, *, final: bool) -> None:
        for result in self._reader.collect():
            with self._outlet.surviving(partial(self._saves.abandon, result.unit)):
                self._saves.conclude(result, final=final)
            if result.snapshot.is_file and result.sha256 and not final:
                self._events.watch_awhile(result.unit, is_folder=False)

    def _follow(self, unit: str, snapshot: DiskState) -> None:
        """Keep an eye on where a save of this run's is going."""
        if not (snapshot.is_file or is_group(unit)):
            self._events.watch_awhile(unit)
        if self._finder.add_home(parent(unit)) and not self._finder.covers(parent(unit)):
            self._scans.append(self._finder.scan_home(parent(unit)))

    def _report(self) -> None:
        now_s = time.monotonic()
        saving = any(save.is_under_way(now_s) for save in self._saves.pending.values())
        if saving != self._saving:
            self._saving = saving
            self._outlet.send(SaveActivity(saving))
        places = sorted({*filter(os.path.isdir, self._asked), *self._finder.homes})
        if places != self._places:
            self._places = places
            self._outlet.send(OutputFolders(list(filter(os.path.isdir, places))))

    def _conclude(self) -> None:
        start_bytes = self._reader.done_bytes
        with self._outlet.surviving():
            self._hear()
        self._scans = deque([self._sweep_everything(), *self._scans])
        self._sweep = None
        for _ in range(_FINAL_FAILURES):  # again only finds work if an error cut it short
            with self._outlet.surviving():
                while self._scans or self._saves.pending:
                    self._scan_awhile()
                    if not self._scans:  # only then is the order of the saves known
                        self._collect(final=True)
                        self._advance(final=True)
                        self._report_progress(start_bytes)
                        self._bell.wait(0.1 if self._reader.unfinished else 0.0)
        with self._outlet.surviving():
            self._book.announce()
            self._book.save()
        self._saves.pending.clear()
        self._report()

    def _report_progress(self, start_bytes: int) -> None:
        waiting = (s.snapshot for s in self._saves.pending.values() if not s.reading)
        total_bytes = self._reader.total_bytes + sum(s.size_bytes for s in waiting if s)
        done_bytes = min(self._reader.done_bytes, total_bytes)
        if total_bytes > start_bytes:
            label = "hashing checkpoints"
            self._outlet.send(Progress(label, done_bytes - start_bytes, total_bytes - start_bytes))

    def _unit_of_line(self, checkpoint: Checkpoint) -> str:
        path = os.path.join(self._run.path, checkpoint.path)
        if checkpoint.files and not self._units.is_checkpoint_folder(path):
            if group := self._units.group_of(path, [file.path for file in checkpoint.files]):
                return group
            self._units.renamed_folders.add(path)
        return path

    def _go_blind(self) -> None:
        self._sweeps.quicken(share=0.005, shortest_s=1.0)
        if not self._finished:
            message = (
                "the system is out of inotify watches, so checkpoints are found by slower scans. "
                "Raise fs.inotify.max_user_watches or max_user_instances."
            )
            self._outlet.send(WarningMessage("inotify", message))
