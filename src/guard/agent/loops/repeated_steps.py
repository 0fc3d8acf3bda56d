"""Letting the steps that a crash undid run again, though their changes to files were not undone.

A script that deletes its last checkpoint after each save has already deleted the one that the
snapshot knows of, and has already made the next one's folder.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from functools import wraps
from typing import Any

from .. import trainer

_UNREPORTED_S = 5.0  # a run that is killed has taken more steps than its record shows


def allow(last_step: int, saved_ns: int) -> None:
    """Until just past that step, it is no error to delete what is gone, or make a folder again.

    The folder must be newer than the snapshot, which was saved at `saved_ns`.
    """

    def is_newer(path: Any) -> bool:
        return os.path.isdir(path) and os.stat(path).st_ctime_ns > saved_ns

    for module, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
        real = getattr(module, name)
        setattr(module, name, _forgiving(real, FileNotFoundError, lambda _: True, last_step))
    os.mkdir = _forgiving(os.mkdir, FileExistsError, is_newer, last_step)


def _forgiving(
    real: Any, expected: type[OSError], is_done: Callable[[Any], bool], last_step: int
) -> Any:
    pid = os.getpid()

    @wraps(real)
    def function(path: Any, *arguments: Any, **named: Any) -> None:
        try:
            real(path, *arguments, **named)
        except expected:
            past_s = (trainer.this.step - last_step - 1) * trainer.this.usual_gap_s
            if os.getpid() != pid or past_s > _UNREPORTED_S or not is_done(path):
                raise

    return function
