"""Which files make one checkpoint, their state on disk, and whether every rank wrote its own."""

import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import Struct

from guard.checkpoints import names, part_names, steps
from guard.command.frameworks import HUGGING_FACE, SAVE_LAYOUTS, matching_names
from guard.command.nodes import node_layout
from guard.core import procfs
from guard.formats import orbax
from guard.formats.inspect import Inspection
from guard.runs.records import Manifest, Search

_GROUP_LAYOUTS = {layout.name: layout for layout in SAVE_LAYOUTS if layout.members}
_MEMBER_GLOBS = [glob for layout in _GROUP_LAYOUTS.values() for glob in layout.members]
_GROUP_MEMBER = re.compile("|".join(re.escape(g).replace(r"\*", ".*") for g in _MEMBER_GLOBS))
_CHECKPOINT_WORDS = ("checkpoint", "ckpt", "chkpt")  # epoch_3/ may hold only pictures

# DeepSpeed's ZeRO writes one file per rank, numbered by data-parallel and model-parallel rank.
_ZERO_RANKS = re.compile(r"zero_pp_rank_(\d+)_?mp_rank_(\d+)(?=_optim_states)")
# Not global ranks: mp_rank_00 and the like count along one axis or node; a LoRA's rank is a size.
_OTHER_RANK = re.compile(r"(?<![a-z])(?:\w?[cdemstp]p|expp|local|node|lora)[-_]?rank", re.I)
_RANK = re.compile(r"(?<![a-z])(?:rank|rng_state|random_states)[-_=]?(\d{1,6})(?!\d)", re.I)
_DISTCP_RANK = re.compile(r"__(\d{1,6})(?=\.metadata$)")
# As in shard_0.pt. The number counts as a rank only in a --group.
_BARE_NUMBER = re.compile(r"[A-Za-z]+[-_]?(\d{1,6})(?=\.\w+$)")

FilesByRank = dict[tuple[int, ...], list[str]]


class CheckpointKey(Struct, frozen=True, gc=False):
    """Where a checkpoint is: a file, a folder, or a group of sibling files.

    Successive versions that overwrite each other have the same key.
    """

    path: str  # of the file or folder; for a group, of the folder that holds its files
    group: str = ""  # what joins a group's files: a --group glob, or the name of a SaveLayout
    step: int | None = None  # tells one group from the next in the same folder

    @property
    def is_group(self) -> bool:
        return bool(self.group)

    @property
    def save_folder(self) -> str:
        """The folder in which the run's next checkpoints will appear."""
        return self.path if self.is_group else os.path.dirname(self.path)

    def file_path(self, name: str) -> str:
        """The path of one of the checkpoint's files, by its name in `DiskState.files`."""
        return f"{self.path}/{name}" if name else self.path


class FileStamp(NamedTuple):
    inode: int
    size_bytes: int
    modified_ns: int


class DiskState(NamedTuple):
    """A checkpoint's files at one moment, as `stat` shows them."""

    files: dict[str, FileStamp]  # by relative path; a single file's is ""
    saved_ns: int  # when its tensors were written; files added beside them later do not count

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


