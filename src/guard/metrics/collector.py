"""Gathering a live attempt's metrics from every source.

The files that an attempt's metrics are read from, and how far each has been read.

Telling a diverged run from one that merely logs something infinite.
"""

import heapq
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from guard.command.places import mentioned_paths
from guard.core import clock, jsonio
from guard.core.atomic import write_atomic
from guard.metrics import jsonl, names
from guard.metrics.csv import CsvLog, is_log
from guard.metrics.history import Point
from guard.metrics.jsonl import JsonLines
from guard.metrics.series import MAX_NAMES, Lineage, Series
from guard.metrics.stdout import Stdout
from guard.metrics.tail import Bookmark, Source, size_bytes
from guard.metrics.tensorboard import EventFile
from guard.runs.records import Manifest, Metrics
from guard.runs.run import RunFolder
from guard.watch import scanner
from guard.watch.ownership import Rivals

_MAX_FOLLOWED = 64
_MAX_OLD_TABLES = 16
_TICK_S = 0.01  # the kernel dates files by a clock that lags by up to one tick

_BUSY_LOOK_S = 1.0
_IDLE_LOOK_S = 5.0
_IDLE_AFTER_S = 10.0
_READING_SHARE = 0.05  # of a core, however much is logged
_LONGEST_REST_S = 5.0
_SEARCHING_SHARE = 0.0001
_POINTS_A_WRITE = 500


class Divergence:
    def __init__(self) -> None:
        self._has_trained = False  # a finite training loss has been seen
        self._has_loss = False  # any finite loss has

    def of(self, point: Point) -> str | None:
        """A sentence about the point's first loss that is not finite, if that one counts."""
        if self._has_trained and all(map(math.isfinite, point.values.values())):
            return None
        losses = {name: value for name, value in point.values.items() if names.is_loss(name)}
        finite = [name for name, value in losses.items() if math.isfinite(value)]
        self._has_loss |= bool(finite)
        self._has_trained |= not all(map(names.is_held_out, finite))
        # A part of the loss is NaN for a batch with none of its labels, and is left out of the sum.
        whole = [name for name in losses if names.is_whole_loss(name)]
        for name in whole or losses:
            if not math.isfinite(value := losses[name]) and self._counts(name, value, point):
                when = "" if point.step is None else f" at step {point.step}"
                return f"{name} is {'NaN' if math.isnan(value) else 'infinite'}{when}"
        return None

    def _counts(self, name: str, value: float, point: Point) -> bool:
        if names.is_held_out(name) and self._has_trained:
            return False  # an empty or unmeasured set; were it the weights, training would show it
        is_starting_value = math.isinf(value) and not point.step and not self._has_loss
        return not is_starting_value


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
        self._named = [*mentioned_paths(attempt.command, self._cwd), *manifest.search.watch]
        self._resumed_step = resumed_step
        self._followed: dict[str, Source] = {}
        self._bookmarks = self._restore()
        self._logged = JsonLines(*self._opened(str(run.logged_metrics_file(attempt.number))))
        self._printed = Stdout(*self._opened(str(run.log_file)))
        self.disputed: list[str] = []  # logs that may be another run's, at the last search

    def best_first(self) -> list[Source]:
        return [self._logged, *self._followed.values(), self._printed]

    def search(self, folders: list[str]) -> None:
        known = [os.path.realpath(self._run.output_dir), *folders, *self._named]
        rivals = Rivals(self._run, self._manifest, list(filter(os.path.exists, known)))
        found = dict(scanner.search(known, self._cwd, self._since_s, _may_hold_metrics))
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
            elif owner == "run" and path.endswith(jsonl.NAME):
                newest_state = path
            elif owner == "run" and len(self._followed) < _MAX_FOLLOWED:
                self._follow(path)
        if newest_state:
            self._follow_state(newest_state)

    def save(self, *, final: bool) -> None:
        saved = _Saved(self._attempt, final, self._bookmarks)
        write_atomic(self._run.metrics_bookmarks_file, jsonio.encode(saved), sync=False)

    def _opened(self, path: str) -> tuple[str, Bookmark]:
        return path, self._bookmarks.setdefault(self._run.recorded(path), Bookmark())

    def _follow(self, path: str) -> None:
        if _is_table(path):
            table = CsvLog(*self._opened(path), self._resumed_step)
            self._followed = {path: table, **self._followed}
        else:
            self._followed[path] = EventFile(*self._opened(path), self._since_s)

    def _follow_state(self, path: str) -> None:
        source = self._followed.pop(jsonl.NAME, None)
        if source is None:
            bookmark = self._bookmarks.setdefault(jsonl.NAME, Bookmark())
            step = self._resumed_step or jsonl.step_resumed(self._named, self._since_s)
            source = jsonl.TrainerState(path, bookmark, step, self._since_s)
        source.path = path
        self._followed[jsonl.NAME] = source

    def _note_old_tables(self, old: dict[str, float]) -> None:
        """Should this attempt append to one, its own rows start at the present end."""
        for path in heapq.nlargest(_MAX_OLD_TABLES, filter(_is_table, old), key=old.__getitem__):
            with suppress(OSError):
                self._bookmarks[self._run.recorded(path)] = _at_end(path)

    def _restore(self) -> dict[str, Bookmark]:
        try:
            saved = jsonio.decode(self._run.metrics_bookmarks_file.read_bytes(), _Saved)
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


def _may_hold_metrics(name: str) -> bool:
    is_event_file = ".tfevents." in name and not name.endswith(".profile-empty")
    return is_event_file or name == jsonl.NAME or _is_table(name)


def _is_table(path: str) -> bool:
    return path.lower().endswith((".csv", ".tsv"))


