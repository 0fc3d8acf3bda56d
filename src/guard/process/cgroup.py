"""A cgroup for the run, so that the kernel enforces RAM limits if guard is too slow.

It needs a cgroup that systemd has delegated to guard, which is divided like this:

    the unit or scope
    ├─ supervisor    the supervisor, the keeper and the workers
    └─ job-N         the tree of this process's Nth attempt, under memory.max

systemd removes whatever is left of them when the unit ends. Asking systemd delays the start, so
files under /sys are read first, and systemd is asked only where it may say yes.
"""

import functools
import itertools
import os
import pwd
import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

from guard.core import procfs
from guard.core.units import MIB
from guard.policy.limits import reserve_bytes
from guard.policy.memory import ROOM_TO_SAVE
from guard.runs.records import Limits

# At shutdown, systemd signals all of a scope's processes at once, and SIGTERM would kill a trainer
# before its snapshot. Others ignore this signal, and the supervisor takes it for SIGTERM.
SCOPE_STOP_SIGNAL = signal.SIGURG

_ROOT = "/sys/fs/cgroup"

_TIMEOUT_S = 2.0
_SYSTEMD = "org.freedesktop.systemd1"
_LOGIND = "org.freedesktop.login1"
_UNLIMITED = 2**64 - 1
# Any other scope may be a container's, or one that its user means to stop or to account by.
_TERMINAL_SCOPE = r"(app|vte-spawn|ptyxis-spawn|tmux-spawn)-.*\.scope"
_LOGIN_SCOPE = r"session-\w+\.scope"
_LIMIT_FILES = ("memory.max", "memory.high", "memory.swap.max", "cpu.max", "cpuset.cpus", "io.max")

_MARGIN_BYTES = 256 * MIB  # for what the job can gain between two of guard's readings
_STEP_BYTES = 64 * MIB  # memory.max moves by no less, so that it is seldom written

_attempts = itertools.count(1)


def cgroup_of(pid: int) -> str | None:
    """The folder of the process's cgroup. None unless the machine has only cgroup v2."""
    listed = os.fsdecode(procfs.read(f"/proc/{pid}/cgroup")).rstrip("\n")
    return _ROOT + listed.removeprefix("0::") if listed.startswith("0::") else None


def delegated_cgroup() -> str | None:
    """The folder of a delegated cgroup with only this process in it, or None.

    That is the present unit, or else a new scope that this process moves to.
    """
    own = cgroup_of(os.getpid())
    if own is None or not own.endswith((".service", ".scope")):
        return None
    if _members(own) == [os.getpid()] and _has_memory_controller(own) and _is_delegated(own):
        return own
    destination = _safe_slice(own) if _has_memory_controller(_user_manager()) else None
    return _enter_new_scope(destination, own) if destination else None


def leave_login() -> str | None:
    """Move this process to a scope of its own, where that is safe, so that it outlives a logout.

    Returns a warning if systemd may end it even so.
    """
    own = cgroup_of(os.getpid())
    if (
        own
        and (destination := _safe_slice(own))
        and _enter_new_scope(destination, own)
        and lingers()
    ):
        return None
    listed = os.fsdecode(procfs.read("/proc/self/cgroup"))  # of either version
    remedy = "To prevent that from the next run on: loginctl enable-linger"
    if under_manager := re.search(r"/user@\d+\.service/(?:[^/\n]+\.slice/)*([^/\n]+)", listed):
        if not lingers():
            return f"systemd ends this guard at your last logout, as you do not linger. {remedy}"
        return f"this guard stays in the systemd unit {under_manager[1]}, and ends if that does."
    if re.search(f"/{_LOGIN_SCOPE}", listed) and (is_killed := _is_killed_at_logout()) is not False:
        fate = "systemd ends this guard" if is_killed else "systemd may end this guard"
        if lingers():
            return f"{fate} at logout, as it could not leave the login's scope."
        return f"{fate} at logout, as you do not linger. {remedy}"
    return None


def _is_killed_at_logout() -> bool | None:
    """Whether logind ends what a login of this user leaves running, by logind.conf(5)'s rules."""
    answer = _busctl(
        *("get-property", _LOGIND, "/org/freedesktop/login1", f"{_LOGIND}.Manager"),
        *("KillExcludeUsers", "KillOnlyUsers", "KillUserProcesses"),
    )
    if len(lines := os.fsdecode(answer).splitlines()) != 3:
        return None
    excluded, only = (re.findall(r'"(.*?)"', line) for line in lines[:2])
    if _user_name() in (excluded or ["root"]):
        return False
    return _user_name() in only if only else lines[2] == "b true"


