"""Making one checkpoint of the files that are saved side by side, such as one for each rank.

Each file is followed, checked and hashed by itself. Once read, it joins the recent save that it
belongs to, whose ledger line is then replaced. A file that is written again starts another save.
"""

import os
from collections import deque
from collections.abc import Iterable
from functools import cached_property, reduce
from itertools import combinations, pairwise
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from guard.checkpoints import part_names, steps, validate
from guard.checkpoints.grouping import CheckpointKey, DiskState, Grouping, match_rank, missing_ranks
from guard.checkpoints.ledger import LedgerWriter
from guard.checkpoints.part_names import PartName
from guard.checkpoints.series import Series
from guard.checkpoints.steps import Position
from guard.core.units import MIB
from guard.runs.records import ROLES, Checkpoint, CheckpointFile, Evidence
from guard.runs.run import RunFolder

_MAX_RECENT = 64
# A file joins a save that seems complete only this soon after it, plus the time to write the file.
_MAX_GAP_S = 60.0
_SLOWEST_BYTES_S = 10 * MIB
# A file leaves one save for the next only if it was written this much nearer to the next.
_NEARER_FACTOR = 4
_SAME_MOMENT_S = 0.1
_RANKS_APART_S = 2.0  # at most, where nothing else shows that folders are ranks'
_USUAL_MAX_RANKS = 8  # where their number is not known


class Part(Struct, frozen=True, dict=True):
    """One file that has been read. It is compared with every recent one, hence the caching."""

    key: CheckpointKey
    on_disk: DiskState
    line: Checkpoint  # as it would be recorded alone, but for its number
    stated: Position  # by its contents

    @cached_property
    def folder(self) -> str:
        return part_names.split(self.key.path)[0]

    @cached_property
    def name(self) -> str:
        return part_names.split(self.key.path)[1]

    @cached_property
    def parsed(self) -> PartName:
        return part_names.parse(self.name)

    def seconds_from(self, other: "Part") -> float:
        return abs(self.on_disk.saved_ns - other.on_disk.saved_ns) / 1e9


class _Save(Struct):
    parts: list[Part]
    line: Checkpoint  # as it was last recorded


