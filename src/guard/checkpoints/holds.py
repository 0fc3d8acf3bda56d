"""A run's safety and kept holds in the store, remembered so that each is read only once."""

import time
from bisect import bisect

from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.store import Hold, Store
from guard.store.repository import Repository

_MIN_TIMEOUT_S, _MAX_TIMEOUT_S = 0.5, 30.0  # to wait for other writers of the store
_NEARBY_HOLDS = 8  # on each side, among which a base is sought


class _StoreBusy(Exception):
    """Another process is writing to the store, and may do so for hours."""


class RunHolds:
    """For the one process that changes them."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._store, self._repository = (
            run,
            Store(run.runs_dir),
            Repository(run.runs_dir),
        )
        self._timeout_s = _MIN_TIMEOUT_S
        self.known: list[Hold] = []  # in order of number

    def refresh(self) -> list[Hold]:
        """A copy of `known`, read again if the store has other holds, as when it was deleted."""
        names = (path.name for path in self._repository.hold_files(self._run.id))
        if sum(not name.startswith("branch") for name in names) != len(self.known):
            self.known = [hold for hold in self._store.holds(self._run) if hold.kind != "branch"]
        return list(self.known)

    def add(self, hold: Hold) -> None:
        """Note a new hold, in place of one of its kind on an earlier state of its checkpoint."""
        holds, number = self.known, hold.checkpoint.number
        start, end = (bisect(holds, n, key=_number_of) for n in (number - 1, number))
        holds[start:end] = [hold, *(one for one in holds[start:end] if one.kind != hold.kind)]

    def near(self, checkpoint: Checkpoint) -> list[Hold]:
        """Those to take bases from: the nearest last, since the least training lies between."""
        place = bisect(self.known, checkpoint.number, key=_number_of)
        nearby = self.known[max(0, place - _NEARBY_HOLDS) : place + _NEARBY_HOLDS]
        return sorted(nearby, key=lambda hold: -abs(_number_of(hold) - checkpoint.number))

    def with_plain_copies(self) -> list[Hold]:
        return self._repository.with_plain_copies(self.refresh)

    def release(self, hold: Hold) -> None:
        self._store.release(hold)
        self.known.remove(hold)

    def reclaim(self, *, patiently: bool) -> None:
        """Free released space, but give up on a busy store: the next copy matters more.

        Raises DamagedError.
        """
        timeout_s = _MAX_TIMEOUT_S if patiently else self._timeout_s
        deadline = time.monotonic() + timeout_s

        def while_waiting(label: str, done_bytes: int, total_bytes: int) -> None:
            if time.monotonic() > deadline:
                raise _StoreBusy

        try:
            self._store.reclaim(on_progress=while_waiting)
            self._timeout_s = _MIN_TIMEOUT_S
        except _StoreBusy:
            self._timeout_s = min(2 * timeout_s, _MAX_TIMEOUT_S)


def held_numbers(holds: list[Hold], checkpoints: list[Checkpoint]) -> set[int]:
    """The numbers of the checkpoints that the store holds in their current version.

    The hash must match too, because a folder that gains a file keeps its number.
    """
    held = {(hold.checkpoint.number, hold.checkpoint.sha256) for hold in holds}
    return {c.number for c in checkpoints if (c.number, c.sha256) in held}


def _number_of(hold: Hold) -> int:
    return hold.checkpoint.number
