"""Warnings that a run's code, packages or data have changed since it began."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from guard.command.parse import script_file
from guard.core.clock import epoch_ns
from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.core.progress import OnProgress
from guard.core.text import first_few
from guard.provenance import code, datasets, environment
from guard.provenance.interpreter import python_of
from guard.provenance.redaction import Redactor
from guard.provenance.startup import CaptureRequest, ConfigFile
from guard.runs.messages import Message, Progress
from guard.runs.records import Environment, Manifest
from guard.runs.run import RunFolder
from guard.supervisor.job import Job


def with_drift(run: RunFolder, job: Job, on_progress: OnProgress) -> Job:
    """`job`, with a warning for each way in which it would differ from what `run` recorded."""
    manifest, warnings, changed = run.read_manifest(), [*job.warnings], dict(job.changed_inputs)
    with tempfile.TemporaryDirectory(prefix="guard-") as folder:
        now = RunFolder(Path(folder))  # recorded afresh, by the same rules
        now.inputs_dir.mkdir()
        for part, changes in (
            ("code", _code_changes(run, manifest, job, now)),
            ("packages", _package_changes(run, manifest, job, now)),
            ("data", _data_changes(run, manifest, on_progress, changed)),
        ):
            try:
                warnings += list(changes)
            except (GuardError, OSError) as error:
                warnings.append(f"cannot check the run's {part} for changes: {error}")
    return replace(job, warnings=warnings, changed_inputs=changed)


def _code_changes(run: RunFolder, manifest: Manifest, job: Job, now: RunFolder) -> Iterator[str]:
    began_ns = epoch_ns(manifest.started_at) + 10**6
    if job.pin:
        return
    if manifest.git is None:
        if (script := script_file(job.command, job.cwd)) and script.stat().st_mtime_ns > began_ns:
            yield f"the code has changed since the run began: {shown(script)} was edited."
        return
    request = CaptureRequest(
        command=job.command,
        cwd=manifest.cwd,
        python=None,
        commit=manifest.git_sha,
        started_ns=began_ns,  # so that what the run itself has written is not taken for source
        configs=[ConfigFile(path=i.path, data=None) for i in manifest.inputs if i.kind == "config"],
        inputs=[i.path for i in manifest.inputs if i.kind == "data"],
    )
    found = code.record(now, request, Path(manifest.git.root), Redactor())
    if found.commit != manifest.git_sha:
        old, new = ((commit or "none")[:7] for commit in (manifest.git_sha, found.commit))
        yield f"the code has changed since the run began: its commit was {old}, and is {new}."
        return
    before, after = _patches(run, manifest.git.diff), _patches(now, found.git.diff)
    configs = {os.path.relpath(c.path, manifest.git.root) for c in request.configs}
    paths = {path for path in before | after if before.get(path) != after.get(path)}
    inside_runs = os.path.relpath(run.runs_dir, manifest.git.root) + "/"
    if edited := sorted(p for p in paths - configs if not p.startswith(inside_runs)):
        yield f"the code has changed since the run began: {first_few(edited)}."


def _patches(run: RunFolder, diff: str | None) -> dict[str, str]:
    """Each file's part of a recorded diff, by its path."""
    text = os.fsdecode(run.resolve(diff).read_bytes()) if diff else ""
    parts = (part.partition("\n") for part in f"\n{text}".split("\ndiff --git ")[1:])
    return {
        names[: len(names) // 2].strip('"').removeprefix("a/"): body.rstrip("\n")
        for names, _, body in parts
    }


def _package_changes(run: RunFolder, manifest: Manifest, job: Job, now: RunFolder) -> Iterator[str]:
    before, after = manifest.env, Environment()
    if not (before.python and before.packages):
        return
    python = job.python() or before.python
    if not os.access(python, os.X_OK):
        python = python_of(job.command, job.cwd) or python
    with _added_to_environ(job.environment):  # PYTHONPATH decides what the interpreter finds
        environment.add_python(after, now, python, job.cwd, 0, Redactor())
    if (python, after.python_version) != (before.python, before.python_version):
        yield (
            f"the interpreter has changed since the run began: it was {before.python} "
            f"({before.python_version}), and is {python} ({after.python_version})."
        )
    old, new = _versions(run, before.packages), _versions(now, after.packages or "")
    changes = [
        f"{name} {old.get(name, 'absent')} → {new.get(name, 'absent')}"
        for name in sorted(old | new, key=lambda name: (name not in old, name.lower()))
        if old.get(name) != new.get(name)
    ]
    if changes:
        yield f"packages have changed since the run began: {first_few(changes)}."


@contextmanager
def _added_to_environ(variables: Mapping[str, str]) -> Iterator[None]:
    added = variables.keys() - os.environ.keys()
    os.environ.update({name: variables[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _versions(run: RunFolder, listing: str) -> dict[str, str]:
    """Each package's version, from a recorded `packages.txt`."""
    lines = run.resolve(listing).read_text(errors="replace").splitlines()
    return {name: version for name, _, version in (line.partition("==") for line in lines)}


def _data_changes(
    run: RunFolder, manifest: Manifest, on_progress: OnProgress, changed: dict[str, str | None]
) -> Iterator[str]:
    """The new hash of each is put in `changed`."""

    def notify(message: Message) -> None:
        if isinstance(message, Progress):
            on_progress(message.label, message.done_bytes, message.total_bytes)

    for entry in manifest.inputs:
        if entry.kind == "data" and entry.sha256:
            found = datasets.record(entry.path, run.runs_dir, epoch_ns(manifest.started_at), notify)
            if found.sha256 != entry.sha256:
                changed[entry.path] = found.sha256
                why = f": {found.problem}" if found.problem else ""
                yield f"the data {shown(entry.path)} has changed since the run began{why}."
