"""Keeping the files of earlier attempts from a set-up that runs again, and putting them back.

A script's set-up may empty its log, or clear its output folder. Until the state is restored, each
file that the run wrote earlier is kept before Python truncates, replaces or deletes it. What
another program does, as with `os.system("rm -r out")`, is not seen.
"""

from __future__ import annotations

import os
import shutil
import stat
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import Any

from . import protocol

_folder = ""  # holds each kept file under its whole path; "" once they are back
_written_ns = range(0)  # the times at which earlier attempts wrote
_is_keeping = False
_hdf5_paths: set[str] = set()  # those that the set-up has created again
_real_mkdir = os.mkdir
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
_CACHES = ("/__pycache__/", "/.cache/", "/torchinductor_", ".lock")


def watch(folder: str, since_ns: int) -> None:
    global _folder, _written_ns
    _folder, _written_ns = folder, range(since_ns, time.time_ns() - 10**7)
    sys.addaudithook(_on_event)
    os.mkdir = _mkdir


def _mkdir(path: Any, *arguments: Any, **named: Any) -> None:
    """A set-up that insists on a new folder gets the one that it made the first time."""
    try:
        _real_mkdir(path, *arguments, **named)
    except FileExistsError:
        found = os.stat(path, dir_fd=named.get("dir_fd"))
        if not (_folder and stat.S_ISDIR(found.st_mode) and found.st_ctime_ns in _written_ns):
            raise


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _folder or _is_keeping:
        return
    if event == "open":
        if arguments[2] & (os.O_TRUNC | os.O_EXCL):
            keep(arguments[0], is_replaced=True)
    elif event == "os.remove":
        keep(arguments[0], folder=arguments[1])
    elif event == "os.rename":
        keep(arguments[1], folder=arguments[3])
        source = os.fsdecode(arguments[0])
        below = (f"{above}/{name}" for above, _, names in os.walk(source) for name in names)
        for path in (source, *below):
            keep(path, folder=arguments[2])
    elif event == "os.truncate" and arguments[1] == 0:
        keep(arguments[0], is_copied=True)


def keep(
    path: Any, *, folder: int | None = None, is_replaced: bool = False, is_copied: bool = False
) -> None:
    """Keep the file if an earlier attempt wrote it. One that `is_replaced` leaves its path."""
    global _is_keeping
    if not _folder or not isinstance(path, (str, bytes, os.PathLike)):
        return
    _is_keeping = True
    try:
        base = os.readlink(f"/proc/self/fd/{folder}") if folder not in (None, -1) else os.getcwd()
        path = os.path.join(base, os.fsdecode(path))
        path = os.path.realpath(path) if is_replaced else os.path.normpath(path)
        found, kept = os.lstat(path), _folder + path
        is_earlier = stat.S_ISREG(found.st_mode) and found.st_mtime_ns in _written_ns
        if is_earlier and not (_is_not_the_scripts(path) or os.path.exists(kept)):
            os.makedirs(os.path.dirname(kept), mode=0o700, exist_ok=True)
            _link_or_copy(path, kept, is_copied)
            if is_replaced:
                os.unlink(path)
    except OSError:
        pass  # there is no such file, which is usual
    finally:
        _is_keeping = False


def attach_safetensors(module: Any) -> None:
    """It opens its files in native code, where no audit hook sees."""
    real = module.serialize_file

    def serialize_file(tensors: Any, filename: Any, *arguments: Any, **named: Any) -> Any:
        keep(filename, is_replaced=True)
        return real(tensors, filename, *arguments, **named)

    if _folder:
        module.serialize_file = serialize_file


def attach_h5py(module: Any) -> None:
    """It too opens its files in native code."""
    real = module.File.__init__

    def open_file(file: Any, name: Any, mode: str = "r", *arguments: Any, **named: Any) -> None:
        if _folder and mode in ("w", "w-", "x") and isinstance(name, (str, bytes, os.PathLike)):
            keep(name, is_replaced=True)
            _hdf5_paths.add(os.path.realpath(os.fsdecode(name)))
        real(file, name, mode, *arguments, **named)

    if _folder:
        module.File.__init__ = open_file


