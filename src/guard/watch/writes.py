"""What the kernel shows of who wrote a file: who had it open, and how many bytes a tree wrote.

Linux tells an unprivileged watcher that a file was written, but not by whom. A large file stays
open long enough for a poll of /proc/PID/fd to see it. A small one is written between two polls, so
its size is compared with what /proc/PID/io counted between them. Times are of the wall clock.
"""

import math
import os
import time
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Literal, NamedTuple

from guard.core import procfs
from guard.core.units import KIB
from guard.formats.zip import rewritten_bytes
from guard.watch.open_files import open_for_writing
from guard.watch.window import TICK_NS

# What a tree wrote while a file was written: about the file's size, enough, or far too little.
Fit = Literal["exact", "enough", "short"]

_MAX_POLLS = 1024
_MAX_FILES = 512
_LEAST_APPENDED_BYTES = KIB  # a file that grew by less was more likely written anew
_ROUNDING_BYTES = 16 * KIB  # whole pages are counted, a new file's metadata among them
_LOGS_BYTES = 64 * KIB  # the pages that logs which are opened for each line may dirty
_SMALL_BYTES = 64 * KIB  # a run that saves nothing often writes as much, in logs and caches


class _Written(NamedTuple):
    by_calls: int  # `wchar`: also counts pipes and terminals, but not mapped files
    to_disk: int  # `write_bytes`: whole pages of files alone, but not on tmpfs


class _File(NamedTuple):
    modified_ns: int
    size_bytes: int
    least_bytes: int  # that its last change took to write: less than all, if it was appended to
    path: str


class _Poll(NamedTuple):
    began_ns: int
    ended_ns: int
    before: _Written
    after: _Written
    logged_bytes: int  # so far, to files that the tree keeps open and that are no checkpoints
    printed_bytes: int  # so far, of which the keeper may not yet have read the last


class OpenHistory:
    """When some processes had each file open for writing, by inode, which a rename keeps."""

    def __init__(self) -> None:
        self._open: set[int] = set()
        self._closed_by_ns: dict[int, int] = {}

    def update(self, inodes: Iterable[int], now_ns: int) -> None:
        """Note which files are open now."""
        was_open, self._open = self._open, set(inodes)
        for inode in was_open - self._open:
            self._closed_by_ns.pop(inode, None)
            self._closed_by_ns[inode] = now_ns
        while len(self._closed_by_ns) > _MAX_FILES:
            del self._closed_by_ns[next(iter(self._closed_by_ns))]

    def had_open(self, inode: int, modified_ns: int) -> bool:
        """Whether they had the file open, and it has not been written since they closed it."""
        return inode in self._open or modified_ns <= self._closed_by_ns.get(inode, 0)


