"""Functions for a training script. Each works with or without guard, on any rank."""

import json
import math
import operator
import os
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, SupportsIndex

from guard.api import context
from guard.core.atomic import sync_folder
from guard.core.errors import UsageError
from guard.runs import markers


def log(values: Mapping[str, Any] | None = None, /, *, step: Any = None, **named: Any) -> None:
    """Record metrics: `log(step=10, loss=loss)`, or `log({"val/acc": 0.9}, step=10)`.

    A value is a number or a one-element tensor. Does nothing outside a run, or on ranks above 0.
    """
    path = os.environ.get("GUARD_METRICS_FILE")
    if not (path or context.recordings) or not context.is_first_rank():
        return
    fields = metric_fields(values, step, named)
    if context.recordings:
        context.recordings[-1].add_metrics(fields)
    elif path:
        try:
            with open(path, "ab", buffering=0) as file:
                file.write(json.dumps(fields | {"_time": time.time()}).encode() + b"\n")
        except OSError as error:
            context.warn_once("log", f"cannot record metrics in {path}: {error.strerror}.")


def output_dir(default: str | os.PathLike[str] = "output") -> Path:
    """Create and return the run's folder for checkpoints and results; outside a run, `default`."""
    if context.recordings:
        folder = context.recordings[-1].run.output_dir
    else:
        folder = Path(os.environ.get("GUARD_OUTPUT_DIR") or default).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def checkpoint() -> Path | None:
    """The checkpoint to start from, or None to start afresh.

    Calling it tells `guard resume` that the script resumes in this way.
    """
    if run := context.supervised_run():
        with suppress(OSError):
            (run / markers.SELF_RESUMING).touch()
    path = os.environ.get("GUARD_CHECKPOINT")
    return Path(path) if path else None


def save(obj: object, name: str | os.PathLike[str]) -> Path:
    """`torch.save` to `output_dir() / name`, so that a crash leaves the old file or the new.

    Bytes are written as they are. Only rank 0 writes, and the others do not wait for it.
    """
    path = Path(name) if os.path.isabs(name) else output_dir() / name
    if path.suffix == ".safetensors" and not isinstance(obj, bytes):
        raise UsageError(f"to write {path.name}, pass the bytes of safetensors.torch.save(tensors)")
    if context.is_first_rank():
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(obj, path)
        if context.recordings:
            context.recordings[-1].add_artifact(path)
    return path


def seed_everything(seed: SupportsIndex) -> int:
    """Seed `random` and, where they are installed, NumPy and torch on every device."""
    number = operator.index(seed)
    if not 0 <= number < 2**32:
        raise UsageError(f"the seed is {number}; NumPy needs one from 0 to {2**32 - 1}")
    random.seed(number)
    if find_spec("numpy"):
        import numpy.random

        numpy.random.seed(number)
    if find_spec("torch"):
        import torch

        torch.manual_seed(number)
    if context.recordings:
        context.recordings[-1].update(seed=number)
    elif (run := context.supervised_run()) and context.is_first_rank():
        markers.record_seed(run, number)
    return number


def metric_fields(
    values: Mapping[str, Any] | None, step: Any, named: dict[str, Any]
) -> dict[str, object]:
    """The arguments of `log` as strict JSON. A non-numeric value is dropped with a warning."""
    if values is not None and not isinstance(values, Mapping):
        context.warn_once("name", "a value with no name is not logged; write guard.log(loss=…).")
        values = None
    return dict(_flatten({**(values or {}), **named, **({} if step is None else {"step": step})}))


def _flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{name}/")
        elif value is not None:
            try:
                item = value.item() if hasattr(value, "item") else value
                number = int(item) if isinstance(item, int) else float(item)
                yield name, number if math.isfinite(number) else json.dumps(number)
            except Exception:  # the type depends on the library, and logging must not fail
                context.warn_once("number", f"{name} is not one number, so it is not logged.")


def _write(obj: object, path: Path) -> None:
    # Unlike core.atomic's temporary files, this one is named after the checkpoint, so that the
    # supervisor sees a save in progress and waits for it during a stop.
    draft = path.with_name(f".{path.name}.tmp-{os.getpid()}{os.urandom(2).hex()}")
    try:
        with draft.open("xb") as file:
            if isinstance(obj, bytes):
                file.write(obj)
            else:
                import torch

                torch.save(obj, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)
