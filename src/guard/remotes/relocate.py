"""Making another machine's record of a run true of this one, and safe to act on here.

Whether one copy of a run has all the work of another.

An attempt has one writer, so two copies of it differ only in how far they go. Copies diverge when
each has an attempt, or checkpoints of one, that the other lacks.
"""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.paths import repository_root
from guard.remotes.format import RUN_ID, Reach, is_plain, is_record_file
from guard.remotes.transport import RemoteError
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest
from guard.runs.run import RunFolder

NOTE = ".pulled.json"
_MOVED = ("command", "cwd", "git", "options", "search", "inputs", "redactions")
_OUTSIDE = "pulled"  # in the run's folder: the place of checkpoints that lay outside it

Standing = Literal["same", "ahead", "behind", "diverged"]


class Origin(Struct):
    """Left in the folder of a run that was pulled."""

    remote: str  # its URL or folder
    cwd: str  # on the other machine
    attempts: int  # how many it came with


def read_origin(run: RunFolder) -> Origin | None:
    try:
        return jsonio.decode((run.path / NOTE).read_bytes(), Origin)
    except (FileNotFoundError, ValueError):
        return None


def note_origin(run: RunFolder, origin: Origin) -> None:
    write_atomic(run.path / NOTE, jsonio.encode(origin))


def ran_elsewhere(run: RunFolder, manifest: Manifest) -> bool:
    """Whether its last attempt came by a pull."""
    origin = read_origin(run)
    return origin is not None and origin.attempts == len(manifest.attempts)


def confined(checkpoint: Checkpoint) -> Checkpoint:
    """With a path in the run's `output/` or `pulled/`, which is where it would be restored."""
    path = checkpoint.path
    if not (is_plain(path) and path.partition("/")[0] in ("output", _OUTSIDE)):
        path = _OUTSIDE + "/" + (os.path.normpath(f"/{path}").lstrip("/") or "root")
    if not all(map(is_plain, [path, *(file.path for file in checkpoint.files or ())])):
        raise RemoteError(f"checkpoint {checkpoint.number} has a path that is not safe to write")
    hashes = [checkpoint.sha256, *(file.sha256 for file in checkpoint.files or ())]
    if not all(sha256 is None or re.fullmatch(r"[0-9a-f]{64}", sha256) for sha256 in hashes):
        raise RemoteError(f"checkpoint {checkpoint.number} has a SHA-256 that is not one")
    return replace(checkpoint, path=path)


def former_path(checkpoint: Checkpoint) -> str | None:
    """Where it lay on the other machine, if that was outside the run's folder."""
    folder, _, rest = checkpoint.path.partition("/")
    return f"/{rest}" if folder == _OUTSIDE else None


def check(manifest: Manifest, run_id: str) -> None:
    """Other commands take these names on trust."""
    inside = [entry.copy for entry in manifest.inputs] + [manifest.env.packages]
    inside += [manifest.git.diff] if manifest.git else []
    outside = [manifest.cwd, *(entry.path for entry in manifest.inputs if entry.path[:1] == "/")]
    outside += [manifest.git.root] if manifest.git else []
    if not (
        manifest.run_id == run_id
        and (not manifest.parent or re.fullmatch(RUN_ID, manifest.parent.run_id))
        and all(path is None or is_record_file(path) for path in inside)
        and all(path == "/" or (path[:1] == "/" and is_plain(path[1:])) for path in outside)
        and all(is_plain(entry.path.lstrip("/")) for entry in manifest.inputs)
    ):
        raise RemoteError(f"the manifest of {run_id} has a name or a path that is not safe to use")


def path_moves(manifest: Manifest, cwd: Path) -> dict[str, str]:
    """The run's checkout becomes the one that `cwd` is in; or its directory becomes `cwd`."""
    root = repository_root(cwd)
    if manifest.git and root and Path(manifest.cwd).is_relative_to(manifest.git.root):
        old, cwd = manifest.git.root, root / os.path.relpath(manifest.cwd, manifest.git.root)
        return {old: str(root)} | _moves_beside(manifest, cwd)
    return {manifest.cwd: str(cwd)} | _moves_beside(manifest, cwd)


def _moves_beside(manifest: Manifest, cwd: Path) -> dict[str, str]:
    """An input that the command names as ../FILE is now looked for from the new directory."""
    pieces = {piece for word in manifest.command for piece in (word, *re.split("[=,@]", word))}
    upward = [piece for piece in pieces if os.path.normpath(piece).startswith("../")]
    places = {os.path.normpath(f"{manifest.cwd}/{p}"): os.path.normpath(cwd / p) for p in upward}
    return {entry.path: places[entry.path] for entry in manifest.inputs if entry.path in places}


def with_moved_paths(manifest: Manifest, moves: Mapping[str, str]) -> Manifest:
    """With these folders swapped in all that a new attempt is made from.

    Each attempt's own command, the config and the environment stay as they were recorded.
    """
    olds = sorted(filter(lambda old: old.strip("/"), moves), key=len, reverse=True)
    if not olds:
        return replace(manifest, cwd=moves.get(manifest.cwd, manifest.cwd))
    pattern = re.compile(rf"(?<![^\s=,:@'\"])({'|'.join(map(re.escape, olds))})(?![^/\s,:'\"])")

    def swapped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: swapped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [swapped(item) for item in value]
        return pattern.sub(lambda old: moves[old[1]], value) if isinstance(value, str) else value

    plain = jsonio.to_plain(manifest)
    new = jsonio.from_plain(plain | {name: swapped(plain[name]) for name in _MOVED}, Manifest)
    return replace(new, cwd=moves.get(manifest.cwd, new.cwd))


def history_of(
    run: RunFolder, manifest: Manifest, checkpoints: Iterable[Checkpoint]
) -> list[Reach]:
    last = {c.attempt: c.number for c in checkpoints}
    status = run.read_status()
    return [
        Reach(
            attempt.started_at,
            last.get(attempt.number, 0),
            0 if attempt.state in LIVE_STATES else 1 if attempt.state == "lost" else 2,
            attempt.ended_at or max(attempt.started_at, status.time if status else ""),
        )
        for attempt in manifest.attempts
    ]


def standing(ours: list[Reach], theirs: list[Reach]) -> Standing:
    match covers(ours, theirs), covers(theirs, ours):
        case True, False:
            return "ahead"
        case False, True:
            return "behind"
        case False, False:
            return "diverged"
    mine, other = ([(r.stage, r.seen_at) for r in side[-1:]] for side in (ours, theirs))
    return "same" if mine == other else "ahead" if mine > other else "behind"


def covers(ours: list[Reach], theirs: list[Reach]) -> bool:
    return len(ours) >= len(theirs) and all(
        mine.started_at == other.started_at and mine.last_checkpoint >= other.last_checkpoint
        for mine, other in zip(ours, theirs, strict=False)
    )


def are_strangers(ours: list[Reach], theirs: list[Reach]) -> bool:
    """Two runs that were given the same --run-id, and not copies of one."""
    return bool(ours and theirs) and ours[0].started_at != theirs[0].started_at
