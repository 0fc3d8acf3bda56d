"""Reading one process or its children from /proc, cheaply.

psutil lists children by reading every process on the machine: 23 ms among 520, where the `children`
files take 0.5 ms. Nor does it give the start time in ticks, which records hold.
"""

import os
from collections import namedtuple

_PF_FORKNOEXEC = 0x40

Stat = namedtuple("Stat", "state parent threads start_ticks wait_status has_execed")


def read(path: str) -> bytes:
    """A file of /proc or /sys. Empty if it is gone or unreadable."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(descriptor, 65536), b""))
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def stat(pid: int) -> Stat | None:
    field = read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()  # the name may hold anything
    if len(field) < 50:
        return None
    parent, flags, threads, start_ticks, wait_status = (int(field[i]) for i in (1, 6, 17, 19, 49))
    has_execed = not flags & _PF_FORKNOEXEC
    return Stat(field[0].decode(), parent, threads, start_ticks, wait_status, has_execed)


def alive(found: Stat) -> bool:
    return found.state not in "ZX" or found.threads > 1  # a main thread can exit before the rest


def running(pid: int, start_ticks: int | None = None) -> bool:
    """Whether `pid` has yet to exit and, given its start time, is still the same process."""
    found = stat(pid)
    return found is not None and alive(found) and start_ticks in (None, found.start_ticks)


def signal_is(disposition: str, pid: int, number: int) -> bool:
    """Whether the process has that signal "Cgt" (caught) or "Ign" (ignored)."""
    mask = read(f"/proc/{pid}/status").partition(f"Sig{disposition}:".encode())[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def threads(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def children(pid: int) -> list[int]:
    lists = (read(f"/proc/{pid}/task/{tid}/children") for tid in threads(pid))
    return [int(child) for listed in lists for child in listed.split()]


def descendants(*roots: int) -> list[int]:
    """The roots and everything below them, parents first."""
    found = list(roots)
    for pid in found:
        found.extend(children(pid))
    return list(dict.fromkeys(found))


def command_line(pid: int) -> list[str]:
    return os.fsdecode(read(f"/proc/{pid}/cmdline")).rstrip("\0").split("\0")


def environment(pid: int) -> dict[str, str]:
    """The environment that the process started with."""
    entries = os.fsdecode(read(f"/proc/{pid}/environ")).split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def fields(data: bytes) -> dict[str, int]:
    """The numbers in a `Name: 123 kB` or `name 123` file, with kB turned into bytes."""
    rows = (line.split() for line in data.decode(errors="replace").splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdigit()
    }
