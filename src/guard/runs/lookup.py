"""Finding the runs folder, and the run that a user means."""

import os
import re
from pathlib import Path

from msgspec import Struct

from guard.core.errors import GuardError, UsageError
from guard.core.paths import real_path, upward
from guard.runs.run import RUNS_DIR_NAME, RecordError, RunFolder

_HEAD_BYTES = 256


class _NameAndStart(Struct):
    name: str
    started_at: str


def default_runs_dir(cwd: Path) -> Path:
    """The nearest `guard-runs` at or above `cwd` in its repository, or else a new one in `cwd`."""
    candidates = (folder / RUNS_DIR_NAME for folder in upward(cwd))
    return real_path(next((path for path in candidates if path.is_dir()), cwd / RUNS_DIR_NAME))


def all_runs(runs_dir: Path) -> list[RunFolder]:
    """The runs in order of their ids. Generated ids begin with the start time."""
    try:
        with os.scandir(runs_dir) as entries:
            folders = [e.name for e in entries if e.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    names = [name for name in folders if "__" in name or is_run(runs_dir / name)]
    return [RunFolder(runs_dir / name) for name in sorted(names) if not name.startswith(".")]


def is_run(folder: Path | str) -> bool:
    """Whether it holds a manifest of guard's. The user's folders may have a manifest.json too."""
    try:
        with open(f"{folder}/manifest.json", "rb", buffering=0) as manifest:
            head = manifest.read(_HEAD_BYTES)
    except OSError:
        return False
    return b'"schema_version"' in head and b'"guard_version"' in head


def start_order(run_id: str, started_at: str) -> tuple[str, str]:
    """A key that sorts runs by start. A generated id gives the start, but only to a second."""
    generated = re.match(r"\d{8}-\d{6}(?=__)", run_id)
    second = generated[0] if generated else re.sub("[-:]", "", started_at[:19]).replace("T", "-")
    return second, started_at


def find_run(runs_dir: Path, reference: str | None) -> RunFolder:
    """The run with this id, folder, name or unique id prefix; or, given none, the newest."""
    if reference is None:
        return _newest(runs_dir)
    for path in (runs_dir / reference, Path(reference)):
        run = RunFolder(real_path(path))
        if os.path.exists(run.manifest_file):
            return run
    if named := runs_named(runs_dir, reference):
        return named[-1]
    prefixed = [run for run in all_runs(runs_dir) if reference and run.id.startswith(reference)]
    if len(prefixed) > 1:
        ids = ", ".join(run.id for run in prefixed[-5:])
        more = " and more" if len(prefixed) > 5 else ""
        raise UsageError(f"{reference!r} could be any of {ids}{more}")
    if not prefixed:
        raise GuardError(f"no run {reference!r} in {runs_dir}; see guard ls")
    return prefixed[0]


def runs_named(runs_dir: Path, name: str) -> list[RunFolder]:
    """The runs with this name, oldest first."""
    return runs_by_name(runs_dir).get(name, [])


def runs_by_name(runs_dir: Path) -> dict[str, list[RunFolder]]:
    """The runs with each name, oldest first."""
    heads = ((run, head) for run in all_runs(runs_dir) if (head := _name_and_start(run)))
    found: dict[str, list[RunFolder]] = {}
    for run, head in sorted(heads, key=lambda pair: pair[1].started_at):
        found.setdefault(head.name, []).append(run)
    return found


def no_runs_message(runs_dir: Path) -> str:
    from guard.runs.register import registered

    if set(registered()) - {runs_dir}:
        return f"no runs in {runs_dir}; for those of other projects: guard ls --all-projects"
    return f"no runs in {runs_dir}; start one with: guard exec train.py"


def _newest(runs_dir: Path) -> RunFolder:
    latest = RunFolder(real_path(runs_dir / "latest"))
    if latest.runs_dir == runs_dir and os.path.exists(latest.manifest_file):
        return latest
    if runs := all_runs(runs_dir):
        return max(runs, key=_start)
    raise GuardError(no_runs_message(runs_dir))


def _start(run: RunFolder) -> tuple[str, str]:
    found = _name_and_start(run)
    return start_order(run.id, found.started_at if found else "")


def _name_and_start(run: RunFolder) -> _NameAndStart | None:
    try:
        return run.read_manifest_as(_NameAndStart)
    except RecordError:
        return None
