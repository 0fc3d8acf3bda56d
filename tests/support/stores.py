"""Series of checkpoints, recorded runs, and looks inside a store."""

import hashlib
from contextlib import ExitStack

import numpy as np

from guard.core import clock, jsonio
from guard.runs.checkpoints import sum_line
from guard.runs.records import Checkpoint, CheckpointFile, Manifest
from guard.runs.run import create_run, mark_latest
from guard.runs.writer import RunWriter

from support.checkpoint_files import pack_safetensors


def trained(step, count=20_000):
    """float32 weights after that many small steps."""
    random = np.random.default_rng(0)
    weights = random.normal(0, 0.05, count)
    for _ in range(step):
        weights += random.normal(0, 1e-6, count)
    return weights.astype("<f4")


def model_bytes(step, count=20_000):
    """A trained tensor and a frozen one, as safetensors."""
    tensors = {"head": trained(step, count), "frozen": -trained(0, count)}
    return pack_safetensors(
        {name: ("F32", [count], t.tobytes()) for name, t in tensors.items()}, step
    )


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def stored_bytes(store, sha256):
    with store.open(sha256) as file:
        return file.read()


def block_files(store):
    return sorted(path for path in (store.path / "blocks").rglob("*") if path.is_file())


def flip_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def make_run(runs_dir, name="train", state="completed", **fields):
    run = create_run(runs_dir, name, None, ExitStack())
    RunWriter(run).write_manifest(
        Manifest(
            run_id=run.id,
            name=name,
            state=state,
            command=["train.py"],
            cwd=str(runs_dir.parent),
            started_at=clock.stamp(),
            **fields,
        )
    )
    mark_latest(run)
    return run


def record(run, path, number, **fields):
    """Enter the file or folder at `path` in the run's ledger, as step 10 × `number`."""
    if path.is_dir():
        contents = {
            str(p.relative_to(path)): p.read_bytes() for p in sorted(path.rglob("*")) if p.is_file()
        }
        fields["files"] = [
            CheckpointFile(path=name, size_bytes=len(data), sha256=sha256(data))
            for name, data in contents.items()
        ]
        lines = sorted(sum_line(file.path, file.sha256) for file in fields["files"])
        fields["sha256"] = sha256(b"".join(lines))
    else:
        fields |= {"size_bytes": path.stat().st_size, "sha256": sha256(path.read_bytes())}
    defaults = {
        "step": 10 * number,
        "state": "intact",
        "role": "resume",
        "written_at": clock.stamp(),
    }
    checkpoint = Checkpoint(number=number, path=run.recorded(path), **defaults | fields)
    jsonio.append_line(run.checkpoints_file, checkpoint)
    return checkpoint
