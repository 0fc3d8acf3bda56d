"""Finds the Python interpreter that the child runs under, which need not be guard's own."""

import os
from pathlib import Path

from guard.command.launchers import ENVIRONMENT_RUNNERS, VENV_RUNNERS, is_python
from guard.command.parse import parse_command
from guard.core.errors import StartError
from guard.core.paths import upward


def choose_python(flag: str | None, cwd: Path) -> str:
    """The interpreter for a .py script. Symlinks are not resolved: that would escape a venv."""
    if flag is not None:
        return _python_from_flag(flag, cwd)
    environments = [os.environ.get("VIRTUAL_ENV"), _conda_environment()]
    found = (
        _first_python([cwd / folder for folder in environments if folder])
        or _project_python(cwd)
        or _which("python", cwd)
        or _which("python3", cwd)
    )
    if not found:
        raise StartError("found no python or python3 on PATH; name one with --python", 127)
    return found


def python_of(command: list[str], cwd: Path) -> str | None:
    """The interpreter that a command other than a .py script will use, or None if unknown."""
    programs = parse_command(command).programs
    runners = {os.path.basename(program) for program in programs}
    if runners.intersection(ENVIRONMENT_RUNNERS):
        return None  # they pick an environment by rules of their own
    if runners.intersection(VENV_RUNNERS):
        return _project_python(cwd)
    for program in programs:
        path = _which(program, cwd)
        if path and (python := path if is_python(path) else _shebang_python(path, cwd)):
            return python
    try:
        return choose_python(None, cwd)
    except StartError:
        return None


def _python_from_flag(flag: str, cwd: Path) -> str:
    typed = os.path.expanduser(flag)
    path = cwd / typed
    if found := _which(typed, cwd) or _first_python([path]) or _which(str(path), cwd):
        return found
    if os.path.isdir(path):
        raise StartError(f"--python {flag}: that folder has no working bin/python", 127)
    if os.path.exists(path):
        raise StartError(f"--python {flag}: that file is not executable", 126)
    raise StartError(f"--python {flag}: no such interpreter, command or environment", 127)


def _conda_environment() -> str | None:
    """The active conda environment, unless it is base, which every shell activates by default."""
    return None if os.environ.get("CONDA_DEFAULT_ENV") == "base" else os.environ.get("CONDA_PREFIX")


def _project_python(cwd: Path) -> str | None:
    return _first_python([folder / ".venv" for folder in upward(cwd)])


def _first_python(environments: list[Path]) -> str | None:
    return _first_executable([folder / "bin/python" for folder in environments])


def _which(program: str, cwd: Path) -> str | None:
    # Importing shutil for shutil.which would add 3 ms to the start.
    folders = [""] if "/" in program else os.get_exec_path()
    return _first_executable([cwd / folder / program for folder in folders])


def _first_executable(paths: list[Path]) -> str | None:
    return next((str(p) for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), None)


def _shebang_python(path: str, cwd: Path) -> str | None:
    try:
        with open(path, "rb") as file:
            first, second, *_ = [*os.fsdecode(file.read(4096)).split("\n"), ""]
    except OSError:
        return None
    if not first.startswith("#!"):
        return None
    words = first[2:].split()
    if second.startswith("'''exec' "):  # installers write this for a long path or one with spaces
        words = [second.removeprefix("'''exec' ").partition(' "$0"')[0].strip("\"'")]
    return next((_which(word, cwd) for word in words if is_python(word)), None)