class Grouping:
    """Maps paths to checkpoints, by built-in rules and by --pattern, --group and --ignore."""

    def __init__(self, search: Search) -> None:
        self._patterns = search.globs
        self._groups = search.group
        self._ignore = search.ignore
        self.world_size: int | None = None  # as far as the tracker knows
        self.renamed_folders: set[str] = set()  # checkpoints renamed to a name of any kind

    def ignores(self, path: str) -> bool:
        return bool(self._ignore) and names.matches(path, self._ignore)

    def is_checkpoint_file(self, path: str) -> bool:
        return names.is_checkpoint_file(path, self._patterns) or bool(
            names.STATE_FILE.search(path) and self._is_one_ranks_save(os.path.dirname(path))
        )

    def is_file_or_draft(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return any(map(self.is_checkpoint_file, {path, f"{folder}/{names.final_name(name)}"}))

    def is_checkpoint_folder(self, path: str) -> bool:
        name = names.final_name(os.path.basename(path))
        return (
            (names.is_checkpoint_folder(name) and not self._is_one_ranks_save(path))
            or path in self.renamed_folders
            or ".orbax-checkpoint-tmp" in os.path.basename(path)
            or os.path.exists(f"{path}/{orbax.MARKER}")
        )

    def _is_one_ranks_save(self, folder: str) -> bool:
        """Whether a folder is like rank1/step_5/, whose files make one save with other ranks'.

        Hugging Face's Trainer resumes from its folder, so that stays a checkpoint by itself.
        """
        above, name = os.path.split(folder)
        is_plain = names.is_checkpoint_folder(name) and not fnmatchcase(name, HUGGING_FACE.folder)
        return is_plain and part_names.is_one_ranks(above, self.world_size)

    def is_draft(self, key: CheckpointKey, on_disk: DiskState) -> bool:
        """Whether the checkpoint has a temporary name, which it loses once it is complete."""
        name = os.path.basename(key.path)
        if on_disk.is_file:
            return name.startswith(".") or not self.is_checkpoint_file(key.path)
        return not key.is_group and names.final_name(name) != name

    def key_of_file(self, path: str) -> CheckpointKey | None:
        """The checkpoint that a file or its draft is, or is grouped into; None if it is neither.

        The file must not be inside a checkpoint folder.
        """
        folder, name = os.path.split(path)
        if self.ignores(path):
            return None
        if group := self._group(folder, name):
            return group
        final = f"{folder}/{names.final_name(name)}"
        # A zip that has just been emptied or deleted no longer shows what it was.
        wanted = self.is_file_or_draft(path) or name.endswith(".zip")
        return CheckpointKey(path) if wanted and not self.ignores(final) else None

    def group_of(self, folder: str, members: list[str]) -> CheckpointKey | None:
        """The group that these files of a folder would all belong to, if there is one."""
        groups = {self._group(folder, name, members) for name in members}
        return groups.pop() if len(groups) == 1 else None

    def stat(self, key: CheckpointKey) -> DiskState | None:
        """The checkpoint's files as they are now, or None if there is no such checkpoint."""
        try:
            found = os.lstat(key.path)
            if stat.S_ISREG(found.st_mode) and not key.is_group:
                is_checkpoint = self.key_of_file(key.path) == key and self.is_file_or_draft(
                    key.path
                )
                return _disk_state({"": found}, [found]) if is_checkpoint else None
            if not stat.S_ISDIR(found.st_mode) or self._is_taken_apart(key):
                return None
            files = dict(self._members(key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        tensors = [f for name, f in files.items() if self.is_checkpoint_file(f"/{name}")]
        if key.is_group:
            is_certain = bool(files) and key.group not in _GROUP_LAYOUTS
        else:
            name = os.path.basename(key.path).lower()
            is_certain = orbax.MARKER in files or any(word in name for word in _CHECKPOINT_WORDS)
        if not tensors and not is_certain:
            return None
        return _disk_state(files, tensors or list(files.values()) or [found])

    def _is_taken_apart(self, key: CheckpointKey) -> bool:
        """Whether a folder has turned out to be one rank's, since it was found."""
        return not (key.is_group or self.is_checkpoint_folder(key.path)) and (
            self._is_one_ranks_save(key.path)
        )

    def _group(
        self, folder: str, name: str, siblings: Collection[str] = ()
    ) -> CheckpointKey | None:
        for glob in self._groups:
            if names.matches(f"{folder}/{name}", [glob]) and not name.endswith(".tmp"):
                return CheckpointKey(folder, glob, shared_step(name))
        if _GROUP_MEMBER.fullmatch(name):
            for layout in _GROUP_LAYOUTS.values():
                if matching_names([name], layout.members) and any(
                    "*" in marker or marker in siblings or os.path.exists(f"{folder}/{marker}")
                    for marker in layout.markers
                ):
                    return CheckpointKey(folder, layout.name)
        return None

    def _members(self, key: CheckpointKey) -> Iterator[tuple[str, os.stat_result]]:
        top = key.path
        folders = [top]
        for folder in folders:
            with suppress(FileNotFoundError), os.scandir(folder) as entries:
                for entry in entries:
                    if self.ignores(entry.path):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        if not key.is_group:
                            folders.append(entry.path)
                    elif not key.is_group or self._group(top, entry.name) == key:
                        with suppress(FileNotFoundError):
                            if entry.is_file():
                                yield entry.path[len(top) + 1 :], entry.stat()


def _disk_state(files: dict[str, os.stat_result], dated: list[os.stat_result]) -> DiskState:
    """`dated` are the files whose times count as the time of the save."""
    stamps = {name: FileStamp(f.st_ino, f.st_size, f.st_mtime_ns) for name, f in files.items()}
    # A modification time can be set, even to the future; the time of the last change cannot.
    return DiskState(stamps, max(min(f.st_mtime_ns, f.st_ctime_ns) for f in dated))


def shared_step(name: str) -> int | None:
    """The step that tells one group from the next. In `ckpt_0.pt` the number may be a rank."""
    stem, suffix = os.path.splitext(name)
    if (step := steps.labelled(name).step) is not None:
        return step
    is_bare = suffix in names.SUFFIXES and re.fullmatch(r"[A-Za-z]+[-_]?\d+", stem)
    return None if is_bare else steps.bare_number(name)


class RankCount:
    """The run's world size: as its command states it, until a rank's environment gives it."""

    def __init__(self, manifest: Manifest) -> None:
        layout = node_layout(manifest.attempts[-1].command or [""], {})
        # Nodes that are not one run may each save to a disk of their own.
        self._sees_all_nodes = manifest.node is not None
        stated = layout.world_size if layout.nodes == 1 or self._sees_all_nodes else None
        self.size = manifest.world_size or stated

    def learn(self, pids: Iterable[int]) -> None:
        """Take the world size from the environment of any of these processes that is a rank."""
        for variables in map(procfs.environment, pids):
            size = variables.get("WORLD_SIZE", "")
            is_here = variables.get("LOCAL_WORLD_SIZE") == size
            if size.isdecimal() and "LOCAL_RANK" in variables and (is_here or self._sees_all_nodes):
                self.size = int(size)


def rank_files(
    key: CheckpointKey, on_disk: DiskState, world_size: int | None
) -> dict[str, FilesByRank]:
    """The sets of files that should have one member per rank, by a glob for their names."""
    if not world_size or world_size < 2:
        return {}
    found: dict[str, FilesByRank] = {}
    is_users_group = key.is_group and key.group not in _GROUP_LAYOUTS
    for name in on_disk.files:
        is_part = key.is_group or names.is_checkpoint_file(f"/{name}", ["*.pkl", "*.metadata"])
        if is_part and (match := match_rank(name, in_group=is_users_group)):
            glob = f"{name[: match.start(1)]}*{name[match.end(match.lastindex or 1) :]}"
            if "/" in name[match.end() :]:  # a folder for each rank, whatever is in it
                glob = glob[: glob.index("/", match.start(1)) + 1]
            rank = tuple(map(int, match.groups()))
            found.setdefault(glob, {}).setdefault(rank, []).append(name)
    return {glob: ranks for glob, ranks in found.items() if max(ranks)[0] < world_size}


def missing_ranks(
    key: CheckpointKey, on_disk: DiskState, began_ns: int, world_size: int | None
) -> str | None:
    """A message if some rank has yet to write its file. One older than `began_ns` is stale."""
    for glob, ranks in rank_files(key, on_disk, world_size).items():
        if len(ranks) < (world_size or 0):
            return f"it has {glob} from {len(ranks)} of the {world_size} ranks"
        times_ns = {
            max(on_disk.files[n].modified_ns for n in part): part for part in ranks.values()
        }
        if min(times_ns) < began_ns <= max(times_ns):
            return f"its {times_ns[min(times_ns)][0]} is left from an earlier save"
    return None


def mixed_steps(found: Mapping[str, FilesByRank], parts: Mapping[str, Inspection]) -> str | None:
    """A message if the ranks' files are of different steps.

    Files that are overwritten in place can each be intact, and yet come from different saves.
    """
    for glob, ranks in found.items():
        single = (files[0] for files in ranks.values() if len(files) == 1)
        stated = {parts[name].step for name in single if name in parts}
        if len(known := sorted(step for step in stated if step is not None)) > 1:
            return f"its {glob} are of different steps, {known[0]} and {known[-1]}"
    return None


def match_rank(name: str, *, in_group: bool = False) -> re.Match[str] | None:
    """Where a file's name gives the rank that wrote it. The match's groups are the rank."""
    if match := _ZERO_RANKS.search(name) or _DISTCP_RANK.search(name):
        return match
    if _OTHER_RANK.search(name):
        return None
    is_bare = in_group and steps.labelled(os.path.basename(name)) == steps.Position()
    return _RANK.search(name) or (_BARE_NUMBER.match(name) if is_bare else None)
