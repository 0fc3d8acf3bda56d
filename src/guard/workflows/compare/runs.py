"""A run of guard's as a subject of comparison."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from guard.core.text import plural
from guard.provenance import invocation
from guard.runs import notes
from guard.runs.folder import RunFolder
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest
from guard.supervisor.recovery import current_manifest
from guard.workflows.compare.fields import flattened
from guard.workflows.compare.subjects import Subject, saved
from guard.workflows.replay.mirror import as_original
from guard.workflows.selection import recorded_checkpoints

_INPUTS = ("code", "config", "seed", "data", "packages", "hardware")
_PARSED = (".yaml", ".yml", ".json", ".toml")  # compared key by key, so not by their hashes too
_PACKAGE = re.compile(r"^(.+?)==(\S+)(?:.*@(\w{40,}))?", re.MULTILINE)


def of_run(run: RunFolder, only: Checkpoint | None = None) -> Subject:
    """With `only`, that one checkpoint stands for the run, and the final metrics do not."""
    manifest = current_manifest(run)
    versions = [only] if only else recorded_checkpoints(run)
    usable = [c for c in versions if c.sha256 and c.state != "torn" and (only or c.owner == "run")]
    inputs = (pair for root in _inputs(run, manifest) for pair in flattened(*root))
    checkpoints = [saved(run, checkpoint) for checkpoint in usable]
    has_weights = any(c.role != "artifact" for c in usable)
    for checkpoint, recorded in zip(checkpoints, usable, strict=True):
        checkpoint.beside_weights = has_weights and recorded.role == "artifact"
    return Subject(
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
    script = "".join(invocation.split(manifest.command).programs[-1:])
    yield "code", {"script": os.path.basename(script), "commit": manifest.git_sha}
    yield "code.uncommitted", manifest.git and manifest.git.diff_sha256
    yield "config", manifest.config
    yield "seed", notes.noted_seed(run.path) if manifest.seed is None else manifest.seed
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
