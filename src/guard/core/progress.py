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
