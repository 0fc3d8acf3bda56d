"""A run's helpers, and what they tell it."""

import os
import time
from collections.abc import Callable

from guard.checkpoints.retention_rules import worth_storing
from guard.core.text import plural
from guard.runs.messages import CheckpointRecorded, CheckpointsStored, WarningMessage, WorldSize
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.start import Started
from guard.supervisor.worker import (
    FOLLOWERS,
    Idle,
    ManifestPatch,
    MetricsLogged,
    Worker,
    WorkerArgs,
    WorkerEnded,
)

_MAX_RESTARTS = 5
_STORER_LINGERS_S = 5.0  # it holds numpy and its buffers, so it does not stay between saves


class Workers:
    """The tracker lasts as long as the run; the storer comes when there is something to store."""

    def __init__(
        self, run: Started, live_record: LiveRecord, post: Callable[[object], None]
    ) -> None:
        self._run, self._live_record, self._post = run, live_record, post
        self._keep = run.job.settings.keep
        self._working: dict[str, Worker] = {}
        self._tracker_orders: list[str] = []
        self._restarts_left = _MAX_RESTARTS
        self._storer_idle_since_s: float | None = None
        self._needs_last_look = self._news_to_store = self._keep != "none" and bool(run.job.run)
        self._ending = False
        self.keep_old_copies = False  # after a divergence, the newest checkpoint is not the best
        if run.job.joins:  # node 0 does all of this, for the whole run
            self._needs_last_look = self._news_to_store = False
            return
        self._start("checkpoints")
        if run.job.run is None:  # a run's provenance is that of its first attempt
            self._start("provenance", run.provenance)
        self._start("neighbours")
        for option in FOLLOWERS:
            if value := run.job.settings.value(option):
                self._start(option, value)
        self._store()

    @property
    def busy(self) -> bool:
        """Whether the record has yet to get some of their work."""
        return any(job not in FOLLOWERS for job in self._working)

    @property
    def following(self) -> bool:
        return any(job in FOLLOWERS for job in self._working)

    def finish_followers(self) -> None:
        for job in FOLLOWERS.keys() & self._working.keys():
            self._working[job].tell("finish")

    def hurry(self) -> None:
        self._tell_tracker("hurry")

    def finish(self) -> None:
        self._ending = True
        self._tell_tracker("finish")
        self._store()

    def dismiss(self, only: str | None = None) -> None:
        for job in [job for job in self._working if only in (None, job)]:
            self._working.pop(job).kill()

    def each_second(self) -> None:
        idle_since_s = self._storer_idle_since_s
        if idle_since_s and time.monotonic() - idle_since_s > _STORER_LINGERS_S:
            self._storer_idle_since_s = None
            self._working["storing"].tell("leave")

    def hear(self, message: object) -> None:
        match message:
            case CheckpointRecorded(checkpoint):
                self._live_record.checkpoint(checkpoint)
                if checkpoint.present and worth_storing(checkpoint, self._keep):
                    self._needs_last_look = self._news_to_store = True
                    self._store()
            case CheckpointsStored(numbers, skipped):
                self._live_record.stored(numbers)
                if skipped:
                    count = plural(len(skipped), "checkpoint")
                    text = f"{count} came faster than guard could store: {_span(skipped)}"
                    self._live_record.event("skipped", text)
            case Idle() if "storing" in self._working:
                self._storer_idle_since_s = time.monotonic()
                self._store()
            case ManifestPatch(fields):
                self._live_record.patch(fields)
            case WorldSize(world_size):
                self._live_record.update(world_size=world_size)
            case MetricsLogged(metrics):
                self._live_record.metrics(metrics)
            case WarningMessage(kind, text):
                self._live_record.warn(kind, text)
            case WorkerEnded(helper, finished) if self._working.get(helper.job) is helper:
                self._on_ended(helper, finished)

    def _on_ended(self, helper: Worker, finished: bool) -> None:
        del self._working[helper.job]
        self._run.keeper.not_ours.discard(helper.pid)
        if helper.job == "storing":
            self._storer_idle_since_s = None
        if not finished:
            self._replace(helper.job)
        self._store()

    def _replace(self, job: str) -> None:
        again = job in ("checkpoints", "storing") and self._restarts_left > 0
        outcome = "It is started again." if again else "The record will lack some of its work."
        self._live_record.warn(f"helper:{job}", f"guard's {job} helper died. {outcome}")
        self._restarts_left -= again
        if again and job == "storing":
            self._needs_last_look = self._news_to_store = True
        elif again and (tracker := self._start(job)):
            for order in self._tracker_orders:
                tracker.tell(order)

    def _store(self) -> None:
        """Give the storer its next order, if there is one and it can take it."""
        storer = self._working.get("storing")
        if self._ending:
            if "checkpoints" in self._working or not self._needs_last_look:
                return
            order = "mark" if self.keep_old_copies else "finish"
            if storer and storer.last_order == "leave":
                return  # its end brings us back here
            self._needs_last_look = False
        elif self._news_to_store and not self.keep_old_copies:
            if storer and self._storer_idle_since_s is None:
                return
            order = "look"
        else:
            return
        self._news_to_store, self._storer_idle_since_s = False, None
        if storer := storer or self._start("storing"):
            storer.tell(order)

    def _tell_tracker(self, order: str) -> None:
        self._tracker_orders.append(order)
        if tracker := self._working.get("checkpoints"):
            tracker.tell(order)

    def _start(self, job: str, details: object = None) -> Worker | None:
        run = self._run
        brief = WorkerArgs(
            os.fspath(run.folder.path), self._live_record.manifest, run.keeper.pid, details
        )
        try:
            helper = self._working[job] = Worker(job, brief, run.job.environment, self._post)
        except OSError as error:
            message = f"cannot start guard's {job} helper ({error.strerror}). The run carries on."
            self._live_record.warn(f"helper:{job}", message)
            return None
        run.keeper.not_ours.add(helper.pid)
        return helper


def _span(numbers: list[int]) -> str:
    return f"number {numbers[0]}" + f" to {numbers[-1]}" * (len(numbers) > 1)