def _is_readable(path: str) -> bool:
    try:
        return is_log(path) if _is_table(path) else os.access(path, os.R_OK)
    except OSError:
        return False


def _at_end(path: str) -> Bookmark:
    with open(path, "rb") as file:
        bookmark = Bookmark(size_bytes(file))
        bookmark.settle(file)
    return bookmark


class Collector:
    """Writes the run's metrics.jsonl and metrics.json, carrying on from what they hold.

    `folders` lists where the run is known to save checkpoints. The callbacks are called only on
    the thread that calls `run`: `on_diverged` at most once, and `on_warning` once for each kind.
    """

    def __init__(
        self,
        run: RunFolder,
        manifest: Manifest,
        *,
        folders: Callable[[], list[str]],
        on_metrics: Callable[[Metrics], None],
        on_diverged: Callable[[str], None],
        on_warning: Callable[[str, str], None],
    ) -> None:
        self._run, self._manifest, self._folders = run, manifest, folders
        self._on_metrics, self._on_diverged, self._on_warning = on_metrics, on_diverged, on_warning
        self._series = Series(run, manifest.attempts[-1].number)
        self._divergence = Divergence()
        self._finished = threading.Event()
        self._told: set[str] = set()
        self._diverged = self._has_news = self._doubt_settled = False
        self._began_s = self._heard_s = time.monotonic()
        self._search_due_s = 0.0
        self._searched: list[str] = []
        # A metric is a sign of life, which has to be noticed before the run is called stalled.
        self._patience_s = (manifest.limits.stall_timeout_s or float("inf")) / 4

    def run(self) -> None:
        """Collect until `finish`, then read once more and leave the records final."""
        with self._surviving():
            self._lineage = Lineage(self._run, self._manifest)
            start = self._lineage.checkpoint or self._manifest.parent
            self._sources = Sources(self._run, self._manifest, (start and start.step) or 0)
            self._go_back()
            while not self._finished.is_set():
                start_s = time.thread_time()
                self._look(final=False)
                self._finished.wait(self._rest_s(time.thread_time() - start_s))
            self._look(final=True)
            if disputed := self._sources.disputed:
                message = f"{disputed[0]} may be another run's, so its metrics were not read."
                self._tell("metrics_owner", f"{message} Name each run's folder in its arguments.")

    def finish(self) -> None:
        """The tree is gone. For any thread."""
        self._finished.set()

    def _go_back(self) -> None:
        """To the checkpoint that this attempt resumed from."""
        with self._surviving():
            if len(self._manifest.attempts) > 1:
                self._lineage.mark()
        with self._surviving():
            self._series.load()
        self._has_news = self._series.summary() != {} or self._manifest.metrics != {}
        with self._surviving():
            self._sources.save(final=False)

    def _rest_s(self, cost_s: float) -> float:
        idle = time.monotonic() - self._heard_s > _IDLE_AFTER_S
        rest_s = max(_IDLE_LOOK_S if idle else _BUSY_LOOK_S, cost_s / _READING_SHARE)
        return min(rest_s, _LONGEST_REST_S, max(0.1, self._patience_s))

    def _look(self, *, final: bool) -> None:
        with self._surviving():
            folders = self._folders()
            if final or folders != self._searched or time.monotonic() >= self._search_due_s:
                self._search(folders)
        for source in self._sources.best_first():
            with self._surviving():
                self._read(source, final)
            if source.problem:
                kind = f"metrics:{type(source).__name__}"
                self._tell(kind, f"metrics in {source.path}: {source.problem}.")
        if self._series.overflowed:
            self._tell("metrics_names", f"only the first {MAX_NAMES} metrics' names are recorded.")
        if final or self._has_news or self._series.is_behind:
            self._publish(final)

    def _search(self, folders: list[str]) -> None:
        start_s, now_s = time.thread_time(), time.monotonic()
        self._searched = list(folders)
        self._search_due_s = now_s + _IDLE_AFTER_S  # should it fail
        self._sources.search(folders)
        # Logs mostly appear early on, so a young run is searched more often.
        cost_s, age_s = time.thread_time() - start_s, now_s - self._began_s
        self._search_due_s = now_s + min(cost_s / _SEARCHING_SHARE, age_s / 3, self._patience_s)

    def _read(self, source: Source, final: bool) -> None:
        verdict = None
        for count, point in enumerate(source.read(final=final), 1):
            news = self._series.add(point, "" if point.source == "trainer_state" else source.path)
            self._has_news |= bool(news.values)
            self._doubt_settled |= point.step is not None and any(
                name in self._lineage.doubtful for name in point.values
            )
            # A saved history may begin with another run's, so only its end counts.
            earlier = None if point.source == "trainer_state" else verdict
            verdict = self._divergence.of(news) or earlier
            if count % _POINTS_A_WRITE == 0:
                with self._surviving():
                    self._series.save()
        if verdict and not self._diverged:
            self._diverged = True
            self._on_diverged(verdict)

    def _publish(self, final: bool) -> None:
        with self._surviving():
            self._series.save()
            if self._doubt_settled:
                self._doubt_settled = False
                self._lineage.mark()
            if final:
                self._series.conclude()
            self._sources.save(final=final)
            self._series.save_latest(sync=final)
        shown = self._series.summary()
        if self._has_news or (final and shown):
            self._has_news, self._heard_s = False, time.monotonic()
            self._on_metrics(shown)

    def _tell(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self._on_warning(kind, message)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            why = str(error) if isinstance(error, OSError) else repr(error)
            self._tell("metrics", f"some metrics may be missing ({why}). The run is not affected.")
