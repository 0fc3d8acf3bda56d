"""The cards that a run's limits apply to, and their readings."""

from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from guard.runs.records import Gpu
from guard.sensors.amd import Amd
from guard.sensors.card import Card
from guard.sensors.nvidia import Nvidia


class Gpus:
    """The cards of a child with this environment. Calls may block in a driver, but never raise."""

    def __init__(self, environ: Mapping[str, str], root: Path = Path("/")) -> None:
        nvidia, amd = Nvidia(), Amd(root)
        self._cards: list[Card] = [*nvidia.cards, *amd.cards]
        visible: set[Card] = {*nvidia.visible(environ), *amd.visible(environ)}
        # Work on the CPU heats an integrated GPU, so that counts only once the run is seen on it.
        self._presumed = {card.uuid for card in visible if not card.integrated}
        self._used: set[str] = set()
        self.count = len(visible)
        self.problem = nvidia.problem  # why a driver that is installed gave no cards

    def read(self, pids: Collection[int]) -> list[Gpu]:
        """The cards that these pids have ever been seen on or, until then, all that are visible."""
        # Hidden cards are searched too: a script can set CUDA_VISIBLE_DEVICES for itself.
        uses = {card.uuid: card.use(pids) for card in self._cards}
        self._used.update(uuid for uuid, use in uses.items() if use.seen)
        return [replace(c.read(), vram_bytes=uses[c.uuid].vram_bytes) for c in self._limited()]

    def temperatures(self) -> dict[str, float | None]:
        """Of the same cards as `read`, by UUID."""
        return {card.uuid: card.temperature_c() for card in self._limited()}

    def _limited(self) -> list[Card]:
        uuids = self._used or self._presumed
        return [card for card in self._cards if card.uuid in uuids]
