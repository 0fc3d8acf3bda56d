"""Checking and hashing one version of a checkpoint, and the thread that does so for the tracker."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from pathlib import Path
from queue import SimpleQueue
from typing import Literal

from msgspec import Struct

from guard.checkpoints import names, steps
from guard.checkpoints.grouping import (
    CheckpointKey,
    DiskState,
    Grouping,
    missing_ranks,
    mixed_steps,
    rank_files,
    shared_step,
)
from guard.checkpoints.health import HealthCheck
from guard.checkpoints.steps import Position
from guard.command.frameworks import SAVE_LAYOUTS, SaveLayout, matching_names, save_layout_of
from guard.core.hashing import Changed, hash_file, hash_files
from guard.core.threads import lower_priority
from guard.core.units import MIB
from guard.formats import orbax
from guard.formats.base import find_epoch, find_step
from guard.formats.inspect import Inspection, inspect_distcp, inspect_file, inspect_orbax
from guard.runs import checkpoints
from guard.runs.drafts import Drafts
from guard.runs.records import CheckpointFile, Role

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)")
_ALWAYS_WEIGHTS = (".safetensors", ".keras", ".h5", ".onnx", ".gguf")
_OPTIMIZER_FILES = ("optimizer*", "*/optimizer*", "*optim_states.pt")
_ALSO_CHECKED = ("*.pkl", names.SETTINGS_FILE)  # inside a folder or group
_MAX_STATE_BYTES = 64 * MIB

_MAX_OUTSTANDING = 256
_MAX_WAITING_TO_COPY = 3


class Validation(Struct, kw_only=True):
    state: Literal["intact", "torn", "unchecked"]
    problem: str | None = None
    finite: bool | None = None
    step: int | None = None
    epoch: int | None = None
    role: Role = "artifact"
    stated: Position = Position()  # by its contents alone


def layout_of(key: CheckpointKey, on_disk: DiskState) -> SaveLayout | None:
    """The layout of the framework that saved this folder or group, if guard knows it."""
    if on_disk.is_file:
        return None
    return save_layout_of(os.path.basename(key.path), on_disk.files)


def why_unfinished(
    key: CheckpointKey, on_disk: DiskState, began_ns: int, world_size: int | None
) -> str | None:
    """What a save of several files still lacks, if anything. Files before `began_ns` are stale."""
    files = on_disk.files
    if not files:
        return "the folder is empty"
    if (layout := layout_of(key, on_disk)) and layout.last:
        if layout.unfinished in files:
            return f"{layout.unfinished} is still there"
        if not matching_names(files, [layout.last]):
            return f"it has no {layout.last.lstrip('*')}, which {layout.name} writes last"
        new = [name for name, file in files.items() if file.modified_ns >= began_ns]
        if matching_names(new, layout.first) and not matching_names(new, [layout.last]):
            return f"its {layout.last} is left from an earlier save"
    return missing_shards(files) or missing_ranks(key, on_disk, began_ns, world_size)


def missing_shards(files: Iterable[str]) -> str | None:
    """A message if names like model-00001-of-00003.safetensors show that some are missing."""
    shards = [match.groups() for name in files if (match := _SHARD.fullmatch(name))]
    for shard in set(shards):
        if (count := shards.count(shard)) < int(shard[1]):
            return f"it has {count} of the {int(shard[1])} shards of {shard[0]}"
    return None


def check(
    key: CheckpointKey,
    on_disk: DiskState,
    began_ns: int,
    health: HealthCheck,
    world_size: int | None = None,
) -> Validation:
    """Whether the checkpoint is intact and finite, and its step, epoch and role. Raises OSError."""
    paths = {name: key.file_path(name) for name in sorted(on_disk.files)}
    found = _inspect(key, on_disk)
    in_state_file, problem = _read_state_file(key, on_disk)
    torn = (
        f"{name}: {part.problem}" if name else str(part.problem)
        for name, part in found.items()
        if part.state == "torn"
    )
    problem = (
        why_unfinished(key, on_disk, began_ns, world_size)
        or next(torn, problem)
        or mixed_steps(rank_files(key, on_disk, world_size), found)
    )
    states = {part.state for part in found.values()}
    validation = Validation(
        state="torn" if problem else "intact" if states == {"intact"} else "unchecked",
        problem=problem,
    )

    validation.stated = in_state_file.completed_by(_stated_position(key, on_disk, found))
    validation.step, validation.epoch = _position(key, on_disk, validation.stated, in_state_file)

    resume_points = [glob for layout in SAVE_LAYOUTS for glob in layout.resume_points]
    if (
        any(part.has_optimizer for part in found.values())
        or matching_names(paths, _OPTIMIZER_FILES)
        or names.matches(key.path, resume_points)
    ):
        validation.role = "resume"
    elif any(part.has_tensors for part in found.values()) or any(
        path.lower().endswith(_ALWAYS_WEIGHTS) for path in paths.values()
    ):
        validation.role = "weights"
    if validation.state != "torn" and validation.role != "artifact":
        validation.finite, validation.problem = health.check(paths.values(), on_disk.saved_ns)
    return validation


def digest(
    key: CheckpointKey,
    on_disk: DiskState,
    on_bytes: Callable[[int], object],
    hash_one: Callable[[str, Callable[[int], object]], str] = hash_file,
) -> tuple[str, list[CheckpointFile] | None]:
    """The checkpoint's SHA-256 and, if it has several files, theirs. Raises Changed or OSError."""
    paths = {key.file_path(name): name for name in sorted(on_disk.files)}
    files = []
    for path, outcome in hash_files(paths, on_bytes, hash_one).items():
        if isinstance(outcome, Changed | OSError):
            raise outcome
        size_bytes = on_disk.files[paths[path]].size_bytes
        files.append(CheckpointFile(path=paths[path], size_bytes=size_bytes, sha256=outcome))
    if on_disk.is_file:
        return files[0].sha256, None
    return hash_of_files(files), files


