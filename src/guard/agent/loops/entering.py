"""What rewritten code calls, as `__guard__`, while it goes back to the place where it was.

Each function here acts only for a frame that is on its way. For any other it does nothing.
"""

from __future__ import annotations

import builtins
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .rewrite import GUARD


class Reentry:
    """A loop's iterator that first gives a placeholder, if one of its turns was under way.

    It also keeps `for` from calling `__iter__` on the `rest`, which might begin again.
    """

    def __init__(self, first: list[Any], on_lost: Callable[[], None], rest: Any = None) -> None:
        self._first, self._on_lost = first, on_lost
        self.rest: Iterator[Any] | None = rest  # set on arrival

    def __iter__(self) -> Reentry:
        return self

    def __next__(self) -> Any:
        if self._first:
            return self._first.pop()
        if self.rest is None:
            self._on_lost()
            raise StopIteration
        return next(self.rest)

    def send(self, value: Any) -> Any:
        return self.rest.send(value)  # type: ignore[union-attr]


class Way:
    """One frame's way back. A generator's and a script's differ in how state is restored."""

    def __init__(self) -> None:
        self.reentries: list[Reentry] = []

    def restore(self) -> None:
        """Put back the variables that the next statement may use."""

    def lacks(self, names: list[str]) -> bool:
        """Whether any of these holds something that only its own assignment can make."""
        return False

    def call(self) -> None:
        """The next statement calls the next level."""

    def owns(self, paths: list[str]) -> bool:
        """Whether any file that these expressions name is one that the run has made."""
        return True

    def on_other_branch(self) -> None:
        """An `if` of the set-up would now lead elsewhere, and is about to be overruled."""

    def on_lost(self) -> None:
        """A loop has turned without coming to the place."""

    @abstractmethod
    def arrive(self) -> Any:
        """Put back all state. Returns what `carry_on` does."""

    def carry_on(self, iterators: list[Any]) -> Any:
        """Give each loop its iterator. Returns the last, for a loop that is about to turn."""
        for reentry, iterator in zip(self.reentries, iterators):
            reentry.rest = iterator
        return Reentry([], self.on_lost, iterators[-1]) if iterators else None


ways: dict[FrameType, Way] = {}
on_enter: Callable[[int, FrameType], None] | None = None


def install() -> None:
    setattr(builtins, GUARD, sys.modules[__name__])


def here() -> bool:
    return bool(ways) and sys._getframe(1) in ways


def enter(depth: int) -> None:
    if on_enter:
        on_enter(depth, sys._getframe(1))


def restore() -> None:
    if ways and (way := ways.get(sys._getframe(1))):
        way.restore()


def lacks(names: list[str]) -> bool:
    return ways[sys._getframe(1)].lacks(names)


def owns(paths: list[str]) -> bool:
    """False for a frame that is not on its way."""
    way = ways.get(sys._getframe(1))
    return way is not None and way.owns(paths)


def call(is_past_set_up: bool) -> None:
    if ways and (way := ways.get(sys._getframe(1))):
        if is_past_set_up:
            way.restore()
        way.call()


def branch(is_taken: bool, test: Any) -> Any:
    """`if not is_trained():` must still lead to the loop, though that has since saved a model."""
    if not (ways and (way := ways.get(sys._getframe(1)))):
        return test
    if bool(test) != is_taken:
        way.on_other_branch()
    return is_taken


def loop(placeholder: Any) -> Reentry:
    way = ways[sys._getframe(1)]
    way.reentries.append(Reentry([placeholder], way.on_lost))
    return way.reentries[-1]


def turn() -> Any:
    return ways[sys._getframe(1)].arrive()


def arrive() -> None:
    if ways and (way := ways.get(sys._getframe(1))):
        way.arrive()


def delegate() -> Reentry:
    """For a `yield from`, which must yield once to be suspended as it was."""
    way = ways[sys._getframe(1)]
    way.reentries.append(Reentry([None], way.on_lost))
    way.arrive()
    return way.reentries[-1]
