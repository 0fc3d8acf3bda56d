"""The interface that each GPU vendor implements, and the parser of *_VISIBLE_DEVICES lists."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, TypeVar

from guard.runs.records import Gpu


class CardUsage(NamedTuple):
    """What one run's processes hold on one card."""

    seen: bool  # the driver shows one of them on the card
    vram_bytes: int | None


class CardRatings(NamedTuple):
    """Figures that only `guard profile` reports, and that not every vendor gives."""

    shutdown_temperature_c: float | None = None
    compute_capability: tuple[int, int] | None = None


class Card(Protocol):
    """One GPU. Any call may block in a faulty driver, but none raises."""

    uuid: str
    integrated: bool  # on the processor's die, so that its temperature is the CPU's

    def matches(self, identifier: str) -> bool:
        """Whether an entry of a *_VISIBLE_DEVICES list names this card by UUID or a prefix."""

    def identity(self) -> Gpu:
        """The fields that never change."""

    def ratings(self) -> CardRatings: ...

    def driver_bytes(self) -> int:
        """The memory that the driver keeps for itself, and leaves out of `vram_used_bytes`."""

    def power_limit_w(self) -> float | None:
        """The draw above which the driver slows the card."""

    def temperature_c(self) -> float | None: ...

    def read(self) -> Gpu:
        """Every reading but `vram_bytes`, which belongs to a run and comes from `usage`."""

    def usage(self, pids: Collection[int]) -> CardUsage: ...

    def pids(self) -> list[int]:
        """Every compute process on the card, as the driver numbers them. Empty if it lists none."""


class Driver(Protocol):
    """One vendor's cards. Creating it may block. If it is not installed, it has no cards."""

    vendor: ClassVar[str]
    visibility_variables: ClassVar[tuple[str, ...]]
    version: str | None
    problem: str | None  # why a driver that is installed gave no cards

    def __init__(self, root: Path) -> None:
        """`root` is the folder that holds /sys and /proc."""

    @property
    def cards(self) -> Sequence[Card]: ...

    def visible(self, environ: Mapping[str, str]) -> Sequence[Card]:
        """The cards that a process with this environment may see."""

    def variables_for(self, uuids: Sequence[str]) -> dict[str, str]:
        """The variables that show a process only these cards. Empty if none is this vendor's."""


C = TypeVar("C", bound=Card)


def split_device_list(variable: str) -> list[str]:
    return [entry.strip() for entry in variable.split(",")]


def apply_device_list(variable: str | None, slots: Sequence[Sequence[C]]) -> list[Sequence[C]]:
    """Select devices by a list such as CUDA_VISIBLE_DEVICES, which ends at its first invalid entry.

    `slots` holds, for each device number, the cards that it could be; and so does the result.
    """
    if variable is None:
        return list(slots)
    chosen: list[Sequence[C]] = []
    for entry in split_device_list(variable):
        number = re.match(r"\+?\d{1,9}", entry)
        if number and int(number[0]) < len(slots):
            chosen.append(slots[int(number[0])])
        elif named := [card for card in cards_in(slots) if entry and card.matches(entry)]:
            chosen.append(named)
        else:
            break
    return chosen


def cards_in(slots: Sequence[Sequence[C]]) -> list[C]:
    return list(dict.fromkeys(card for slot in slots for card in slot))
