"""The files that an attempt's metrics are read from, and how far each has been read.

To add a log format, subclass `tail.Source`, list it in `history.SOURCES`, and recognise its files
in `_may_hold_metrics` and `Sources._follow`.
"""

import heapq
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from guard.command.places import mentioned_paths
from guard.core import clock, jsonio
from guard.core.atomic import write_atomic
from guard.metrics import jsonl
from guard.metrics.csv import CsvLog, is_log, note_if_emptied, old_table_bookmark
from guard.metrics.jsonl import JsonLines
from guard.metrics.search import LogOwners, LogSearch
from guard.metrics.stdout import Stdout
from guard.metrics.tail import Bookmark, Source, size_bytes
from guard.metrics.tensorboard import EventFile
from guard.runs import old_tables
from guard.runs.agent_reports import report_files
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.watch.ownership import RunPlaces

_MAX_FOLLOWED = 64
_MAX_REPORTING = 1000
_MAX_OLD_CSV_FILES = 32
_TICK_S = 0.01  # the kernel dates files by a clock that lags by up to one tick


class _SavedBookmarks(Struct):
    """Kept on disk, so that a restarted collector, or the next attempt's, reads nothing twice."""

    attempt: int = 0
    final: bool = True
    bookmarks: dict[str, Bookmark] = {}


