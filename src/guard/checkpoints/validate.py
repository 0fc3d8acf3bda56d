"""Checking and hashing one version of a checkpoint.

The thread that reads checkpoints, so that the tracker goes on looking meanwhile.
"""

import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import Literal

from msgspec import Struct

from guard.checkpoints import grouping, names
from guard.checkpoints.grouping import (
    DiskState,
    Grouping,
    is_group,
    location,
    member_path,
    shared_step,
)
from guard.command.frameworks import SAVE_LAYOUTS, SaveLayout, matching_names, save_layout_of
from guard.core.hashing import Changed, hash_files
from guard.core.units import MIB
from guard.formats.inspect import inspect_distcp, inspect_file
from guard.runs import checkpoints
from guard.runs.records import CheckpointFile, Role

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)")
_ALWAYS_WEIGHTS = (".safetensors", ".keras", ".h5", ".onnx", ".gguf")
_OPTIMIZER_FILES = ("optimizer*", "*/optimizer*", "*optim_states.pt")
_MAX_STATE_BYTES = 64 * MIB

_MAX_WAITING = 256


class Validation(Struct, kw_only=True):
    state: Literal["intact", "torn", "unchecked"]
    problem: str | None = None
    step: int | None = None
    role: Role = "artifact"


def trainer_for(unit: str, snapshot: DiskState) -> SaveLayout | None:
    if snapshot.is_file:
        return None
    return save_layout_of(os.path.basename(location(unit)), snapshot.files)


def unfinished(unit: str, snapshot: DiskState, began_ns: int, world_size: int | None) -> str | None:
    """What a save of several files still lacks. Files from before `began_ns` are not its own."""
    files = snapshot.files
    if not files:
        return "the folder is empty"
    if (trainer := trainer_for(unit, snapshot)) and trainer.last:
        if trainer.unfinished in files:
            return f"{trainer.unfinished} is still there"
        if not matching_names(files, [trainer.last]):
            return f"it has no {trainer.last}, which {trainer.name} writes last"
        new = [name for name, file in files.items() if file.modified_ns >= began_ns]
        if matching_names(new, trainer.first) and not matching_names(new, [trainer.last]):
            return f"its {trainer.last} is left from an earlier save"
    shards = [match.groups() for name in files if (match := _SHARD.fullmatch(name))]
    for shard in set(shards):
        if (count := shards.count(shard)) < int(shard[1]):
            return f"it has {count} of the {int(shard[1])} shards of {shard[0]}"
    return grouping.lacking(unit, snapshot, began_ns, world_size)


def check(
    unit: str, snapshot: DiskState, began_ns: int, world_size: int | None = None
) -> Validation:
    """Whether the unit is whole, and what it holds. Raises OSError."""
    paths = {name: member_path(unit, name) for name in sorted(snapshot.files)}
    shards = {os.path.dirname(name) for name in paths if name.endswith(".distcp")}
    found = {folder: inspect_distcp(Path(location(unit), folder)) for folder in shards}
    for name, path in paths.items():
        if not name.endswith(".distcp") and (not name or names.is_checkpoint_file(name, ["*.pkl"])):
            found[name] = inspect_file(Path(path))
    if not found:  # the user's own suffixes, which may still hold a format that guard knows
        others = ((name, inspect_file(Path(p))) for name, p in paths.items())
        found = {
            n: part for n, part in others if part.state != "unchecked" and snapshot.files[n][1]
        }

    stated_step, problem = _stated_step(unit, snapshot)
    torn = (
        f"{name}: " * bool(name) + str(p.problem) for name, p in found.items() if p.state == "torn"
    )
    problem = (
        unfinished(unit, snapshot, began_ns, world_size)
        or next(torn, problem)
        or grouping.mixed(grouping.families(unit, snapshot, world_size), found)
    )
    states = {part.state for part in found.values()}
    verdict = Validation(
        state="torn" if problem else "intact" if states == {"intact"} else "unchecked",
        problem=problem,
    )

    label = os.path.basename(min(paths.values()) if is_group(unit) else unit)
    inner_step = next((part.step for part in found.values() if part.step is not None), None)
    steps = [names.labelled_step(label), stated_step]
    if snapshot.is_file:
        steps += [inner_step, names.counted_step(label)]
    elif is_group(unit):
        steps += [inner_step, shared_step(label)]
    else:
        steps += [int(label) if label.isdecimal() else names.counted_step(label), inner_step]
    verdict.step = next((step for step in steps if step is not None), None)

    resume_points = [glob for trainer in SAVE_LAYOUTS for glob in trainer.resume_points]
    if (
        any(part.has_optimizer for part in found.values())
        or matching_names(paths, _OPTIMIZER_FILES)
        or names.matches(location(unit), resume_points)
    ):
        verdict.role = "resume"
    elif any(part.has_tensors for part in found.values()) or any(
        path.lower().endswith(_ALWAYS_WEIGHTS) for path in paths.values()
    ):
        verdict.role = "weights"
    return verdict