class Siblings:
    def __init__(
        self, run: RunFolder, grouping: Grouping, ledger: LedgerWriter, series: Series
    ) -> None:
        self._run = run
        self._grouping = grouping
        self._ledger = ledger
        self._series = series
        self._recent: deque[_Save] = deque(maxlen=_MAX_RECENT)
        self._found_again: dict[int, dict[str, CheckpointKey]] = {}  # by number and recorded name

    def add(self, part: Part, number: int) -> Checkpoint:
        """Record a new file. If it joins no save, it has `number`, or for 0 the next."""
        mates: list[Part] = []
        if found := self._save_for(part):
            save, mates = found
            self._recent.remove(save)
            number = save.line.number if mates == save.parts else 0
            if not number:
                for mate in mates:
                    self._ledger.mark_missing(mate.key)
        parts = [*mates, part]
        line = self._line_of(parts, number or self._ledger.next_number())
        line = self._series.record(line, {p.key: p.on_disk.signature for p in parts})
        self._recent.append(_Save(parts, line))
        if line.state == "intact" and line.role == "resume":
            self.record_leftovers()
        return line

    def remember(self, key: CheckpointKey, on_disk: DiskState, line: Checkpoint) -> None:
        """Let later files join one that an earlier tracker of this attempt recorded."""
        if not self._series.is_superseded(line):
            self._recent.append(_Save([Part(key, on_disk, line, Position())], line))

    def find_again(self, line: Checkpoint, name: str, key: CheckpointKey, signature: int) -> None:
        """Note that the file which `line` calls `name` is at `key`, renamed or only redated.

        The checkpoint is back once all its files are where they were, or all have been renamed.
        """
        self._ledger.record_at({key: signature}, replace(line, present=False))
        renamed = self._found_again.pop(line.number, {}) | {name: key}
        before = self._ledger.sibling_keys(line)
        now = before | renamed
        is_all_here = all(self._ledger.number_at(key) == line.number for key in now.values())
        is_moved = {now[name] != before[name] for name in now}
        folders = {part_names.split(key.path)[0] for key in now.values()}
        if not is_all_here or len(is_moved) > 1 or len(folders) > 1:
            self._found_again[line.number] = renamed
            return
        folder = _common_folder(now.values())
        new_names = {name: os.path.relpath(key.path, folder) for name, key in now.items()}
        files = [replace(file, path=new_names[file.path]) for file in line.files or ()]
        line = replace(line, path=self._run.recorded(folder), files=files, present=True)
        line.entry, line.sha256 = new_names[line.entry or ""], validate.hash_of_files(files)
        self._ledger.record_at({k: self._ledger.signature(k) or 0 for k in now.values()}, line)

    def _save_for(self, part: Part) -> tuple[_Save, list[Part]] | None:
        """The save that `part` belongs with, and which of that save's files it joins."""
        nearby = (s for s in self._recent if s.parts[0].folder == part.folder)
        found = [(save, mates) for save in nearby if (mates := self._mates(part, save))]

        def distance(option: tuple[_Save, list[Part]]) -> tuple[bool, float]:
            mates = option[1]
            is_other_label = all(mate.parsed.label != part.parsed.label for mate in mates)
            return is_other_label, min(map(part.seconds_from, mates))

        return min(found, key=distance, default=None)

    def _mates(self, part: Part, save: _Save) -> list[Part]:
        """The files of `save` that `part` would make one checkpoint with, if any."""
        first = save.parts[0]
        is_same_part = len(save.parts) == 1 and first.parsed.part == part.parsed.part
        if is_same_part and not self._are_numbered_ranks(part, first):
            return []  # the usual case, so it is settled cheaply
        if not self._may_share_folders(part, first):
            return []
        is_of_ranks = self._fits_numbered_ranks(part, save.parts)
        alike = (old for old in save.parts if old.parsed.part == part.parsed.part)
        same = None if is_of_ranks else next(alike, None)
        others = [other for other in save.parts if other is not same]
        if not (is_of_ranks or _fits(part, others)) or not all(map(self._is_unchanged, others)):
            return []
        if same is None:
            longest_s = _MAX_GAP_S + part.on_disk.size_bytes / _SLOWEST_BYTES_S
            is_soon = min(map(part.seconds_from, others)) < longest_s
            return others if is_soon or save.line.state == "torn" else []
        if part_names.shape(same.name) != part_names.shape(part.name):
            return []
        newest = max(others, key=lambda other: other.on_disk.saved_ns)
        catches_up = _mixed(save.parts) and not _difference(part, newest)
        if same.key == part.key and (same.line.state == "torn" or catches_up):
            return others  # it was read too soon
        if any(other is not save for other in self._saves_like(save.parts)):
            return []
        # A tracker that starts in the middle of a save pairs its first file with the save before.
        return [
            other
            for other in others
            if _NEARER_FACTOR * part.seconds_from(other) + _SAME_MOMENT_S < same.seconds_from(other)
            and not _difference(part, other)
        ]

    def _may_share_folders(self, one: Part, other: Part) -> bool:
        """False for folders like rank4/ and rank8/ that seem to be the trials of a sweep."""
        if one.key.save_folder == other.key.save_folder:
            return True
        top = max(one.name, other.name, key=lambda name: "/" in name).partition("/")[0]
        if part_names.is_one_ranks(f"{one.folder}/{top}", self._grouping.world_size):
            return True
        return bool(match_rank(top)) and one.seconds_from(other) < _RANKS_APART_S

    def _fits_numbered_ranks(self, part: Part, parts: list[Part]) -> bool:
        """Whether a new file belongs with those of ranks that a bare number tells apart."""
        if any(other.name == part.name for other in parts):
            return False
        if any(self._are_numbered_ranks(part, other) for other in parts):
            return True
        has_ranks = any(self._are_numbered_ranks(*pair) for pair in combinations(parts, 2))
        return has_ranks and any(_are_together(part, other) for other in parts)

    def _are_numbered_ranks(self, one: Part, other: Part) -> bool:
        """Whether files like ckpt_0.pt and ckpt_1.pt are training states of the same moment."""
        if one.stated != other.stated or one.stated == Position():
            return False
        if one.line.owner != other.line.owner or {one.line.role, other.line.role} != {"resume"}:
            return False
        first, second = part_names.possible_rank(one.name), part_names.possible_rank(other.name)
        # One epoch may have several saves, so that alone is no sign of ranks.
        ranks = self._grouping.world_size or (0 if one.stated.step is None else _USUAL_MAX_RANKS)
        return bool(first and second and first[0] == second[0] and max(first, second)[1] < ranks)

    def _saves_like(self, parts: list[Part]) -> list[_Save]:
        """The recent saves that had just these parts, oldest first."""
        wanted = {part.parsed.part for part in parts}
        return [save for save in self._recent if {p.parsed.part for p in save.parts} == wanted]

    def _is_unchanged(self, part: Part) -> bool:
        is_recorded = self._ledger.signature(part.key) == part.on_disk.signature
        return is_recorded and self._grouping.stat(part.key) == part.on_disk

    def record_leftovers(self) -> None:
        """Record anew the weights that remain of an earlier resume point, once it is pruned.

        They get a new number, so that a stored copy of the whole stays a resume point.
        """
        for save in [s for s in self._recent if s.line.entry and s.line.role == "resume"]:
            left = [p for p in save.parts if self._ledger.number_at(p.key) == save.line.number]
            if len(left) == len(save.parts) or not self._series.is_superseded(save.line):
                continue
            self._recent.remove(save)
            weights = [p for p in left if not p.parsed.is_state and self._is_unchanged(p)]
            pieces = (p for p in save.parts if p.parsed.is_piece and not p.parsed.is_state)
            is_whole = save.line.state == "intact" and all(piece in weights for piece in pieces)
            if is_whole and {part.line.role for part in weights} == {"weights"}:
                line = self._line_of(weights, self._ledger.next_number())
                self._ledger.record_at({p.key: p.on_disk.signature for p in weights}, line)

    def _line_of(self, parts: list[Part], number: int) -> Checkpoint:
        if len(parts) == 1:
            line = replace(parts[0].line, number=number)
            problem = line.state == "intact" and validate.missing_shards([parts[0].name])
            return replace(line, state="torn", problem=problem) if problem else line
        lines = [part.line for part in parts]
        entry = max(parts, key=_usefulness)
        folder = _common_folder(part.key for part in parts)
        by_name = {os.path.relpath(part.key.path, folder): part for part in parts}
        files = [
            CheckpointFile(path=name, size_bytes=p.on_disk.size_bytes, sha256=p.line.sha256 or "")
            for name, p in sorted(by_name.items())
        ]
        line = replace(entry.line, number=number, files=files)
        line.entry = os.path.relpath(entry.key.path, folder)
        line.stored = line.suspect = False
        line.path = self._run.recorded(folder)
        line.sha256 = validate.hash_of_files(files)
        line.size_bytes = sum(file.size_bytes for file in files)
        line.written_at = max(parts, key=lambda part: part.on_disk.modified_ns).line.written_at
        line.step, line.epoch = _position(parts)
        if line.step is None and entry.line.evidence == "agent":
            line.step = entry.line.step
        roles = ("resume" if part.parsed.is_optimizer else part.line.role for part in parts)
        line.role = max(roles, key=ROLES.index)
        evidence = {one.evidence for one in lines}
        line.evidence = next((best for best in get_args(Evidence) if best in evidence), None)
        line.finite = min((one.finite for one in lines if one.finite is not None), default=None)
        worst = max(parts, key=_badness)
        if worst.line.problem and worst is not entry:
            line.problem = f"{worst.name}: {worst.line.problem}"
        if worst.line.state == "torn":
            line.state = "torn"
        elif problem := self._mixture(parts) or self._missing_pieces(parts):
            line.state, line.problem = "torn", problem
        return line

    def _mixture(self, parts: list[Part]) -> str | None:
        """As `_mixed`, unless the save before was too: an optimizer may count its own steps."""
        is_usual = any(_mixed(save.parts) for save in self._saves_like(parts)[-1:])
        is_usual &= not any(part.parsed.is_piece for part in parts)
        return None if is_usual else _mixed(parts)

    def _missing_pieces(self, parts: list[Part]) -> str | None:
        """A message if a rank's file or a numbered shard is yet to come."""
        ranks = {int(match[1]) for part in parts if (match := match_rank(part.name))}
        counted = max(ranks) + 1 if 0 in ranks else None
        world_size = (self._grouping.world_size or counted) if len(ranks) > 1 else None
        on_disk = DiskState({part.name: part.on_disk.files[""] for part in parts}, 0)
        folder = CheckpointKey(parts[0].folder)
        no_rank = missing_ranks(folder, on_disk, 0, world_size)
        return no_rank or validate.missing_shards(on_disk.files)


