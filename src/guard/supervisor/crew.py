"""A run's helpers, and what they tell it."""

import os
from collections.abc import Callable

from guard.checkpoints.notices import Recorded, Trouble
from guard.supervisor.helpers import Brief, Helper, HelperEnded, Patch
from guard.supervisor.journal import Journal
from guard.supervisor.launch import Launched

_MOST_RESTARTS = 5


class Crew:
    def __init__(self, run: Launched, journal: Journal, post: Callable[[object], None]) -> None:
        self._run, self._journal, self._post = run, journal, post
        self._working: dict[str, Helper] = {}
        self._orders: list[str] = []
        self._restarts_left = _MOST_RESTARTS
        self._start("checkpoints")
        if run.job.run is None:  # a run's provenance is that of its first attempt
            self._start("provenance", run.provenance)
        self._start("neighbours")

    @property
    def busy(self) -> bool:
        return bool(self._working)

    def tell(self, order: str) -> None:
        self._orders.append(order)
        for helper in self._working.values():
            helper.tell(order)

    def dismiss(self) -> None:
        self._restarts_left = 0
        for helper in self._working.values():
            helper.kill()
        self._working.clear()

    def hear(self, message: object) -> None:
        match message:
            case Recorded(checkpoint):
                self._journal.checkpoint(checkpoint)
            case Patch(fields):
                self._journal.patch(fields)
            case Trouble(kind, text):
                self._journal.warn(kind, text)
            case HelperEnded(helper, finished) if self._working.get(helper.job) is helper:
                del self._working[helper.job]
                self._run.keeper.not_ours.discard(helper.pid)
                if not finished:
                    self._replace(helper.job)

    def _replace(self, job: str) -> None:
        again = job == "checkpoints" and self._restarts_left > 0
        outcome = "It is started again." if again else "The record will lack some of its work."
        self._journal.warn(f"helper:{job}", f"guard's {job} helper died. {outcome}")
        if again:
            self._restarts_left -= 1
            self._start(job)

    def _start(self, job: str, details: object = None) -> None:
        run = self._run
        brief = Brief(os.fspath(run.folder.path), self._journal.manifest, run.keeper.pid, details)
        try:
            helper = self._working[job] = Helper(job, brief, run.job.environment, self._post)
        except OSError as error:
            message = f"cannot start guard's {job} helper ({error.strerror}). The run carries on."
            self._journal.warn(f"helper:{job}", message)
            return
        run.keeper.not_ours.add(helper.pid)
        for order in self._orders:
            helper.tell(order)