def begun_again() -> list[str]:
    """The kept HDF5 files that the set-up has made anew and still has open.

    They cannot be put back under the library.
    """
    paths = _hdf5_paths.intersection(_open_files("self")) if _folder else ()
    return [path for path in sorted(paths) if os.path.exists(_folder + path)]


def discard_if_older(path: str, time_ns: int) -> None:
    if os.stat(_folder + path).st_mtime_ns < time_ns:
        os.unlink(_folder + path)


def set_aside(path: str, step: int) -> str:
    """Move the kept file to a new name beside its path, and return that."""
    stem, suffix = os.path.splitext(path)
    names = (f"{stem}.until-step-{step}{'-' * tries}{suffix}" for tries in count())
    return str(shutil.move(_folder + path, next(n for n in names if not os.path.exists(n))))


def _is_not_the_scripts(path: str) -> bool:
    """Caches and locks are rewritten by whoever uses them, other runs included."""
    return path.startswith((*_SYSTEM_FOLDERS, _folder)) or any(word in path for word in _CACHES)


def _link_or_copy(source: str, target: str, is_copied: bool = False) -> None:
    try:
        if is_copied:
            raise OSError
        os.link(source, target)
    except OSError:  # another filesystem
        shutil.copy2(source, f"{target}.partial")
        os.rename(f"{target}.partial", target)


def put_back(other_pids: Iterable[int], *, replaceable_ns: int = 0) -> None:
    """Return each kept file to its place. A log that is open goes on from its old end.

    One that another of the trainers has open is left for that one.
    One that was last written before `replaceable_ns` gives way to what the set-up has written.
    """
    global _folder
    folder, _folder = _folder, ""
    if not folder:
        return
    if os.mkdir is _mkdir:
        os.mkdir = _real_mkdir
    open_files = _open_files("self")
    elsewhere = {path for pid in other_pids for path in _open_files(str(pid))}
    for above, _, names in os.walk(folder):
        for kept in (f"{above}/{name}" for name in names if not name.endswith(".partial")):
            with suppress(OSError):  # another rank has seen to it, or it stays where it is kept
                path = kept.removeprefix(folder)
                if path in open_files:
                    _refill(path, kept, open_files[path])
                elif os.stat(kept).st_mtime_ns < replaceable_ns and os.path.exists(path):
                    os.unlink(kept)
                elif path not in elsewhere:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    shutil.move(kept, path)
                    os.unlink(kept)  # it is still there if both names were of one file
    for above, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(above)


def move_back(folder: str) -> None:
    """For guard itself: return what a process kept, which ended before it could do so."""
    global _folder
    _folder = folder
    put_back(())


def _open_files(pid: str) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.setdefault(os.readlink(f"/proc/{pid}/fd/{name}"), []).append(int(name))
    return found


def _refill(path: str, kept: str, descriptors: list[int]) -> None:
    flush_open_files()
    shutil.copyfile(kept, path)
    os.unlink(kept)
    for descriptor in descriptors:
        os.lseek(descriptor, 0, os.SEEK_END)


def flush_open_files() -> None:
    """Write out what Python and HDF5 hold back of their files, which a signal would discard."""
    import gc
    import io

    if h5f := sys.modules.get("h5py.h5f"):
        for opened in h5f.get_obj_ids(types=h5f.OBJ_FILE):
            with suppress(Exception):
                h5f.flush(opened)
    own = protocol.path("")
    found = _open_files("self").items()
    if not any(os.path.isfile(p) and max(fds) > 2 and not p.startswith(own) for p, fds in found):
        return  # looking at every object takes a tenth of a second
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(Exception):
                if file.writable():
                    file.flush()
