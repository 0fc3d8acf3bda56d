"""The checkpoints that a trial might save over, whoever made them."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from guard.checkpoints.arguments import named_places
from guard.checkpoints.names import within
from guard.checkpoints.units import Snapshot, Units
from guard.core.units import MIB
from guard.supervisor.job import Job
from guard.workflows.scripts import script_text

_NOT_SEARCHED = re.compile(
    r"\.(?!.*(?:ckpt|checkpoint)).*|(?:site|dist)-packages|node_modules|__pycache__|guard-runs"
    r"|\d{8}-\d{6}__.*"
)
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")
_DATASET_FILE = re.compile(
    r"(?i)(?!.*(?:ckpt|checkpoint|model))(?:.*/)?data(?:sets?)?/.*\.(?:bin|npz|h5)"
)
_ABOUT_OUTPUT = re.compile(r"(?i)out|save|ckpt|checkpoint|result")
_ABOUT_INPUT = re.compile(r"(?i)pretrain|name_or_path")
_NO_OUTPUT_FOLDER = re.compile(r"/[^/]*|/(?:proc|sys)/.*")
_DISTANT_PATH = re.compile(r"""(?<=["'\s=])(?:~|\.\.)?/[^\s"'{$*,;)]+""")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py", ".ini", ".cfg")


def own_places(job: Job) -> list[str]:
    """Where guard exec would look for this job's checkpoints."""
    search, cwd = job.search, os.path.realpath(job.cwd)
    watched = [os.path.realpath(folder) for folder in search.watch]
    return watched if search.watch_only else [cwd, *watched, *named_places(job.command, cwd)]


def spelled_places(job: Job) -> list[str]:
    """Those outside the project that the script or its configs seem to name for output."""
    lines = (line for text in _texts(job) for line in text.splitlines())
    paths = (
        os.path.realpath(job.cwd / os.path.expanduser(path))
        for line in lines
        if _ABOUT_OUTPUT.search(line) and not _ABOUT_INPUT.search(line)
        for path in _DISTANT_PATH.findall(line.replace("\0", " "))
    )
    cwd = os.path.realpath(job.cwd)
    return [path for path in paths if not (_NO_OUTPUT_FOLDER.fullmatch(path) or within(cwd, path))]


def find_existing(job: Job, places: list[str], heed: Callable[[], None]) -> dict[str, Snapshot]:
    """By unit, and none that is empty. `heed` is called often, and may raise to give up."""
    units, seen = Units(job.search), {str(job.settings.runs_dir)}
    found: dict[str, Snapshot] = {}
    for place in places:
        for unit in _units_under(place, units, seen, heed):
            with suppress(OSError):
                if unit not in found and (snapshot := units.snapshot(unit)) and snapshot.files:
                    found[unit] = snapshot
    return found


def _texts(job: Job) -> Iterator[str]:
    yield script_text(job)
    named = (word.rpartition("=")[2] for word in job.command[1:])
    for name in [*named, *job.settings.paths("config")]:
        if name.endswith(_CONFIG_SUFFIXES) and os.path.isfile(job.cwd / name):
            with suppress(OSError), open(job.cwd / name, errors="replace") as file:
                yield file.read(MIB)


def _units_under(top: str, units: Units, seen: set[str], heed: Callable[[], None]) -> Iterator[str]:
    if os.path.isfile(top):
        yield from filter(None, [units.of_file(top)])
    folders = [top]
    while folders:
        if (folder := folders.pop()) in seen:
            continue
        seen.add(folder)
        heed()
        with suppress(OSError), os.scandir(folder) as entries:  # gone, or closed to the trial too
            for entry in entries:
                path = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                if not os.path.isdir(path) if entry.is_symlink() else not entry.is_dir():
                    is_data = _DATASET_FILE.fullmatch(entry.path.removeprefix(f"{top}/"))
                    yield from filter(None, [None if is_data else units.of_file(path)])
                elif _is_skipped(entry.path, units) or within(folder, path):
                    continue
                elif _is_one_checkpoint(path, units):
                    yield path
                else:
                    folders.append(path)


def _is_skipped(folder: str, units: Units) -> bool:
    is_environment = any(os.path.exists(f"{folder}/{sign}") for sign in _ENVIRONMENT_SIGNS)
    name = os.path.basename(folder)
    return is_environment or units.ignores(folder) or bool(_NOT_SEARCHED.fullmatch(name))


def _is_one_checkpoint(folder: str, units: Units) -> bool:
    return units.is_checkpoint_folder(folder) and units.snapshot(folder) is not None
