"""The folder through which guard and the agent talk, from before an attempt's child to its end."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from guard.agent import protocol
from guard.core import clock, jsonio
from guard.core.paths import shown
from guard.runs.checkpoints import files_of
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.supervisor.job import Job

_SITE = os.path.join(os.path.dirname(protocol.__file__), "site")
_END_MARGIN_NS = 2 * 10**9  # after a power cut, an attempt's end is its last status


def create(job: Job, run: RunFolder, manifest: Manifest) -> Path:
    """Make the last attempt's folder, with what it is to resume from. Raises OSError."""
    attempt = manifest.attempts[-1].number
    folder = run.agent_dir(attempt)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # reports may hold secrets
    (folder / protocol.STACKS).touch(0o600)
    if job.snapshot or job.agent_loads_checkpoint:
        before = manifest.attempts[-2:][0]
        changed = _changed_inputs(job, run, manifest)
        plan = {
            "snapshot": run.resolve(job.snapshot.path) if job.snapshot else None,
            "checkpoint": job.checkpoint if job.agent_loads_checkpoint else None,
            "exact": job.settings.exact,
            "changed": [f"{shown(path)} {_change_to(path)}" for path in changed],
            "has_added_arguments": bool(manifest.added_arguments),
            "replaced_arguments": job.replaced_arguments,
            "kept": run.kept_dir(attempt),
            "since_ns": clock.epoch_ns(manifest.started_at),
            "until_ns": clock.epoch_ns(before.ended_at or before.started_at) + _END_MARGIN_NS,
            "last_step": _furthest_step(job, manifest),
        }
        (folder / protocol.PLAN).write_bytes(jsonio.encode(plan))
    return folder


def _furthest_step(job: Job, manifest: Manifest) -> int:
    """That any attempt has reached since the snapshot."""
    since = (a for a in manifest.attempts if job.snapshot and a.number >= job.snapshot.attempt)
    return max((attempt.last_step or 0 for attempt in since), default=0)


def _changed_inputs(job: Job, run: RunFolder, manifest: Manifest) -> list[str]:
    """The configs, data and checkpoints that are not as they were when the state was saved."""
    start = job.snapshot or next(
        (c for c in manifest.checkpoints if c.number == job.resumed_from), None
    )
    saving = (a for a in manifest.attempts if start and a.number == start.attempt)
    then = next((attempt.changed_inputs for attempt in saving), {})
    paths = {path for path, _ in then.items() ^ job.changed_inputs.items()}
    for checkpoint in job.lost_checkpoints if job.snapshot else ():
        gone = (str(file) for file in files_of(run, checkpoint) if not os.path.exists(file))
        paths.add(next(gone, run.absolute(checkpoint.path)))
    return sorted(paths)


def _change_to(path: str) -> str:
    return "has changed" if os.path.exists(path) else "is gone"


def with_agent(
    environment: Mapping[str, str], folder: Path | None, hash_seed: int | None, pin: Path | None
) -> dict[str, str]:
    """The environment in which each Python loads the agent, given a `folder`, and reads `pin`."""
    own = {protocol.FOLDER_VARIABLE: folder, protocol.PIN_VARIABLE: pin}
    variables = {k: v for k, v in environment.items() if k not in own}
    if not (folder or pin):
        return variables
    given = variables["PYTHONPATH"].split(os.pathsep) if variables.get("PYTHONPATH") else []
    variables["PYTHONPATH"] = os.pathsep.join([_SITE, *(path for path in given if path != _SITE)])
    if folder and not variables.get("PYTHONHASHSEED"):  # a set then keeps its order in each attempt
        variables["PYTHONHASHSEED"] = str(hash_seed)
    return variables | {name: str(path) for name, path in own.items() if path}


def remove(run: RunFolder, manifest: Manifest) -> None:
    """Call once the last attempt's tree has ended, and its reports have been read."""
    import shutil

    attempt = manifest.attempts[-1]
    if attempt.resumed_step is None and attempt.state != "completed":
        _put_back(run.kept_dir(attempt.number))
    shutil.rmtree(run.agent_dir(attempt.number).parent, ignore_errors=True)


def _put_back(kept_dir: Path) -> None:
    """Return the files of earlier attempts that a set-up emptied, if it was then cut short."""
    if kept_dir.exists():
        from guard.agent import kept_files

        kept_files.move_back(str(kept_dir))
    with suppress(OSError):
        kept_dir.parent.rmdir()
