"""The script that a job runs: what its text shows, and how to give it more arguments."""

import os
import re
import shlex
from pathlib import Path

from guard.command.parse import parse_command
from guard.command.script import script_text
from guard.core.errors import GuardError

_SHELL_ARGUMENTS = r"\$\{?[@*1-9]|\bgetopts\b"


def with_arguments(command: list[str], cwd: Path, added: list[str]) -> list[str]:
    """The job's command with `added` last, where they win. Raises GuardError if the script would
    never see them."""
    call = parse_command(command)
    if not added:
        return command
    if call.programs[-1].endswith(".sh") and not re.search(
        _SHELL_ARGUMENTS, script_text(command, cwd)
    ):
        raise GuardError(f'{call.programs[-1]} ignores its arguments; pass them on with "$@"')
    line = _shell_line(command)
    if line is None or re.search(_SHELL_ARGUMENTS, command[line]):
        return [*command, *added]
    if not _ends_with(command[line], [call.programs[-1], *call.arguments]):
        raise GuardError(
            f"cannot add {shlex.join(added)} to a shell line that does not end with the script; "
            "have the script read GUARD_CHECKPOINT, and add --self-resuming"
        )
    return [*command[:line], f"{command[line].rstrip()} {shlex.join(added)}", *command[line + 1 :]]


def with_options(command: list[str], cwd: Path, options: list[str]) -> list[str]:
    """As `with_arguments`, but an option that the script is given already is replaced."""
    command, added = list(command), []
    for option in split_options(options):
        spans = _spans(command, option)
        for start, end in reversed(spans):
            command[start:end] = option if (start, end) == spans[-1] else []
        added += [] if spans else option
    return with_arguments(command, cwd, added)


def given_values(command: list[str], options: list[str]) -> list[str]:
    """What the script's arguments already give for any of these options."""
    spans = (span for option in split_options(options) for span in _spans(command, option)[-1:])
    words = (command[start:end] for start, end in spans)
    return [word[-1] if len(word) > 1 else word[0].partition("=")[2] for word in words]


def split_options(words: list[str]) -> list[list[str]]:
    """Each flag with its values, and each `key=value` that follows no flag."""
    options: list[list[str]] = []
    for word in words:
        last = options[-1] if options else [""]
        takes_it = _is_flag(last[0]) and "=" not in last[0] and (len(last) == 1 or "=" not in word)
        if takes_it and not _is_flag(word):
            last.append(word)
        else:
            options.append([word])
    return options


def _spans(command: list[str], option: list[str]) -> list[tuple[int, int]]:
    """Where the script's arguments hold this option, as `--key value` or as `--key=value`."""
    first = len(command) - len(parse_command(command).arguments)
    if _shell_line(command) is not None:
        return []
    if len(option) == 1 and not _is_flag(option[0]) and "=" not in option[0]:
        return [(at, at + 1) for at in range(first, len(command)) if command[at] == option[0]]
    value_count = len(option) - 1 or int("=" in option[0])
    inner_key = option[1].partition("=")[0] if len(option) > 1 and "=" in option[1] else None
    spans = []
    for start in range(first, len(command)):
        if _key(command[start]) != _key(option[0]):
            continue
        end = start + 1
        while "=" not in command[start] and end <= start + value_count and end < len(command):
            if _is_flag(command[end]):
                break
            end += 1
        # `--set ckpt=…` takes the place of no other `--set`.
        if inner_key is None or any(f"{inner_key}=" in word for word in command[start:end]):
            spans.append((start, end))
    return spans


def _key(word: str) -> str:
    return word.partition("=")[0].lstrip("+").replace("_", "-")


def _is_flag(word: str) -> bool:
    return re.match(r"--?[^\W\d]|--$", word) is not None


def _shell_line(command: list[str]) -> int | None:
    """The index of the line in `bash -c LINE`."""
    call = parse_command(command)
    if not any(re.fullmatch(r"(ba|da|z)?sh", os.path.basename(name)) for name in call.programs):
        return None
    flags = (at for at, word in enumerate(command[:-1]) if re.fullmatch(r"-[a-z]*c", word))
    return next((at + 1 for at in flags if command[at] in call.launcher_arguments), None)


def _ends_with(line: str, words: list[str]) -> bool:
    try:
        return shlex.split(line)[-len(words) :] == words
    except ValueError:
        return False
