"""What is compared: a run, a plain folder or a lone checkpoint, each in the same terms.

A run of guard's as a subject of comparison.

A folder made without guard, as its own JSON record describes it.
"""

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
from guard.core.progress import OnProgress
from guard.core.text import plural
from guard.formats.inspect import inspect_file
from guard.launch.recorded_code import as_original
from guard.launch.selection import choose_checkpoint
from guard.runs import markers
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.pick import find_run_and_pick
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.store import NotStoredError, Store
from guard.supervisor.recovery import read_or_recover
from guard.verify.fields import flattened

_INPUTS = ("code", "config", "seed", "data", "packages", "hardware")
_PARSED = (".yaml", ".yml", ".json", ".toml")  # compared key by key, so not by their hashes too
_PACKAGE = re.compile(r"^(.+?)==(\S+)(?:.*@(\w{40,}))?", re.MULTILINE)


class File(NamedTuple):
    path: Path
    sha256: str


@dataclass
class Saved:
    """One version of a checkpoint."""

    path: Path
    step: int | None
    files: dict[str, File]  # by name within it; a lone file's is ""
    beside_weights: bool = False  # such as training_args.bin: it has no tensors, and others do


@dataclass
class Side:
    label: str
    checkpoints: list[Saved]  # oldest first
    inputs: dict[str, object] = field(default_factory=dict)  # by dotted name
    fields: dict[str, bool] = field(default_factory=dict)  # the inputs' roots: does each count?
    metrics: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    lone: bool = False  # one checkpoint was named, to be compared whatever its step
    ends_unread: bool = False  # its last save is torn, missed or of unknown owner
    run: RunFolder | None = None
    manifest: Manifest | None = None
    hashes_now: dict[Path, str | None] = field(default_factory=dict)  # of the files read so far

    def open(self, file: File) -> BinaryIO | None:
        """The very bytes that were recorded, from the disk or else the store."""
        if file.path not in self.hashes_now:
            try:
                self.hashes_now[file.path] = hash_file(file.path)
            except (Changed, OSError):
                self.hashes_now[file.path] = None
        if self.hashes_now[file.path] == file.sha256:
            return file.path.open("rb")
        try:
            return Store(self.run.runs_dir).open(file.sha256) if self.run else None
        except NotStoredError:
            return None


def saved(run: RunFolder, checkpoint: Checkpoint) -> Saved:
    path = run.resolve(checkpoint.path)
    files = {"": File(path, checkpoint.sha256 or "")}
    if checkpoint.files is not None:
        files = {file.path: File(path / file.path, file.sha256) for file in checkpoint.files}
    return Saved(path, checkpoint.step, files)


def files_under(path: Path) -> dict[str, Path]:
    """A folder's files by their names within it, or a lone file by the name ""."""
    if not path.is_dir():
        return {"": path}
    found = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return {str(file.relative_to(path)): file for file in sorted(found) if file.is_file()}


def hashed(path: Path, on_progress: OnProgress) -> dict[str, File]:
    """The files of a checkpoint that no record describes."""
    paths = files_under(path)
    if not paths:
        raise GuardError(f"{path} is an empty folder")
    done_bytes, total_bytes = 0, sum(file.stat().st_size for file in paths.values())

    def advance(count: int) -> None:
        nonlocal done_bytes
        done_bytes += count
        on_progress(f"Hashing {path.name}", done_bytes, total_bytes)

    hashes, files = hash_files(paths.values(), advance), {}
    for name, file in paths.items():
        outcome = hashes[file]
        if not isinstance(outcome, str):
            raise outcome if isinstance(outcome, OSError) else GuardError(str(outcome))
        files[name] = File(file, outcome)
    return files


def side_named(runs_dir: Path, name: str, on_progress: OnProgress) -> Side:
    if os.path.isfile(name) or _is_checkpoint_folder(runs_dir, name):
        return side_of_path(Path(name), on_progress)
    run, pick = find_run_and_pick(runs_dir, name)
    return side_of_run(run, None if pick is None else choose_checkpoint(run, pick))


def _is_checkpoint_folder(runs_dir: Path, name: str) -> bool:
    """A run's name wins over a folder of the same name, which `./name` asks for."""
    if not os.path.isdir(name):
        return False
    try:
        run, _ = find_run_and_pick(runs_dir, name)
        manifest = run.read_manifest()
    except GuardError:
        return not os.path.exists(Path(name, "checkpoints.jsonl"))  # or it is a damaged run
    return run.path != real_path(name) and name not in (run.id, manifest.name)


