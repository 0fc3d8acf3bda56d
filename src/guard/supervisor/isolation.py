"""Keeping an error in one part of the supervisor from reaching the other parts, or the run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from guard.runs.messages import WarningMessage


class ErrorBoundary:
    """Turns an exception into a warning that carries its traceback.

    Each type of exception is reported once for each part, however often it recurs.
    """

    def __init__(self, post: Callable[[WarningMessage], None]) -> None:
        self._post = post
        self._reported: set[str] = set()

    @contextmanager
    def around(self, part: str) -> Iterator[None]:
        """Catch any exception in the block. `part` names it for the user: "the GPU limits"."""
        try:
            yield
        except Exception as error:
            self.report(part, error)

    def report(self, part: str, error: Exception) -> None:
        import traceback  # 3 ms, which the child's start would wait for

        kind = f"internal:{part}:{type(error).__name__}"
        if kind not in self._reported:
            self._reported.add(kind)
            text = f"guard met an error in {part} ({error!r}). The run and its other limits go on."
            self._post(WarningMessage(kind, text, "".join(traceback.format_exception(error))))
