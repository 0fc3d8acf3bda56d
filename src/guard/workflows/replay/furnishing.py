"""Putting a run's code, configs and data into a scratch folder, as they were."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from guard.checkpoints.hashing import Changed, hash_file
from guard.checkpoints.notices import Notice, Progress
from guard.checkpoints.window import to_ns
from guard.core.errors import GuardError
from guard.provenance import datasets
from guard.provenance.redaction import is_code
from guard.runs.folder import RunFolder
from guard.runs.records import Input, Manifest
from guard.workflows.recorded_code import Scratch, root_of
from guard.workflows.replay.mirror import Mirror
from guard.workflows.selection import OnProgress, shown
from guard.workflows.supplying import Secrets, secrets_in

_MOST_NAMED = 5


def put_code(run: RunFolder, manifest: Manifest, mirror: Mirror, secrets: Secrets) -> Iterator[str]:
    """Yields a warning for whatever could not be as it was."""
    root = root_of(manifest)
    assert manifest.git
    missing = Scratch(mirror.of(root), root).check_out(run, manifest)
    for name, keys in _secret_keys(manifest, "git_diff").items():
        _write_with_secrets(mirror, root / name, mirror.of(root / name), keys, secrets)
    if unrecorded := list(dict.fromkeys([*manifest.git.left_out, *missing])):
        for path in (root / name for name in unrecorded):
            if path.is_dir():
                mirror.link(path)
            elif os.path.lexists(path):
                mirror.copy(path)
        names = ", ".join(unrecorded[:_MOST_NAMED]) + " and more" * (len(unrecorded) > _MOST_NAMED)
        yield f"the recorded diff is incomplete, so these are taken as they are now: {names}."
    if manifest.git.changed:
        yield "the code was edited while it was being recorded, so this may not be what ran."
    mirror.of(manifest.cwd).mkdir(parents=True, exist_ok=True)


def put_configs(
    run: RunFolder, manifest: Manifest, mirror: Mirror, secrets: Secrets
) -> Iterator[str]:
    secret_keys = _secret_keys(manifest, "config")
    for entry in manifest.inputs:
        path = Path(entry.path)
        if entry.kind != "config" or _has_hash(mirror.of(path), entry):
            continue
        if _has_hash(path, entry):
            mirror.write(path, path.read_bytes())
        elif entry.copy and (copy := run.resolve(entry.copy)).is_file():
            _write_with_secrets(mirror, path, copy, secret_keys.get(entry.path, []), secrets)
        else:
            mirror.link(path)
            yield f"the config {shown(path)} has changed, and the run has no copy of it."


def put_data(
    run: RunFolder, manifest: Manifest, mirror: Mirror | None, on_progress: OnProgress
) -> Iterator[tuple[Input, str]]:
    """Yields each input that is not known to be as it was, and what is the matter with it."""

    def notify(notice: Notice) -> None:
        if isinstance(notice, Progress):
            on_progress(notice.label, notice.done_bytes, notice.total_bytes)

    def found_at(path: Path) -> Input:
        return datasets.record(str(path), run.runs_dir, to_ns(manifest.started_at), notify)

    for entry in (entry for entry in manifest.inputs if entry.kind == "data"):
        path = Path(entry.path)
        committed = mirror and entry.sha256 and mirror.of(path).exists()
        if mirror and committed and found_at(mirror.of(path)).sha256 == entry.sha256:
            continue
        if not path.exists():
            raise GuardError(f"the data {shown(path)} is gone; put it back, or link to it there")
        if not entry.sha256:
            yield entry, f"the data {shown(path)} has no recorded hash to be checked against"
        elif (now := found_at(path)).sha256 != entry.sha256:
            why = f" ({now.problem})" if now.problem else ""
            yield entry, f"the data {shown(path)} has changed since the run{why}"
        if mirror:
            mirror.link(path)


def _secret_keys(manifest: Manifest, source: str) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for redaction in manifest.redactions:
        if redaction.source == source and redaction.path:
            keys[redaction.path].append(redaction.key)
    return keys


def _write_with_secrets(
    mirror: Mirror, original: Path, redacted: Path, keys: list[str], secrets: Secrets
) -> None:
    text, found = os.fsdecode(redacted.read_bytes()), {}
    if keys:
        with suppress(OSError):
            found = secrets_in(os.fsdecode(original.read_bytes()), code=is_code(str(original)))
        [text] = secrets.filled([text], keys, shown(original), found)
    mirror.write(original, os.fsencode(text))


def _has_hash(path: Path, entry: Input) -> bool:
    with suppress(OSError, Changed):
        return hash_file(path) == entry.sha256
    return False