def _is_delegated(unit: str) -> bool:
    """Ask systemd: for a user's unit, neither ownership nor `user.delegate` shows it."""
    if not os.access(unit, os.W_OK):
        return False
    name = os.path.basename(unit).removeprefix("_")  # systemd's escape for names like `cpu.scope`
    label = re.sub(r"[^A-Za-z0-9]|^\d", lambda match: f"_{ord(match[0]):02x}", name)
    interface = f"{_SYSTEMD}.{name.rpartition('.')[2].title()}"
    answer = _busctl(
        "--user" if unit.startswith(f"{_user_manager()}/") else "--system",
        *("get-property", _SYSTEMD, f"/org/freedesktop/systemd1/unit/{label}"),
        *(interface, "Delegate"),
    )
    return answer == b"b true\n"


def _safe_slice(own: str) -> str | None:
    """A slice in which a new scope changes neither the run's limits nor its fate at logout."""
    manager, (parent, name) = _user_manager(), os.path.split(own)
    # From another pid namespace the manager shows as 0, and would take our pid for someone else's.
    if not any(_members(f"{manager}/init.scope")):
        return None
    if own.startswith(f"{manager}/") and re.fullmatch(_TERMINAL_SCOPE, name):
        destination, entered = parent, []
    elif parent == os.path.dirname(manager) and re.fullmatch(_LOGIN_SCOPE, name) and lingers():
        destination = f"{manager}/app.slice"
        entered = [manager, destination]
    else:
        return None
    limited = any(map(_has_limits, [own, *entered]))
    return destination if destination.endswith(".slice") and not limited else None


def _enter_new_scope(slice_folder: str, own: str) -> str | None:
    """Have systemd move this process to a new delegated scope. Returns its folder."""
    name = f"guard-{os.getpid()}-{os.urandom(4).hex()}.scope"
    max_tasks = procfs.read(f"{own}/pids.max").strip()
    properties = [
        ("Description", "s", "guard exec"),
        ("PIDs", "au", "1", str(os.getpid())),
        ("Slice", "s", os.path.basename(slice_folder)),
        ("DelegateControllers", "as", "1", "memory"),  # `cpu` would change how cores are shared
        ("TasksMax", "t", str(int(max_tasks) if max_tasks.isdigit() else _UNLIMITED)),
        ("KillSignal", "i", str(SCOPE_STOP_SIGNAL.value)),
        ("CollectMode", "s", "inactive-or-failed"),
    ]
    deadline_s = time.monotonic() + _TIMEOUT_S
    queued = _busctl(
        *("--user", "call", _SYSTEMD, "/org/freedesktop/systemd1", f"{_SYSTEMD}.Manager"),
        *("StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", str(len(properties))),
        *(word for words in properties for word in words),
        "0",
    )
    scope = f"{slice_folder}/{name}"
    while cgroup_of(os.getpid()) != scope:
        if not queued or time.monotonic() > deadline_s:
            return None
        time.sleep(0.001)
    return scope


def _user_manager() -> str:
    return f"{_ROOT}/user.slice/user-{os.getuid()}.slice/user@{os.getuid()}.service"


def lingers() -> bool:
    """Whether the user's systemd units go on running after their last logout."""
    return (name := _user_name()) is not None and os.path.exists(f"/var/lib/systemd/linger/{name}")


def _user_name() -> str | None:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return None


def _members(folder: str) -> list[int]:
    return [int(pid) for pid in procfs.read(f"{folder}/cgroup.procs").split()]


def _has_memory_controller(folder: str) -> bool:
    return b"memory" in procfs.read(f"{folder}/cgroup.controllers").split()


def _has_limits(folder: str) -> bool:
    values = (procfs.read(f"{folder}/{name}").split() for name in _LIMIT_FILES)
    return any(words and words[0] != b"max" for words in values)


