"""Making this Python read a job's pinned code and configs in the place of the project's files.

Only what is read changes. Paths, `__file__` and the working directory stay those of the project, so
a script finds its data, and writes its output, where it always did. Nor does it matter how the
project came to be on `sys.path`. A file that the run itself writes or deletes is pinned no longer.

A pin is a folder. `pin.txt` has a line with the *base*, relative to the pin, and one with the
suffixes of the files. `files/` has the copy of each, at its `located` path below that base.
"""

from __future__ import annotations

import _imp
import builtins
import io
import os
import sys
from contextlib import suppress
from functools import wraps
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from stat import S_ISREG

from . import main_script
from .project import is_installed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

INDEX, FILES = "pin.txt", "files"
READ_MARK = ".read-pin"  # in the run's folder, once a Python of the attempt has come here

_CONFIG_FOLDERS = {"conf", "confs", "config", "configs", "cfg", "cfgs"}

_real_open, _real_unlink = io.open, os.unlink


def _resolved(path: str) -> str:
    """As `os.path.realpath`, which would call the `lstat` that is replaced here."""
    try:
        descriptor = os.open(path or ".", os.O_PATH)
    except OSError:
        folder, name = os.path.split(path)
        return os.path.normpath(os.path.join(_resolved(folder), name)) if folder != path else path
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def located(path: str) -> str:
    """Its absolute path, with its folder's links resolved. A link to a file is pinned as a file."""
    folder, name = os.path.split(path)
    return os.path.join(_resolved(folder), name)


class Pin:
    def __init__(self, folder: str) -> None:
        with _real_open(f"{folder}/{INDEX}", "rb") as file:
            base, _, suffixes = os.fsdecode(file.read()).rpartition("\n")
        self.base = os.path.normpath(f"{folder}/{base}").rstrip("/")
        self.files = f"{folder}/{FILES}"
        self.suffixes = set(suffixes.split("/"))

    def place_of(self, real_path: str) -> str | None:
        """Where the copy of this file or folder would be."""
        is_inside = f"{real_path}/".startswith(f"{self.base}/")
        return self.files + real_path[len(self.base) :] if is_inside else None

    def copy_of(self, file: Any) -> str | None:
        """Its copy, if it has one. Most files are told by their names, at little cost."""
        if not isinstance(file, (str, bytes, os.PathLike)):
            return None
        path = os.fsdecode(file)
        if os.path.splitext(path)[1] not in self.suffixes or is_installed(path) or "\0" in path:
            return None
        place = self.place_of(located(path))
        return place if place and _exists(place) and not _exists(f"{place}/") else None

    def folder_for(self, path: str) -> str | None:
        place = None if is_installed(path) else self.place_of(_resolved(path))
        return place if place and _exists(f"{place}/") else None

    def release(self, file: Any) -> None:
        if copy := self.copy_of(file):
            with suppress(OSError):
                _real_unlink(copy)
                os.removedirs(os.path.dirname(copy))


def source_of(folder: os.PathLike[str] | None, path: str) -> str:
    """The file that is read for `path`: its copy, if the pin in this folder has one."""
    return (Pin(os.fspath(folder)).copy_of(path) if folder else None) or path


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK)


def is_same(copy: str, original: str) -> bool:
    with suppress(OSError), _real_open(copy, "rb") as one, _real_open(original, "rb") as other:
        return one.read() == other.read()
    return False


def install(folder: str) -> None:
    try:
        pin = Pin(folder)
    except OSError as error:  # Python would print this, and go on with other code
        print(f"guard: cannot read the pinned code: {error}", file=sys.stderr, flush=True)
        os._exit(125)
    _redirect_open(pin)
    _redirect_loader(pin)
    _redirect_finder(pin)
    for name in ("stat", "lstat"):
        _redirect_stat(pin, name)
    for name in ("unlink", "remove", "rename", "replace"):
        _release_after(pin, name)
    with suppress(OSError, KeyError):
        _real_open(f"{os.environ['GUARD_RUN_DIR']}/{READ_MARK}", "w").close()


class _Builtin:
    """A function in a built-in's place. Like that, it becomes no method if a class holds it."""

    def __init__(self, real: Any, function: Any) -> None:
        self._real, self._function = real, function
        wraps(real)(self)
        self.__module__ = "builtins" if real is _real_open else "os"  # where pickle is to find it

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._function(*arguments, **named)

    def __reduce__(self) -> str:
        return str(self._real.__name__)


