"""Add arguments to a command, or replace them, so that they reach its script."""

import os
import re
import shlex
from itertools import takewhile
from pathlib import Path

from guard.command.arguments import Argument, parse_arguments, parse_options
from guard.command.launchers import SHELLS
from guard.command.parse import parse_command, script_text
from guard.core.errors import GuardError

_USES_SHELL_ARGUMENTS = r"\$\{?[@*1-9]|\bgetopts\b"


def with_arguments(command: list[str], cwd: Path, added: list[str]) -> list[str]:
    """The command with `added` at the end, where they override earlier arguments.

    Raises GuardError if the script would never see them.
    """
    call = parse_command(command)
    if not added:
        return command
    if call.programs[-1].endswith(".sh") and not re.search(
        _USES_SHELL_ARGUMENTS, script_text(command, cwd)
    ):
        raise GuardError(f'{call.programs[-1]} ignores its arguments; pass them on with "$@"')
    line = shell_line_index(command)
    if line is None or re.search(_USES_SHELL_ARGUMENTS, command[line]):
        return [*command, *added]
    if not _ends_with(command[line], [call.programs[-1], *call.arguments]):
        raise GuardError(
            f"cannot add {shlex.join(added)} to a shell line that does not end with the script; "
            "have the script read GUARD_CHECKPOINT, and add --self-resuming"
        )
    return [*command[:line], f"{command[line].rstrip()} {shlex.join(added)}", *command[line + 1 :]]


def with_options(command: list[str], cwd: Path, options: list[str]) -> list[str]:
    """Like `with_arguments`, but an option that the script already has is replaced in place."""
    command, added = list(command), []
    for option in parse_options(options):
        words = [argument.word for argument in option]
        spans = _find_option(command, option)
        for start, end in reversed(spans):
            command[start:end] = words if (start, end) == spans[-1] else []
        if not spans:
            added += words
    return with_arguments(command, cwd, added)


def given_values(command: list[str], options: list[str]) -> list[str]:
    """The value that the command last gives to each of these options, where it has the option."""
    spans = (s for option in parse_options(options) for s in _find_option(command, option)[-1:])
    found = (parse_arguments(command[start:end]) for start, end in spans)
    return [values[-1].word if values else first.value or "" for first, *values in found]


def _find_option(command: list[str], option: list[Argument]) -> list[tuple[int, int]]:
    """The slices of `command` in which the script is given this option, with whatever value."""
    if shell_line_index(command) is not None:
        return []
    given = parse_arguments(parse_command(command).arguments)
    offset = len(command) - len(given)
    wanted, *values = option
    value_count = len(values) if wanted.value is None else 1
    spans = []
    for start, argument in enumerate(given):
        if _spelling(argument) != _spelling(wanted):
            continue
        following = given[start + 1 : start + 1 + value_count] if argument.is_bare_flag else []
        found = [argument, *takewhile(lambda value: not value.is_flag, following)]
        # `--set ckpt=…` replaces only a `--set` of the same key.
        if values and values[0].is_pair and not any(f"{values[0].name}=" in a.word for a in found):
            continue
        spans.append((offset + start, offset + start + len(found)))
    return spans


def _spelling(argument: Argument) -> tuple[str, str]:
    """What two arguments share if they are the same option, as `--a-b` and `--a_b=1` are."""
    if argument.name:
        return "option", argument.name.lstrip("+").replace("_", "-")
    return "positional", argument.word


def shell_line_index(command: list[str]) -> int | None:
    """The index of LINE, if the command is of the form `bash -c LINE`."""
    call = parse_command(command)
    if SHELLS.isdisjoint(map(os.path.basename, call.programs)):
        return None
    flags = (at for at, word in enumerate(command[:-1]) if re.fullmatch(r"-[a-z]*c", word))
    return next((at + 1 for at in flags if command[at] in call.launcher_arguments), None)


def _ends_with(line: str, words: list[str]) -> bool:
    try:
        return shlex.split(line)[-len(words) :] == words
    except ValueError:
        return False
