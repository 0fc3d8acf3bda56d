"""Passing added options to a Hugging Face script that is started as `script.py args.json`.

Such a script reads the file only if it is the one argument. So it gets a temporary copy of the
file, with the options in it.
"""

import json
import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from msgspec.structs import replace

from guard.command.arguments import parse_options
from guard.command.parse import parse_command, script_text
from guard.core.errors import GuardError
from guard.runs.run import RunFolder
from guard.supervisor.job import Job
from guard.supervisor.session import Session

_READS_FILE = r"\.parse_(json|yaml)_file\("


@contextmanager
def with_options_in_file(session: Session, job: Job) -> Iterator[Job]:
    """Yield `job`, set to run with such a copy if its script needs one. Raises GuardError."""
    arguments = parse_command(job.command).arguments
    if not _has_file_and_options(job, arguments):
        yield job
        return
    original = job.cwd / arguments[0]
    settings = _read(original)
    with tempfile.TemporaryDirectory(prefix="guard-") as private:  # it may hold a secret
        copy = Path(private, original.name)

        def write_copy(run: RunFolder) -> None:
            options = replace(job, command=arguments).arguments(job.run or run)[1:]
            dump = json.dumps if copy.suffix == ".json" else yaml.safe_dump
            copy.write_text(dump(settings | _as_settings(options, settings)))

        with session.before_each_child(write_copy):
            yield replace(job, runs_as=_with_only(job.command, arguments, str(copy)))


def _has_file_and_options(job: Job, arguments: list[str]) -> bool:
    return (
        len(arguments) > 1
        and arguments[0].endswith((".json", ".yaml", ".yml"))
        and all(option[0].is_flag for option in parse_options(arguments[1:]))
        and re.search(_READS_FILE, script_text(job.command, job.cwd)) is not None
    )


def _read(path: Path) -> dict[str, Any]:
    try:
        load = json.loads if path.suffix == ".json" else yaml.safe_load
        settings = load(path.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        why = error.strerror if isinstance(error, OSError) else "it does not parse"
        raise GuardError(f"cannot read the script's arguments in {path}: {why}") from None
    if not isinstance(settings, dict):
        raise GuardError(f"{path} does not hold the script's arguments by name")
    return settings


def _as_settings(options: list[str], old: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for flag, *rest in parse_options(options):
        words = [argument.word for argument in rest] if flag.value is None else [flag.value]
        values = [_typed(word) for word in words] or [True]
        is_list = len(values) > 1 or isinstance(old.get(flag.key), list)
        settings[flag.key] = values if is_list else values[0]
    return settings


def _typed(word: str) -> Any:
    """A number, a boolean or any other JSON as what it spells, and the rest as text."""
    with suppress(ValueError):
        return json.loads(word.lower() if word in ("True", "False") else word)
    return word


def _with_only(command: list[str], arguments: list[str], path: str) -> list[str]:
    """The command with `path` in place of its script's arguments, which end it or a shell line."""
    if command[-len(arguments) :] == arguments:
        return [*command[: -len(arguments)], path]
    start, found, _ = command[-1].rpartition(f" {shlex.quote(arguments[0])} ")
    if not found or shlex.split(command[-1])[-len(arguments) :] != arguments:
        raise GuardError(f"cannot add options to {arguments[0]} in this shell line")
    return [*command[:-1], f"{start} {shlex.quote(path)}"]