def _redirect_open(pin: Pin) -> None:
    def open(file: Any, mode: str = "r", *arguments: Any, **named: Any) -> Any:
        if copy := pin.copy_of(file):
            if set(mode) <= set("rbt"):
                named["opener"] = lambda _, flags: os.open(copy, flags)
            else:
                if "w" not in mode and not is_same(copy, file):
                    print(f"guard: the script edits {file}, as it is now.", file=sys.stderr)
                pin.release(file)
        return _real_open(file, mode, *arguments, **named)

    open_code = io.open_code
    builtins.open = io.open = _Builtin(_real_open, open)
    io.open_code = lambda path: open_code(pin.copy_of(path) or path)


def _redirect_loader(pin: Pin) -> None:
    get_code, get_data = SourceFileLoader.get_code, SourceFileLoader.get_data

    def pinned_code(name: str, path: str, copy: str) -> CodeType | None:
        code = get_code(SourceFileLoader(name, copy), name)  # with the pin's own __pycache__
        _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
        return code

    def module_code(self: Any, name: str) -> CodeType | None:
        copy = pin.copy_of(self.path)
        return pinned_code(name, self.path, copy) if copy else get_code(self, name)

    def script_code(path: str) -> CodeType | None:
        copy = pin.copy_of(path)
        return pinned_code("__main__", path, copy) if copy and not is_same(copy, path) else None

    loader: Any = SourceFileLoader
    loader.get_code = module_code
    loader.get_data = lambda self, path: get_data(self, pin.copy_of(path) or path)
    main_script.replace_with(script_code)


def _redirect_finder(pin: Pin) -> None:
    """A module is found as it was, though it has since been deleted, moved or made a package."""
    find_spec = FileFinder.find_spec
    sources = SourceFileLoader, machinery.SOURCE_SUFFIXES

    def find(self: FileFinder, name: str, target: Any = None) -> ModuleSpec | None:
        now = find_spec(self, name, target)
        if now and isinstance(now.loader, machinery.ExtensionFileLoader):
            return now
        folder = pin.folder_for(self.path)
        then = folder and find_spec(FileFinder(folder, sources), name)
        if not (folder and then) or (now and not then.origin):
            return now
        spec = ModuleSpec(name, None)
        if then.origin:
            spec.origin, spec.has_location = self.path + then.origin[len(folder) :], True
            spec.loader = SourceFileLoader(name, spec.origin)
        if then.submodule_search_locations:
            spec.submodule_search_locations = [f"{self.path}/{name.rpartition('.')[2]}"]
        return spec

    def deleted_folder(path: str) -> FileFinder:
        if not pin.folder_for(path):
            raise ImportError
        return FileFinder(path, sources)

    FileFinder.find_spec = find  # type: ignore[method-assign,assignment]
    sys.path_hooks.append(deleted_folder)


def _redirect_stat(pin: Pin, name: str) -> None:
    """A pinned file exists, and has the size of what `open` gives.

    A folder of configs exists too, as Hydra asks. No other does, or a script would not make it.
    """
    real = getattr(os, name)

    def stat(path: Any, **named: Any) -> Any:
        is_plain = named.get("dir_fd") is None
        copy = pin.copy_of(path) if is_plain else None
        try:
            found = real(path, **named)
        except FileNotFoundError:
            folder = pin.folder_for(os.fsdecode(path)) if is_plain else None
            if folder and _CONFIG_FOLDERS.intersection(folder[len(pin.files) :].split("/")):
                return real(folder)
            if copy:
                return real(copy)
            raise
        is_other = copy and S_ISREG(found.st_mode) and real(copy).st_size != found.st_size
        return real(copy) if is_other else found

    _replace_in_os(name, stat)


def _release_after(pin: Pin, name: str) -> None:
    real = getattr(os, name)

    def function(*paths: Any, **named: Any) -> None:
        real(*paths, **named)
        folders = named.get("dir_fd", named.get("src_dir_fd")), named.get("dst_dir_fd")
        for path, folder in zip(paths, folders):
            above = "" if folder is None else f"/proc/self/fd/{folder}"
            pin.release(os.path.join(above, os.fsdecode(path)))

    _replace_in_os(name, function)


def _replace_in_os(name: str, function: Any) -> None:
    real = getattr(os, name)
    setattr(os, name, _Builtin(real, function))
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if real in able:
            able.add(getattr(os, name))
