"""Telling the user's own code from that of libraries, and this process from the run's others."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_GUARD = os.path.dirname(os.path.dirname(__file__)) + "/"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_FIRST_FOLDER = os.getcwd() if os.path.exists(".") else "/"

_targets: dict[str, bool] = {}
_project_files: dict[tuple[str, str, int], bool] = {}


def is_installed(path: str) -> bool:
    return "/site-packages" in path or "/dist-packages" in path


def is_standard_file(file: str) -> bool:
    """Whether it is Python's own, guard's, or no source file at all."""
    is_python = file.startswith(_STANDARD_LIBRARY) and not is_installed(file)
    return is_python or file.startswith(_GUARD) or not file.endswith(".py")


def is_project_file(file: str) -> bool:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    key = file, spec.name if spec else "torch", len(sys.path)
    if key not in _project_files:  # a snapshot asks about thousands of modules, several times
        _project_files[key] = _is_project_file(file, key[1].partition(".")[0])
    return _project_files[key]


def _is_project_file(file: str, package: str) -> bool:
    if is_standard_file(file):
        return False
    if (installed := installed_as(file)) is None:
        return True
    # A package that was installed, and is run with -m. A launcher is run so too.
    return package not in ("torch", "accelerate") and installed.startswith(f"{package}/")


def installed_as(file: str) -> str | None:
    """Its path below the folder that an installer put it in, or None if none did."""
    if is_installed(file):
        return file.rpartition("-packages/")[2]
    folders = (one for one in sys.path if file.startswith(f"{one}/") and _is_target(one))
    return next((file[len(folder) + 1 :] for folder in folders), None)


def _is_target(folder: str) -> bool:
    """Whether it is a folder of installed packages by another name, as `pip --target` makes."""
    if folder not in _targets:
        may_be = os.path.isdir(folder) and os.path.abspath(folder) != _FIRST_FOLDER
        _targets[folder] = may_be and any(n.endswith(".dist-info") for n in os.listdir(folder))
    return _targets[folder]


def is_project_module(module: object) -> bool:
    """A module of a library's package is not, wherever its file is: torch.compile writes some."""
    if (file := _file_of(module)) is None or not is_project_file(file):
        return False
    package = _file_of(sys.modules.get(str(vars(module).get("__name__")).partition(".")[0]))
    return package is None or not installed_as(package) or is_project_file(package)


def _file_of(module: object) -> str | None:
    file = vars(module).get("__file__") if type(module) is type(sys) else None
    return file if isinstance(file, str) else None


def namespaces() -> dict[str, dict[str, Any]]:
    """By name, the globals of each of the project's modules."""
    modules = [vars(one) for one in list(sys.modules.values()) if is_project_module(one)]
    # `runpy` leaves a copy in sys.modules, as in a spawned process. Functions have the original.
    spawned = (v for one in modules if one["__name__"] == "__mp_main__" for v in one.values())
    members = (m for v in spawned for m in (vars(v).values() if type(v) is type else [v]))
    defining = [member.__globals__ for member in members if type(member) is type(stack)]
    running = [frame.f_globals for frame in stack(sys._getframe())]
    found = (*modules, *defining, *running)
    return {one["__name__"]: one for one in found if is_project_file(one.get("__file__") or "")}


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_called_by_project() -> bool:
    return any(is_project_file(frame.f_code.co_filename) for frame in stack(sys._getframe()))


def portable(file: str) -> str:
    """A path that stays the same if the project is moved, or its packages are installed anew."""
    return installed_as(absolute(file)) or relative(absolute(file))


def absolute(path: str) -> str:
    """From the folder in which the process began."""
    return os.path.normpath(os.path.join(_FIRST_FOLDER, path))


def relative(path: str) -> str:
    """From that folder, if it lies in there."""
    return "." if path == _FIRST_FOLDER else path.removeprefix(f"{_FIRST_FOLDER}/")


def process_name() -> str:
    """What tells this process from others with the same command: its rank, however it began."""
    process = sys.modules.get("multiprocessing.process")
    name = process.current_process().name if process else "MainProcess"
    if name != "MainProcess":  # mp.spawn's ranks set their variables themselves, later
        return str(name)
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")


def rank_and_world_size() -> tuple[int, int]:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return 0, 1
