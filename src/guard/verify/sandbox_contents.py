"""Putting a run's code, configs and data into the sandbox of its replay."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from guard.core.clock import epoch_ns
from guard.core.errors import GuardError
from guard.core.hashing import Changed, hash_file
from guard.core.paths import shown
from guard.core.progress import OnProgress
from guard.core.text import first_few
from guard.launch.from_record import Secrets, secrets_in
from guard.launch.recorded_code import root_of
from guard.provenance import datasets
from guard.provenance.redaction import is_code
from guard.runs.messages import Message, Progress
from guard.runs.records import Input, Manifest
from guard.runs.run import RunFolder
from guard.verify.sandbox import Sandbox
from guard.verify.sandbox_data import SandboxData
from guard.verify.work_tree import WorkTree


def restore_code(
    run: RunFolder, manifest: Manifest, checkout: WorkTree, data: SandboxData, secrets: Secrets
) -> Iterator[str]:
    """Check out the recorded commit and diff. Yields a warning for what may not be as it was."""
    root, sandbox = root_of(manifest), data.sandbox
    assert manifest.git
    checkout.write(run, manifest)
    yield from checkout.warnings
    for name, keys in _secret_keys(manifest, "git_diff").items():
        _write_with_secrets(sandbox, root / name, sandbox.path_of(root / name), keys, secrets)
    if unrecorded := list(dict.fromkeys([*manifest.git.left_out, *checkout.missing_submodules])):
        for path in filter(os.path.lexists, (root / name for name in unrecorded)):
            data.bring_input(path)
        names = first_few(unrecorded)
        yield f"the recorded diff is incomplete, so these are taken as they are now: {names}."
    if manifest.git.changed:
        yield "the code was edited while it was being recorded, so this may not be what ran."
    sandbox.path_of(manifest.cwd).mkdir(parents=True, exist_ok=True)


def restore_the_rest(manifest: Manifest, checkout: WorkTree, data: SandboxData) -> Iterator[str]:
    """Bring all else that the run found in the project. Yields warnings."""
    root, lacking = root_of(manifest), []
    data.bring(root)
    for name, stored in checkout.lfs_pointers():
        if data.history.is_as_found(root / name):
            continue
        if stored.is_file():
            data.bring_file(stored, root / name)
        else:
            lacking.append(name)
    if lacking:
        yield f"these are only Git LFS pointers; run git lfs fetch --all: {first_few(lacking)}."
    checkout.hide(data.replaced)
    yield from data.warnings()


def restore_configs(
    run: RunFolder, manifest: Manifest, data: SandboxData, secrets: Secrets
) -> Iterator[str]:
    """Write each recorded config into the sandbox. Yields a warning for one that is lost."""
    sandbox, secret_keys = data.sandbox, _secret_keys(manifest, "config")
    for entry in manifest.inputs:
        path = Path(entry.path)
        if entry.kind != "config" or _has_hash(sandbox.path_of(path), entry):
            continue
        if _has_hash(path, entry):
            sandbox.write(path, path.read_bytes())
        elif entry.copy and (copy := run.resolve(entry.copy)).is_file():
            _write_with_secrets(sandbox, path, copy, secret_keys.get(entry.path, []), secrets)
        else:
            data.bring_input(path)
            yield f"the config {shown(path)} has changed, and the run has no copy of it."


def restore_inputs(
    run: RunFolder, manifest: Manifest, data: SandboxData | None, on_progress: OnProgress
) -> Iterator[tuple[Input, str]]:
    """Check each dataset and bring it into the sandbox. Yields those in doubt, and why."""

    def notify(message: Message) -> None:
        if isinstance(message, Progress):
            on_progress(message.label, message.done_bytes, message.total_bytes)

    def found_at(path: Path) -> Input:
        return datasets.record(str(path), run.runs_dir, epoch_ns(manifest.started_at), notify)

    for entry in (entry for entry in manifest.inputs if entry.kind == "data"):
        path = Path(entry.path)
        committed = data and entry.sha256 and data.sandbox.path_of(path).exists()
        if data and committed and found_at(data.sandbox.path_of(path)).sha256 == entry.sha256:
            continue
        if not path.exists():
            raise GuardError(f"the data {shown(path)} is gone; put it back, or link to it there")
        if not entry.sha256:
            yield entry, f"the data {shown(path)} has no recorded hash to be checked against"
        elif (now := found_at(path)).sha256 != entry.sha256:
            why = f" ({now.problem})" if now.problem else ""
            yield entry, f"the data {shown(path)} has changed since the run{why}"
        if data:
            data.bring_input(path)


def _secret_keys(manifest: Manifest, source: str) -> dict[str, list[str]]:
    """The keys that were redacted from `source`, by file."""
    keys = defaultdict(list)
    for redaction in manifest.redactions:
        if redaction.source == source and redaction.path:
            keys[redaction.path].append(redaction.key)
    return keys


def _write_with_secrets(
    sandbox: Sandbox, original: Path, redacted: Path, keys: list[str], secrets: Secrets
) -> None:
    """Write a redacted file to the original's counterpart, with its secrets filled back in."""
    text, found = os.fsdecode(redacted.read_bytes()), {}
    if keys:
        with suppress(OSError):
            found = secrets_in(os.fsdecode(original.read_bytes()), code=is_code(str(original)))
        [text] = secrets.filled([text], keys, shown(original), found)
    sandbox.write(original, os.fsencode(text))


def _has_hash(path: Path, entry: Input) -> bool:
    with suppress(OSError, Changed):
        return hash_file(path) == entry.sha256
    return False
