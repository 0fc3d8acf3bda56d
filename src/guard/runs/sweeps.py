"""Finding the runs of a sweep, and those that a command was given."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from guard.core.errors import GuardError, UsageError
from guard.core.text import first_few
from guard.runs.lookup import all_runs, find_run
from guard.runs.run import RecordError, RunFolder


class _SweepField(Struct):
    sweep: str | None = None


def sweeps_in(runs_dir: Path) -> dict[str, list[RunFolder]]:
    """By name, the runs of each sweep."""
    found: dict[str, list[RunFolder]] = {}
    for run in all_runs(runs_dir):
        with suppress(RecordError):
            if name := run.read_manifest_as(_SweepField).sweep:
                found.setdefault(name, []).append(run)
    return found


def sweep_runs(runs_dir: Path, name: str) -> list[RunFolder]:
    """Raises GuardError if there is no such sweep."""
    sweeps = sweeps_in(runs_dir)
    if name not in sweeps:
        known = f"; it has {first_few(list(sweeps))}" if sweeps else ""
        raise GuardError(f"no sweep {name!r} in {runs_dir}{known}")
    return sweeps[name]


def selected_runs(runs_dir: Path, references: Sequence[str], sweep: str | None) -> list[RunFolder]:
    """The runs that are named, or those of --sweep, each once. Raises GuardError."""
    if references and sweep is not None:
        raise UsageError("name runs or give --sweep, not both")
    if sweep is not None:
        return sweep_runs(runs_dir, sweep)
    return list(dict.fromkeys(find_run(runs_dir, reference) for reference in references))
