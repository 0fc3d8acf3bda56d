"""Orbax: a script that asks a CheckpointManager for its latest step resumes by itself."""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any

from . import project, reports


def attach(module: Any) -> None:
    real = module.CheckpointManager.latest_step
    real_save = module.CheckpointManager.save
    has_saved: list[bool] = []

    @wraps(real)
    def latest_step(*arguments: Any, **named: Any) -> Any:
        if not has_saved and project.is_project_file(sys._getframe(1).f_code.co_filename):
            reports.send("self_resuming")
        return real(*arguments, **named)

    @wraps(real_save)
    def save(*arguments: Any, **named: Any) -> Any:
        has_saved[:] = [True]  # after that, it may ask only to evaluate what it has trained
        return real_save(*arguments, **named)

    module.CheckpointManager.latest_step, module.CheckpointManager.save = latest_step, save
