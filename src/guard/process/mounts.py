"""Private mounts, through which a replay sees large data and cannot change it.

The mounts exist only for the replay's own processes, in a namespace that needs no root. Its sandbox
lists them, so every attempt gets them. To other processes the data is simply not there.
"""

import ctypes
import os
from collections.abc import Sequence
from typing import NamedTuple

from guard.runs.markers import REPLAYS_FOLDER

_LIST = ".mounts"  # in the sandbox
_WORK = ".work"  # in the sandbox: overlayfs needs an empty folder for each mount

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 1, 32, 4096, 16384, 1 << 19
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # a remount must repeat them


class Mount(NamedTuple):
    """A file is mounted read-only. A folder is overlaid: what is written lands in `target`."""

    source: str
    target: str


def add_to_list(sandbox: str, mount: Mount) -> None:
    with open(f"{sandbox}/{_LIST}", "ab") as file:
        file.writelines(os.fsencode(path) + b"\0" for path in mount)


def enter_listed(cwd: str) -> None:
    """If `cwd` is in a sandbox, make its mounts. Call it between fork and exec. Raises OSError."""
    runs_dir, found, rest = cwd.partition(f"/{REPLAYS_FOLDER}/")
    sandbox = runs_dir + found + rest.partition("/")[0]
    if found and os.path.exists(f"{sandbox}/{_LIST}"):
        with open(f"{sandbox}/{_LIST}", "rb") as file:
            paths = os.fsdecode(file.read()).split("\0")[:-1]
        _enter(sandbox, list(map(Mount, paths[::2], paths[1::2])))


def is_possible(sandbox: str, mount: Mount) -> bool:
    """Try the mount in a child process. Containers and some distributions forbid it."""
    if (pid := os.fork()) == 0:
        try:
            _enter(sandbox, [mount])
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _enter(sandbox: str, mounts: Sequence[Mount]) -> None:
    options = "" if _unshare() else ",userxattr"
    _mount("none", "/", _MS_REC | _MS_SLAVE)
    for number, (source, target) in enumerate(mounts):
        if os.path.isdir(source):
            _overlay(source, target, f"{sandbox}/{_WORK}/{number}", options)
        else:
            _mount(source, target, _MS_BIND)
            locked = os.statvfs(target).f_flag & _LOCKED_FLAGS
            _mount("none", target, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | locked)


def _unshare() -> bool:
    """Enter a new mount namespace. Returns False if that took a user namespace, as without root."""
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(_CLONE_NEWNS) == 0:
        return True
    _check(libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return False


def _overlay(source: str, target: str, work: str, options: str) -> None:
    os.makedirs(work, exist_ok=True)
    # By descriptor, since a comma or colon in a path would break the options.
    descriptors = [os.open(path, os.O_PATH) for path in (source, target, work)]
    lower, upper, scratch = (f"/proc/self/fd/{descriptor}" for descriptor in descriptors)
    layers = f"lowerdir={lower},upperdir={upper},workdir={scratch}"
    _mount("overlay", target, 0, layers + options)
    for descriptor in descriptors:
        os.close(descriptor)
    os.chmod(f"{work}/work", 0o700)  # overlayfs leaves it unreadable, which would foil deletion


def _mount(source: str, target: str, flags: int, options: str = "") -> None:
    """The type is always overlay, which a bind, a remount or a change of propagation ignores."""
    libc, paths = ctypes.CDLL(None, use_errno=True), map(os.fsencode, (source, target))
    _check(libc.mount(*paths, b"overlay", ctypes.c_ulong(flags), options.encode()))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
