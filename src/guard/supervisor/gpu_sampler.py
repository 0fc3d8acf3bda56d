"""Sampling the cards, on a thread that a hung driver can take with it."""

import threading
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from guard.runs.records import Gpu
from guard.sensors.gpu import Gpus

_HEAT_EVERY_S = 0.25  # half of the time allowed from a hot reading to a frozen tree
_ALL_EVERY_S = 1.0
_HUNG_AFTER_S = 5.0


class GpuSampler:
    """`latest` is always there to be read. `wake` is called when a temperature changes."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.pids: Callable[[], list[int]] = list
        self.wake: Callable[[], None] = lambda: None
        self.problem: str | None = None
        self.answered = threading.Event()
        self._cards: list[Gpu] = []
        self._asked_at_s: float | None = time.monotonic()
        self._closed = False
        threading.Thread(target=self._sample, args=(environment,), daemon=True).start()

    @property
    def hung(self) -> bool:
        asked_at_s = self._asked_at_s
        return asked_at_s is not None and time.monotonic() - asked_at_s > _HUNG_AFTER_S

    @property
    def latest(self) -> list[Gpu]:
        if self.hung:
            return [Gpu(uuid=c.uuid, index=c.index, name=c.name) for c in self._cards]
        return self._cards

    def close(self) -> None:
        self._closed = True

    def _sample(self, environment: Mapping[str, str]) -> None:
        gpus = Gpus(environment)
        self.problem = gpus.problem
        read_all_at_s = 0.0
        while not self._closed:
            before = [card.temperature_c for card in self._cards]
            self._asked_at_s = now_s = time.monotonic()
            if now_s >= read_all_at_s:
                self._cards, read_all_at_s = gpus.read(self.pids()), now_s + _ALL_EVERY_S
            else:
                heat = gpus.temperatures()
                self._cards = [replace(c, temperature_c=heat.get(c.uuid)) for c in self._cards]
            self._asked_at_s = None
            self.answered.set()
            if before != [card.temperature_c for card in self._cards]:
                self.wake()
            if not gpus.count:
                return
            time.sleep(_HEAT_EVERY_S)
