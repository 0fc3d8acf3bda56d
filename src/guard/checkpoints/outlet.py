"""The tracker's way out: its notices, and its failures as warnings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from guard.runs.messages import Message, WarningMessage


class Outlet:
    def __init__(self, notify: Callable[[Message], None]) -> None:
        self._notify = notify
        self._troubles: set[str] = set()

    def send(self, notice: Message) -> None:
        if isinstance(notice, WarningMessage):
            if notice.kind in self._troubles:
                return
            self._troubles.add(notice.kind)
        with suppress(OSError):  # with the supervisor gone, the records still matter
            self._notify(notice)

    @contextmanager
    def surviving(self, on_failure: Callable[[], object] | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = f"tracking checkpoints met an error, and goes on: {error!r}"
            self.send(WarningMessage("checkpoint_tracking", message))
            if on_failure:
                on_failure()