def hash_of_files(files: Iterable[CheckpointFile]) -> str:
    """The SHA-256 of a checkpoint that has these files."""
    lines = sorted(checkpoints.sum_line(file.path, file.sha256) for file in files)
    return hashlib.sha256(b"".join(lines)).hexdigest()


def _inspect(key: CheckpointKey, on_disk: DiskState) -> dict[str, Inspection]:
    """The result of checking each file, or each folder in a format that spans files, by name."""
    paths = {name: key.file_path(name) for name in sorted(on_disk.files)}
    shards = {os.path.dirname(name) for name in paths if name.endswith(".distcp")}
    found = {folder: inspect_distcp(Path(key.path, folder)) for folder in shards}
    if orbax.MARKER in paths:
        found[""] = inspect_orbax(Path(key.path))
    for name, path in paths.items():
        is_checked = not name or names.is_checkpoint_file(path, _ALSO_CHECKED)
        if is_checked and not name.endswith(".distcp"):
            found[name] = inspect_file(path)
    if found:
        return found
    # The user's own suffixes, which may still hold a format that guard knows.
    others = ((name, inspect_file(path)) for name, path in paths.items())
    return {
        name: part
        for name, part in others
        if part.state != "unchecked" and on_disk.files[name].size_bytes
    }


def _read_state_file(key: CheckpointKey, on_disk: DiskState) -> tuple[Position, str | None]:
    """The position in the framework's own state file, and what is wrong with it, if anything."""
    layout = layout_of(key, on_disk)
    name = layout.step_file if layout else None
    if name not in on_disk.files or on_disk.files[name].size_bytes > _MAX_STATE_BYTES:
        return Position(), None
    try:
        with open(key.file_path(name), "rb") as file:
            # Its log history can be long, and may hold NaN: drop each object as it is parsed.
            found = json.load(
                file, object_hook=lambda top: Position(find_step(top), find_epoch(top))
            )
    except (ValueError, RecursionError):
        return Position(), f"{name} is not whole JSON"
    return found if isinstance(found, Position) else Position(), None


def _stated_position(
    key: CheckpointKey, on_disk: DiskState, found: dict[str, Inspection]
) -> Position:
    """The first step, and the first epoch, that the checkpoint's files state."""
    layout = layout_of(key, on_disk)
    others = matching_names(found, layout.other_counters) if layout else []
    stated = (Position(part.step, part.epoch) for name, part in found.items() if name not in others)
    return reduce(Position.completed_by, stated, Position())


