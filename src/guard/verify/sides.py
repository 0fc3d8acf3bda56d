"""Reads one side of a comparison from a run, or from a single checkpoint's file or folder."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from guard.command.parse import parse_command
from guard.core.errors import GuardError
from guard.core.hashing import Changed, hash_file, hash_files
from guard.core.paths import real_path
from guard.core.progress import Meter, OnProgress
from guard.core.text import plural
from guard.formats.inspect import inspect_file
from guard.launch.recorded_code import as_original
from guard.launch.selection import choose_checkpoint
from guard.runs import markers
from guard.runs.checkpoints import named_path, recorded_checkpoints
from guard.runs.pick import find_run_and_pick
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.store import NotStoredError, Store
from guard.supervisor.recovery import read_with_all_saves
from guard.verify.fields import flattened

_INPUT_KINDS = ("code", "config", "seed", "data", "packages", "hardware")
# Configs of these types are compared key by key, and so not by hash as well.
_PARSED_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_PACKAGE = re.compile(r"^(.+?)==(\S+)(?:.*@(\w{40,}))?", re.MULTILINE)


class HashedFile(NamedTuple):
    path: Path
    sha256: str


@dataclass
class CheckpointFiles:
    """One version of a checkpoint, as the files and hashes to compare."""

    path: Path
    step: int | None
    files: dict[str, HashedFile]  # by name within it; "" if it is a single file
    auxiliary: bool = False  # it has no tensors while others do, like training_args.bin
    seen_by_agent: bool = False  # so its step may be known only from that


@dataclass
class Side:
    """One of the two things that are compared: a run, a plain folder or a single checkpoint."""

    label: str
    checkpoints: list[CheckpointFiles]  # oldest first
    inputs: dict[str, object] = field(default_factory=dict)  # by dotted name
    fields: dict[str, bool] = field(default_factory=dict)  # input kind → counts by default
    metrics: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_single: bool = False  # it is one named checkpoint, which is compared whatever its step
    last_is_unusable: bool = False  # its last save is torn, missed or of unknown owner
    run: RunFolder | None = None
    manifest: Manifest | None = None
    current_hashes: dict[Path, str | None] = field(default_factory=dict)  # a cache

    def open(self, file: HashedFile) -> BinaryIO | None:
        """Open the bytes with the recorded hash, on disk or in the store. None if they are gone."""
        if file.path not in self.current_hashes:
            try:
                self.current_hashes[file.path] = hash_file(file.path)
            except (Changed, OSError):
                self.current_hashes[file.path] = None
        if self.current_hashes[file.path] == file.sha256:
            return file.path.open("rb")
        try:
            return Store(self.run.runs_dir).open(file.sha256) if self.run else None
        except NotStoredError:
            return None


def _checkpoint_files(run: RunFolder, checkpoint: Checkpoint) -> CheckpointFiles:
    path = run.resolve(checkpoint.path)
    files = {"": HashedFile(path, checkpoint.sha256 or "")}
    if checkpoint.files is not None:
        files = {file.path: HashedFile(path / file.path, file.sha256) for file in checkpoint.files}
    return CheckpointFiles(
        run.resolve(named_path(checkpoint)),
        checkpoint.step,
        files,
        seen_by_agent=checkpoint.evidence == "agent",
    )


def _files_under(path: Path) -> dict[str, Path]:
    """A folder's files by relative name, or a single file under the name ""."""
    if not path.is_dir():
        return {"": path}
    found = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return {str(file.relative_to(path)): file for file in sorted(found) if file.is_file()}


def hash_checkpoint(path: Path, on_progress: OnProgress) -> dict[str, HashedFile]:
    """Hash the file, or every file in the folder, for a checkpoint that has no record."""
    paths = _files_under(path)
    if not paths:
        raise GuardError(f"{path} is an empty folder")
    meter = Meter(on_progress, sum(file.stat().st_size for file in paths.values()))
    hashes, files = hash_files(paths.values(), meter.counter(f"Hashing {path.name}")), {}
    for name, file in paths.items():
        outcome = hashes[file]
        if not isinstance(outcome, str):
            raise outcome if isinstance(outcome, OSError) else GuardError(str(outcome))
        files[name] = HashedFile(file, outcome)
    return files


def side_named(runs_dir: Path, name: str, on_progress: OnProgress) -> Side:
    """The side that a `guard diff` argument names: a file, a folder, a RUN or a RUN@PICK."""
    if os.path.isfile(name) or _is_checkpoint_folder(runs_dir, name):
        return side_of_path(Path(name), on_progress)
    run, pick = find_run_and_pick(runs_dir, name)
    return side_of_run(run, None if pick is None else choose_checkpoint(run, pick))


def _is_checkpoint_folder(runs_dir: Path, name: str) -> bool:
    """Whether `name` is a folder and not a run. If it is both, `./name` means the folder."""
    if not os.path.isdir(name):
        return False
    try:
        run, _ = find_run_and_pick(runs_dir, name)
        manifest = run.read_manifest()
    except GuardError:
        return not os.path.exists(Path(name, "checkpoints.jsonl"))  # or it is a damaged run
    return run.path != real_path(name) and name not in (run.id, manifest.name)


