"""Reads a folder made without guard as a side of a comparison, for `guard verify --record`.

The folder has a JSON record of the user's own making, so the usual ways to list hashes are all
accepted.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from guard.checkpoints import names, steps
from guard.core.errors import UsageError
from guard.core.units import MIB
from guard.verify.fields import flattened
from guard.verify.sides import CheckpointFiles, HashedFile, Side

_MAX_RECORD_BYTES = 16 * MIB
_HASH_LIST_KEYS = (
    *("artifact_hashes", "artifacts", "file_hashes", "files", "hashes", "checksums", "sha256"),
    *("checkpoint_hashes", "checkpoints", "outputs"),
)
_PATH_KEYS = ("path", "file", "filename", "name")
_HASH_KEYS = ("sha256", "sha_256", "hash", "checksum", "digest")
_METRICS_KEYS = ("metrics", "final_metrics")
_INPUT_KEY = re.compile(
    r"(code|git|commit|config|hyperparameters|hparams|params|args|seed|data|dataset|inputs?"
    r"|packages|env|environment|hardware)(_.+)?|.+_(seed|version|commit)"
)


def read_plain_folder(folder: Path, name: str) -> tuple[Side, dict[str, str]]:
    """The folder as a side, and the hash that its record `name` gives for each path."""
    file = folder / name
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; with --record, name folders that hold {name}")
    try:
        record = _load(file)
        hashes, rest = _split_hashes(record, folder)
        rest = {("metrics" if key in _METRICS_KEYS else key): value for key, value in rest.items()}
        facts = dict(pair for entry in rest.items() for pair in flattened(*entry))
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{file}: {error}") from None
    if not hashes:
        raise UsageError(
            f"{file} gives no file's SHA-256, so there is nothing to hold the folder to.\n"
            'Add "artifact_hashes": {"model.pt": "<SHA-256>"}, or "checkpoint" and '
            '"checkpoint_sha256".'
        )
    metrics = {key: facts.pop(key) for key in list(facts) if key.split(".")[0] == "metrics"}
    checkpoints = [
        _checkpoint_files(folder.absolute() / path, sha256) for path, sha256 in hashes.items()
    ]
    fields = {key: bool(_INPUT_KEY.fullmatch(key)) for key in rest if key != "metrics"}
    return Side(str(folder), checkpoints, facts, fields, metrics), hashes


def _checkpoint_files(path: Path, sha256: str) -> CheckpointFiles:
    """A listed file as a checkpoint, with the step that its name or its folder's name gives."""
    position = steps.position_by_name(path.name)
    if names.is_checkpoint_folder(path.parent.name):
        position = position.completed_by(steps.position_by_name(path.parent.name))
    return CheckpointFiles(path, position.step, {"": HashedFile(path, sha256)})


def _load(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise ValueError("no such file")
    if file.stat().st_size > _MAX_RECORD_BYTES:
        raise ValueError("it is over 16 MiB, too large for a record")
    try:
        record = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(record, dict | list):
        raise ValueError("it is not a JSON object")
    return _with_snake_case_keys(record) if isinstance(record, dict) else {"files": record}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
    return fields


def _with_snake_case_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Respell the keys: `Artifact-Hashes` and `artifactHashes` become `artifact_hashes`."""

    def snake_case(key: str) -> str:
        return re.sub(r"[\s.-]+|(?<=[a-z])(?=[A-Z])", "_", key.strip()).lower()

    return _without_repeats([(snake_case(key), value) for key, value in fields.items()])


def _split_hashes(record: dict[str, Any], folder: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The hashes by path, and the record's other fields."""
    hashes: dict[str, str] = {}
    rest = dict(record)
    for keys, path, digest in _hash_entries(record):
        inside = _relative_path(path, folder)
        if hashes.setdefault(inside, _sha256(path, digest)) != _sha256(path, digest):
            raise ValueError(f"{path} is given two different hashes")
        for key in keys:
            rest.pop(key, None)
    return hashes, rest


def _hash_entries(record: dict[str, Any]) -> Iterator[tuple[list[str], str, object]]:
    """For each hash in the record: the top-level keys it came from, its path, and the hash."""
    for key, value in record.items():
        if key in _HASH_LIST_KEYS:
            yield from (([key], *entry) for entry in _list_entries(key, value))
        elif _INPUT_KEY.fullmatch(key):
            continue  # a dataset's hash is an input, and the dataset need not be in the folder
        elif key.endswith("_sha256"):
            stem = key.removesuffix("_sha256")
            beside = [k for k in (stem, f"{stem}_path", f"{stem}_file") if k in record]
            if path_key := next((k for k in beside if isinstance(record[k], str)), None):
                yield [key, path_key], record[path_key], value
        elif isinstance(value, dict) and all(entry := _path_and_hash(value)):
            yield [key], *entry


def _list_entries(key: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for name, item in value.items():
            path, digest = _path_and_hash(item) if isinstance(item, dict) else ("", item)
            yield path or name, digest
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, dict):
                path, digest = _path_and_hash(item)
                if not path:
                    raise ValueError(f"an entry of {key} has no path")
                yield path, digest


def _path_and_hash(item: dict[str, Any]) -> tuple[str, object]:
    fields = _with_snake_case_keys(item)
    path = next((fields[k] for k in _PATH_KEYS if isinstance(fields.get(k), str)), "")
    return path, next((fields[k] for k in _HASH_KEYS if k in fields), None)


def _sha256(path: str, digest: object) -> str:
    text = str(digest).strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise ValueError(f"the hash of {path} is not a SHA-256 of 64 hex digits: {digest!r:.80}")
    return text


def _relative_path(typed: str, folder: Path) -> str:
    """The path relative to `folder`. One outside is refused: all records could share that file."""
    path = typed if os.path.lexists(folder / typed) else typed.strip().replace("\\", "/")
    top = os.path.realpath(folder)
    if os.path.isabs(path):
        parent, name = os.path.split(path)
        path = os.path.relpath(os.path.join(os.path.realpath(parent), name), top)
    elif not os.path.lexists(folder / path):  # perhaps written from above, as runs/a/model.pt
        parts = Path(path).parts
        ends = [n for n in range(1, len(parts)) if Path(top).parts[-n:] == parts[:n]]
        path = os.path.join(*parts[ends[0] :]) if ends else path
    path = os.path.normpath(path)
    if path.split("/")[0] in (".", "..") or "\0" in path:
        raise ValueError(f"{typed!r} is not a file in {folder}; give paths relative to that folder")
    return path
