"""Starting a job from its pinned code. Its Pythons read that by themselves, and a shell cannot."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from guard.agent.pinned import READ_MARK, located
from guard.command.parse import parse_command
from guard.core.clock import epoch_s, stamp
from guard.core.errors import GuardError, UsageError
from guard.core.paths import shown
from guard.core.text import first_few
from guard.provenance import pins
from guard.provenance.code import is_script
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.runs.writer import amending
from guard.supervisor.job import Job

_REPLACES_PYTHONPATH = r"^[^#\n]*(?<![\w{])PYTHONPATH=(?!.*\$\{?PYTHONPATH)"


def with_recorded_pin(job: Job, manifest: Manifest) -> Job:
    """The job of the run with this manifest, with that run's pinned code if it has any."""
    if manifest.pin is None:
        return job
    folder = pins.pin_folder(job.settings.runs_dir, manifest.pin)
    if pins.is_whole(folder):
        return replace(job, pin=folder)
    warning = "the run's pinned code is not in this runs folder, so it runs the code as it is now."
    return replace(job, warnings=[*job.warnings, warning])


def refuse_if_unpinnable(job: Job) -> None:
    """Raise UsageError if its command would keep Python from loading what reads the pin."""
    scripts = (job.cwd / name for name in parse_command(job.command).programs if is_script(name))
    texts = {"the command": " ".join(job.command)}
    for script in (path for path in scripts if path.suffix != ".py" and path.is_file()):
        texts[shown(script)] = script.read_text(errors="replace")
    for where, text in texts.items():
        if re.search(_REPLACES_PYTHONPATH, text, re.MULTILINE):
            raise UsageError(
                f"{where} replaces PYTHONPATH, through which guard pins code; "
                "add to it instead, as in PYTHONPATH=.:$PYTHONPATH"
            )


@contextmanager
def with_pinned_programs(job: Job, warn: Callable[[str], None]) -> Iterator[Job]:
    """Yield the job, set to run the pinned text of each shell script that its command names.

    If that has changed, its copy is put beside it for the attempt, since it may look for files in
    its own folder. Any other changed script that is not Python's gets a warning.
    """
    assert job.pin and job.run
    changed = {p for p in pins.changed_files(job.pin) if is_script(p) and not p.endswith(".py")}
    words, mark = job.runs_as or job.command, job.run.path / READ_MARK
    mark.unlink(missing_ok=True)
    with ExitStack() as stack:
        for program in set(parse_command(words).programs).intersection(words):
            if (path := located(str(job.cwd / program))) in changed:
                folder, name = os.path.split(program)
                beside = os.path.join(folder, f".pinned-{os.urandom(4).hex()}-{name}")
                (job.cwd / folder).mkdir(parents=True, exist_ok=True)
                stack.callback(Path(job.cwd, beside).unlink, missing_ok=True)
                shutil.copy(job.source_of(path), job.cwd / beside)
                words = [beside if word == program else word for word in words]
                changed.discard(path)
        warnings = list(job.warnings)
        if changed:
            warnings.append(
                "only Python reads pinned code, so any other program finds these as they are "
                f"now: {first_few(sorted(map(shown, changed)))}."
            )
        yield replace(job, runs_as=words if words != job.command else None, warnings=warnings)
    if not mark.exists():
        _record_unread(job.run, job.pin, warn)


def _record_unread(run: RunFolder, pin: Path, warn: Callable[[str], None]) -> None:
    """No Python has read the pin, as when a nested script replaces PYTHONPATH."""
    if changed := sorted(map(shown, pins.changed_files(pin))):
        text = (
            "no Python of the run read its pinned code, so it found these as they are now, "
            f"and not as recorded: {first_few(changed)}."
        )
        warn(text)
        with suppress(GuardError, OSError), amending(run) as writer:
            manifest = run.read_manifest()
            writer.write_manifest(replace(manifest, pin=None, warnings=[*manifest.warnings, text]))


def written_during(pin: Path, runs: list[RunFolder]) -> list[str]:
    """The pinned configs that changed while one of these runs lasted, so that it may make them."""
    spans, found = [], []
    for run in runs:
        with suppress(GuardError):
            manifest = run.read_manifest()
            spans.append((epoch_s(manifest.started_at), epoch_s(manifest.ended_at or stamp())))
    for path in pins.changed_files(pin) if spans else ():
        with suppress(OSError):
            if not is_script(path) and any(a <= os.stat(path).st_mtime <= b for a, b in spans):
                found.append(shown(path))
    return sorted(found)
