"""Leading a resumed script back to the place where it was, one function at a time."""

from __future__ import annotations

import atexit
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, wraps
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, Any

from .. import reports, resume
from ..trainer import Unrestorable
from . import entering, repeated_steps

if TYPE_CHECKING:
    from .saved_state import SavedState


def _refusing(method: Callable[..., Any]) -> Callable[..., Any]:
    """With half of its state back, the script must not go on."""

    @wraps(method)
    def attempt(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Unrestorable as error:
            resume.refuse(str(error))
        except Exception as error:
            reports.send("off", problem=repr(error), traceback=traceback.format_exc())
            resume.refuse(f"its state could not be put back ({error!r})")

    return attempt


class Resumption:
    def __init__(self, part: dict[str, Any]) -> None:
        self.part = part
        self.ways: list[_Way] = []
        self.is_calling = True  # whether the next level's call is due
        atexit.register(self.on_lost)

    def enter(self, depth: int, frame: FrameType) -> None:
        """A function of this level has been called. Only one call is the one to resume."""
        if self.is_calling and depth == len(self.ways):
            self.is_calling = False
            self.ways.append(_Way(self, frame))
            entering.ways[frame] = self.ways[-1]

    def on_lost(self) -> None:
        if resume.is_pending():
            resume.refuse("the script did not come back to the loop where it had stopped")

    @cached_property
    def state(self) -> SavedState:
        """Not before it is needed: the script may have settings to make before it imports torch."""
        import_module("torch")
        from .saved_state import SavedState

        return SavedState(self.part)

    def frames(self) -> list[FrameType]:
        return [way.frame for way in self.ways]

    def arrive(self) -> Any:
        from . import training

        iterators, reasons = self.state.restore_all(self.frames())
        last = [way.carry_on(own) for way, own in zip(self.ways, iterators)][-1]
        for way in self.ways:
            del entering.ways[way.frame]
        baseline = self.state.baseline
        self.ways.clear()
        del self.state
        resume.finish(self.part, self.part["step"], reasons)
        training.this.carry_on(self.part, baseline)
        if resume.plan["last_step"] > self.part["step"]:
            repeated_steps.allow(resume.plan["last_step"], os.stat(self.part["folder"]).st_mtime_ns)
        return last


class _Way(entering.Way):
    def __init__(self, resumption: Resumption, frame: FrameType) -> None:
        super().__init__()
        self._resumption, self.frame = resumption, frame

    @_refusing
    def restore(self) -> None:
        self._resumption.state.restore_variables(self._resumption.frames())

    @_refusing
    def lacks(self, names: list[str]) -> bool:
        state, levels = self._resumption.state, self._resumption.frames()
        if found := any(state.lacks(levels, name) for name in names):
            state.restore_variables(levels)
        return found

    def call(self) -> None:
        self._resumption.is_calling = True

    def owns(self, paths: list[str]) -> bool:
        """A new argument may name the results of another run."""
        variables = self.frame.f_globals | dict(self.frame.f_locals)
        for text in paths if self._resumption.part["has_new_arguments"] else ():
            with suppress(Exception):  # there is no such file, or the check does not get to it
                if not resume.is_from_earlier_attempts(eval(text, variables)):
                    return False
        return True

    def on_other_branch(self) -> None:
        if self._resumption.part["has_new_arguments"]:
            resume.refuse("with its new arguments, the script does not come to the same loop")

    def on_lost(self) -> None:
        self._resumption.on_lost()

    @_refusing
    def arrive(self) -> Any:
        return self._resumption.arrive()
