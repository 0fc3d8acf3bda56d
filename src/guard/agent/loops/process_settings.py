"""State that belongs to the process and to no variable, which skipped code may have changed."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .. import project
from . import libraries, library_attributes
from .graph import ATOMS
from .memory import torch

_Setting = tuple[str, Any, Callable[[Any], object]]  # its name, its value, and what sets it

# A new attempt has its own of these, and keeps them unless training has changed them.
_PER_ATTEMPT = ("threads", "environ ", "library ")


def current() -> dict[str, Any]:
    return {name: value for name, value, _ in _settings()}


def save(first: dict[str, Any]) -> dict[str, tuple[Any, bool]]:
    """By name, each value and whether it has changed since `current` gave `first`."""
    found = {name: (value, value != first.get(name)) for name, value in current().items()}
    return {k: v for k, v in found.items() if v[1] or not k.startswith(_PER_ATTEMPT)}


def restore(saved: dict[str, tuple[Any, bool]], *, only_changed: bool) -> dict[str, Any]:
    """Returns what the next `save` is to take as `first`."""
    live = {name: (value, set_to) for name, value, set_to in _settings()}
    for name, (value, has_changed) in saved.items():
        if name.startswith("environ "):
            os.environ[name.partition(" ")[2]] = value
        elif (has_changed or not only_changed) and name in live and live[name][0] != value:
            live[name][1](value)
    changed = {name for name, (_, has_changed) in saved.items() if has_changed}
    return {name: value for name, value in current().items() if name not in changed}


def not_restored(saved: dict[str, tuple[Any, bool]]) -> list[str]:
    """Why the resume is not exact, if `restore` could not set a library's attribute."""
    wanted = {name: value for name, (value, _) in saved.items() if name.startswith("library ")}
    now = current() if wanted else {}
    names = (name.partition(" ")[2] for name, value in wanted.items() if now.get(name) != value)
    return [f"guard cannot restore `{name}`, which was set during training" for name in names]


def _settings() -> Iterator[_Setting]:
    yield "folder", project.relative(os.getcwd()), lambda path: os.chdir(project.absolute(path))
    yield "gradients", torch.is_grad_enabled(), torch.set_grad_enabled
    yield "dtype", torch.get_default_dtype(), torch.set_default_dtype
    yield "device", torch.get_default_device(), torch.set_default_device
    yield "threads", torch.get_num_threads(), torch.set_num_threads
    yield "log files", _log_files(), _add_log_files
    determinism = torch.are_deterministic_algorithms_enabled()
    warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
    yield "determinism", (determinism, warns_only), _set_determinism
    yield "hook number", torch.utils.hooks.RemovableHandle.next_id, _skip_hook_numbers
    for name in ("enabled", "benchmark", "deterministic"):
        cudnn = torch.backends.cudnn
        yield f"cudnn {name}", getattr(cudnn, name), partial(setattr, cudnn, name)
    for kind in ("cpu", "cuda"):
        autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        yield f"autocast {kind}", autocast, partial(_set_autocast, kind)
    yield "autocast cache", torch.is_autocast_cache_enabled(), torch.set_autocast_cache_enabled
    try:
        precision = torch.get_float32_matmul_precision()
        yield "precision", precision, torch.set_float32_matmul_precision
    except RuntimeError:  # it has been set for each backend apart
        pass
    for name, value in os.environ.items():
        yield f"environ {name}", value, partial(os.environ.__setitem__, name)
    for label, (holder, names) in library_attributes.assigned().items():
        for name, value in library_attributes.values_of(holder, names).items():
            yield f"library {label}.{name}", _plain(value), partial(_set_if_plain, holder, name)


def _plain(value: Any) -> Any:
    """A copy of a number, text or a list of those. Of anything else, only its class is noted."""
    kind = type(value)
    if kind in (list, tuple) and ATOMS.issuperset(map(type, value)):
        return kind(value)
    return value if kind in ATOMS else {"class": libraries.name_of(kind)}


def _set_if_plain(holder: Any, name: str, value: Any) -> None:
    if type(value) is not dict:
        setattr(holder, name, value)


def _set_determinism(both: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(both[0], warn_only=both[1])


def _set_autocast(kind: str, both: tuple[bool, Any]) -> None:
    torch.set_autocast_enabled(kind, both[0])
    torch.set_autocast_dtype(kind, both[1])


def _skip_hook_numbers(number: int) -> None:
    """Or a new hook would take the place of a restored one."""
    handles = torch.utils.hooks.RemovableHandle
    handles.next_id = max(handles.next_id, number)


def _log_files() -> list[dict[str, Any]]:
    """For each handler that writes to a file, what it takes to attach another like it."""
    loggers: dict[str, Any] = {"": logging.root, **logging.root.manager.loggerDict}
    return [
        {
            "place": (name, project.relative(one.baseFilename)),
            "logger": (logger.level, logger.propagate),
            "handler": (one.level, one.encoding),
            "format": _format_of(one.formatter or logging.Formatter()),
        }
        for name, logger in loggers.items()
        for one in getattr(logger, "handlers", ())
        if isinstance(one, logging.FileHandler)
    ]


def _format_of(formatter: Any) -> tuple[str | None, str | None, str]:
    """As `logging.Formatter` takes it."""
    style: Any = type(getattr(formatter, "_style", None))
    sign = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}.get(style, "%")
    return getattr(formatter, "_fmt", None), getattr(formatter, "datefmt", None), sign


def _add_log_files(saved: list[dict[str, Any]]) -> None:
    attached = [entry["place"] for entry in _log_files()]
    for entry in saved:
        (name, path), (level, encoding) = entry["place"], entry["handler"]
        if entry["place"] not in attached and os.path.exists(project.absolute(path)):
            handler = logging.FileHandler(project.absolute(path), encoding=encoding)
            handler.setLevel(level)
            handler.setFormatter(logging.Formatter(*entry["format"]))
            logger = logging.getLogger(name)
            level, logger.propagate = entry["logger"]
            logger.setLevel(level)
            logger.addHandler(handler)
