"""What NVIDIA and AMD cards have in common, and the lists that choose among them."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, TypeVar

from guard.runs.records import Gpu


class Use(NamedTuple):
    """What a run has on one card."""

    seen: bool
    vram_bytes: int | None


class Card(Protocol):
    uuid: str
    integrated: bool  # on the processor's die, so that its temperature is the CPU's

    def is_called(self, identifier: str) -> bool: ...

    def identity(self) -> Gpu:
        """The fields that never change."""

    def temperature_c(self) -> float | None: ...

    def use(self, pids: Collection[int]) -> Use: ...

    def read(self) -> Gpu:
        """Everything but the run's own use."""


C = TypeVar("C", bound=Card)


def entries(variable: str) -> list[str]:
    return [entry.strip() for entry in variable.split(",")]


def choose(variable: str | None, slots: Sequence[Sequence[C]]) -> list[Sequence[C]]:
    """Apply a list such as CUDA_VISIBLE_DEVICES, which ends at its first invalid entry.

    `slots` holds, for each device number, the cards that it could be; and so does the result.
    """
    if variable is None:
        return list(slots)
    chosen: list[Sequence[C]] = []
    for entry in entries(variable):
        number = re.match(r"\+?\d{1,9}", entry)
        if number and int(number[0]) < len(slots):
            chosen.append(slots[int(number[0])])
        elif named := [card for card in cards_in(slots) if entry and card.is_called(entry)]:
            chosen.append(named)
        else:
            break
    return chosen


def cards_in(slots: Sequence[Sequence[C]]) -> list[C]:
    return list(dict.fromkeys(card for slot in slots for card in slot))
