"""A run's settings as nested plain data: redacting them, merging them, and finding the seed."""

from collections.abc import Iterator
from typing import Any

from guard.provenance import secret_commands
from guard.provenance.redaction import Redactor
from guard.provenance.secret_clues import is_vague
from guard.provenance.secret_names import MARKER, is_group_of_secrets, is_secret

_MAX_NAME_LENGTH = 100
_SEED_NAMES = ("seed", "random_seed", "manual_seed", "seed_everything", "global_seed", "rng_seed")


def redact(name: str, value: Any, redactor: Redactor) -> Any:
    """The setting `name`, without any secret in or under it."""
    name = name[-_MAX_NAME_LENGTH:]  # it is examined again for each value under it
    if isinstance(value, dict):
        return {
            redactor.text(key)[0]: redact(_name_within(name, key), item, redactor)
            for key, item in value.items()
        }
    if isinstance(value, list):
        is_text = all(isinstance(item, str) for item in value)
        if is_text and (any(v[:2] == "--" for v in value) or any(secret_commands.find(value))):
            return redactor.command(value)[0]
        return [redact(name, item, redactor) for item in value]
    if isinstance(value, str):
        return redactor.value(name, value)[0]
    return MARKER if is_secret(name, str(value)) else value


def _name_within(section: str, key: str) -> str:
    """The name that says whether the value of `key` in that mapping is a secret."""
    if is_group_of_secrets(section):
        return section
    return f"{section}.{key}" if section and is_vague(key) else key


def merge(base: dict[str, Any], later: dict[str, Any]) -> None:
    for key, value in later.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merge(base[key], value)
        else:
            base[key] = value


def spelling(config: dict[str, Any], name: str) -> str:
    """`name` as the config has it, with underscores or with dashes."""
    dashed = name.replace("_", "-")
    return dashed if dashed in config and name not in config else name


def find_seed(config: dict[str, Any]) -> int | None:
    """The least deeply nested integer that has one of the usual names of a seed."""
    sections = [config]
    for section in sections:
        plain = {key.lower().replace("-", "_"): value for key, value in section.items()}
        for name in _SEED_NAMES:
            if type(seed := plain.get(name)) is int:
                return seed
        sections += [value for value in section.values() if isinstance(value, dict)]
    return None


def fill_in(config: dict[str, Any], reported: dict[str, Any], prefix: str) -> Iterator[str]:
    """Add the reported settings that `config` lacks, and yield the dotted name of each.

    A section takes the place of a plain value, as Hydra's `db=mysql` stands for one.
    """
    for key, value in reported.items():
        name = spelling(config, key)
        if isinstance(value, dict) and isinstance(config.get(name), dict):
            yield from fill_in(config[name], value, f"{prefix}{name}.")
        elif name not in config or isinstance(value, dict):
            config[name] = value
            yield f"{prefix}{name}"