def _position(
    key: CheckpointKey, on_disk: DiskState, stated: Position, in_state_file: Position
) -> Position:
    layout, name = layout_of(key, on_disk), os.path.basename(key.path)
    if on_disk.is_file:
        return steps.position_by_name(key.path, stated)
    if key.is_group and not (layout and layout.name == key.group):  # its files' names count
        first = min(on_disk.files)
        return steps.position_of(key.file_path(first), stated, shared_step(first))
    number = steps.bare_number(name)
    if orbax.MARKER in on_disk.files and (match := re.search(r"(?:^|_)(\d{1,18})$", name)):
        number = int(match[1])  # after a prefix of the user's
    if layout and names.matches(key.path, layout.counted_folders):
        number = None
    return steps.position_of(key.path, stated, number, number_first=in_state_file.step is None)


class ReadTask(Struct, kw_only=True):
    """A checkpoint for the reader to check and hash. The reader fills in the outcome."""

    key: CheckpointKey
    on_disk: DiskState
    began_ns: int  # files older than this are left from an earlier save
    even_if_torn: bool  # otherwise a torn one is not hashed, since its writer may go on
    is_foreign: bool = False
    # The outcome:
    validation: Validation | None = None
    sha256: str | None = None
    files: list[CheckpointFile] | None = None
    changed: bool = False  # the files changed while they were being read
    failure: str | None = None


class CheckpointReader:
    """Checks and hashes checkpoints on its own thread, so that the tracker keeps watching.

    Given a task that has been checked, `drafts_for` says where to copy it in the same pass, if at
    all. Copying slows the hashing, so it gives way when saves are waiting or being overwritten.
    """

    def __init__(
        self,
        grouping: Grouping,
        health: HealthCheck,
        on_done: Callable[[], None],
        drafts_for: Callable[[ReadTask], Drafts | None] = lambda _: None,
    ) -> None:
        self._drafts_for = drafts_for
        self._was_too_slow = False
        self._grouping = grouping
        self._health = health
        self._on_done = on_done
        self._waiting: SimpleQueue[ReadTask | None] = SimpleQueue()
        self._done: SimpleQueue[ReadTask] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self.outstanding = 0
        self.total_bytes = self.done_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.outstanding >= _MAX_OUTSTANDING

    def submit(self, task: ReadTask) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="checkpoint reader", daemon=True)
            thread.start()
            self._thread = thread
        self.outstanding += 1
        self.total_bytes += task.on_disk.size_bytes
        self._waiting.put(task)

    def collect(self) -> Iterator[ReadTask]:
        """The tasks that have finished since the last call."""
        while not self._done.empty():
            self.outstanding -= 1
            yield self._done.get()

    def close(self) -> None:
        self._waiting.put(None)

    def _work(self) -> None:
        lower_priority()
        while task := self._waiting.get():
            end_bytes = self.done_bytes + task.on_disk.size_bytes
            try:
                self._read(task)
            except Changed:
                task.changed = True
            except Exception as error:
                task.failure = getattr(error, "strerror", None) or repr(error)
            self._was_too_slow = task.changed and task.validation is not None
            self.done_bytes = end_bytes
            self._done.put(task)
            self._on_done()

    def _read(self, task: ReadTask) -> None:
        key, on_disk = task.key, task.on_disk
        try:
            validation = check(key, on_disk, task.began_ns, self._health, self._grouping.world_size)
            self._raise_if_changed(task)
            task.validation = validation
            if validation.state != "torn" or task.even_if_torn:
                is_behind = self._was_too_slow or self._waiting.qsize() > _MAX_WAITING_TO_COPY
                drafts = None if is_behind else self._drafts_for(task)
                hash_one = drafts.hash_and_copy if drafts else hash_file
                task.sha256, task.files = digest(key, on_disk, self._count, hash_one)
        finally:
            self._raise_if_changed(task)

    def _raise_if_changed(self, task: ReadTask) -> None:
        now = self._grouping.stat(task.key)
        if now is None or now.files != task.on_disk.files:
            raise Changed(task.key.path)

    def _count(self, size_bytes: int) -> None:
        self.done_bytes += size_bytes
