"""The run's config: its files copied and parsed, with the script's arguments laid over them."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct

from guard.checkpoints.hashing import Changed, hash_file
from guard.core.atomic import write_atomic
from guard.core.units import format_size
from guard.provenance import arguments, config_formats, invocation
from guard.provenance.opening import MAX_CONFIG_BYTES, ConfigFile, Request
from guard.provenance.redaction import Redactor, is_code
from guard.provenance.secret_names import MARKER, is_group_of_secrets, is_secret
from guard.runs.folder import RunFolder
from guard.runs.records import Input, Redaction

_SEED_NAMES = ("seed", "random_seed", "manual_seed", "seed_everything", "global_seed", "rng_seed")


class Configs(Struct):
    config: dict[str, Any]
    seed: int | None
    inputs: list[Input]
    redactions: list[Redaction]


def record(run: RunFolder, request: Request, redactor: Redactor) -> Configs:
    found = Configs({}, None, [], [])
    parsed = [_read(file, request.opened_ns) for file in request.configs]
    # The redactor meets every secret first: one may also stand earlier, under a harmless name.
    for file, (_, documents) in zip(request.configs, parsed, strict=True):
        redactor.text(_decoded(file.data or b""), code=is_code(file.path))
        _redacted("", documents, redactor)
    for file, (entry, documents) in zip(request.configs, parsed, strict=True):
        found.inputs.append(entry)
        for document in documents:
            redacted = _redacted("", document, redactor)
            if isinstance(redacted, dict) and not file.for_launcher:
                _merge(found.config, redacted)
        if file.data is not None:
            found.redactions += _copy(run, file.data, entry, redactor)

    command, _ = redactor.command(request.command)
    given = list(arguments.settings(invocation.split(command).arguments))
    found.seed = _seed(_overlaid({}, given))
    _overlaid(found.config, given)
    if found.seed is None:
        found.seed = _seed(found.config)
    return found


def _decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def _read(file: ConfigFile, opened_ns: int) -> tuple[Input, list[Any]]:
    entry = Input(kind="config", path=file.path)
    if file.data is None:
        entry.problem = f"too large to copy (over {format_size(MAX_CONFIG_BYTES)})"
        try:
            entry.sha256 = hash_file(file.path)
            now = os.stat(file.path)
            entry.size_bytes, entry.changed = now.st_size, now.st_ctime_ns > opened_ns
        except Changed:
            entry.changed = True
        except OSError as error:
            entry.problem = f"cannot be read: {error.strerror}"
        return entry, []
    entry.sha256, entry.size_bytes = hashlib.sha256(file.data).hexdigest(), len(file.data)
    try:
        return entry, config_formats.parse(_decoded(file.data), Path(file.path).suffix)
    except ValueError as error:
        entry.problem = f"cannot be parsed: {error}"
        return entry, []


def _copy(run: RunFolder, data: bytes, entry: Input, redactor: Redactor) -> list[Redaction]:
    text, keys = redactor.text(_decoded(data), code=is_code(entry.path))
    entry.problem = entry.problem and redactor.text(entry.problem)[0]
    try:
        copy = _free_name(run.inputs_dir / "configs", os.path.basename(entry.path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(copy, text.encode() if keys else data)
    except OSError as error:
        entry.problem = f"cannot be copied: {error.strerror}"
        return []
    entry.copy = run.recorded(copy)
    return [Redaction(source="config", key=key, path=entry.path) for key in keys]


def _free_name(folder: Path, name: str) -> Path:
    path, number = folder / name, 1
    while path.exists():
        number += 1
        path = folder / str(number) / name
    return path


def _redacted(name: str, value: Any, redactor: Redactor) -> Any:
    if isinstance(value, dict):
        group = is_group_of_secrets(name)
        return {
            redactor.text(key)[0]: _redacted(name if group else key, item, redactor)
            for key, item in value.items()
        }
    if isinstance(value, list):
        if all(isinstance(item, str) for item in value) and any(v[:2] == "--" for v in value):
            return redactor.command(value)[0]
        return [_redacted(name, item, redactor) for item in value]
    if isinstance(value, str):
        return redactor.value(name, value)[0]
    return MARKER if is_secret(name, str(value)) else value


def _merge(base: dict[str, Any], later: dict[str, Any]) -> None:
    for key, value in later.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _merge(base[key], value)
        else:
            base[key] = value


def _overlaid(config: dict[str, Any], settings: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    for name, value in settings:
        _assign(config, name, value)
    return config


def _assign(config: dict[str, Any], name: str, value: Any) -> None:
    """Set `optim.lr` within `optim`, and `batch_size` over a file's `batch-size`."""
    spelling = {key.replace("-", "_"): key for key in config}
    first, _, rest = name.partition(".")
    if rest and name not in spelling:
        section = config.setdefault(spelling.get(first, first), {})
        if isinstance(section, dict):
            _assign(section, rest, value)
            return
    config[spelling.get(name, name)] = value


def _seed(config: dict[str, Any]) -> int | None:
    """The least nested whole number with one of a seed's usual names."""
    sections = [config]
    for section in sections:
        plain = {key.lower().replace("-", "_"): value for key, value in section.items()}
        for name in _SEED_NAMES:
            if type(seed := plain.get(name)) is int:
                return seed
        sections += [value for value in section.values() if isinstance(value, dict)]
    return None
