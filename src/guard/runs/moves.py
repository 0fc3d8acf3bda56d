"""Following a project that was copied or moved, by rewriting the absolute paths in its records.

`RunFolder` applies this as it reads, so every command sees the paths of the project that the run's
folder is in now. The next manifest to be written has the new paths, and lists the move.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from guard.core import jsonio
from guard.core.paths import repository_root, within
from guard.runs.markers import ORIGIN_FILE
from guard.runs.records import Checkpoint, Manifest, Move

_FIELDS_WITH_PATHS = (
    "command",
    "submitted_command",
    "cwd",
    "git",
    "options",
    "search",
    "inputs",
    "redactions",
)


def followed(folder: Path, manifest: Manifest) -> Manifest:
    """The manifest of the run that is in `folder` now, with its project's present paths."""
    for old_runs_dir in _former_runs_dirs(folder, manifest):
        if paths := _moved_paths(manifest, old_runs_dir, folder.parent):
            break
    else:
        return manifest
    move = Move(runs_dir=old_runs_dir, attempts=len(manifest.attempts), paths=paths)
    variables = {
        n: v if n == "PATH" else moved(v, paths) for n, v in manifest.env.variables.items()
    }
    python = manifest.env.python and moved_program(manifest.env.python, [move])
    moved_manifest = with_moved_paths(manifest, paths)
    return replace(
        moved_manifest,
        runs_dir=str(folder.parent),
        moves=[*manifest.moves, move],
        command=[moved_program(word, [move]) for word in manifest.command[:1]]
        + moved_manifest.command[1:],
        env=replace(manifest.env, python=python, variables=variables),
        checkpoints=[moved_checkpoint(c, [move]) for c in manifest.checkpoints],
        artifact_hashes={moved_path(p, [move]): h for p, h in manifest.artifact_hashes.items()},
    )


def moved_checkpoint(checkpoint: Checkpoint, moves: Sequence[Move]) -> Checkpoint:
    """The checkpoint at the path that it has after the moves that came after its attempt."""
    later = [move for move in moves if checkpoint.attempt <= move.attempts]
    return replace(checkpoint, path=moved_path(checkpoint.path, later)) if later else checkpoint


def moved_path(path: str, moves: Sequence[Move]) -> str:
    for move in moves:
        folders = [old for old in move.paths if old.startswith("/") and within(path, old)]
        if old := max(folders, key=len, default=None):
            path = move.paths[old] + path.removeprefix(old)
    return path


def moved_program(path: str, moves: Sequence[Move]) -> str:
    """As `moved_path`, unless the program was left behind, as a virtual environment often is."""
    new = moved_path(path, moves)
    return new if os.path.exists(new) or path.endswith((".py", ".sh")) else path


def with_moved_paths(manifest: Manifest, paths: Mapping[str, str]) -> Manifest:
    """The manifest, with new `paths` for old ones in every field that a new attempt is built from.

    Each attempt's own command, the config and the environment stay as they were recorded.
    """
    plain = jsonio.to_plain(manifest)
    fields = {name: moved(plain[name], paths) for name in _FIELDS_WITH_PATHS}
    new = jsonio.from_plain(plain | fields, Manifest)
    return replace(new, cwd=paths.get(manifest.cwd, new.cwd))


def moved(value: Any, paths: Mapping[str, str]) -> Any:
    """JSON data with new `paths` for old ones, also inside words such as `--out=/old/out`."""
    if isinstance(value, dict):
        return {key: moved(item, paths) for key, item in value.items()}
    if isinstance(value, list):
        return [moved(item, paths) for item in value]
    olds = sorted(filter(lambda old: old.strip("/"), paths), key=len, reverse=True)
    if not olds or not isinstance(value, str):
        return value
    pattern = rf"(?<![^\s=,:@'\"])({'|'.join(map(re.escape, olds))})(?![^/\s,:'\"])"
    return re.sub(pattern, lambda old: paths[old[1]], value)


def command_pieces(command: Sequence[str]) -> set[str]:
    """Each part of the command that could be a path."""
    return {piece for word in command for piece in (word, *re.split(r"[=,@\s]", word)) if piece}


def _former_runs_dirs(folder: Path, manifest: Manifest) -> Iterator[str]:
    """Where the runs folder may have been. Release 0.1 did not record that."""
    if folder.name != manifest.run_id or not os.path.isabs(manifest.cwd):
        return  # a node's folder, or a notebook's copy of its manifest
    cwd, given = Path(manifest.cwd), manifest.options.get("runs-dir")
    if manifest.runs_dir:
        yield manifest.runs_dir
    elif (folder / ORIGIN_FILE).exists():
        return  # its paths were chosen when it was pulled
    elif isinstance(given, str):
        yield os.path.realpath(cwd / os.path.expanduser(given))
    elif not cwd.is_relative_to(folder.parent.parent):
        root = Path(manifest.git.root) if manifest.git else cwd
        if manifest.git and (new_root := repository_root(folder)):
            yield str(root / folder.parent.relative_to(new_root))
        for project in (f for f in (cwd, *cwd.parents) if f.is_relative_to(root)):
            yield str(project / folder.parent.name)


def _moved_paths(manifest: Manifest, old_runs_dir: str, runs_dir: Path) -> dict[str, str]:
    """New paths for old, if the runs folder came here along with the run's directory."""
    if not os.path.isabs(old_runs_dir):
        return {}
    old = os.path.commonpath([os.path.dirname(old_runs_dir), manifest.cwd])
    new = os.path.normpath(runs_dir / os.path.relpath(old, old_runs_dir))
    if old in ("/", new) or not _has_project(manifest, old, new, runs_dir):
        return {}
    if manifest.git and within(old, manifest.git.root):
        root = os.path.normpath(os.path.join(new, os.path.relpath(manifest.git.root, old)))
        is_alike = os.path.relpath(new, root) == os.path.relpath(old, manifest.git.root)
        if is_alike and os.path.exists(f"{root}/.git"):
            old, new = manifest.git.root, root  # the whole repository came along
    # The second entry keeps a path from being moved twice, if the copy is inside the original.
    paths = {old: new, new: new, old_runs_dir: str(runs_dir)}
    cwd = moved(manifest.cwd, paths)
    for piece in command_pieces(manifest.command):
        before = os.path.normpath(os.path.join(manifest.cwd, piece))
        if within(before, old) or within(old, before) or "\0" in piece:
            continue
        if not os.path.isabs(piece):  # ../out
            if os.path.exists(after := os.path.normpath(os.path.join(cwd, piece))):
                paths[before] = after
        elif within(real := os.path.realpath(piece), old):  # by a link to the project
            paths[before] = new + real.removeprefix(old)
    return paths


def _has_project(manifest: Manifest, old: str, new: str, runs_dir: Path) -> bool:
    """Whether `new` has the run's script or, if it had none in `old`, other files of `old`."""
    if not os.path.isdir(new + manifest.cwd.removeprefix(old)):
        return False
    pieces = command_pieces(manifest.command)
    paths = (os.path.normpath(os.path.join(manifest.cwd, piece)) for piece in pieces)
    if scripts := [path for path in paths if path.endswith((".py", ".sh")) and within(path, old)]:
        return any(os.path.isfile(new + script.removeprefix(old)) for script in scripts)
    try:
        names = set(os.listdir(new)) - {runs_dir.relative_to(new).parts[0]}
        return bool(names & set(os.listdir(old)) if os.path.isdir(old) else names)
    except OSError:
        return False
