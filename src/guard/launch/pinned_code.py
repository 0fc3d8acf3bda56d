"""Starting a job from its pinned code. Its Pythons read that by themselves, and a shell cannot."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from guard.command.parse import parse_command
from guard.core.paths import shown
from guard.core.text import first_few
from guard.provenance import pins
from guard.provenance.code import is_script
from guard.runs.records import Manifest
from guard.supervisor.job import Job


def with_recorded_pin(job: Job, manifest: Manifest) -> Job:
    """The job of the run with this manifest, with that run's pinned code if it has any."""
    if manifest.pin is None:
        return job
    folder = pins.pin_folder(job.settings.runs_dir, manifest.pin)
    if pins.is_whole(folder):
        return replace(job, pin=folder)
    warning = "the run's pinned code is not in this runs folder, so it runs the code as it is now."
    return replace(job, warnings=[*job.warnings, warning])


@contextmanager
def with_pinned_programs(job: Job) -> Iterator[Job]:
    """Yield the job, set to run the pinned text of each shell script that its command names.

    If that has changed, its copy is put beside it for the attempt, since it may look for files in
    its own folder. Any other changed script that is not Python's gets a warning.
    """
    assert job.pin
    changed = {p for p in pins.changed_files(job.pin) if is_script(p) and not p.endswith(".py")}
    words = job.runs_as or job.command
    with ExitStack() as stack:
        for program in changed and set(parse_command(words).programs).intersection(words):
            if (real := os.path.realpath(job.cwd / program)) in changed:
                folder, name = os.path.split(program)
                beside = os.path.join(folder, f".pinned-{os.urandom(4).hex()}-{name}")
                stack.callback(Path(job.cwd, beside).unlink, missing_ok=True)
                shutil.copy(job.source_of(real), job.cwd / beside)
                words = [beside if word == program else word for word in words]
                changed.discard(real)
        warnings = list(job.warnings)
        if changed:
            warnings.append(
                "only Python reads pinned code, so any other program finds these as they are "
                f"now: {first_few(sorted(map(shown, changed)))}."
            )
        yield replace(job, runs_as=words if words != job.command else None, warnings=warnings)
