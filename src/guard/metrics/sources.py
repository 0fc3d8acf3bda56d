"""The files that an attempt's metrics are read from, and how far each has been read."""

import heapq
import os
from contextlib import suppress

from msgspec import Struct

from guard.core import clock, jsonio
from guard.core.atomic import write_atomic
from guard.metrics import places, tables, trainer_state
from guard.metrics.files import bookmarks_file, logged_file
from guard.metrics.following import Bookmark, Source, size_bytes
from guard.metrics.logged import Logged
from guard.metrics.printed import Printed
from guard.metrics.rivals import Rivals
from guard.metrics.tensorboard import Events
from guard.runs.folder import RunFolder
from guard.runs.records import Manifest

_MOST_FOLLOWED = 64
_MOST_OLD_TABLES = 16
_TICK_S = 0.01  # the kernel dates files by a clock that lags by up to one tick


class _Saved(Struct):
    """Lets a collector that is started again, or the next attempt's, read nothing twice."""

    attempt: int = 0
    final: bool = True
    bookmarks: dict[str, Bookmark] = {}


class Sources:
    def __init__(self, run: RunFolder, manifest: Manifest, resumed_step: int) -> None:
        attempt = manifest.attempts[-1]
        self._run, self._manifest, self._attempt = run, manifest, attempt.number
        self._cwd = os.path.realpath(manifest.cwd)
        self._since_s = clock.epoch_s(attempt.started_at) - _TICK_S
        self._named = [*places.mentioned(attempt.command, self._cwd), *manifest.search.watch]
        self._resumed_step = resumed_step
        self._followed: dict[str, Source] = {}
        self._bookmarks = self._restore()
        self._logged = Logged(*self._opened(str(logged_file(run, attempt.number))))
        self._printed = Printed(*self._opened(str(run.log_file)))
        self.disputed: list[str] = []  # logs that may be another run's, at the last search

    def best_first(self) -> list[Source]:
        return [self._logged, *self._followed.values(), self._printed]

    def search(self, folders: list[str]) -> None:
        known = [os.path.realpath(self._run.output_dir), *folders, *self._named]
        rivals = Rivals(self._run, self._manifest, list(filter(os.path.exists, known)))
        found = dict(places.search(known, self._cwd, self._since_s))
        self._note_old_tables({p: at_s for p, at_s in found.items() if at_s < self._since_s})
        for path in [p for p, source in self._followed.items() if source.is_gone]:
            del self._followed[path]
        self.disputed = []
        newest_state = None
        for path in sorted(found, key=found.__getitem__):
            if found[path] < self._since_s or path in self._followed or not _is_readable(path):
                continue
            owner = rivals.owner(path, found[path])
            if owner == "unknown":
                self.disputed.append(path)
            elif owner == "run" and path.endswith(trainer_state.NAME):
                newest_state = path
            elif owner == "run" and len(self._followed) < _MOST_FOLLOWED:
                self._follow(path)
        if newest_state:
            self._follow_state(newest_state)

    def save(self, *, final: bool) -> None:
        saved = _Saved(self._attempt, final, self._bookmarks)
        write_atomic(bookmarks_file(self._run), jsonio.encode(saved), sync=False)

    def _opened(self, path: str) -> tuple[str, Bookmark]:
        return path, self._bookmarks.setdefault(self._run.recorded(path), Bookmark())

    def _follow(self, path: str) -> None:
        if _is_table(path):
            table = tables.Table(*self._opened(path), self._resumed_step)
            self._followed = {path: table, **self._followed}
        else:
            self._followed[path] = Events(*self._opened(path), self._since_s)

    def _follow_state(self, path: str) -> None:
        source = self._followed.pop(trainer_state.NAME, None)
        if source is None:
            bookmark = self._bookmarks.setdefault(trainer_state.NAME, Bookmark())
            step = self._resumed_step or trainer_state.step_resumed(self._named, self._since_s)
            source = trainer_state.TrainerState(path, bookmark, step, self._since_s)
        source.path = path
        self._followed[trainer_state.NAME] = source

    def _note_old_tables(self, old: dict[str, float]) -> None:
        """Should this attempt append to one, its own rows start at the present end."""
        for path in heapq.nlargest(_MOST_OLD_TABLES, filter(_is_table, old), key=old.__getitem__):
            with suppress(OSError):
                self._bookmarks[self._run.recorded(path)] = _at_end(path)

    def _restore(self) -> dict[str, Bookmark]:
        try:
            saved = jsonio.decode(bookmarks_file(self._run).read_bytes(), _Saved)
        except (OSError, ValueError):
            saved = _Saved()
        if saved.attempt == self._attempt:
            return saved.bookmarks
        log = self._run.recorded(self._run.log_file)
        bookmarks = {
            path: Bookmark(old.offset, old.mark, old.inode)
            for path, old in saved.bookmarks.items()
            if path == log or _is_table(path)
        }
        if not (saved.final and saved.attempt == self._attempt - 1):
            # Nobody read the last attempt's output to its end. Better to miss this one's first
            # lines than to take that one's NaN for its own.
            with suppress(OSError):
                bookmarks[log] = _at_end(str(self._run.log_file))
        return bookmarks


def _is_table(path: str) -> bool:
    return path.lower().endswith((".csv", ".tsv"))


def _is_readable(path: str) -> bool:
    try:
        return tables.is_log(path) if _is_table(path) else os.access(path, os.R_OK)
    except OSError:
        return False


def _at_end(path: str) -> Bookmark:
    with open(path, "rb") as file:
        bookmark = Bookmark(size_bytes(file))
        bookmark.settle(file)
    return bookmark