class TreeWrites:
    """Polls of what a run's tree writes.

    Bytes are counted only given `keeper_pid`, as the counts of exited processes pass to the keeper.
    Its threads must not end, or theirs would too.
    """

    def __init__(self, pids: Callable[[], list[int]], keeper_pid: int | None) -> None:
        self._pids, self._keeper_pid = pids, keeper_pid
        self._polls = deque([_Poll(0, 0, _Written(0, 0), _Written(0, 0), 0, 0)], maxlen=_MAX_POLLS)
        self._files: dict[int, _File] = {}  # by inode
        self._files_by_date: list[_File] = []
        self._log_sizes: dict[int, int] = {}  # by inode
        self._logged_bytes = 0
        self.open_history = OpenHistory()
        self.ended_ns = math.inf  # when the tree was first seen to be gone
        self.has_new_file = False  # one has been noted since the last poll

    def poll(self) -> tuple[list[int], list[str]]:
        """The tree's processes, and the files that they have open for writing."""
        self.has_new_file = False
        began_ns, pids = time.time_ns(), self._pids()
        before = self._count(pids)
        files = dict(open_for_writing(pids))
        after, printed_bytes = self._count(pids), self._count_printed()
        # A process that was reaped meanwhile has been counted twice, or not at all.
        is_counted = before and after and self._pids() == pids
        ended_ns = time.time_ns()
        self.open_history.update((file.st_ino for file in files.values()), ended_ns)
        self._count_logged(files.values())
        if before and after and is_counted:
            if not pids:  # nothing more can be written, so no tick need be waited out
                self.ended_ns, began_ns = min(self.ended_ns, ended_ns), began_ns + TICK_NS
            if before.by_calls < self._polls[-1].after.by_calls:
                self._polls.clear()  # a process took its counts along, as an attached one does
            self._polls.append(
                _Poll(began_ns, ended_ns, before, after, self._logged_bytes, printed_bytes)
            )
        return pids, list(files)

    def note_file(self, path: str, inode: int, modified_ns: int, size_bytes: int) -> None:
        """Note a checkpoint's file as it is now, whoever wrote it."""
        was_noted = inode in self._files
        before = self._files.pop(inode, _File(0, 0, 0, path))
        if was_noted and (before.modified_ns, before.size_bytes) == (modified_ns, size_bytes):
            self._files[inode] = before
            return
        if was_noted:
            self._forget(before)
        growth_bytes = size_bytes - before.size_bytes
        least_bytes = growth_bytes if growth_bytes >= _LEAST_APPENDED_BYTES else size_bytes
        self._files[inode] = _File(modified_ns, size_bytes, least_bytes, path)
        insort(self._files_by_date, self._files[inode])
        self.has_new_file = True
        if len(self._files) > _MAX_FILES:
            self._forget(self._files.pop(next(iter(self._files))))

    def fit(self, inode: int, *, has_rival: bool) -> Fit | None:
        """How the bytes that the tree wrote fit a noted file. None if they were not counted.

        They must fit more closely if another run may have written it.
        """
        if inode not in self._files:
            return None
        modified_ns, _, least_bytes, _ = self._files[inode]
        polls = self._polls
        split = bisect_left(polls, modified_ns, key=attrgetter("ended_ns"))
        if not split:
            return None
        before = (polls[index] for index in reversed(range(split)))
        after = [polls[index] for index in range(split, len(polls))]
        # A file's date can lag by a tick, so only a later poll must have counted its bytes.
        later = next((poll for poll in after if poll.began_ns >= modified_ns + TICK_NS), None)
        if later and max(_written(polls[split - 1], later)) < least_bytes / 2:
            return "short"
        if start := next(filter(self._is_between_files, before), None):
            for end in after:
                if self._is_exact(start, end, has_rival):
                    return "exact"
                if self._is_between_files(end):
                    break
        return "enough" if later else None

    def _is_between_files(self, poll: _Poll) -> bool:
        """Whether every noted file was written clearly before the poll, or after it."""
        files = self._files_by_date
        first = bisect_left(files, (poll.began_ns - TICK_NS + 1,))
        return first == len(files) or files[first].modified_ns > poll.ended_ns

    def _files_between(self, after_ns: int, until_ns: int) -> list[_File]:
        files, date = self._files_by_date, attrgetter("modified_ns")
        first, end = (bisect_right(files, at_ns, key=date) for at_ns in (after_ns, until_ns))
        return files[first:end]

    def _forget(self, file: _File) -> None:
        del self._files_by_date[bisect_left(self._files_by_date, file)]

    def _is_exact(self, start: _Poll, end: _Poll, has_rival: bool) -> bool:
        """Whether the count matches all the files of that time, which it cannot tell apart."""
        logged_bytes = end.logged_bytes - start.logged_bytes
        files = self._files_between(start.ended_ns, end.ended_ns)
        by_calls, to_disk = (count - logged_bytes for count in _written(start, end))
        if not 0 < (total := sum(file.size_bytes for file in files)) <= by_calls:
            return False
        unprinted_bytes = by_calls - (end.printed_bytes - start.printed_bytes)
        if has_rival and total <= _SMALL_BYTES:
            counts = unprinted_bytes, by_calls  # the keeper may have read older output
            return total in counts or total + sum(rewritten_bytes(f.path) for f in files) in counts
        if abs(unprinted_bytes - total) <= 0.05 * total:
            return True
        # The rest may have gone to pipes. The count of pages leaves those out, but is rougher.
        if has_rival:
            return len(files) == 1 and total <= to_disk <= total + _ROUNDING_BYTES
        return total <= to_disk <= 2 * total + _LOGS_BYTES

    def _count_logged(self, open_files: Iterable[os.stat_result]) -> None:
        sizes = {f.st_ino: f.st_size for f in open_files if f.st_ino not in self._files}
        for inode in sizes.keys() & self._log_sizes.keys():
            self._logged_bytes += max(0, sizes[inode] - self._log_sizes[inode])
        self._log_sizes = sizes

    def _count_printed(self) -> int:
        """The keeper reads the tree's output in threads, and all else in its main one."""
        if (pid := self._keeper_pid) is None:
            return 0
        paths = (f"/proc/{pid}/task/{tid}/io" for tid in procfs.threads(pid) if int(tid) != pid)
        return sum(procfs.fields(procfs.read(path)).get("rchar", 0) for path in paths)

    def _count(self, pids: list[int]) -> _Written | None:
        """All that the tree has ever written, or None if some of it cannot be read."""
        if self._keeper_pid is None:
            return None
        keeper = f"/proc/{self._keeper_pid}"
        whole = _read_counts([keeper])
        own = _read_counts(f"{keeper}/task/{tid}" for tid in procfs.threads(self._keeper_pid))
        live = _read_counts(f"/proc/{pid}" for pid in pids)
        if not (whole and own and live) or whole != _read_counts([keeper]):
            return None
        return _Written(*(a + b - c for a, b, c in zip(live, whole, own, strict=True)))


def _written(start: _Poll, end: _Poll) -> _Written:
    return _Written(*(last - first for first, last in zip(start.before, end.after, strict=True)))


def _read_counts(proc_folders: Iterable[str]) -> _Written | None:
    by_calls = to_disk = 0
    for folder in proc_folders:
        counts = procfs.fields(procfs.read(f"{folder}/io"))
        if "write_bytes" not in counts:
            return None
        by_calls, to_disk = by_calls + counts["wchar"], to_disk + counts["write_bytes"]
    return _Written(by_calls, to_disk)
