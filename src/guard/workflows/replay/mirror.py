"""The scratch folder of a replay, in which each of the original's paths has a counterpart.

/home/me/project is mirrored at SCRATCH/home/me/project, so that a relative path such as ../data
leads to a counterpart too.
"""

import filecmp
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from guard.core.atomic import write_atomic
from guard.runs.folder import RunFolder

_FOLDER = ".replays"
_PREFIX = re.compile(rf"/[^:=,]*?/{re.escape(_FOLDER)}/[^/]+(?=/)")
_OWNER = ".run"
_LONGEST_PREPARATION_S = 7 * 86400


def as_original(text: str) -> str:
    """`text` with each path in a scratch folder spelled as the one that it stands for."""
    return _PREFIX.sub("", text) if f"/{_FOLDER}/" in text else text


@contextmanager
def mirrored(runs_dir: Path) -> Iterator["Mirror"]:
    """Beside the runs, so that the replay's checkpoints can be moved to its folder for free."""
    folder = runs_dir / _FOLDER
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    for leftover in folder.iterdir():
        if _is_abandoned(leftover):
            shutil.rmtree(leftover, ignore_errors=True)
    # Only its owner can enter it, as it may come to hold secrets.
    path = Path(tempfile.mkdtemp(dir=folder))
    try:
        yield Mirror(path)
    finally:
        if not (path / _OWNER).exists():
            shutil.rmtree(path, ignore_errors=True)


def _is_abandoned(path: Path) -> bool:
    """Its run has been removed, or its guard was killed before it had one."""
    with suppress(OSError):
        if (path / _OWNER).is_symlink():
            return not (path / _OWNER).exists()
        return path.is_dir() and time.time() - path.stat().st_mtime > _LONGEST_PREPARATION_S
    return False


class Mirror:
    def __init__(self, path: Path) -> None:
        self.path = path

    def keep_for(self, run: RunFolder) -> None:
        """Until `release`, or until the run is removed: it cannot be resumed without this."""
        with suppress(FileExistsError):
            (self.path / _OWNER).symlink_to(f"../../{run.id}")

    def release(self) -> None:
        (self.path / _OWNER).unlink()

    def of(self, original: Path | str) -> Path:
        return self.path / os.path.abspath(original).lstrip("/")

    def holds(self, path: Path) -> bool:
        """Whether writing there stays inside, whatever links lead on the way."""
        return Path(os.path.realpath(path)).is_relative_to(self.path)

    def write(self, original: Path, data: bytes) -> None:
        if self._make_room(original):
            target = self.of(original)
            mode = target.stat().st_mode if target.is_file() else 0o666
            write_atomic(target, data, sync=False, mode=mode & 0o777)

    def copy(self, original: Path) -> None:
        if self._make_room(original):
            self.of(original).unlink(missing_ok=True)
            shutil.copy(original, self.of(original), follow_symlinks=False)

    def link(self, original: Path) -> None:
        """Make the counterpart show what the original holds. What is there already is amended."""
        target = self.of(original)
        if not os.path.lexists(target):
            if self._make_room(original):
                target.symlink_to(original)
        elif target.is_symlink() and not target.exists():  # a relative link out of the repository
            if self.holds(target):
                self._link_as(Path(os.path.realpath(target)), original)
        elif original.is_dir() and target.is_dir() and self.holds(target):
            for entry in original.iterdir():
                if entry.name != ".git" and not self.path.is_relative_to(entry):
                    self.link(entry)
        elif original.is_file() and target.is_file() and not filecmp.cmp(original, target):
            self.copy(original)

    def _link_as(self, target: Path, original: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(os.path.realpath(original))

    def _make_room(self, original: Path) -> bool:
        parent = self.of(original).parent
        if inside := self.holds(parent):
            Path(os.path.realpath(parent)).mkdir(parents=True, exist_ok=True)
        return inside
