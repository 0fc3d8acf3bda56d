"""Checkpoints that have a part for each rank, and how many ranks a run has."""

import os
import re
from collections.abc import Iterable, Mapping

from guard.checkpoints import names
from guard.checkpoints.units import Snapshot, is_group
from guard.core import procfs
from guard.formats.inspection import Inspection
from guard.runs.layout import layout_of
from guard.runs.records import Manifest

# One for each rank, though the numbers are of two axes: DeepSpeed's ZeRO.
_TWO_AXES = re.compile(r"zero_pp_rank_(\d+)_?mp_rank_(\d+)(?=_optim_states)")
# mp_rank_00 and its like count along one axis, or one machine; a LoRA's rank is a size.
_OTHER_RANK = re.compile(r"(?<![a-z])(?:\w?[cdemstp]p|expp|local|node|lora)[-_]?rank", re.I)
_RANK = re.compile(r"(?<![a-z])(?:rank|rng_state|random_states)[-_=]?(\d{1,6})(?!\d)", re.I)
_BARE = re.compile(
    r"[A-Za-z]+[-_]?(\d{1,6})(?=\.\w+$)"
)  # shard_0.pt, where --group has joined them

Family = dict[tuple[int, ...], list[str]]  # each rank's files


class World:
    """The number of ranks: the command's word for it, until the ranks' environment has one."""

    def __init__(self, manifest: Manifest) -> None:
        layout = layout_of(manifest.attempts[-1].command or [""], {})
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


def families(unit: str, snapshot: Snapshot, world_size: int | None) -> dict[str, Family]:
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


def lacking(unit: str, snapshot: Snapshot, began_ns: int, world_size: int | None) -> str | None:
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
