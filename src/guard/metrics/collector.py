"""Gathering a live attempt's metrics from every source."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from guard.metrics.divergence import Divergence
from guard.metrics.following import Source
from guard.metrics.series import MOST_NAMES, Series
from guard.metrics.sources import Sources
from guard.metrics.superseding import Lineage
from guard.runs.folder import RunFolder
from guard.runs.records import Manifest, Metrics

_BUSY_LOOK_S = 1.0
_IDLE_LOOK_S = 5.0
_IDLE_AFTER_S = 10.0
_READING_SHARE = 0.05  # of a core, however much is logged
_LONGEST_REST_S = 5.0
_SEARCHING_SHARE = 0.0001
_POINTS_A_WRITE = 500


class Collector:
    """Writes the run's metrics.jsonl and metrics.json, carrying on from what they hold.

    `folders` lists where the run is known to save checkpoints. The callbacks are called only on
    the thread that calls `run`: `on_diverged` at most once, and `on_trouble` once for each kind.
    """

    def __init__(
        self,
        run: RunFolder,
        manifest: Manifest,
        *,
        folders: Callable[[], list[str]],
        on_metrics: Callable[[Metrics], None],
        on_diverged: Callable[[str], None],
        on_trouble: Callable[[str, str], None],
    ) -> None:
        self._run, self._manifest, self._folders = run, manifest, folders
        self._on_metrics, self._on_diverged, self._on_trouble = on_metrics, on_diverged, on_trouble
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
        self._has_news = self._series.shown() != {} or self._manifest.metrics != {}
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
            self._tell("metrics_names", f"only the first {MOST_NAMES} metrics' names are recorded.")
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
        shown = self._series.shown()
        if self._has_news or (final and shown):
            self._has_news, self._heard_s = False, time.monotonic()
            self._on_metrics(shown)

    def _tell(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self._on_trouble(kind, message)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            why = str(error) if isinstance(error, OSError) else repr(error)
            self._tell("metrics", f"some metrics may be missing ({why}). The run is not affected.")
