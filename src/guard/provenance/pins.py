"""Pins: copies of a project's code and configs, from which queued jobs run however it is edited.

agent/pinned.py has a pin's layout, and makes a Python read from it. Beside the copies lies the
record of the commit and the diff that they were taken from, which each run takes for its own.
"""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import Struct

from guard.agent.pinned import FILES, INDEX, Pin, is_same
from guard.core import clock, jsonio
from guard.core.atomic import sync_folder, write_atomic
from guard.core.errors import GuardError
from guard.provenance import code, fingerprints
from guard.provenance.code import RecordedCode
from guard.provenance.sources import source_files
from guard.provenance.startup import CaptureRequest
from guard.runs.lookup import all_runs
from guard.runs.markers import PINS_FOLDER
from guard.runs.run import RecordError, RunFolder, make_runs_dir

_RECORD = "code.json"
_SYNC_THREADS = 16


class _PinField(Struct):
    pin: str | None = None


def pin_folder(runs_dir: Path, pin: str) -> Path:
    return runs_dir / PINS_FOLDER / pin


def is_whole(folder: Path) -> bool:
    return (folder / INDEX).exists()


def create_pin(requests: list[CaptureRequest], runs_dir: Path, undo: ExitStack) -> Path:
    """Pin the code of these jobs. Unwinding `undo` deletes the pin. Raises GuardError."""
    paths = source_files(requests, runs_dir)
    folder = pin_folder(runs_dir, os.urandom(6).hex())
    make_runs_dir(runs_dir)
    folder.parent.mkdir(exist_ok=True)
    (folder.parent / ".gitignore").write_text("*\n")
    folder.mkdir(mode=0o700)  # a config may hold a secret
    undo.callback(shutil.rmtree, folder, ignore_errors=True)
    record = RunFolder(folder)
    record.inputs_dir.mkdir()
    found = code.record_if_in_git(record, requests[0], requests[0].redactor())
    write_atomic(folder / _RECORD, jsonio.encode(found))
    base = os.path.commonpath([os.path.realpath(requests[0].cwd), *map(os.path.dirname, paths)])
    _add(folder, base, paths, set())
    sync_folder(folder.parent)
    return folder


def extend_pin(folder: Path, requests: list[CaptureRequest], runs_dir: Path) -> None:
    """Add what later jobs need and the pin lacks. The files that it has stay as they are."""
    pin = Pin(str(folder))
    paths = [path for path in source_files(requests, runs_dir) if not pin.copy_of(path)]
    if outside := [path for path in paths if not pin.place_of(path)]:
        raise GuardError(
            f"{outside[0]} is outside the code that the sweep pinned; name a new sweep"
        )
    _add(folder, pin.base or "/", paths, pin.suffixes)


def pinned_at(folder: Path) -> str:
    return clock.stamp((folder / _RECORD).stat().st_mtime)


def _add(folder: Path, base: str, paths: list[str], suffixes: set[str]) -> None:
    def copy(path: str) -> None:
        target = folder / FILES / os.path.relpath(path, base)
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(target, Path(path).read_bytes(), mode=os.stat(path).st_mode & 0o700 | 0o400)

    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        list(pool.map(copy, paths))
    names = "/".join(sorted(suffixes | {os.path.splitext(path)[1] for path in paths}))
    write_atomic(folder / INDEX, os.fsencode(f"{os.path.relpath(base, folder)}\n{names}"))


def changed_files(folder: Path) -> Iterator[str]:
    """The project's files that are no longer as they were pinned."""
    pin = Pin(str(folder))
    for parent, folders, names in os.walk(pin.files):
        folders[:] = (name for name in folders if name != "__pycache__")
        for copy in (f"{parent}/{name}" for name in names):
            if not is_same(copy, original := pin.base + copy.removeprefix(pin.files)):
                yield original


def read_record(folder: Path) -> RecordedCode | None:
    """None if the project is not in git."""
    return jsonio.decode((folder / _RECORD).read_bytes(), RecordedCode | None)  # type: ignore[arg-type]


def copy_record(folder: Path, run: RunFolder) -> RecordedCode | None:
    """As `code.record_if_in_git`, with what was found when the code was pinned."""
    found = read_record(folder)
    if found and found.git.diff:
        diff = folder / found.git.diff
        write_atomic(run.path / found.git.diff, diff.read_bytes(), mode=diff.stat().st_mode & 0o777)
    fingerprints.copy(RunFolder(folder), run)
    return found


def unused_pins(runs_dir: Path, removed: set[RunFolder]) -> list[Path]:
    """Those that no run has, once these are gone. To delete them, hold the lock `submit`."""
    pins = {path for path in (runs_dir / PINS_FOLDER).glob("*") if path.is_dir()}
    for run in set(all_runs(runs_dir)) - removed if pins else ():
        with suppress(RecordError):
            pins.discard(pin_folder(runs_dir, run.read_manifest_as(_PinField).pin or ""))
    return sorted(pins)
