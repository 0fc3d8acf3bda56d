"""Reporting the settings that are in effect: parsed arguments, Hydra's config, and constants."""

from __future__ import annotations

import os
import sys

from . import faults, project

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

_MAX_DEPTH, _MAX_ITEMS, _MAX_CHARACTERS = 8, 200, 1000

has_reported = False


def attach(name: str, module: Any) -> None:
    if name == "argparse":
        _watch_parser(module.ArgumentParser)
    else:
        _watch_hydra(module)


def _watch_parser(parser: Any) -> None:
    real = parser.parse_known_args

    def parse_known_args(self: Any, *arguments: Any, **named: Any) -> Any:
        parsed = real(self, *arguments, **named)
        _report_arguments(parsed[0], sys._getframe(1))
        return parsed

    parse_known_args.__doc__ = real.__doc__
    parser.parse_known_args = parse_known_args


@faults.guarded
def _report_arguments(namespace: Any, caller: Any) -> None:
    """A launcher has a parser too, and so has Hydra. Neither holds the script's settings."""
    packages = {frame.f_globals.get("__package__") or "" for frame in project.stack(caller)}
    if project.is_called_by_project() and not any(p.startswith("hydra") for p in packages):
        report(vars(namespace))


def _watch_hydra(utils: Any) -> None:
    """Hydra's other modules import `run_job` by name, after this one has run."""
    real = utils.run_job

    def run_job(task_function: Any, *arguments: Any, **named: Any) -> Any:
        def task(config: Any) -> Any:
            _report_hydra(config)
            return task_function(config)

        return real(task, *arguments, **named)

    utils.run_job = run_job


@faults.guarded
def _report_hydra(config: Any) -> None:
    """Interpolations stay as written: resolving one may run the user's code, or draw a number."""
    report(sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False))


def report(settings: Mapping[str, Any]) -> None:
    """Later reports add to earlier ones. A value that is no plain data is left out."""
    global has_reported
    from . import reports

    has_reported = True
    reports.send("settings", settings=_plain(settings, 0))


def report_constants(variables: Mapping[str, Any], literals: set[Any]) -> None:
    """For a script with no parser: its variables that hold a number, a config or literal text.

    Text that it has read from somewhere may be data, or a secret.
    """
    kinds = (bool, int, float)
    report(
        {
            name: value
            for name, value in variables.items()
            if not name.startswith("_")
            if type(value) in kinds
            or (type(value) is str and value in literals)
            or _is_config(name, value)
        }
    )


def _is_config(name: str, value: object) -> bool:
    is_named_so = any(word in name.lower() for word in ("config", "cfg", "params", "args", "opts"))
    return is_named_so and (type(value) is dict or _fields(value) is not None)


def _fields(value: object) -> dict[str, Any] | None:
    kind = type(value)
    is_record = hasattr(kind, "__dataclass_fields__") or kind.__name__.endswith("Namespace")
    return getattr(value, "__dict__", None) if is_record else None


def _plain(value: Any, depth: int) -> Any:
    """As JSON. Raises TypeError for anything else."""
    if value is None or type(value) in (bool, int):
        return value
    if isinstance(value, float):
        return value if abs(value) < float("inf") else str(value)
    if isinstance(value, (str, os.PathLike)) and len(os.fsdecode(value)) <= _MAX_CHARACTERS:
        return os.fsdecode(value)
    if hasattr(type(value), "_member_map_"):  # an Enum
        return _plain(value.value, depth)
    if depth < _MAX_DEPTH and isinstance(value, (list, tuple)) and len(value) <= _MAX_ITEMS:
        return [_plain(item, depth + 1) for item in value]
    fields = dict(value) if hasattr(type(value), "keys") else _fields(value)
    if fields is None or depth >= _MAX_DEPTH or (depth and len(fields) > _MAX_ITEMS):
        raise TypeError
    plain = {}
    for name, field in fields.items():
        try:
            plain[str(name)] = _plain(field, depth + 1)
        except TypeError:
            continue
    return plain
