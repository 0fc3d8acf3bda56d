"""The callbacks through which long work, such as hashing or copying, reports its progress."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

OnProgress = Callable[[str, int, int], None]  # label, bytes done, bytes in all

# Opens a display of progress, such as a bar, which lasts as long as the block.
ShowProgress = Callable[[], AbstractContextManager[OnProgress]]


def no_progress(label: str, done_bytes: int, total_bytes: int) -> None:
    """The `OnProgress` of a caller that shows none."""


@contextmanager
def hidden_progress() -> Iterator[OnProgress]:
    """The `ShowProgress` of a process with no terminal."""
    yield no_progress


class Meter:
    """Adds up the bytes of several files for one `OnProgress`."""

    def __init__(self, on_progress: OnProgress, total_bytes: int) -> None:
        self._on_progress = on_progress
        self._total_bytes = total_bytes
        self._done_bytes = 0

    def counter(self, label: str) -> Callable[[int], None]:
        """A function to call with the size of each piece that is done, shown under `label`."""

        def advance(size_bytes: int) -> None:
            self._done_bytes += size_bytes
            self._on_progress(label, self._done_bytes, self._total_bytes)

        return advance
