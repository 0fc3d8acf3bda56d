"""The thread that reads checkpoints, so that the tracker goes on looking meanwhile."""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue

from msgspec import Struct

from guard.checkpoints import reading
from guard.checkpoints.hashing import Changed
from guard.checkpoints.units import Snapshot, Units
from guard.runs.records import CheckpointFile

_MOST_WAITING = 256


class Reading(Struct, kw_only=True):
    """A request, and then its outcome."""

    unit: str
    snapshot: Snapshot
    began_ns: int
    even_if_torn: bool  # otherwise a torn one is not hashed, since its writer may go on
    verdict: reading.Verdict | None = None
    sha256: str | None = None
    files: list[CheckpointFile] | None = None
    changed: bool = False
    failure: str | None = None


class Reader:
    def __init__(self, units: Units, on_done: Callable[[], None]) -> None:
        self._units = units
        self._on_done = on_done
        self._waiting: SimpleQueue[Reading | None] = SimpleQueue()
        self._done: SimpleQueue[Reading] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self.unfinished = 0
        self.total_bytes = self.done_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.unfinished >= _MOST_WAITING

    def submit(self, request: Reading) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="checkpoint reader", daemon=True)
            thread.start()
            self._thread = thread
        self.unfinished += 1
        self.total_bytes += request.snapshot.size_bytes
        self._waiting.put(request)

    def collect(self) -> Iterator[Reading]:
        while not self._done.empty():
            self.unfinished -= 1
            yield self._done.get()

    def close(self) -> None:
        self._waiting.put(None)

    def _work(self) -> None:
        while request := self._waiting.get():
            end_bytes = self.done_bytes + request.snapshot.size_bytes
            try:
                self._read(request)
            except Changed:
                request.changed = True
            except Exception as error:
                request.failure = getattr(error, "strerror", None) or repr(error)
            self.done_bytes = end_bytes
            self._done.put(request)
            self._on_done()

    def _read(self, request: Reading) -> None:
        unit, snapshot = request.unit, request.snapshot
        try:
            verdict = reading.check(unit, snapshot, request.began_ns, self._units.world_size)
            self._insist_unchanged(request)
            request.verdict = verdict
            if verdict.state != "torn" or request.even_if_torn:
                request.sha256, request.files = reading.digest(unit, snapshot, self._count)
        finally:
            self._insist_unchanged(request)

    def _insist_unchanged(self, request: Reading) -> None:
        now = self._units.snapshot(request.unit)
        if now is None or now.files != request.snapshot.files:
            raise Changed(request.unit)

    def _count(self, size_bytes: int) -> None:
        self.done_bytes += size_bytes