def _common_folder(keys: Iterable[CheckpointKey]) -> str:
    return os.path.commonpath([key.save_folder for key in keys])


def _fits(part: Part, others: list[Part]) -> bool:
    """Whether a file can be of the same save as these."""
    models = [other for other in others if not (other.parsed.is_state and part.parsed.is_state)]
    return bool(others) and all(_are_together(part, other) for other in models or others[:1])


def _are_together(one: Part, other: Part) -> bool:
    if one.line.owner != other.line.owner or _stands_alone(one) or _stands_alone(other):
        return False
    if {one.line.state, other.line.state} == {"intact", "unchecked"}:
        return False  # or a stray file would make a good checkpoint unchecked
    are_networks = not any(p.parsed.is_state or p.parsed.is_piece for p in (one, other))
    if are_networks and _difference(one, other):
        return False  # they were trained apart, as an encoder and then its classifier are
    return part_names.are_siblings(one.parsed, other.parsed)


def _stands_alone(part: Part) -> bool:
    """Whether a file named like train_state.pt holds the weights as well as the optimizer."""
    name, line = part.parsed, part.line
    is_vague = name.is_state and not (name.is_optimizer or name.is_piece)
    return is_vague and line.role == "resume" and line.finite is not None


def _difference(one: Part, other: Part) -> str | None:
    """Such as `steps, 100 and 200`, if their contents disagree."""
    for unit, first, second in zip(("steps", "epochs"), one.stated, other.stated, strict=True):
        if first is not None and second is not None:
            return None if first == second else f"{unit}, {first} and {second}"
    return None


