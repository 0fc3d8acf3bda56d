"""Which files make one checkpoint, and what they look like on disk at one moment.

A unit is a string that stands for one checkpoint: the path of its file or folder or, for a group
of siblings, their folder, the rule that joins them and their step, with NULs between.

Checkpoints that have a part for each rank, and how many ranks a run has.
"""

import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from guard.checkpoints import names
from guard.command.frameworks import ORBAX_MARKER, SAVE_LAYOUTS, matching_names
from guard.command.nodes import node_layout
from guard.core import procfs
from guard.formats.inspect import Inspection
from guard.runs.records import Manifest, Search

_GROUPING = {trainer.name: trainer for trainer in SAVE_LAYOUTS if trainer.members}
_MEMBER = re.compile(
    "|".join(re.escape(g).replace(r"\*", ".*") for t in _GROUPING.values() for g in t.members)
)
_SURELY_A_CHECKPOINT = ("checkpoint", "ckpt", "chkpt")  # while epoch_3/ may hold only pictures

# One for each rank, though the numbers are of two axes: DeepSpeed's ZeRO.
_TWO_AXES = re.compile(r"zero_pp_rank_(\d+)_?mp_rank_(\d+)(?=_optim_states)")
# mp_rank_00 and its like count along one axis, or one machine; a LoRA's rank is a size.
_OTHER_RANK = re.compile(r"(?<![a-z])(?:\w?[cdemstp]p|expp|local|node|lora)[-_]?rank", re.I)
_RANK = re.compile(r"(?<![a-z])(?:rank|rng_state|random_states)[-_=]?(\d{1,6})(?!\d)", re.I)
_BARE = re.compile(
    r"[A-Za-z]+[-_]?(\d{1,6})(?=\.\w+$)"
)  # shard_0.pt, where --group has joined them

Family = dict[tuple[int, ...], list[str]]  # each rank's files


class Stamp(NamedTuple):
    inode: int
    size_bytes: int
    modified_ns: int


class DiskState(NamedTuple):
    files: dict[str, Stamp]  # by relative path; a lone file's is ""
    saved_ns: int  # when its tensors were written, whatever was put beside them later

    @property
    def is_file(self) -> bool:
        return "" in self.files

    @property
    def inodes(self) -> list[int]:
        return [file.inode for file in self.files.values()]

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


