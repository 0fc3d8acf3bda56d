"""The collector's loop, which reads a live attempt's metrics and detects a diverged loss."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from guard.core.progress import OnProgress, no_progress
from guard.metrics import names
from guard.metrics.history import Point
from guard.metrics.series import MAX_NAMES, AttemptChain, Series
from guard.metrics.sources import Sources
from guard.metrics.tail import Source
from guard.runs.records import Manifest, Metrics
from guard.runs.run import RunFolder
from guard.watch.changes import Changes

_POLL_S = 1.0
_RETRY_SEARCH_S = 10.0
_READING_SHARE = 0.05  # of a core, however much is logged
_MAX_POLL_S = 5.0
_SEARCHING_SHARE = 0.0001
_POINTS_PER_WRITE, _POINTS_PER_PROGRESS = 500, 20_000


class Divergence:
    """Tells a diverged run from one that merely logs something infinite."""

    def __init__(self) -> None:
        self._has_trained = False  # a finite training loss has been seen
        self._has_loss = False  # any finite loss has

    def check(self, point: Point) -> str | None:
        """A message if the point has a NaN or infinite loss that means the run has diverged."""
        if self._has_trained and all(map(math.isfinite, point.values.values())):
            return None
        losses = {name: value for name, value in point.values.items() if names.is_loss(name)}
        finite = [name for name, value in losses.items() if math.isfinite(value)]
        self._has_loss |= bool(finite)
        self._has_trained |= not all(map(names.is_held_out, finite))
        # Prefer the total: one term can be NaN for a batch without its labels, and be left out.
        totals = [name for name in losses if names.is_whole_loss(name)]
        for name in totals or losses:
            if not math.isfinite(value := losses[name]) and self._means_divergence(
                name, value, point
            ):
                when = "" if point.step is None else f" at step {point.step}"
                return f"{name} is {'NaN' if math.isnan(value) else 'infinite'}{when}"
        return None

    def _means_divergence(self, name: str, value: float, point: Point) -> bool:
        if names.is_held_out(name) and self._has_trained:
            return False  # an empty or unmeasured set: bad weights would show in training too
        is_starting_value = math.isinf(value) and not point.step and not self._has_loss
        return not is_starting_value


class Collector:
    """Writes the run's metrics.jsonl and metrics.json, continuing from what they hold.

    `folders` lists where the run is known to save checkpoints. The callbacks are called only on the
    thread that calls `run`: `on_diverged` at most once, `on_warning` once for each kind, and
    `on_progress` only after `finish`.
    A log that was written after `until_s`, when a lost run died, is not read.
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
        until_s: float = math.inf,
        on_progress: OnProgress = no_progress,
    ) -> None:
        self._until_s, self._on_progress = until_s, on_progress
        self._run, self._manifest, self._folders = run, manifest, folders
        self._on_metrics, self._on_diverged, self._on_warning = on_metrics, on_diverged, on_warning
        self._series = Series(run, manifest.attempts[-1].number)
        self._divergence = Divergence()
        self._finished, self._changes = threading.Event(), Changes()
        self._warned_kinds: set[str] = set()
        self._diverged = self._has_new_values = self._needs_remarking = False
        self._began_s = time.monotonic()
        self._search_due_s = 0.0
        self._searched: list[str] = []
        # A metric is a sign of life, which has to be noticed before the run is called stalled.
        self._max_delay_s = (manifest.limits.stall_timeout_s or float("inf")) / 4

    def run(self) -> None:
        """Collect until `finish`, then read once more and leave the records final."""
        with self._catch_errors():
            self._chain = AttemptChain(self._run, self._manifest)
            start = self._chain.checkpoint or self._manifest.parent
            self._sources = Sources(
                self._run, self._manifest, (start and start.step) or 0, self._until_s
            )
            self._rewind()
            with self._sources.watchable(), closing(self._changes):
                while not self._finished.is_set():
                    start_s = time.thread_time()
                    self._poll(final=False)
                    self._rest(time.thread_time() - start_s)
            self._poll(final=True)
            if disputed := self._sources.disputed:
                message = f"{disputed[0]} may be another run's, so its metrics were not read."
                self._warn_once(
                    "metrics_owner", f"{message} Name each run's folder in its arguments."
                )

    def finish(self) -> None:
        """End `run`, once the tree is gone. Thread-safe."""
        self._finished.set()
        self._changes.wake()

    def on_new_folders(self) -> None:
        """Call when `folders` gives others. Thread-safe."""
        self._changes.wake()

    def _rewind(self) -> None:
        """Supersede the metrics from after the checkpoint that this attempt resumed from."""
        with self._catch_errors():
            if len(self._manifest.attempts) > 1:
                self._chain.mark_superseded()
        with self._catch_errors():
            self._series.load()
        self._has_new_values = self._series.summary() != {} or self._manifest.metrics != {}
        with self._catch_errors():
            self._sources.save(final=False)

    def _rest(self, cost_s: float) -> None:
        """Sleep after a poll that took this much CPU time, and for as long as there is no work."""
        interval_s = max(_POLL_S, cost_s / _READING_SHARE)
        interval_s = min(interval_s, _MAX_POLL_S, max(0.1, self._max_delay_s))
        longest_s = 0.0 if self._series.is_behind else self._search_due_s - time.monotonic()
        self._changes.wait(self._sources.paths(), interval_s, longest_s)

    def _poll(self, *, final: bool) -> None:
        with self._catch_errors():
            folders = self._folders()
            if final or folders != self._searched or time.monotonic() >= self._search_due_s:
                self._search(folders)
        for source in self._sources.best_first():
            with self._catch_errors():
                self._read(source, final)
            if source.problem:
                kind = f"metrics:{type(source).__name__}"
                self._warn_once(kind, f"metrics in {source.path}: {source.problem}.")
        if self._series.overflowed:
            self._warn_once(
                "metrics_names", f"only the first {MAX_NAMES} metrics' names are recorded."
            )
        if final or self._has_new_values or self._series.is_behind:
            self._publish(final)

    def _search(self, folders: list[str]) -> None:
        start_s, now_s = time.thread_time(), time.monotonic()
        self._searched = list(folders)
        self._search_due_s = now_s + _RETRY_SEARCH_S  # in case the search raises
        self._sources.search(folders)
        # Logs mostly appear early on, so a young run is searched more often.
        cost_s, age_s = time.thread_time() - start_s, now_s - self._began_s
        self._search_due_s = now_s + min(cost_s / _SEARCHING_SHARE, age_s / 3, self._max_delay_s)

    def _read(self, source: Source, final: bool) -> None:
        divergence = None
        undecided = self._chain.undecided
        for count, point in enumerate(source.read(final=final), 1):
            new = self._series.add(point, "" if point.source == "trainer_state" else source.path)
            self._has_new_values |= bool(new.values)
            if undecided and point.step is not None and not undecided.isdisjoint(point.values):
                self._needs_remarking = True
            earlier = None if source.may_begin_earlier else divergence  # then only its end counts
            divergence = earlier or self._divergence.check(new)
            if count % _POINTS_PER_WRITE == 0:
                with self._catch_errors():
                    self._series.save()
            if count % _POINTS_PER_PROGRESS == 0 and self._finished.is_set():
                self._on_progress("reading metrics", source.bookmark.offset, source.size_bytes)
        if divergence and not self._diverged:
            self._diverged = True
            self._on_diverged(divergence)

    def _publish(self, final: bool) -> None:
        with self._catch_errors():
            self._series.save()
            if self._needs_remarking:
                self._needs_remarking = False
                self._chain.mark_superseded()
            if final:
                self._series.finalize()
            self._sources.save(final=final)
            self._series.save_latest(sync=final)
        summary = self._series.summary()
        if self._has_new_values or (final and summary):
            self._has_new_values = False
            self._on_metrics(summary)

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned_kinds:
            self._warned_kinds.add(kind)
            self._on_warning(kind, message)

    @contextmanager
    def _catch_errors(self) -> Iterator[None]:
        """Turn any exception in the block into a warning."""
        try:
            yield
        except Exception as error:
            why = str(error) if isinstance(error, OSError) else repr(error)
            self._warn_once(
                "metrics", f"some metrics may be missing ({why}). The run is not affected."
            )
