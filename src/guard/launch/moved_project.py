"""What an attempt needs in a project that was copied or moved, beyond guard.runs.moves."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from guard.command.parse import script_file
from guard.command.places import mentioned_paths
from guard.core import jsonio
from guard.core.errors import GuardError
from guard.core.paths import shown, within
from guard.core.units import MIB
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.moves import moved_path
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.runs.writer import amend_checkpoints
from guard.supervisor.job import Job
from guard.supervisor.session import Session


def record_moved_checkpoints(run: RunFolder) -> None:
    """Add their new paths to the ledger, since the next attempt's tracker carries on from that."""
    if run.read_moves():
        written = {c.number: c.path for c in jsonio.read_lines(run.checkpoints_file, Checkpoint)}
        if moved := [c for c in recorded_checkpoints(run) if c.path != written.get(c.number)]:
            amend_checkpoints(run, moved)


def check_for_former_paths(session: Session, run: RunFolder, job: Job) -> None:
    """Look for the checkpoints' old folder where guard cannot change it: in files and links.

    Raises GuardError if the original run is still in that place.
    """
    if not (moves := run.read_moves()):
        return
    saved = [c.path for c in recorded_checkpoints(run) if os.path.isabs(c.path)]
    for file, path in _named_paths(job):
        now = moved_path(path, moves)
        if now == path or not any(within(checkpoint, now) for checkpoint in saved):
            continue
        message = f"{file} names {path}, where the project was before it came here"
        if any(os.path.isdir(os.path.join(move.runs_dir, run.id)) for move in moves):
            raise GuardError(
                f"{message}, so this could overwrite the original's checkpoints.\n"
                "Change that path. If it is in a config, also add --config with that file."
            )
        session.console.warn(f"warning: {message}; the script may save there.")
        return


def _named_paths(job: Job) -> Iterator[tuple[str, str]]:
    """Each absolute path in the script, the command's files and the links that any of them uses."""
    script = script_file(job.command, job.cwd)
    files = [*([str(script)] if script else []), *mentioned_paths(job.command, str(job.cwd))]
    texts = {file: _text_of(file) for file in filter(os.path.isfile, files)}
    for file, text in texts.items():
        yield from ((shown(file), path) for path in _absolute_paths_in(text))
    words = set(re.findall(r"[\w.-]+", " ".join([*job.command, *texts.values()])))
    with suppress(OSError):
        for name in sorted(words.intersection(os.listdir(job.cwd))):
            if (job.cwd / name).is_symlink():
                yield f"the link {name}", os.path.realpath(job.cwd / name)


def _text_of(file: str) -> str:
    with suppress(OSError), open(file, "rb") as opened:
        if os.path.getsize(file) <= MIB:
            return os.fsdecode(opened.read())
    return ""


def _absolute_paths_in(text: str) -> list[str]:
    quoted = re.findall(r"""["'](/[^"'\n{%]*)""", text)
    bare = re.findall(r"(?<=[\s=])/[^\s\"'{%$]*", text)
    return [os.path.normpath(path) for path in (*quoted, *bare) if "\0" not in path]