class Sources:
    def __init__(
        self, run: RunFolder, manifest: Manifest, resumed_step: int, until_s: float
    ) -> None:
        attempt = manifest.attempts[-1]
        self._run, self._manifest, self._attempt = run, manifest, attempt.number
        self._cwd = os.path.realpath(manifest.cwd)
        self._since_s = clock.epoch_s(attempt.started_at) - _TICK_S
        self._named = [*mentioned_paths(attempt.command, self._cwd), *manifest.search.watch]
        self._resumed_step, self._until_s = resumed_step, until_s
        self._followed: dict[str, Source] = {}
        self._reported: dict[str, Source] = {}
        self._agent_dir = str(run.agent_dir(attempt.number))
        self._old_tables_seen: set[str] = set()
        self._old_states = jsonl.OldStates(self._since_s)
        self._bookmarks = self._load_bookmarks()
        self._logged = JsonLines(*self._with_bookmark(str(run.logged_metrics_file(attempt.number))))
        self._stdout = Stdout(*self._with_bookmark(str(run.log_file)))
        self.disputed: list[str] = []  # logs that may be another run's, at the last search

    def best_first(self) -> list[Source]:
        for path in report_files(self._agent_dir).values():
            if path not in self._reported and len(self._reported) < _MAX_REPORTING:
                self._reported[path] = jsonl.AgentReports(*self._with_bookmark(path))
        return self._known()

    @contextmanager
    def watchable(self) -> Iterator[None]:
        """Make GUARD_METRICS_FILE, so that its first line raises an event; drop it if unused."""
        with suppress(OSError):
            open(self._logged.path, "ab").close()
        yield
        with suppress(OSError):
            if not os.path.getsize(self._logged.path):
                os.unlink(self._logged.path)

    def paths(self) -> list[str]:
        """Each source's file, and the folder in which the agent would begin another."""
        return [self._agent_dir, *(source.path for source in self._known())]

    def _known(self) -> list[Source]:
        return [self._logged, *self._followed.values(), *self._reported.values(), self._stdout]

    def search(self, folders: list[str]) -> None:
        """Look for new logs, also around the checkpoint `folders`, and follow those of this run."""
        known = [os.path.realpath(self._run.output_dir), *folders, *self._named]
        places = RunPlaces(self._cwd, set(filter(os.path.exists, known)))
        owners = LogOwners(self._run, self._manifest, places)
        found = dict(LogSearch(self._run, self._cwd, self._since_s, _may_hold_metrics).find(known))
        old = {path: at_s for path, at_s in found.items() if at_s < self._since_s}
        self._bookmark_old_csv_files(old)
        self._old_states.note(old)
        for path in [p for p, source in self._followed.items() if source.is_gone]:
            del self._followed[path]
        self.disputed = []
        newest_state = None
        for path in sorted(found, key=found.__getitem__):
            if path in old or path in self._followed or found[path] > self._until_s:
                continue
            if not _is_readable(path):
                if bookmark := self._bookmarks.get(self._run.recorded(path)):
                    note_if_emptied(path, bookmark)
                continue
            owner = owners.owner(path, found[path])
            if owner == "unknown":
                self.disputed.append(path)
            elif owner == "run" and path.endswith(jsonl.TRAINER_STATE_FILE):
                newest_state = path
            elif owner == "run" and len(self._followed) < _MAX_FOLLOWED:
                self._follow(path)
        if newest_state:
            self._follow_trainer_state(newest_state)

    def save(self, *, final: bool) -> None:
        saved = _SavedBookmarks(self._attempt, final, self._bookmarks)
        write_atomic(self._run.metrics_bookmarks_file, jsonio.encode(saved), sync=False)

    def _with_bookmark(self, path: str) -> tuple[str, Bookmark]:
        return path, self._bookmarks.setdefault(self._run.recorded(path), Bookmark())

    def _follow(self, path: str) -> None:
        if _is_csv(path):
            table = CsvLog(*self._with_bookmark(path), self._resumed_step, self._since_s)
            self._followed = {path: table, **self._followed}
        else:
            self._followed[path] = EventFile(*self._with_bookmark(path), self._since_s)

    def _follow_trainer_state(self, path: str) -> None:
        """Point the one TrainerState source at the newest trainer_state.json."""
        source = self._followed.pop(jsonl.TRAINER_STATE_FILE, None)
        if source is None:
            bookmark = self._bookmarks.setdefault(jsonl.TRAINER_STATE_FILE, Bookmark())
            step = self._resumed_step or jsonl.step_resumed(self._named, self._since_s)
            source = jsonl.TrainerState(path, bookmark, step, self._old_states)
        source.path = path
        self._followed[jsonl.TRAINER_STATE_FILE] = source

    def _bookmark_old_csv_files(self, old: dict[str, float]) -> None:
        """If this attempt appends to an older CSV file, its own rows start at the present end."""
        newest = heapq.nlargest(_MAX_OLD_CSV_FILES, filter(_is_csv, old), key=old.__getitem__)
        for path in set(newest) - self._old_tables_seen:
            self._old_tables_seen.add(path)
            with suppress(OSError):
                bookmark = old_table_bookmark(path)
                if os.path.getmtime(path) < self._since_s:  # else a row came since the search
                    self._bookmarks[self._run.recorded(path)] = bookmark

    def _load_bookmarks(self) -> dict[str, Bookmark]:
        try:
            saved = jsonio.decode(self._run.metrics_bookmarks_file.read_bytes(), _SavedBookmarks)
        except (OSError, ValueError):
            saved = _SavedBookmarks()
        if saved.attempt == self._attempt:
            return saved.bookmarks
        log = self._run.recorded(self._run.log_file)
        ends = {path: (b.offset, b.mark) for path, b in saved.bookmarks.items() if _is_csv(path)}
        for path, end in old_tables.read(self._run, self._attempt).items():
            ends[self._run.recorded(path)] = end
        bookmarks = {
            path: Bookmark(*end, is_old=True, is_placed=True) for path, end in ends.items()
        }
        bookmarks[log] = saved.bookmarks.get(log, Bookmark())
        with suppress(OSError), self._run.log_file.open("rb") as file:
            if bookmarks[log].offset and bookmarks[log].is_valid_for(file):
                bookmarks[log].update_checksum(file)  # a copy of the run's folder has new inodes
        if not (saved.final and saved.attempt == self._attempt - 1):
            # The previous attempt's output was not read to its end. Better to miss this attempt's
            # first lines than to take the previous one's NaN for divergence.
            with suppress(OSError):
                bookmarks[log] = _bookmark_at_end(str(self._run.log_file))
        return bookmarks


def _may_hold_metrics(name: str) -> bool:
    is_event_file = ".tfevents." in name and not name.endswith(".profile-empty")
    return is_event_file or name == jsonl.TRAINER_STATE_FILE or _is_csv(name)


def _is_csv(path: str) -> bool:
    return path.lower().endswith(old_tables.SUFFIXES)


def _is_readable(path: str) -> bool:
    try:
        return is_log(path) if _is_csv(path) else os.access(path, os.R_OK)
    except OSError:
        return False


def _bookmark_at_end(path: str) -> Bookmark:
    with open(path, "rb") as file:
        bookmark = Bookmark(size_bytes(file))
        bookmark.update_checksum(file)
    return bookmark