class Grouping:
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
        name = names.final_name(os.path.basename(path))
        return (
            names.is_checkpoint_folder(name)
            or path in self.renamed_folders
            or ".orbax-checkpoint-tmp" in os.path.basename(path)
            or (name.isdigit() and os.path.exists(f"{path}/{ORBAX_MARKER}"))
        )

    def is_draft(self, unit: str, snapshot: DiskState) -> bool:
        """Whether the unit has a name that it will lose when it is whole."""
        name = os.path.basename(unit)
        if snapshot.is_file:
            return name.startswith(".") or not self.is_checkpoint_file(unit)
        return not is_group(unit) and names.final_name(name) != name

    def of_file(self, path: str) -> str | None:
        """The unit of a file that is not in a checkpoint's folder, or of a draft."""
        folder, name = os.path.split(path)
        if self.ignores(path):
            return None
        if group := self._group(folder, name):
            return group
        final = f"{folder}/{names.final_name(name)}"
        wanted = self.is_checkpoint_file(path) or self.is_checkpoint_file(final)
        return path if wanted and not self.ignores(final) else None

    def group_of(self, folder: str, members: list[str]) -> str | None:
        """The one group that all these files would be in."""
        groups = {self._group(folder, name, members) for name in members}
        return groups.pop() if len(groups) == 1 else None

    def snapshot(self, unit: str) -> DiskState | None:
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
            sure = ORBAX_MARKER in files or any(word in name for word in _SURELY_A_CHECKPOINT)
        if not tensors and not sure:
            return None
        return _snapshot(files, tensors or list(files.values()) or [found])

    def _group(self, folder: str, name: str, siblings: Collection[str] = ()) -> str | None:
        for glob in self._groups:
            if names.matches(f"{folder}/{name}", [glob]) and not name.endswith(".tmp"):
                return f"{folder}\0{glob}\0{shared_step(name)}"
        if _MEMBER.fullmatch(name):
            for trainer in _GROUPING.values():
                if matching_names([name], trainer.members) and any(
                    "*" in sign or sign in siblings or os.path.exists(f"{folder}/{sign}")
                    for sign in trainer.markers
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


def _snapshot(files: dict[str, os.stat_result], dated: list[os.stat_result]) -> DiskState:
    stamps = {name: Stamp(f.st_ino, f.st_size, f.st_mtime_ns) for name, f in files.items()}
    # A modification time can be set, even to the future; the time of the last change cannot.
    return DiskState(stamps, max(min(f.st_mtime_ns, f.st_ctime_ns) for f in dated))


def shared_step(name: str) -> int | None:
    """The step that tells one group from the next. In `ckpt_0.pt` the number may be a rank."""
    stem, suffix = os.path.splitext(name)
    if (step := names.labelled_step(name)) is not None:
        return step
    is_bare = suffix in names.SUFFIXES and re.fullmatch(r"[A-Za-z]+[-_]?\d+", stem)
    return None if is_bare else names.counted_step(name)


class World:
    """The number of ranks: the command's word for it, until the ranks' environment has one."""

    def __init__(self, manifest: Manifest) -> None:
        layout = node_layout(manifest.attempts[-1].command or [""], {})
        # Nodes that are not one run may each save to a disk of their own.
        self._sees_all_nodes = manifest.node is not None
        stated = layout.world_size if layout.nodes == 1 or self._sees_all_nodes else None
        self.size = manifest.world_size or stated

    def learn(self, pids: Iterable[int]) -> None:
        for variables in map(procfs.environment, pids):
            size = variables.get("WORLD_SIZE", "")
            is_here = variables.get("LOCAL_WORLD_SIZE") == size
            if size.isdecimal() and "LOCAL_RANK" in variables and (is_here or self._sees_all_nodes):
                self.size = int(size)


def families(unit: str, snapshot: DiskState, world_size: int | None) -> dict[str, Family]:
    """The sets of parts that there should be one of for each rank, by a glob for their names."""
    if not world_size or world_size < 2:
        return {}
    found: dict[str, Family] = {}
    for name in snapshot.files:
        is_part = is_group(unit) or names.is_checkpoint_file(name, ["*.pkl"])
        if is_part and (match := _numbered(name, in_group=is_group(unit))):
            glob = f"{name[: match.start(1)]}*{name[match.end(match.lastindex or 1) :]}"
            if "/" in name[match.end() :]:  # a folder for each rank, whatever is in it
                glob = glob[: glob.index("/", match.start(1)) + 1]
            rank = tuple(map(int, match.groups()))
            found.setdefault(glob, {}).setdefault(rank, []).append(name)
    return {glob: ranks for glob, ranks in found.items() if max(ranks)[0] < world_size}


def lacking(unit: str, snapshot: DiskState, began_ns: int, world_size: int | None) -> str | None:
    """Which parts have yet to be written. Files from before `began_ns` are of an earlier save."""
    for glob, ranks in families(unit, snapshot, world_size).items():
        if len(ranks) < (world_size or 0):
            return f"it has {glob} from {len(ranks)} of the {world_size} ranks"
        times_ns = {
            max(snapshot.files[n].modified_ns for n in part): part for part in ranks.values()
        }
        if min(times_ns) < began_ns <= max(times_ns):
            return f"its {times_ns[min(times_ns)][0]} is left from an earlier save"
    return None


def mixed(found: Mapping[str, Family], parts: Mapping[str, Inspection]) -> str | None:
    """Parts that are overwritten in place can each be whole, and yet of different saves."""
    for glob, ranks in found.items():
        lone = (files[0] for files in ranks.values() if len(files) == 1)
        stated = {parts[name].step for name in lone if name in parts}
        if len(known := sorted(step for step in stated if step is not None)) > 1:
            return f"its {glob} are of different steps, {known[0]} and {known[-1]}"
    return None


def _numbered(name: str, *, in_group: bool) -> re.Match[str] | None:
    if match := _TWO_AXES.search(name):
        return match
    if _OTHER_RANK.search(name):
        return None
    is_bare = in_group and names.labelled_step(os.path.basename(name)) is None
    return _RANK.search(name) or (_BARE.match(name) if is_bare else None)
