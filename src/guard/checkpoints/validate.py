"""Checking and hashing one version of a checkpoint, and the thread that does so for the tracker."""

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

from guard.checkpoints import names
from guard.checkpoints.grouping import (
    CheckpointKey,
    DiskState,
    Grouping,
    missing_ranks,
    mixed_steps,
    rank_files,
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

_MAX_OUTSTANDING = 256


class Validation(Struct, kw_only=True):
    state: Literal["intact", "torn", "unchecked"]
    problem: str | None = None
    finite: bool | None = None
    step: int | None = None
    epoch: int | None = None
    role: Role = "artifact"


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
            return f"it has no {layout.last}, which {layout.name} writes last"
        new = [name for name, file in files.items() if file.modified_ns >= began_ns]
        if matching_names(new, layout.first) and not matching_names(new, [layout.last]):
            return f"its {layout.last} is left from an earlier save"
    shards = [match.groups() for name in files if (match := _SHARD.fullmatch(name))]
    for shard in set(shards):
        if (count := shards.count(shard)) < int(shard[1]):
            return f"it has {count} of the {int(shard[1])} shards of {shard[0]}"
    return missing_ranks(key, on_disk, began_ns, world_size)


def check(
    key: CheckpointKey, on_disk: DiskState, began_ns: int, world_size: int | None = None
) -> Validation:
    """Whether the checkpoint is intact, and its step and role. Raises OSError."""
    paths = {name: key.file_path(name) for name in sorted(on_disk.files)}
    shards = {os.path.dirname(name) for name in paths if name.endswith(".distcp")}
    found = {folder: inspect_distcp(Path(key.path, folder)) for folder in shards}
    for name, path in paths.items():
        if not name.endswith(".distcp") and (not name or names.is_checkpoint_file(name, ["*.pkl"])):
            found[name] = inspect_file(Path(path))
    if not found:  # the user's own suffixes, which may still hold a format that guard knows
        others = ((name, inspect_file(Path(p))) for name, p in paths.items())
        found = {
            n: part
            for n, part in others
            if part.state != "unchecked" and on_disk.files[n].size_bytes
        }

    stated_step, problem = _stated_step(key, on_disk)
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

    label = os.path.basename(min(paths.values()) if key.is_group else key.path)
    inner_step = next((part.step for part in found.values() if part.step is not None), None)
    steps = [names.labelled_step(label), stated_step]
    if on_disk.is_file:
        steps += [inner_step, names.counted_step(label)]
    elif key.is_group:
        steps += [inner_step, shared_step(label)]
    else:
        steps += [int(label) if label.isdecimal() else names.counted_step(label), inner_step]
    validation.step = next((step for step in steps if step is not None), None)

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
    return validation


def digest(
    key: CheckpointKey, on_disk: DiskState, on_bytes: Callable[[int], object]
) -> tuple[str, list[CheckpointFile] | None]:
    """The checkpoint's SHA-256 and, if it has several files, theirs. Raises Changed or OSError."""
    paths = {key.file_path(name): name for name in sorted(on_disk.files)}
    files = []
    for path, outcome in hash_files(paths, on_bytes).items():
        if isinstance(outcome, Changed | OSError):
            raise outcome
        size_bytes = on_disk.files[paths[path]].size_bytes
        files.append(CheckpointFile(path=paths[path], size_bytes=size_bytes, sha256=outcome))
    if on_disk.is_file:
        return files[0].sha256, None
    lines = sorted(checkpoints.sum_line(file.path, file.sha256) for file in files)
    return hashlib.sha256(b"".join(lines)).hexdigest(), files


def _stated_step(key: CheckpointKey, on_disk: DiskState) -> tuple[int | None, str | None]:
    """The step in the framework's own state file, and what is wrong with that file, if anything."""
    layout = layout_of(key, on_disk)
    name = layout.step_file if layout else None
    if name not in on_disk.files or on_disk.files[name].size_bytes > _MAX_STATE_BYTES:
        return None, None
    try:
        with open(key.file_path(name), "rb") as file:
            # Its log history can be long, and may hold NaN: drop each object as it is parsed.
            step = json.load(file, object_hook=lambda fields: fields.get("global_step"))
    except (ValueError, RecursionError):
        return None, f"{name} is not whole JSON"
    return step if isinstance(step, int) else None, None


class ReadTask(Struct, kw_only=True):
    """A checkpoint for the reader to check and hash. The reader fills in the outcome."""

    key: CheckpointKey
    on_disk: DiskState
    began_ns: int  # files older than this are left from an earlier save
    even_if_torn: bool  # otherwise a torn one is not hashed, since its writer may go on
    # The outcome:
    validation: Validation | None = None
    sha256: str | None = None
    files: list[CheckpointFile] | None = None
    changed: bool = False  # the files changed while they were being read
    failure: str | None = None


class CheckpointReader:
    """Checks and hashes checkpoints on its own thread, so that the tracker keeps watching."""

    def __init__(self, grouping: Grouping, on_done: Callable[[], None]) -> None:
        self._grouping = grouping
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
        while task := self._waiting.get():
            end_bytes = self.done_bytes + task.on_disk.size_bytes
            try:
                self._read(task)
            except Changed:
                task.changed = True
            except Exception as error:
                task.failure = getattr(error, "strerror", None) or repr(error)
            self.done_bytes = end_bytes
            self._done.put(task)
            self._on_done()

    def _read(self, task: ReadTask) -> None:
        key, on_disk = task.key, task.on_disk
        try:
            validation = check(key, on_disk, task.began_ns, self._grouping.world_size)
            self._raise_if_changed(task)
            task.validation = validation
            if validation.state != "torn" or task.even_if_torn:
                task.sha256, task.files = digest(key, on_disk, self._count)
        finally:
            self._raise_if_changed(task)

    def _raise_if_changed(self, task: ReadTask) -> None:
        now = self._grouping.stat(task.key)
        if now is None or now.files != task.on_disk.files:
            raise Changed(task.key.path)

    def _count(self, size_bytes: int) -> None:
        self.done_bytes += size_bytes
