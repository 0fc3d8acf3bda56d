"""GPU readings from every vendor. `DRIVERS` lists the vendors, and base.py has their interface."""

from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from guard.runs.records import Gpu
from guard.sensors.gpu.amd import AmdDriver
from guard.sensors.gpu.base import Card, Driver
from guard.sensors.gpu.nvidia import NvidiaDriver

DRIVERS: tuple[type[Driver], ...] = (NvidiaDriver, AmdDriver)

# The environment variables that restrict which cards a process sees.
VISIBILITY_VARIABLES = tuple(name for driver in DRIVERS for name in driver.visibility_variables)

DRIVER_TIMEOUT_S = 4.0  # without persistence mode, a healthy driver can take seconds to wake
DRIVER_HUNG = "the GPU driver does not answer"


class Gpus:
    """The cards that a run's limits apply to, given the environment of its child.

    Calls may block in a driver, but never raise.
    """

    def __init__(self, environ: Mapping[str, str], root: Path = Path("/")) -> None:
        drivers = [driver(root) for driver in DRIVERS]
        visible = {card for driver in drivers for card in driver.visible(environ)}
        self._cards = [card for driver in drivers for card in driver.cards]
        # Work on the CPU heats an integrated GPU, so that counts only once the run is seen on it.
        self._presumed_uuids = {card.uuid for card in visible if not card.integrated}
        self._used_uuids: set[str] = set()
        self.count = len(visible)
        self.installed = bool(self._cards)
        self.problem = next((driver.problem for driver in drivers if driver.problem), None)

    def read(self, pids: Collection[int]) -> list[Gpu]:
        """Read the cards that the run has ever been seen on or, until then, all visible ones."""
        # Hidden cards are searched too: a script can set CUDA_VISIBLE_DEVICES for itself.
        usage = {card.uuid: card.usage(pids) for card in self._cards}
        self._used_uuids.update(uuid for uuid, own in usage.items() if own.seen)
        return [
            replace(card.read(), vram_bytes=usage[card.uuid].vram_bytes)
            for card in self._monitored()
        ]

    def temperatures(self) -> dict[str, float | None]:
        """Read only the temperatures of the same cards as `read`, by UUID."""
        return {card.uuid: card.temperature_c() for card in self._monitored()}

    def _monitored(self) -> list[Card]:
        uuids = self._used_uuids or self._presumed_uuids
        return [card for card in self._cards if card.uuid in uuids]
