"""Marking the metrics that a resume has made void: those from after its checkpoint."""

from collections.abc import Iterator

from msgspec.structs import replace

from guard.core import clock
from guard.metrics import history
from guard.metrics.points import Point
from guard.runs.folder import RunFolder
from guard.runs.ledger import read_checkpoints
from guard.runs.records import Checkpoint, Manifest

_SAVE_S = 1.0  # a file is dated by a coarse clock, and training may go on while it is written


class Lineage:
    """The attempts whose work the newest one carries on, and where each was left."""

    def __init__(self, run: RunFolder, manifest: Manifest) -> None:
        self._run = run
        self._whole = {manifest.attempts[-1].number}
        self._exits: dict[int, tuple[Checkpoint, int]] = {}  # and the attempt that took it
        self._first_steps: dict[tuple[int, str], int] = {}
        self.doubtful: set[str] = set()  # names whose next value tells whether the marks are right
        self.checkpoint: Checkpoint | None = None  # that the newest attempt resumed from
        if manifest.attempts[-1].resumed_from is not None:
            self._trace(manifest)

    def mark(self) -> None:
        """Bring the marks in metrics.jsonl up to date. Going back to an abandoned branch of the
        run clears that branch's."""
        for point in history.read_all(self._run):
            if point.step is not None:
                for name in point.values:
                    self._first_steps.setdefault((point.attempt, name), point.step)
        self.doubtful = set()
        if sum(self._is_void(p) != p.superseded for p in history.read_all(self._run)):
            history.rewrite(self._run, self._marked())

    def _trace(self, manifest: Manifest) -> None:
        checkpoints = {c.number: c for c in (*manifest.checkpoints, *read_checkpoints(self._run))}
        attempts = {attempt.number: attempt for attempt in manifest.attempts}
        attempt = manifest.attempts[-1]
        self.checkpoint = checkpoints.get(attempt.resumed_from or 0)
        while attempt.resumed_from is not None:
            checkpoint = checkpoints.get(attempt.resumed_from)
            if checkpoint is None or not 0 < checkpoint.attempt < attempt.number:
                self._whole.update(range(attempt.number))  # nothing says where to cut
                return
            self._exits[checkpoint.attempt] = checkpoint, attempt.number
            attempt = attempts[checkpoint.attempt]

    def _marked(self) -> Iterator[Point]:
        return (replace(p, superseded=self._is_void(p)) for p in history.read_all(self._run))

    def _is_void(self, point: Point) -> bool:
        if point.attempt not in self._exits:
            return point.attempt not in self._whole
        checkpoint, heir = self._exits[point.attempt]
        after_s = point.time_s - clock.epoch_s(checkpoint.written_at)
        if point.step is None:
            return after_s > 0
        beyond = checkpoint.step is not None and point.step > checkpoint.step
        if (after_s > 0) == beyond:
            return beyond
        # Time and step disagree: it was read late, or one of the two counts epochs, or from 0.
        # The step at which the heir took the metric up settles it.
        keys = [key for name in point.values if (key := (heir, name)) in self._first_steps]
        if keys:
            return all(point.step >= self._first_steps[key] for key in keys)
        self.doubtful.update(point.values)
        return checkpoint.step is None or (beyond and after_s > -_SAVE_S)
