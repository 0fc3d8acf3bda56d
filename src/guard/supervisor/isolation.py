"""Keeping an error in one part of the supervisor from reaching the other parts, or the run."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from guard.runs.messages import WarningMessage


class ErrorBoundary:
    """Turns an exception into a warning that carries its traceback.

    Each type of exception is reported once for each part, however often it recurs.
    """

    def __init__(self, post: Callable[[WarningMessage], None]) -> None:
        self._post = post
        self._reported: set[str] = set()

    def around(self, part: str) -> AbstractContextManager[None]:
        """Catch any exception in the block. `part` names it for the user: "the GPU limits"."""
        return _Catcher(self, part)

    def report(self, part: str, error: Exception) -> None:
        import traceback  # 3 ms, which the child's start would wait for

        kind = f"internal:{part}:{type(error).__name__}"
        if kind not in self._reported:
            self._reported.add(kind)
            text = f"guard met an error in {part} ({error!r}). The run and its other limits go on."
            self._post(WarningMessage(kind, text, "".join(traceback.format_exception(error))))


class _Catcher:
    """The block of `ErrorBoundary.around`, without a generator, since the loop enters many."""

    def __init__(self, boundary: ErrorBoundary, part: str) -> None:
        self._boundary, self._part = boundary, part

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._boundary.report(self._part, error)
        return isinstance(error, Exception)
