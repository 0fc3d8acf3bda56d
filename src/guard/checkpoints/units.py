"""Which files make one checkpoint, and what they look like on disk at one moment.

A unit is a string that stands for one checkpoint: the path of its file or folder or, for a group
of siblings, their folder, the rule that joins them and their step, with NULs between.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from guard.checkpoints import names
from guard.checkpoints.trainers import ORBAX_SIGN, TRAINERS, fitting
from guard.runs.records import Search

_GROUPING = {trainer.name: trainer for trainer in TRAINERS if trainer.members}
_MEMBER = re.compile(
    "|".join(re.escape(g).replace(r"\*", ".*") for t in _GROUPING.values() for g in t.members)
)
_SURELY_A_CHECKPOINT = ("checkpoint", "ckpt", "chkpt")  # while epoch_3/ may hold only pictures


class Stamp(NamedTuple):
    inode: int
    size_bytes: int
    modified_ns: int


class Snapshot(NamedTuple):
    files: dict[str, Stamp]  # by relative path; a lone file's is ""
    saved_ns: int  # when its tensors were written, whatever was put beside them later

    @property
    def is_file(self) -> bool:
        return "" in self.files

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())

    @property
    def modified_ns(self) -> int:
        return max((file.modified_ns for file in self.files.values()), default=self.saved_ns)

    @property
    def signature(self) -> int:
        """A positive number that changes with any write, and survives a rename."""
        return hash(frozenset(self.files.items()) or self.saved_ns) % 2**63 + 1


def location(unit: str) -> str:
    """The unit's file or folder."""
    return unit.partition("\0")[0]


def is_group(unit: str) -> bool:
    return "\0" in unit


def parent(unit: str) -> str:
    """The folder in which the unit's successors will appear."""
    return location(unit) if is_group(unit) else os.path.dirname(unit)


def member_path(unit: str, name: str) -> str:
    return f"{location(unit)}/{name}" if name else unit


class Units:
    """The rules, with the user's patterns and groups."""

    def __init__(self, search: Search) -> None:
        self._patterns = [*search.pattern, *search.group]
        self._groups = search.group
        self._ignore = search.ignore
        self.world_size: int | None = None  # as far as the tracker knows
        self.renamed_folders: set[str] = set()  # checkpoints, though their names no longer say so

    def ignores(self, path: str) -> bool:
        return bool(self._ignore) and names.matches(path, self._ignore)

    def is_checkpoint_file(self, path: str) -> bool:
        return names.is_checkpoint_file(path, self._patterns)

    def is_checkpoint_folder(self, path: str) -> bool:
        name = names.undrafted(os.path.basename(path))
        return (
            names.is_checkpoint_folder(name)
            or path in self.renamed_folders
            or ".orbax-checkpoint-tmp" in os.path.basename(path)
            or (name.isdigit() and os.path.exists(f"{path}/{ORBAX_SIGN}"))
        )

    def is_draft(self, unit: str, snapshot: Snapshot) -> bool:
        """Whether the unit has a name that it will lose when it is whole."""
        name = os.path.basename(unit)
        if snapshot.is_file:
            return name.startswith(".") or not self.is_checkpoint_file(unit)
        return not is_group(unit) and names.undrafted(name) != name

    def of_file(self, path: str) -> str | None:
        """The unit of a file that is not in a checkpoint's folder, or of a draft."""
        folder, name = os.path.split(path)
        if self.ignores(path):
            return None
        if group := self._group(folder, name):
            return group
        final = f"{folder}/{names.undrafted(name)}"
        wanted = self.is_checkpoint_file(path) or self.is_checkpoint_file(final)
        return path if wanted and not self.ignores(final) else None

    def group_of(self, folder: str, members: list[str]) -> str | None:
        """The one group that all these files would be in."""
        groups = {self._group(folder, name, members) for name in members}
        return groups.pop() if len(groups) == 1 else None

    def snapshot(self, unit: str) -> Snapshot | None:
        """The unit as it is now, or None if there is no such checkpoint."""
        try:
            found = os.lstat(location(unit))
            if stat.S_ISREG(found.st_mode) and not is_group(unit):
                return _snapshot({"": found}, [found]) if self.of_file(unit) == unit else None
            if not stat.S_ISDIR(found.st_mode):
                return None
            files = dict(self._members(unit))
        except (FileNotFoundError, NotADirectoryError):
            return None
        tensors = [f for name, f in files.items() if self.is_checkpoint_file(f"/{name}")]
        if is_group(unit):
            sure = bool(files) and unit.split("\0")[1] not in _GROUPING
        else:
            name = os.path.basename(unit).lower()
            sure = ORBAX_SIGN in files or any(word in name for word in _SURELY_A_CHECKPOINT)
        if not tensors and not sure:
            return None
        return _snapshot(files, tensors or list(files.values()) or [found])

    def _group(self, folder: str, name: str, siblings: Collection[str] = ()) -> str | None:
        for glob in self._groups:
            if names.matches(f"{folder}/{name}", [glob]) and not name.endswith(".tmp"):
                return f"{folder}\0{glob}\0{shared_step(name)}"
        if _MEMBER.fullmatch(name):
            for trainer in _GROUPING.values():
                if fitting([name], trainer.members) and any(
                    "*" in sign or sign in siblings or os.path.exists(f"{folder}/{sign}")
                    for sign in trainer.signs
                ):
                    return f"{folder}\0{trainer.name}"
        return None

    def _members(self, unit: str) -> Iterator[tuple[str, os.stat_result]]:
        top = location(unit)
        folders = [top]
        for folder in folders:
            with suppress(FileNotFoundError), os.scandir(folder) as entries:
                for entry in entries:
                    if self.ignores(entry.path):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        if not is_group(unit):
                            folders.append(entry.path)
                    elif not is_group(unit) or self._group(top, entry.name) == unit:
                        with suppress(FileNotFoundError):
                            if entry.is_file():
                                yield entry.path[len(top) + 1 :], entry.stat()


def _snapshot(files: dict[str, os.stat_result], dated: list[os.stat_result]) -> Snapshot:
    stamps = {name: Stamp(f.st_ino, f.st_size, f.st_mtime_ns) for name, f in files.items()}
    # A modification time can be set, even to the future; the time of the last change cannot.
    return Snapshot(stamps, max(min(f.st_mtime_ns, f.st_ctime_ns) for f in dated))


def shared_step(name: str) -> int | None:
    """The step that tells one group from the next. In `ckpt_0.pt` the number may be a rank."""
    stem, suffix = os.path.splitext(name)
    if (step := names.labelled_step(name)) is not None:
        return step
    is_bare = suffix in names.SUFFIXES and re.fullmatch(r"[A-Za-z]+[-_]?\d+", stem)
    return None if is_bare else names.counted_step(name)
