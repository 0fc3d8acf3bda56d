"""The file and the text of the script that a command runs."""

import os
from pathlib import Path

from guard.command.parse import parse_command
from guard.core.units import MIB

_MAX_SCRIPT_BYTES = MIB


def script_file(command: list[str], cwd: Path) -> Path | None:
    """The script behind any launchers, or the file of `python -m MODULE`, if it is under `cwd`."""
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
