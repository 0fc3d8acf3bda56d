"""Whether the kernel's OOM killer killed one of a run's processes."""

import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from guard.core import procfs
from guard.sensors.memory import memory_cgroups

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
_COUNTS_KEPT = 6


class OomEvidence:
    """Watches for OOM kills from the moment it is created, which should be as the run starts.

    The kernel's log names each victim, but is usually closed to users, and in a container gives
    the host's pids. The fallback is the kernel's count of victims. Only a rise in the last
    `recent_s` is evidence: torchrun can take 30 s to exit after losing a rank, but a kill last
    week says nothing.
    """

    def __init__(self, root: Path = Path("/"), recent_s: float = 60.0) -> None:
        self._log = _open_log(root)
        self._victims: set[int] = set()
        if self._log is not None:
            weakref.finalize(self, os.close, self._log)
            return
        self._counter = _nearest_counter(root)
        self._counts = deque([_count(self._counter)], maxlen=_COUNTS_KEPT)
        arguments = (weakref.ref(self._counts), self._counter, recent_s / _COUNTS_KEPT)
        threading.Thread(target=_sample, args=arguments, name="oom-count", daemon=True).start()

    def killed(self, pids: Collection[int]) -> bool:
        """Whether one of `pids` was a victim. The count names none, so ask only after a SIGKILL."""
        if self._log is None:
            before, now = self._counts[0], _count(self._counter)
            return before is not None and now is not None and now > before
        self._victims.update(map(int, re.findall(rb"Killed process (\d+) \(", _drain(self._log))))
        return not self._victims.isdisjoint(pids)


def _open_log(root: Path) -> int | None:
    """Open the kernel's log at its end, if it is readable and its pids are the same as ours."""
    with suppress(OSError):
        if os.readlink(root / "proc/self/ns/pid") == _HOST_PID_NAMESPACE:
            descriptor = os.open(root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(descriptor, 0, os.SEEK_END)
            return descriptor
    return None


def _drain(log: int) -> bytes:
    records = []
    while True:
        try:
            records.append(os.read(log, 65536))
        except BrokenPipeError:
            continue  # records were overwritten, and the next read starts at the oldest left
        except OSError:
            break
        if not records[-1]:
            break
    return b"".join(records)


def _nearest_counter(root: Path) -> Path:
    """The file that counts OOM kills in the smallest cgroup around us, or on the whole machine."""
    names = {1: "memory.oom_control", 2: "memory.events"}
    files = (cgroup.path / names[cgroup.version] for cgroup in memory_cgroups(root))
    return next((file for file in files if _count(file) is not None), root / "proc/vmstat")


def _count(counter: Path) -> int | None:
    match = re.search(rb"(?m)^oom_kill (\d+)$", procfs.read(str(counter)))
    return int(match[1]) if match else None


def _sample(counts: weakref.ref[deque[int | None]], counter: Path, interval_s: float) -> None:
    """Append a count every `interval_s`, until the `OomEvidence` is garbage-collected."""
    while True:
        time.sleep(interval_s)
        if (kept := counts()) is None:
            return
        kept.append(_count(counter))
        del kept
