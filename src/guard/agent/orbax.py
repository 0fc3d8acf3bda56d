"""Orbax: a script resumes by itself if it looks for a checkpoint where it goes on to save."""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any

from . import faults, project, reports

_looked_in: dict[str, bool] = {}  # by folder: whether it looked there before it first saved


def attach(module: Any) -> None:
    manager = getattr(module, "CheckpointManager", None)
    for name in ("latest_step", "all_steps", "restore", "save"):
        if hasattr(manager, name):
            setattr(manager, name, _watched(getattr(manager, name), name == "save"))


def _watched(real: Any, is_save: bool) -> Any:
    @wraps(real)
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        _note(self, is_save, sys._getframe(1))
        return real(self, *arguments, **named)

    return method


@faults.guarded
def _note(manager: Any, is_save: bool, caller: Any) -> None:
    """Orbax asks itself for the latest step too, and after a save a script may ask to evaluate."""
    if is_save:
        folder = str(manager.directory)
        if _looked_in.get(folder):
            reports.send("self_resuming")
        _looked_in[folder] = False
    elif project.is_project_file(caller.f_code.co_filename):
        _looked_in.setdefault(str(manager.directory), True)
