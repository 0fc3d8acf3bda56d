"""HEAD's commit, read from git's own files: starting git would delay every run."""

import os
from pathlib import Path

from guard.core.project import repository_root

_MAX_SYMBOLIC_DEPTH = 5  # as in git


def head_commit(cwd: Path) -> str | None:
    """None outside a repository, before its first commit, or if it keeps its refs in reftables."""
    root = repository_root(cwd)
    if root is None:
        return None
    own = root / ".git"
    if link := _read(own):  # a worktree or a submodule
        own = root / link.removeprefix("gitdir: ")
    common = own / _read(own / "commondir")
    value = _read(own / "HEAD")
    for _ in range(_MAX_SYMBOLIC_DEPTH):
        if value.startswith("ref:"):
            name = value.removeprefix("ref:").strip()
            value = _read(own / name) or _read(common / name) or _packed(common, name)
    return value if len(value) in (40, 64) and not value.strip("0123456789abcdef") else None


def _packed(git_dir: Path, name: str) -> str:
    before, found, _ = f"{_read(git_dir / 'packed-refs')}\n".partition(f" {name}\n")
    return before.rpartition("\n")[2] if found else ""


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except (OSError, ValueError):
        return ""