def last_checkpoint_of(side: Side) -> Side:
    if side.lone or not side.run:
        return side
    return side_of_run(side.run, choose_checkpoint(side.run, "last"))


def side_of_path(path: Path, on_progress: OnProgress) -> Side:
    files = hashed(path.absolute(), on_progress)
    step = inspect_file(path).step if "" in files else None
    checkpoint = Saved(path.absolute(), step, files)
    return Side(str(path), [checkpoint], lone=True, hashes_now=dict(files.values()))


def side_of_run(run: RunFolder, only: Checkpoint | None = None) -> Side:
    """With `only`, that one checkpoint stands for the run, and the final metrics do not."""
    manifest = read_or_recover(run)
    versions = [only] if only else recorded_checkpoints(run)
    usable = [c for c in versions if c.sha256 and c.state != "torn" and (only or c.owner == "run")]
    inputs = (pair for root in _inputs(run, manifest) for pair in flattened(*root))
    checkpoints = [saved(run, checkpoint) for checkpoint in usable]
    has_weights = any(c.role != "artifact" for c in usable)
    for checkpoint, recorded in zip(checkpoints, usable, strict=True):
        checkpoint.beside_weights = has_weights and recorded.role == "artifact"
    return Side(
        label=run.id,
        checkpoints=checkpoints,
        inputs={name: as_original(v) if isinstance(v, str) else v for name, v in inputs},
        fields=dict.fromkeys(_INPUTS, True) | {"variables": False},
        metrics={} if only else dict(flattened("metrics", manifest.metrics)),
        notes=[f"{run.id} {gap}" for gap in _gaps(manifest, len(versions) - len(usable))],
        lone=only is not None,
        ends_unread=_ends_unread(versions, usable),
        run=run,
        manifest=manifest,
    )


def _ends_unread(versions: list[Checkpoint], usable: list[Checkpoint]) -> bool:
    numbers = {c.number for c in usable}
    last_step = max((c.step for c in usable if c.step is not None), default=-1)
    left_out = (c for c in versions if c.number not in numbers)
    return any(c is versions[-1] if c.step is None else c.step > last_step for c in left_out)


def _inputs(run: RunFolder, manifest: Manifest) -> Iterator[tuple[str, object]]:
    env, hardware = manifest.env, manifest.hardware
    script = "".join(parse_command(manifest.command).programs[-1:])
    yield "code", {"script": os.path.basename(script), "commit": manifest.git_sha}
    yield "code.uncommitted", manifest.git and manifest.git.diff_sha256
    yield "config", manifest.config
    yield "seed", markers.recorded_seed(run.path) if manifest.seed is None else manifest.seed
    for entry in manifest.inputs:
        if entry.kind == "config" and (entry.problem or not entry.path.lower().endswith(_PARSED)):
            yield f"config.{os.path.basename(entry.path)}", entry.sha256
    data = [entry for entry in manifest.inputs if entry.kind == "data"]
    names = [os.path.basename(entry.path) for entry in data]
    for index, (name, entry) in enumerate(zip(names, data, strict=True)):
        yield f"data.{name}" + f".{index}" * (name in names[:index]), entry.sha256
    yield "packages", _packages(run, manifest) | {"python": env.python_version}
    yield "hardware", {"cpu": hardware.cpu, "cpu_count": hardware.cpu_count}
    yield "hardware.gpus", [gpu.name for gpu in hardware.gpus] or None
    yield "hardware.driver", env.driver_version
    yield "variables", env.variables


def _packages(run: RunFolder, manifest: Manifest) -> dict[str, str | None]:
    env = manifest.env
    packages = {"torch": env.torch_version}
    if env.packages:
        with suppress(OSError):  # the check of the run's own files tells of that
            listing = run.resolve(env.packages).read_text(errors="replace")
            for name, version, commit in _PACKAGE.findall(listing):
                packages[name.lower()] = f"{version}@{commit}" if commit else version
    return packages | ({"torch": env.torch_version} if env.torch_version else {})


def _gaps(manifest: Manifest, unusable: int) -> Iterator[str]:
    """What the comparison cannot vouch for."""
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