def _mixed(parts: list[Part]) -> str | None:
    """A message if files that were overwritten in place come from different saves."""
    # A scheduler, or the like, may count something else.
    counting = (part for part in parts if part.parsed.is_optimizer or not part.parsed.is_state)
    stating = sorted((part for part in counting if part.stated != Position()), key=lambda p: p.name)
    for one, other in pairwise(stating):
        if difference := _difference(one, other):
            return f"its {one.name} and {other.name} are of different {difference}"
    return None


def _position(parts: list[Part]) -> Position:
    """The step and epoch, by the name and contents of the model before those of other files."""
    ordered = sorted(parts, key=lambda part: part.parsed.is_state)
    stated = reduce(Position.completed_by, (part.stated for part in ordered))
    by_name = [steps.position_by_name(part.key.path, stated) for part in ordered]
    if len({found.step for found in by_name} - {None, stated.step}) > 1:
        return stated  # the numbers in their names are ranks
    by_folder = steps.position_by_name(part_names.save_folder(ordered[0].name) or "")
    return reduce(Position.completed_by, [*by_name, by_folder])


def _badness(part: Part) -> tuple[bool, ...]:
    return part.line.state == "torn", part.line.finite is False, part.line.problem is not None


def _usefulness(part: Part) -> tuple[int, ...]:
    """A sort key whose maximum is the file that names a save, and that a script is given.

    That is the fullest one that is not named as the optimizer's: model.pt before optimizer.pt and
    ema.pt, rank 0's before the others', and otherwise the last written.
    """
    name, role = part.parsed, ROLES.index(part.line.role)
    _, rank = part_names.possible_rank(part.name) or ("", 0)
    if match := match_rank(part.name):
        rank = int(match[1])
    rank = part_names.folder_number(part.name) or rank
    plainness = not name.is_state, -len(name.part), -rank
    return not name.is_optimizer, role, *plainness, part.on_disk.saved_ns
