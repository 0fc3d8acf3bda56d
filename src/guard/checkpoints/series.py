"""Recording each save after comparing its parts with those of the save before it.

A save that lacks a part which its predecessor had is *suspect*. It is recorded as torn, and again
under the same number when the part comes. If the trainer begins its next save instead, it was not
cut off: the suspect becomes unchecked, and its parts are what later saves must have.

A part that an earlier intact save did without is not required, unless it is a rank's.
"""

import os
from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from guard.checkpoints import names, part_names, steps
from guard.checkpoints.grouping import CheckpointKey, Grouping, match_rank
from guard.checkpoints.ledger import LedgerWriter
from guard.runs.checkpoints import loose_paths
from guard.runs.good import is_own
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder

_MAX_LONE = 64

Parts = dict[str, set[str]]  # file names, by the shape of their paths


class _Save(Struct):
    line: Checkpoint
    parts: Parts
    signatures: dict[CheckpointKey, int] = {}
    lacks_a_rank: bool = False
    is_mixed: bool = False  # some of its files are left from an earlier save


class Series:
    """A run's latest saves, by the shape of each part's path, such as `out/step_#/model.pt`."""

    def __init__(self, run: RunFolder, grouping: Grouping, ledger: LedgerWriter) -> None:
        self._run = run
        self._grouping = grouping
        self._ledger = ledger
        self._whole: dict[str, _Save] = {}
        self._suspects: dict[str, _Save] = {}
        self._lone: dict[str, _Save] = {}  # the latest single files that are in no other series
        self._always_with: dict[str, set[str]] = {}  # the shapes that each one never went without

    def learn(self, line: Checkpoint) -> None:
        """Take note of a line that an earlier tracker of the run recorded."""
        if line.state == "intact" and is_own(line):
            self._note_whole(_Save(line, self._parts(line)))

    def record(
        self,
        line: Checkpoint,
        signatures: dict[CheckpointKey, int],
        *,
        stale: Collection[str] = (),
        was_whole: bool = False,
    ) -> Checkpoint:
        """Record a save, as torn if it is suspect. Its `stale` files are from an earlier save.

        A version that `was_whole`, and has only gained or lost files since, is not suspect.
        """
        save = _Save(line, self._parts(line, stale), signatures, is_mixed=bool(stale))
        passed_over = self._take_suspect(save)
        if line.state != "torn" and is_own(line):
            if not (lacking := _lacking(save.parts, self._expected(save))):
                self._note_whole(save)
            elif not was_whole:
                save.lacks_a_rank = any(map(match_rank, lacking))
                self._suspects |= dict.fromkeys(save.parts, save)
                problem = self._problem(save, lacking[0])
                line = replace(line, state="torn", suspect=True, problem=problem)
        self._ledger.record_at(signatures, line)
        if passed_over:
            self._record_unchecked(passed_over)
        return line

    def written_so_far(self, line: Checkpoint) -> set[str]:
        """The parts that this checkpoint's own save wrote, if it is suspect."""
        saves = (save for save in self._suspects.values() if save.line.number == line.number)
        return {name for save in saves for files in save.parts.values() for name in files}

    def is_superseded(self, line: Checkpoint) -> bool:
        """Whether a whole save with any of the same parts was written after this one."""
        latest = _latest(self._whole, self._parts(line))
        return latest is not None and latest.line.written_at > line.written_at

    def accept_suspects(self) -> None:
        """Record as unchecked the suspects that lack no rank's part."""
        for save in {save.line.number: save for save in self._suspects.values()}.values():
            if not save.lacks_a_rank:
                self._record_unchecked(save)
        self._suspects.clear()

    def _parts(self, line: Checkpoint, stale: Collection[str] = ()) -> Parts:
        path = self._run.absolute(line.path)
        folder, files = path, [file.path for file in line.files or ()]
        if line.entry or not files:
            places = [part_names.split(self._run.absolute(p)) for p in loose_paths(line)]
            folder, files = places[0][0], [name for _, name in places]
        above, name = os.path.split(folder)
        if names.is_checkpoint_folder(name) or steps.position_by_name(name) != steps.Position():
            folder = f"{above}/{part_names.shape(name)}"
        parts: Parts = {}
        for file in files:
            is_part = self._grouping.is_checkpoint_file(f"/{file}") or names.STATE_FILE.search(file)
            if is_part and file not in stale:
                parts.setdefault(f"{folder}/{part_names.shape(file)}", set()).add(file)
        return parts

    def _take_suspect(self, save: _Save) -> _Save | None:
        """Forget the suspect that `save` completes or follows. Returns one that it follows."""
        suspect = _latest(self._suspects, save.parts)
        if suspect is None or suspect.line.number > save.line.number:
            return None
        self._suspects = {s: other for s, other in self._suspects.items() if other is not suspect}
        if suspect.line.number == save.line.number:
            return None
        before = _latest(self._whole, suspect.parts)
        if before and before.line.attempt == save.line.attempt and suspect.lacks_a_rank:
            return None  # a rank has failed, or is behind; ranks change only between attempts
        suspect.line = replace(suspect.line, state="unchecked")
        self._whole |= dict.fromkeys(suspect.parts, suspect)
        return suspect

    def _expected(self, save: _Save) -> Parts:
        """The predecessor's parts, less occasional ones and those of ranks that are no more."""
        world_size = self._grouping.world_size
        # A save may have seemed whole before an occasional part came, which needs others with it.
        earlier = (s for s in save.parts if _number_in(self._whole, s) != save.line.number)
        if (before := _latest(self._whole, earlier) or _latest(self._whole, save.parts)) is None:
            return _other_ranks(save, world_size)
        shared = (before if save.is_mixed else save).parts.keys() & before.parts.keys()
        required = shared.union(*(self._always_with.get(s, before.parts) for s in shared))
        return {
            shape: kept
            for shape, files in before.parts.items()
            if shape in required or any(part_names.parse(name).is_piece for name in files)
            if (kept := {name for name in files if not _is_beyond(name, world_size)})
        }

    def _note_whole(self, save: _Save) -> None:
        for shape in save.parts:
            if earlier := self._whole.get(shape) or self._lone.get(shape):
                self._learn_from(earlier, save)
        before = _latest(self._whole, save.parts)
        if before is None and not save.line.files:
            # A lone file, as most are, has no part that its successor could lack.
            self._lone |= dict.fromkeys(save.parts, save)
            if len(self._lone) > _MAX_LONE:
                del self._lone[next(iter(self._lone))]
        elif before is None or before.line.written_at <= save.line.written_at:
            self._whole |= dict.fromkeys(save.parts, save)

    def _learn_from(self, earlier: _Save, later: _Save) -> None:
        """Note what `earlier` went without, if `later` shows that it was not cut off."""
        first, second = earlier.line, later.line
        is_followed = first.number < second.number and first.written_at <= second.written_at
        if is_followed and first.attempt == second.attempt and first.state == "intact":
            for shape in earlier.parts:
                known = self._always_with.setdefault(shape, set(earlier.parts))
                known.intersection_update(earlier.parts)

    def _problem(self, save: _Save, lacking: str) -> str:
        if any(file.path == lacking for file in save.line.files or ()):
            return f"its {lacking} is left from an earlier save"
        if _latest(self._whole, save.parts) is None:
            return f"it is the file of 1 of the {self._grouping.world_size} ranks"
        return f"it has no part like {lacking}, which an earlier save had"

    def _record_unchecked(self, suspect: _Save) -> None:
        if all(self._ledger.signature(key) == known for key, known in suspect.signatures.items()):
            recorded = self._ledger.get(next(iter(suspect.signatures)))
            self._ledger.record_at(suspect.signatures, replace(recorded, state="unchecked"))


def _latest(saves: dict[str, _Save], shapes: Iterable[str]) -> _Save | None:
    found = (saves[shape] for shape in shapes if shape in saves)
    return max(found, key=lambda save: save.line.number, default=None)


def _number_in(saves: dict[str, _Save], shape: str) -> int | None:
    return saves[shape].line.number if shape in saves else None


def _lacking(parts: Parts, expected: Parts) -> list[str]:
    """For each shape that `parts` has too few files of, the name that one of them had."""
    return [
        max(files - found)
        for shape, files in sorted(expected.items())
        if len(found := parts.get(shape, set())) < len(files)
    ]


def _is_beyond(name: str, world_size: int | None) -> bool:
    match = match_rank(name)
    return bool(match and world_size and int(match[1]) >= world_size)


def _other_ranks(save: _Save, world_size: int | None) -> Parts:
    """What a first save should have besides, if it is a single rank's file."""
    name = part_names.split(save.line.path)[1]
    is_ranks = not save.line.files and match_rank(name) and not _is_beyond(name, world_size)
    return {"": {name}} if is_ranks and (world_size or 1) > 1 else {}
