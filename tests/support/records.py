"""Run folders written directly, for states that take a week or another host to reach."""

import hashlib
import time

from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.runs.checkpoints import artifact_hashes
from guard.runs.records import LIVE_STATES, Attempt, Checkpoint, Manifest, Status
from guard.runs.run import RunFolder, this_supervisor
from guard.runs.writer import RunWriter


def ago(seconds):
    return clock.stamp(time.time() - seconds)


def make_run(project, name="train", state="completed", *, host=None, **fields):
    """A run newer than the others. A live one is this process's, unless it has a `host`."""
    project.runs_dir.mkdir(exist_ok=True)
    number = len(list(project.runs_dir.iterdir()))
    run = RunFolder(project.runs_dir / f"20261225-{number:06}__{name}__3f9c2ab")
    run.path.mkdir()
    supervisor = replace(this_supervisor(), host=host) if host else this_supervisor()
    started_at = ago(3 * 3600)
    defaults = {"command": ["train.py"], "cwd": str(project.path), "started_at": started_at}
    if state not in LIVE_STATES:
        defaults |= {"ended_at": ago(2760), "duration_s": 8040}
    attempt = Attempt(number=1, started_at=started_at, state=state, supervisor=supervisor)
    defaults |= {"run_id": run.id, "name": name, "state": state, "attempts": [attempt]}
    RunWriter(run).write_manifest(Manifest(**defaults | fields), sync=False)
    return run


def update(run, **fields):
    RunWriter(run).write_manifest(replace(run.read_manifest(), **fields), sync=False)


def set_status(run, state="running", **fields):
    defaults = {"run_id": run.id, "attempt": 1, "state": state, "time": ago(0), "elapsed_s": 90}
    RunWriter(run).write_status(Status(**defaults | fields))


def add_checkpoint(run, path, data=b"weights", **fields):
    """Write the file and record it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    earlier = run.read_manifest().checkpoints
    defaults = {
        "number": len(earlier) + 1,
        "path": run.recorded(path),
        "role": "resume",
        "size_bytes": len(data),
        "sha256": hashlib.sha256(data).hexdigest(),
        "state": "intact",
        "written_at": ago(180),
    }
    checkpoints = [*earlier, Checkpoint(**defaults | fields)]
    jsonio.append_line(run.checkpoints_file, checkpoints[-1])
    update(run, checkpoints=checkpoints, artifact_hashes=artifact_hashes(checkpoints))
    return checkpoints[-1]
