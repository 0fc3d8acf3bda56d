"""Recording where each trainer is, when a run seems to hang."""

import threading
import time

from guard.core import clock
from guard.process.stacks import read_stacks
from guard.process.tree import Tree
from guard.runs.agent_reports import ReportReader
from guard.runs.records import Hang, Stack
from guard.runs.stacks import where
from guard.supervisor.messages import Post, StacksRead
from guard.supervisor.recorder import LiveRecord

_LONGEST_READ_S = 5.0  # a stop waits no longer for the stacks


class Hangs:
    """Only the loop's thread calls this. The stacks are read on a thread of their own."""

    def __init__(self, reports: ReportReader, tree: Tree, record: LiveRecord, post: Post) -> None:
        self._reports, self._tree, self._record, self._post = reports, tree, record, post
        self._why: str | None = None  # of the newest read
        self._began_s = 0.0
        self._is_reading = False

    def record(self, why: str) -> bool:
        """Record the stacks, once for each reason. Returns whether that is done."""
        if why != self._why and not self._is_reading:
            self._why, self._began_s, self._is_reading = why, time.monotonic(), True
            threading.Thread(target=self._read, daemon=True).start()
        return not self._is_reading or time.monotonic() - self._began_s > _LONGEST_READ_S

    def on_stacks(self, stacks: list[Stack]) -> None:
        self._is_reading = False
        if self._why and stacks:
            hang = Hang(time=clock.stamp(), why=self._why, stacks=stacks)
            self._record.update_attempt(hang=hang)
            self._record.event("stacks", f"{self._why}; {'; '.join(where(stacks))}")

    def on_step(self) -> None:
        """It was no hang. One that a stop has followed stays in the record."""
        if self._why and self._record.manifest.state != "stopping":
            self._why = None
            self._record.update_attempt(hang=None)

    def _read(self) -> None:
        stacks = []
        try:
            stacks = read_stacks(self._reports, self._tree)
        except OSError:
            pass  # under --no-agent, or the run's folder has been deleted
        finally:
            self._post(StacksRead(stacks))
