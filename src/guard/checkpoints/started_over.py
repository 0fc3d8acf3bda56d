"""Finding out whether a resumed script ignored its checkpoint, and began to train again.

Steps that begin anew prove nothing by themselves, as some scripts count from 1 in each epoch or
attempt. Nor does a loss that is back where it began, as in a second stage or fold. The two together
make it likely. For proof, no checkpoint was read, or the run's beginning has been repeated exactly.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from guard.core.clock import epoch_ns
from guard.metrics import names
from guard.metrics.history import Point, read_all
from guard.runs import messages
from guard.runs.checkpoints import files_of, recorded_checkpoints
from guard.runs.good import is_own, was_good
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder

_FIRST_VALUES, _LAST_VALUES = 3, 10  # how many of a metric's are compared
_MAX_VALUES = 1000  # after which a live attempt is no longer examined
_RECENT_SAVES = 10
_MIN_FALL = 0.2  # of the first loss, for the loss to tell a trained model from a new one
_BACK_AT = 0.75  # of that fall: a loss that has risen this far is back where it began
_UNREAD_NS = 123_456_700  # within its second: an access time that no read is likely to leave
_CHECK_EVERY_S = 0.5
_MAX_SHARE = 0.05  # of a core


class Finding(NamedTuple):
    signs: str | None = None  # that it started over, in words
    is_likely: bool = False
    is_proven: bool = False
    is_final: bool = False  # what the attempt goes on to log and save will not change it


def mark_unread(run: RunFolder, start: Checkpoint) -> None:
    """Give the files an access time that a read will replace, where the filesystem does that."""
    for path in _loadable_files(run, start):
        with suppress(OSError):
            times_ns = (int(time.time()) - 1) * 10**9 + _UNREAD_NS, path.stat().st_mtime_ns
            os.utime(path, ns=times_ns)
            with path.open("rb") as file:
                file.read(1)
            is_updated = not _is_unread(path)
            os.utime(path, ns=times_ns if is_updated else (time.time_ns(), times_ns[1]))


def _loadable_files(run: RunFolder, start: Checkpoint) -> set[Path]:
    """The files of `start`, and of recent saves that a script may load in its place."""
    recent = [c for c in recorded_checkpoints(run) if c.present and is_own(c)][-_RECENT_SAVES:]
    return {path for c in (start, *recent) for path in files_of(run, c) if os.path.exists(path)}


def _is_unread(path: Path) -> bool:
    with suppress(OSError):
        return path.stat().st_atime_ns % 10**9 == _UNREAD_NS
    return False


def examine(run: RunFolder, manifest: Manifest, start: Checkpoint, is_unread: bool) -> Finding:
    """What the records show of the last attempt, which was told to resume from `start`."""
    attempt = manifest.attempts[-1]
    recorded = [c for c in recorded_checkpoints(run, manifest) if was_good(c)]
    series = [c for c in recorded if c.role == start.role]
    earlier = [c for c in series if c.number < start.number]
    saves = [c for c in series if c.attempt == attempt.number]
    before, after = _logged(run, start, attempt.number)
    again = [c for c in series if c in saves or _was_rewritten(run, c, attempt.started_at)]
    early_step = _early_save(start, series, again)
    # If it is not, its first values may be the old ones, printed again.
    is_behind = early_step is not None or after.is_behind(before)
    # Trial steps may come before the load. So wait until it is half way to a save.
    half_way = min(before.count // (len(earlier) + 1), _MAX_VALUES) // 2
    has_enough = bool(saves) or after.count >= max(_FIRST_VALUES, half_way)
    is_anew, is_back = after.begins_as(before), _loss_is_back(before, after)
    if is_back is False or (is_anew is False and not is_back):
        return Finding(is_final=has_enough)

    first = next((c for c in earlier[:1] if c.sha256 != start.sha256), None)
    is_saved_again = any(first and (c.path, c.sha256) == (first.path, first.sha256) for c in saves)
    signs = {
        f"it logged step {after.first_step}": is_anew and (before.only_rises or is_back),
        f"it saved step {early_step}": early_step is not None and not is_anew,
        "its loss is back where it began": is_back and (is_behind or is_unread),
        "its first save came again": is_saved_again,
    }
    found = [sign for sign, is_found in signs.items() if is_found]
    if found and is_unread:
        found.append("it never read the checkpoint")
    is_likely = len(found) > 1 and has_enough
    is_logged_again = bool(again and is_back and is_behind) and after.repeats(before)
    is_proven = is_likely and (is_unread or is_saved_again or is_logged_again)
    is_final = is_proven or len(saves) >= _FIRST_VALUES or after.count > _MAX_VALUES
    return Finding(", and ".join(found) or None, is_likely, is_proven, is_final)


class _Metric:
    """The first and the last that were logged of one metric."""

    def __init__(self, name: str = "") -> None:
        self.name, self.count = name, 0
        self.first: list[float] = []
        self.last: deque[float] = deque(maxlen=_LAST_VALUES)
        self.first_step: int | None = None
        self.last_step: int | None = None
        self.only_rises = True  # its step never fell, as it does if each epoch counts from 1
        self.has_come_round = False  # its last values have been its first ones again

    def add(self, step: int | None, value: float) -> None:
        self.count += 1
        if self.count <= _FIRST_VALUES:
            self.first.append(value)
        self.last.append(value)
        if self.count > _FIRST_VALUES and value == self.first[-1]:
            self.has_come_round |= list(self.last)[-_FIRST_VALUES:] == self.first
        if step is not None:
            self.only_rises &= self.last_step is None or step >= self.last_step
            self.first_step = step if self.first_step is None else self.first_step
            self.last_step = step

    def begins_as(self, before: "_Metric") -> bool | None:
        """Whether its steps begin where those `before` did. None if they cannot tell."""
        if self.first_step is None or before.first_step is None or before.last_step is None:
            return None
        if before.only_rises and before.last_step <= before.first_step + 1:
            return None  # a resume that repeats a step would look the same
        return self.first_step <= before.first_step

    def repeats(self, before: "_Metric") -> bool:
        """Whether it has the same first values as `before`, in which they came only once."""
        return self.first == before.first and not before.has_come_round

    def is_behind(self, before: "_Metric") -> bool:
        if self.last_step is None or before.last_step is None or not before.only_rises:
            return self.count <= before.count
        return self.last_step <= before.last_step


def _logged(run: RunFolder, start: Checkpoint, attempt: int) -> tuple[_Metric, _Metric]:
    """One metric, the training loss if there is one: up to `start`, and in this attempt."""
    metrics: dict[str, tuple[_Metric, _Metric]] = {}
    for point in read_all(run):
        is_after = point.attempt == attempt
        if point.source == "trainer_state" and is_after:
            continue  # it repeats the history that the trainer loaded
        if is_after or _led_to(point, start):
            for name, value in point.values.items():
                key = names.identity(name, in_summary=False)
                if key not in metrics:
                    metrics[key] = _Metric(name), _Metric(name)
                metrics[key][is_after].add(point.step, value)
    in_both = (pair for pair in metrics.values() if pair[0].count and pair[1].count)
    return max(in_both, key=lambda pair: _merit(pair[0].name), default=(_Metric(), _Metric()))


def _merit(name: str) -> tuple[bool, ...]:
    return names.is_loss(name), not names.is_held_out(name), names.is_whole_loss(name)


def _led_to(point: Point, start: Checkpoint) -> bool:
    """An attempt that starts over supersedes the very points that it is to be compared with."""
    is_before = point.step is not None and start.step is not None and point.step <= start.step
    is_own_past = point.attempt == start.attempt and is_before
    return is_own_past or (point.attempt <= start.attempt and not point.superseded)


def _loss_is_back(before: _Metric, after: _Metric) -> bool | None:
    """Whether the loss begins as a new model's did. None if it never fell enough to tell."""
    count = min(len(after.first), before.count // 2)
    if not count or not names.is_loss(before.name):
        return None
    first, last = before.first[:count], list(before.last)[-(before.count // 2) :]
    fall = median(first) - median(last)
    if not (min(first) > max(last) and fall > _MIN_FALL * abs(median(first))):
        return None
    rise = median(after.first[:count]) - median(last)
    return True if rise > _BACK_AT * fall else False if rise < fall / 2 else None


def _was_rewritten(run: RunFolder, checkpoint: Checkpoint, since: str) -> bool:
    """A save with the same bytes as before adds no line to the ledger, so look at the files."""
    with suppress(OSError):
        files = files_of(run, checkpoint) if checkpoint.present else ()
        return any(path.stat().st_mtime_ns > epoch_ns(since) for path in files)
    return False


def _early_save(
    start: Checkpoint, series: list[Checkpoint], again: Iterable[Checkpoint]
) -> int | None:
    """The step of a save in this attempt that is no further on than `start`."""
    steps = [c.step for c in series if c.attempt == start.attempt and c.step is not None]
    if start.step is None or any(later < step for step, later in pairwise(steps)):
        return None
    early = (c for c in again if c.step and c.step <= start.step)
    return next((c.step for c in early if (c.epoch or 0) <= (start.epoch or 0)), None)


class ResumeWatcher:
    """Examines a live attempt as it logs and saves, until there is evidence either way."""

    def __init__(
        self, run: RunFolder, manifest: Manifest, notify: Callable[[messages.Message], None]
    ) -> None:
        self._run, self._manifest, self._notify = run, manifest, notify
        number = manifest.attempts[-1].resumed_from
        self._start = next(c for c in recorded_checkpoints(run, manifest) if c.number == number)
        self._files = _loadable_files(run, self._start)
        self._saved_unread = False
        self._has_news, self._finished = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def observe(self, message: messages.Message) -> None:
        """Take a message from the tracker or the collector."""
        if isinstance(message, messages.SaveActivity) and message.active:
            self._saved_unread |= self._is_unread()  # the tracker is about to read that save
        elif isinstance(message, messages.CheckpointRecorded | messages.MetricsLogged):
            self._has_news.set()

    def finish(self) -> None:
        """Look once more, now that the records are final."""
        self._finished.set()
        self._has_news.set()
        self._thread.join()

    def _is_unread(self) -> bool:
        return self._saved_unread or (bool(self._files) and all(map(_is_unread, self._files)))

    def _watch(self) -> None:
        while self._has_news.wait():
            self._has_news.clear()
            is_last, start_s = self._finished.is_set(), time.thread_time()
            finding = examine(self._run, self._manifest, self._start, self._is_unread())
            if finding.signs and finding.is_proven:
                self._notify(messages.StartedOver(finding.signs))
            elif finding.is_likely:
                text = f"the script may have started again instead of resuming: {finding.signs}."
                self._notify(messages.WarningMessage("may_have_started_over", text))
            if is_last or finding.is_final:
                return
            self._finished.wait(max(_CHECK_EVERY_S, (time.thread_time() - start_s) / _MAX_SHARE))
            if self._finished.is_set():
                self._has_news.set()
