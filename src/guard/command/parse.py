"""Split a command line into its launchers, the script that they start, and its arguments."""

import os
import re
from pathlib import Path

from msgspec import Struct

from guard.command.launchers import (
    PYTHON_LAUNCHERS,
    SHELLS,
    TAKES_A_COMMAND,
    count_python_options,
    is_python,
)
from guard.core.units import MIB

_MAX_SCRIPT_BYTES = MIB
_SUBCOMMANDS = ("run", "launch")  # as in `uv run` and `accelerate launch`
_SHELL_OPERATORS = ("&&", "||", ";", "|", "&", ">", ">>", "2>", "2>&1", "&>")


class Invocation(Struct):
    programs: list[str]  # from the outermost launcher to the script or module
    launcher_arguments: list[str]  # of all the programs but the last
    arguments: list[str]  # the script's own

    @property
    def script(self) -> str:
        return self.programs[-1] if self.programs else ""


def parse_command(command: list[str]) -> Invocation:
    invocation = Invocation([], [], command)
    while invocation.arguments:
        program, *rest = invocation.arguments
        invocation.programs.append(program)
        name = os.path.basename(program)
        if is_python(name):
            start = count_python_options(rest)
        elif name in SHELLS:
            start = next((i for i, word in enumerate(rest) if word[:1] != "-"), len(rest))
            if 0 < start < len(rest) and rest[start - 1].endswith("c"):
                rest[start:] = _training_command(rest[start])
        elif name in TAKES_A_COMMAND:
            start = _count_launcher_options(rest)
        else:
            invocation.arguments = rest
            break
        invocation.launcher_arguments += rest[:start]
        invocation.arguments = rest[start:]
    return invocation


def script_name(command: list[str]) -> str | None:
    """The name of the Python script or module that a process runs, and never code or arguments."""
    if not is_python(os.path.basename(command[0])):
        return None
    start = 1 + count_python_options(command[1:])
    if start >= len(command) or command[start] == "-" or re.fullmatch(r"-\w*c", command[start - 1]):
        return None
    return os.path.basename(command[start])


def script_file(command: list[str], cwd: Path) -> Path | None:
    """The file of the script, or of `python -m MODULE`, if it can be found from `cwd`."""
    name = parse_command(command).script
    module = name.replace(".", "/")
    paths = (cwd / path for path in (name, f"{module}.py", f"{module}/__main__.py"))
    return next(filter(os.path.isfile, paths), None)


def script_text(command: list[str], cwd: Path) -> str:
    """The script's source; empty if there is no such file, or it cannot be read."""
    path = script_file(command, cwd)
    if path is None or not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        return file.read(_MAX_SCRIPT_BYTES).decode(errors="replace")


def _count_launcher_options(words: list[str]) -> int:
    """How many of a launcher's arguments come before the command that it starts.

    Launchers have too many options to list, so this looks for the first word that could be a
    program.
    """
    for index, (previous, word) in enumerate(zip(["", *words], words, strict=False)):
        may_be_a_value = previous.startswith("-") and "=" not in previous
        if word.startswith("-") or "=" in word or previous == "--python":
            continue
        if _is_program(word) or previous in ("-m", "--module", "--no-python", "--no_python", "--"):
            return index
        if not may_be_a_value and word not in _SUBCOMMANDS and not word[:1].isdigit():
            return index
    return len(words)


def _is_program(word: str) -> bool:
    name = os.path.basename(word)
    return name.endswith((".py", ".sh")) or is_python(name) or name in PYTHON_LAUNCHERS | SHELLS


def _training_command(line: str) -> list[str]:
    """The words of the first command in a shell line that runs a script; empty if none does."""
    import shlex

    try:
        words = shlex.split(line.replace(";", " ; "), comments=True)
    except ValueError:
        return []
    start = next((i for i, word in enumerate(words) if _is_program(word)), len(words))
    end = next((i for i in range(start, len(words)) if words[i] in _SHELL_OPERATORS), len(words))
    return words[start:end]
