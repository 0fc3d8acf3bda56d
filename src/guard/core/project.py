"""The user's project, as seen from a directory inside it."""

import os
from pathlib import Path


def real_path(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.resolve`, leaves a loop of links to fail as an OSError where it is used."""
    return Path(os.path.realpath(path))


def repository_root(cwd: Path) -> Path | None:
    return next((f for f in (cwd, *cwd.parents) if os.path.exists(f / ".git")), None)


def upward(cwd: Path) -> list[Path]:
    """`cwd` and its parents up to the repository's root. Outside a repository, `cwd` alone."""
    folders = [cwd, *cwd.parents]
    return folders[: folders.index(repository_root(cwd) or cwd) + 1]