def digest(
    unit: str, snapshot: DiskState, on_bytes: Callable[[int], object]
) -> tuple[str, list[CheckpointFile] | None]:
    """The unit's SHA-256 and, if it has several files, theirs. Raises Changed or OSError."""
    paths = {member_path(unit, name): name for name in sorted(snapshot.files)}
    files = []
    for path, outcome in hash_files(paths, on_bytes).items():
        if isinstance(outcome, Changed | OSError):
            raise outcome
        size_bytes = snapshot.files[paths[path]].size_bytes
        files.append(CheckpointFile(path=paths[path], size_bytes=size_bytes, sha256=outcome))
    if snapshot.is_file:
        return files[0].sha256, None
    lines = sorted(checkpoints.sum_line(file.path, file.sha256) for file in files)
    return hashlib.sha256(b"".join(lines)).hexdigest(), files


def _stated_step(unit: str, snapshot: DiskState) -> tuple[int | None, str | None]:
    """The step in the trainer's own state file, or what is wrong with that file."""
    trainer = trainer_for(unit, snapshot)
    name = trainer.step_file if trainer else None
    if name not in snapshot.files or snapshot.files[name].size_bytes > _MAX_STATE_BYTES:
        return None, None
    try:
        with open(member_path(unit, name), "rb") as file:
            # Its log history can be long, and may hold NaN: drop each object as it is parsed.
            step = json.load(file, object_hook=lambda fields: fields.get("global_step"))
    except (ValueError, RecursionError):
        return None, f"{name} is not whole JSON"
    return step if isinstance(step, int) else None, None


class Reading(Struct, kw_only=True):
    """A request, and then its outcome."""

    unit: str
    snapshot: DiskState
    began_ns: int
    even_if_torn: bool  # otherwise a torn one is not hashed, since its writer may go on
    verdict: Validation | None = None
    sha256: str | None = None
    files: list[CheckpointFile] | None = None
    changed: bool = False
    failure: str | None = None


class Reader:
    def __init__(self, units: Grouping, on_done: Callable[[], None]) -> None:
        self._units = units
        self._on_done = on_done
        self._waiting: SimpleQueue[Reading | None] = SimpleQueue()
        self._done: SimpleQueue[Reading] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self.unfinished = 0
        self.total_bytes = self.done_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.unfinished >= _MAX_WAITING

    def submit(self, request: Reading) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="checkpoint reader", daemon=True)
            thread.start()
            self._thread = thread
        self.unfinished += 1
        self.total_bytes += request.snapshot.size_bytes
        self._waiting.put(request)

    def collect(self) -> Iterator[Reading]:
        while not self._done.empty():
            self.unfinished -= 1
            yield self._done.get()

    def close(self) -> None:
        self._waiting.put(None)

    def _work(self) -> None:
        while request := self._waiting.get():
            end_bytes = self.done_bytes + request.snapshot.size_bytes
            try:
                self._read(request)
            except Changed:
                request.changed = True
            except Exception as error:
                request.failure = getattr(error, "strerror", None) or repr(error)
            self.done_bytes = end_bytes
            self._done.put(request)
            self._on_done()

    def _read(self, request: Reading) -> None:
        unit, snapshot = request.unit, request.snapshot
        try:
            verdict = check(unit, snapshot, request.began_ns, self._units.world_size)
            self._insist_unchanged(request)
            request.verdict = verdict
            if verdict.state != "torn" or request.even_if_torn:
                request.sha256, request.files = digest(unit, snapshot, self._count)
        finally:
            self._insist_unchanged(request)

    def _insist_unchanged(self, request: Reading) -> None:
        now = self._units.snapshot(request.unit)
        if now is None or now.files != request.snapshot.files:
            raise Changed(request.unit)

    def _count(self, size_bytes: int) -> None:
        self.done_bytes += size_bytes
