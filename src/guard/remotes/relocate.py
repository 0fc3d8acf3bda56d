"""Adapting a pulled record to this machine: rewriting its paths, and rejecting unsafe ones."""

import os
import re
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.paths import repository_root
from guard.remotes.format import RUN_ID, is_record_file, is_safe_path
from guard.remotes.transport import RemoteError
from guard.runs.markers import ORIGIN_FILE
from guard.runs.moves import command_pieces
from guard.runs.records import Checkpoint, Manifest
from guard.runs.run import RunFolder

_OUTSIDE = "pulled"  # the subfolder for checkpoints that were outside the run's folder


class Origin(Struct):
    """Where a pulled run came from. It is stored in the run's folder."""

    remote: str  # its URL or folder
    cwd: str  # on the other machine
    attempts: int  # how many it came with


def read_origin(run: RunFolder) -> Origin | None:
    try:
        return jsonio.decode((run.path / ORIGIN_FILE).read_bytes(), Origin)
    except (FileNotFoundError, ValueError):
        return None


def write_origin(run: RunFolder, origin: Origin) -> None:
    write_atomic(run.path / ORIGIN_FILE, jsonio.encode(origin))


def ran_elsewhere(run: RunFolder, manifest: Manifest) -> bool:
    """Whether the run's last attempt was pulled from a remote."""
    origin = read_origin(run)
    return origin is not None and origin.attempts == len(manifest.attempts)


def confined(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint, moved into the run's `output/` or `pulled/`. Raises RemoteError if unsafe."""
    path = checkpoint.path
    if not (is_safe_path(path) and path.partition("/")[0] in ("output", _OUTSIDE)):
        path = _OUTSIDE + "/" + (os.path.normpath(f"/{path}").lstrip("/") or "root")
    names = [file.path for file in checkpoint.files or ()]
    if not all(map(is_safe_path, [path, *names])) or checkpoint.entry not in (None, *names):
        raise RemoteError(f"checkpoint {checkpoint.number} has a path that is not safe to write")
    hashes = [checkpoint.sha256, *(file.sha256 for file in checkpoint.files or ())]
    if not all(sha256 is None or re.fullmatch(r"[0-9a-f]{64}", sha256) for sha256 in hashes):
        raise RemoteError(f"checkpoint {checkpoint.number} has a SHA-256 that is not one")
    return replace(checkpoint, path=path)


def former_path(checkpoint: Checkpoint) -> str | None:
    """A pulled checkpoint's path on the other machine, if it was outside the run's folder."""
    folder, _, rest = checkpoint.path.partition("/")
    return f"/{rest}" if folder == _OUTSIDE else None


def check_manifest(manifest: Manifest, run_id: str) -> None:
    """Raise RemoteError if a name or path is unsafe, since other commands trust the manifest."""
    inside = [entry.copy for entry in manifest.inputs] + [manifest.env.packages]
    inside += [manifest.git.diff] if manifest.git else []
    outside = [manifest.cwd, *(entry.path for entry in manifest.inputs if entry.path[:1] == "/")]
    outside += [manifest.git.root] if manifest.git else []
    if not (
        manifest.run_id == run_id
        and (not manifest.parent or re.fullmatch(RUN_ID, manifest.parent.run_id))
        and all(path is None or is_record_file(path) for path in inside)
        and all(path == "/" or (path[:1] == "/" and is_safe_path(path[1:])) for path in outside)
        and all(is_safe_path(entry.path.lstrip("/")) for entry in manifest.inputs)
    ):
        raise RemoteError(f"the manifest of {run_id} has a name or a path that is not safe to use")


def path_moves(manifest: Manifest, cwd: Path) -> dict[str, str]:
    """Map the run's checkout to the one around `cwd` or, failing that, its cwd to `cwd`."""
    root = repository_root(cwd)
    if manifest.git and root and Path(manifest.cwd).is_relative_to(manifest.git.root):
        old, cwd = manifest.git.root, root / os.path.relpath(manifest.cwd, manifest.git.root)
        return {old: str(root)} | _parent_relative_moves(manifest, cwd)
    return {manifest.cwd: str(cwd)} | _parent_relative_moves(manifest, cwd)


def _parent_relative_moves(manifest: Manifest, cwd: Path) -> dict[str, str]:
    """Moves for inputs that the command names as ../FILE, which are now relative to `cwd`."""
    pieces = command_pieces(manifest.command)
    upward = [piece for piece in pieces if os.path.normpath(piece).startswith("../")]
    places = {os.path.normpath(f"{manifest.cwd}/{p}"): os.path.normpath(cwd / p) for p in upward}
    return {entry.path: places[entry.path] for entry in manifest.inputs if entry.path in places}


def check_snapshot(snapshot: Checkpoint) -> None:
    """Raise RemoteError unless all of it lies in its own folder under snapshots/."""
    confined(replace(snapshot, entry=None))  # which may be a folder
    is_in_place = snapshot.path == f"snapshots/{snapshot.number}" and snapshot.files
    if not (is_in_place and is_safe_path(snapshot.entry or "")):
        raise RemoteError(f"snapshot {snapshot.number} has a path that is not safe to write")