def _busctl(*arguments: str) -> bytes:
    """The output of `busctl`, or nothing if it fails or takes too long."""
    import subprocess

    # Not DBUS_SESSION_BUS_ADDRESS: under VNC or dbus-launch, systemd is not on that bus.
    environment = {k: v for k, v in os.environ.items() if k in ("PATH", "XDG_RUNTIME_DIR")}
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            ["busctl", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
        ).stdout
    return b""


class JobCgroup:
    """The cgroup of one attempt's tree."""

    def __init__(self, path: str, limits: Limits, ram_total_bytes: int) -> None:
        """Raises OSError if the cgroup cannot be made."""
        self._path, self._limits, self._ram_total_bytes = path, limits, ram_total_bytes
        self._max_bytes: int | None = None
        self._max_ram_enforced = True
        self.procs_file = f"{path}/cgroup.procs"
        os.mkdir(path)
        self._update_memory_max(uncounted_bytes=0)

    def ram_bytes(self) -> int | None:
        """The RAM that the kernel cannot reclaim, or None if empty. Also updates memory.max."""
        stat, charged = self._counters("memory.stat"), procfs.read(f"{self._path}/memory.current")
        if not (stat and charged and self._counters("cgroup.events").get("populated")):
            return None
        held_bytes = stat["anon"] + stat["shmem"]
        with suppress(OSError):
            self._update_memory_max(uncounted_bytes=max(0, int(charged) - held_bytes))
        return held_bytes

    def enforce_max_ram(self, enforced: bool) -> None:
        """Turn --max-ram on or off. It is off while RAM holds a parked run's VRAM."""
        if enforced != self._max_ram_enforced:
            self._max_ram_enforced = enforced
            self.ram_bytes()

    def holds(self, pids: Iterable[int]) -> bool:
        """Whether all of `pids` are in this cgroup. A snap, for one, moves to its own scope."""
        unlisted = set(pids).difference(map(int, procfs.read(self.procs_file).split()))
        return all(
            f"{cgroup_of(pid)}/".startswith(f"{self._path}/") or not procfs.running(pid)
            for pid in unlisted
        )

    def oom_killed(self) -> bool:
        return self._counters("memory.events").get("oom_kill", 0) > 0

    def kill(self) -> None:
        with suppress(OSError):  # Linux before 5.14 has no such file
            _write(f"{self._path}/cgroup.kill", 1)

    def remove(self) -> None:
        with suppress(OSError):
            os.rmdir(self._path)

    def _counters(self, name: str) -> dict[str, int]:
        return procfs.fields(procfs.read(f"{self._path}/{name}"))

    def _update_memory_max(self, uncounted_bytes: int) -> None:
        """Set memory.max just above the points at which guard itself would kill the run.

        memory.max also covers page cache and page tables, which --max-ram does not. If it did not
        make room for them, a dataset larger than the limit would be read from disk every epoch.
        """
        bounds = []
        if self._max_ram_enforced and (limit_bytes := self._limits.max_ram_bytes):
            allowance_bytes = uncounted_bytes // _STEP_BYTES * _STEP_BYTES + _MARGIN_BYTES
            bounds.append(int(limit_bytes * ROOM_TO_SAVE) + allowance_bytes)
        if (reserve := reserve_bytes(self._limits, self._ram_total_bytes)) is not None:
            bounds.append(self._ram_total_bytes - reserve // 3)
        if (max_bytes := min(bounds, default=None)) != self._max_bytes:
            _write(f"{self._path}/memory.max", max_bytes or "max")
            self._max_bytes = max_bytes


def create_job_cgroup(limits: Limits, ram_total_bytes: int) -> JobCgroup | None:
    """A new cgroup for one attempt, or None where systemd delegates none."""
    with suppress(OSError):
        if delegated := _move_to_leaf(os.getpid()):
            return JobCgroup(f"{delegated}/job-{next(_attempts)}", limits, ram_total_bytes)
    return None


@functools.cache
def _move_to_leaf(pid: int) -> str | None:
    """Move this process to the `supervisor` leaf, once, and return the delegated cgroup.

    Only a cgroup with no processes of its own can limit its children.
    """
    with suppress(OSError):
        if delegated := delegated_cgroup():
            os.makedirs(f"{delegated}/supervisor", exist_ok=True)
            _write(f"{delegated}/supervisor/cgroup.procs", pid)
            _write(f"{delegated}/cgroup.subtree_control", "+memory")
            return delegated
    return None


def _write(path: str, value: object) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(str(value).encode())
