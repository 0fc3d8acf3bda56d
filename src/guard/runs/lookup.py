"""Finding the runs folder, and the run that a user means."""

import os
from pathlib import Path

from msgspec import Struct

from guard.core.errors import GuardError, UsageError
from guard.core.project import upward
from guard.runs.folder import RecordError, RunFolder

RUNS_DIR_NAME = "guard-runs"


class _Label(Struct):
    name: str
    started_at: str


def default_runs_dir(cwd: Path) -> Path:
    """The nearest `guard-runs` at or above `cwd` in its repository, or else a new one in `cwd`."""
    candidates = (folder / RUNS_DIR_NAME for folder in upward(cwd))
    return next((path for path in candidates if path.is_dir()), cwd / RUNS_DIR_NAME).resolve()


def all_runs(runs_dir: Path) -> list[RunFolder]:
    """The runs in order of their ids, which is by start, to the second."""
    try:
        with os.scandir(runs_dir) as entries:
            names = [e.name for e in entries if e.is_dir(follow_symlinks=False) and "__" in e.name]
    except FileNotFoundError:
        return []
    return [RunFolder(runs_dir / name) for name in sorted(names) if not name.startswith(".")]


def find_run(runs_dir: Path, reference: str | None) -> RunFolder:
    """The run with this id, folder, name or unique id prefix; or, given none, the newest."""
    if reference is None:
        return _newest(runs_dir)
    for path in (runs_dir / reference, Path(reference)):
        run = RunFolder(Path(os.path.realpath(path)))
        if os.path.exists(run.manifest_file):
            return run
    runs = all_runs(runs_dir)
    named = {run: label for run in runs if (label := _label(run)) and label.name == reference}
    if named:
        return max(named, key=lambda run: named[run].started_at)
    prefixed = [run for run in runs if reference and run.id.startswith(reference)]
    if len(prefixed) > 1:
        ids = ", ".join(run.id for run in prefixed[-5:]) + (" and more" * (len(prefixed) > 5))
        raise UsageError(f"{reference!r} could be any of {ids}")
    if not prefixed:
        raise GuardError(f"no run {reference!r} in {runs_dir}; see guard ls")
    return prefixed[0]


def _newest(runs_dir: Path) -> RunFolder:
    latest = RunFolder(Path(os.path.realpath(runs_dir / "latest")))
    if latest.runs_dir == runs_dir and os.path.exists(latest.manifest_file):
        return latest
    if runs := all_runs(runs_dir):
        return runs[-1]
    raise GuardError(f"no runs in {runs_dir}; start one with: guard exec train.py")


def _label(run: RunFolder) -> _Label | None:
    try:
        return run.read_manifest_as(_Label)
    except RecordError:
        return None
