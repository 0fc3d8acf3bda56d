"""The last checkpoints that ended runs left outside their folders, and which commands save there.

Reading every run's record would delay each `guard exec`. So those checkpoints that the store lacks
are listed in one file of the runs folder. It is a cache, filled again if it is missing or was
made in another place. A line replaces earlier ones for the same run. Guards share the file without
a lock, because they only ever append to it.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from guard.core import jsonio
from guard.core.errors import GuardError
from guard.core.paths import within, without_numbers
from guard.runs.checkpoints import is_on_disk, named_path, recorded_checkpoints
from guard.runs.lookup import all_runs
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest
from guard.runs.run import RunFolder
from guard.supervisor.job import Job

_INDEX = ".unstored/index.jsonl"
# A folder that a trainer makes anew for each run: Lightning's version_3, or one named by the time.
_NEW_EACH_TIME = r"/version_\d+/|\d{4}[-_]?\d\d[-_]?\d\d[-_/T]?\d\d[-_:]?\d\d[^/]{0,255}/"


class Call(Struct):
    """What a command shows of where it will save."""

    script: str  # its path, or its name after the directory if it is no file
    values: list[str]  # of its arguments, as `name=value`
    places: list[str]  # the outputs that it names

    def saves_over(self, earlier: "Call") -> bool:
        """Whether it names the same output as `earlier`, or repeats all that chose that output."""
        is_rerun = self.script == earlier.script and set(earlier.values) <= set(self.values)
        return is_rerun or not set(self.places).isdisjoint(earlier.places)


class _Line(Struct):
    run: str  # its folder; or the runs folder, to say that all its runs have been listed
    calls: list[Call] = []  # for each of its final checkpoints that the store lacks


def call_of(command: list[str], cwd: str) -> Call:
    from guard.checkpoints.names import is_checkpoint_folder
    from guard.command.arguments import named_values
    from guard.command.parse import parse_command
    from guard.command.places import named_places

    parsed = parse_command(command)
    values = [f"{name}={value}" for name, value in named_values(parsed.arguments)]
    places = named_places(command, cwd, is_checkpoint_folder)
    return Call(os.path.realpath(os.path.join(cwd, parsed.script)), values, places)


def call_that_saved(run: RunFolder, manifest: Manifest, checkpoint: Checkpoint) -> Call:
    """The part of the run's command that may have chosen where the checkpoint lies.

    That is each value that names a file, as a config does, or that shows in the checkpoint's path.
    """
    cwd, path = os.path.realpath(manifest.cwd), run.absolute(named_path(checkpoint))
    whole, folder = call_of(manifest.command, cwd), os.path.dirname(path)
    inside = path.removeprefix(cwd)
    if re.search(_NEW_EACH_TIME, inside) or run.id in inside:
        return Call("", [], [path, folder])

    def is_deciding(value: str) -> bool:
        full = os.path.realpath(os.path.join(cwd, value))
        is_count = value.isdecimal() and int(value) in (checkpoint.step, checkpoint.epoch)
        is_in_path = re.search(rf"(?<![0-9]){re.escape(value)}(?![0-9])", inside) and not is_count
        is_template = re.search("[%{]", value) and within(path, os.path.dirname(full))
        return bool(is_in_path or is_template) or within(path, full) or os.path.isfile(full)

    values = [pair for pair in whole.values if is_deciding(pair.partition("=")[2])]
    return Call(whole.script, values, [path, folder, *(p for p in whole.places if within(path, p))])


def _call_of_unscanned(run: RunFolder, manifest: Manifest) -> Call:
    """Where its last saves lie is not known, so any rerun of its script may save over them."""
    whole = call_of(manifest.command, os.path.realpath(manifest.cwd))
    folders = {str(run.resolve(named_path(c)).parent) for c in manifest.checkpoints}
    return Call(whole.script, [], [*whole.places, *sorted(folders)])


def final_checkpoints(
    run: RunFolder, manifest: Manifest, *, as_left: bool = False
) -> list[Checkpoint]:
    """Of each series of the run's saves, the one that RUN@last prefers, if it is on disk.

    With `as_left`, those that have been deleted since the run ended count too.
    """
    from guard.runs.pick import rank

    def is_available(c: Checkpoint) -> bool:
        return c.stored or (c.present if as_left else is_on_disk(run, c))

    ranked = rank(recorded_checkpoints(run, manifest), manifest.attempts, "last", is_available)
    models = [c for c in ranked if c.role != "artifact"] or ranked
    by_series = {without_numbers(named_path(c)): c for c in reversed(models)}
    return [c for c in by_series.values() if c.present]


def may_save_over_one(job: Job) -> bool:
    """Whether a new run's command may save over a final checkpoint that the store lacks."""
    try:
        return bool(runs_at_risk(job))
    except OSError:
        return True


def runs_at_risk(job: Job) -> list[RunFolder]:
    """The runs that are listed with such a checkpoint. Raises OSError."""
    if not (lines := [line for line in _read_index(job.settings.runs_dir) if line.calls]):
        return []
    call = call_of(job.command, str(job.cwd))
    return [RunFolder(Path(line.run)) for line in lines if any(map(call.saves_over, line.calls))]


def update_index(run: RunFolder, *, without: Collection[Checkpoint] = ()) -> None:
    """List the ended run's final checkpoints as they are now, apart from those `without`."""
    with suppress(OSError):
        before = {line.run: line for line in _read_index(run.runs_dir)}
        line = _line(run, without)
        if line != before.get(line.run, _Line(line.run)):
            jsonio.append_line(run.runs_dir / _INDEX, line)


def _read_index(runs_dir: Path) -> list[_Line]:
    """The last line for each run. The runs are listed first, if they have not been."""
    file = runs_dir / _INDEX
    lines = list(jsonio.read_lines(file, _Line))
    if _Line(str(runs_dir)) not in lines:
        if not (runs := all_runs(runs_dir)):
            return []
        listed = [*(line for line in map(_line, runs) if line.calls), _Line(str(runs_dir))]
        file.parent.mkdir(exist_ok=True)
        (file.parent / ".gitignore").write_text("*\n")
        jsonio.append_line(file, *listed)
        lines += listed
    last = {line.run: line for line in lines}
    return [line for line in last.values() if os.path.dirname(line.run) == str(runs_dir)]


def _line(run: RunFolder, without: Collection[Checkpoint] = ()) -> _Line:
    with suppress(GuardError, OSError):  # damaged, or another user's
        manifest = run.read_manifest()
        if manifest.has_unscanned_saves:
            return _Line(str(run.path), [_call_of_unscanned(run, manifest)])
        if manifest.state not in LIVE_STATES and manifest.checkpoints:
            unstored = (c for c in final_checkpoints(run, manifest) if not c.stored)
            outside = [c for c in unstored if os.path.isabs(c.path) and c not in without]
            return _Line(str(run.path), [call_that_saved(run, manifest, c) for c in outside])
    return _Line(str(run.path))