def last_checkpoint_of(side: Side) -> Side:
    """A whole run reduced to its last checkpoint. Any other side is returned as it is."""
    if side.is_single or not side.run:
        return side
    return side_of_run(side.run, choose_checkpoint(side.run, "last"))


def side_of_path(path: Path, on_progress: OnProgress) -> Side:
    files = hash_checkpoint(path.absolute(), on_progress)
    step = inspect_file(path).step if "" in files else None
    checkpoint = CheckpointFiles(path.absolute(), step, files)
    return Side(str(path), [checkpoint], is_single=True, current_hashes=dict(files.values()))


def side_of_run(run: RunFolder, only: Checkpoint | None = None) -> Side:
    """The run as a side. With `only`, it has that one checkpoint and no final metrics."""
    manifest = read_with_all_saves(run)
    versions = [only] if only else recorded_checkpoints(run)
    usable = [c for c in versions if c.sha256 and c.state != "torn" and (only or c.owner == "run")]
    inputs = (pair for root in _inputs(run, manifest) for pair in flattened(*root))
    checkpoints = [_checkpoint_files(run, checkpoint) for checkpoint in usable]
    has_weights = any(c.role != "artifact" for c in usable)
    for checkpoint, recorded in zip(checkpoints, usable, strict=True):
        checkpoint.auxiliary = has_weights and recorded.role == "artifact"
    return Side(
        label=run.id,
        checkpoints=checkpoints,
        inputs={name: as_original(v) if isinstance(v, str) else v for name, v in inputs},
        fields=dict.fromkeys(_INPUT_KINDS, True) | {"variables": False},
        metrics={} if only else dict(flattened("metrics", manifest.metrics)),
        notes=[f"{run.id} {caveat}" for caveat in _caveats(manifest, len(versions) - len(usable))],
        is_single=only is not None,
        last_is_unusable=_last_is_unusable(versions, usable),
        run=run,
        manifest=manifest,
    )


def _last_is_unusable(versions: list[Checkpoint], usable: list[Checkpoint]) -> bool:
    """Whether a checkpoint that cannot be compared comes after the last one that can."""
    numbers = {c.number for c in usable}
    last_step = max((c.step for c in usable if c.step is not None), default=-1)
    left_out = (c for c in versions if c.number not in numbers)
    return any(c is versions[-1] if c.step is None else c.step > last_step for c in left_out)


def _inputs(run: RunFolder, manifest: Manifest) -> Iterator[tuple[str, object]]:
    """The run's inputs, as field names with values that may be nested."""
    env, hardware = manifest.env, manifest.hardware
    script = "".join(parse_command(manifest.command).programs[-1:])
    yield "code", {"script": os.path.basename(script), "commit": manifest.git_sha}
    yield "code.uncommitted", manifest.git and manifest.git.diff_sha256
    yield "config", manifest.config
    yield "seed", markers.recorded_seed(run.path) if manifest.seed is None else manifest.seed
    for entry in manifest.inputs:
        if entry.kind == "config" and (
            entry.problem or not entry.path.lower().endswith(_PARSED_SUFFIXES)
        ):
            yield f"config.{os.path.basename(entry.path)}", entry.sha256
    data = [entry for entry in manifest.inputs if entry.kind == "data"]
    names = [os.path.basename(entry.path) for entry in data]
    for index, (name, entry) in enumerate(zip(names, data, strict=True)):
        yield f"data.{name}" + (f".{index}" if name in names[:index] else ""), entry.sha256
    yield "packages", _packages(run, manifest) | {"python": env.python_version}
    yield "hardware", {"cpu": hardware.cpu, "cpu_count": hardware.cpu_count}
    yield "hardware.gpus", [gpu.name for gpu in hardware.gpus] or None
    yield "hardware.driver", env.driver_version
    yield "variables", env.variables


def _packages(run: RunFolder, manifest: Manifest) -> dict[str, str | None]:
    env = manifest.env
    packages = {"torch": env.torch_version}
    if env.packages:
        with suppress(OSError):  # the hash check reports a missing list
            listing = run.resolve(env.packages).read_text(errors="replace")
            for name, version, commit in _PACKAGE.findall(listing):
                packages[name.lower()] = f"{version}@{commit}" if commit else version
    return packages | ({"torch": env.torch_version} if env.torch_version else {})


def _caveats(manifest: Manifest, unusable: int) -> Iterator[str]:
    """What a comparison cannot show about this run. Each text follows the run's id."""
    if manifest.state in LIVE_STATES:
        yield "is still live, so this holds only for what it has done so far"
    elif manifest.state != "completed":
        yield f"did not complete: it is {manifest.state}"
    if not manifest.git_sha and not manifest.git:
        yield "was not run in a git repository, so its code is unknown"
    elif manifest.git and manifest.git.left_out:
        yield "has changes that its diff leaves out: " + ", ".join(manifest.git.left_out[:5])
    for entry in manifest.inputs:
        if entry.kind == "data" and not entry.sha256:
            yield f"has no hash of {entry.path}: {entry.problem}"
    if unusable:
        yield f"has {plural(unusable, 'checkpoint')} left out as torn, missed or of unknown owner"
