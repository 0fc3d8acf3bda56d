"""Keeping the agent's faults from the script: the first one turns the agent off in its process."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any

is_off = False
on_turning_off: Callable[[Exception], None] | None = None


class contained:
    """A block whose exception turns the agent off, and goes no further."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if isinstance(error, Exception):
            turn_off(error)
        return isinstance(error, Exception)


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a hook. It returns None if it fails, or once the agent is off."""

    def hook(*arguments: Any, **named: Any) -> Any:
        try:
            return None if is_off else function(*arguments, **named)
        except Exception as error:
            return turn_off(error)

    return hook


def turn_off(error: Exception) -> None:
    global is_off
    if is_off:
        return
    is_off = True
    import traceback

    from . import reports

    lines = traceback.format_exception(type(error), error, error.__traceback__)
    reports.send("off", problem=repr(error), traceback="".join(lines))
    if on_turning_off:
        on_turning_off(error)
