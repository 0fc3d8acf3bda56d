"""What a resumed script gets in place of an object that its snapshot could not hold."""

from __future__ import annotations

from typing import Any

from .. import reports, resume
from . import libraries


class StandIn:
    """For an object that was made in skipped code and could not be saved. Often none is used again.

    One that took output, such as a logger's, drops it. Any other ends the run.
    """

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith(("__", "_StandIn")):
            raise AttributeError(attribute)
        return self()

    def __call__(self, *_: Any, **__: Any) -> StandIn:
        if libraries.is_in(libraries.OUTPUT, self.__name):
            reports.warn(self.__name, f"the resume could not make a {self.__name}: it does nothing")
        elif not self.__name.startswith(("_thread.", "threading.Condition", "contextlib.")):
            resume.note_inexact(f"it needed a {self.__name}, which its snapshot could not hold")
            raise RuntimeError(f"guard's snapshot could not hold this object ({self.__name})")
        return self

    __enter__ = __call__

    def __exit__(self, *_: object) -> None:
        pass
