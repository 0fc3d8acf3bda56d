"""Comparing, showing and opening paths, and finding the git repository around a folder."""

import os
import re
from contextlib import suppress
from pathlib import Path


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def without_numbers(path: str) -> str:
    """What the paths of a numbered series have in common: `ckpt_0.pt`, for `ckpt_400.pt`."""
    return re.sub("[0-9]+", "0", path)


def shown(path: Path | str) -> str:
    """A path for a message: relative, if it lies under the current directory."""
    try:
        return os.fspath(Path(path).relative_to(Path.cwd()))
    except (OSError, ValueError):
        return os.fspath(path)


def without_waiting(path: str, flags: int) -> int:
    """An `opener` for `open`, which on a named pipe would otherwise wait for a writer."""
    return os.open(path, flags | os.O_NONBLOCK)


def real_path(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.resolve`, leaves a loop of links to fail as an OSError where it is used."""
    return Path(os.path.realpath(path))


def filesystem_id(path: str) -> str | None:
    """The id of the filesystem that has `path`, or else its nearest folder that exists."""
    with suppress(OSError):
        return f"{os.statvfs(path).f_fsid:x}"
    parent = os.path.dirname(path)
    return filesystem_id(parent) if parent != path else None


def repository_root(cwd: Path) -> Path | None:
    return next((f for f in (cwd, *cwd.parents) if os.path.exists(f / ".git")), None)


def upward(cwd: Path) -> list[Path]:
    """`cwd` and its parents up to the repository's root. Outside a repository, `cwd` alone."""
    folders = [cwd, *cwd.parents]
    return folders[: folders.index(repository_root(cwd) or cwd) + 1]
