"""Sampling RAM, CPU and disks. Whatever can block has a thread of its own."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from guard.core.units import GIB
from guard.policy.limits import least_free_bytes
from guard.policy.memory import safe_interval_s
from guard.policy.readings import Disk, Machine, Ram
from guard.process.cgroup import JobCgroup
from guard.runs.messages import WarningMessage
from guard.runs.records import Gpu, Limits
from guard.sensors.disk import read_disks
from guard.sensors.gpu import Gpus
from guard.sensors.memory import SystemMemory
from guard.sensors.tree_usage import TreeUsage

_SLOWEST_S = 1.0
_FASTEST_WRITE_BYTES_PER_S = 4 * GIB
_DISK_INTERVALS_S = 0.1, 3.0
_MAX_SHORT_FOLDERS = 100


class MemorySample(NamedTuple):
    machine: Machine | None
    ram: Ram | None
    cpu_percent: float | None


class Measured(NamedTuple):
    ram: Ram


class Sampler:
    def __init__(
        self,
        limits: Limits,
        system: SystemMemory,
        usage: TreeUsage,
        cgroup: JobCgroup | None,
        folder: str,
        post: Callable[[object], None],
    ) -> None:
        self._limits, self._system, self._usage, self._cgroup = limits, system, usage, cgroup
        self._post = post
        self._folders = [folder]
        self._closed = self._decisive = self._counted_by_kernel = False
        self._measure, self._read_disks = threading.Event(), threading.Event()
        self._cpu_percent: float | None = None
        self._cpu_then = time.monotonic(), 0.0
        self.disks: list[Disk] = []
        for sample in (self._sample_memory, self._measure_memory, self._sample_disks):
            threading.Thread(target=self._repeat, args=(sample,), daemon=True).start()

    def measure_now(self) -> None:
        self._decisive = True
        self._measure.set()

    def watch_disks_under(self, folders: list[str]) -> None:
        self._folders = list(dict.fromkeys([self._folders[0], *folders]))
        self._read_disks.set()

    def close(self) -> None:
        self._closed = True
        self._measure.set()
        self._read_disks.set()

    def _repeat(self, sample: Callable[[], None]) -> None:
        while not self._closed:
            try:
                sample()
            except Exception as error:  # a sensor must never end a run
                message = f"a sensor failed ({error!r}), so a limit may not hold. It is retried."
                self._post(WarningMessage(f"sensor:{sample.__name__}", message))
                if sample != self._sample_disks:
                    self._post(MemorySample(None, None, None))
                time.sleep(_SLOWEST_S)

    def _sample_memory(self) -> None:
        total_bytes, available_bytes, held_bytes = self._system.read()
        machine = Machine(total_bytes, available_bytes)
        ram = self._usage.read(held_bytes)
        exact = self._cgroup.ram_bytes() if self._cgroup else None
        self._counted_by_kernel = bool(
            exact and self._cgroup and self._cgroup.holds(self._usage.pids)
        )
        if exact and self._counted_by_kernel:
            ram = Ram(exact, exact, exact)
        elif self._usage.measurement_due():
            self._measure.set()
        self._post(MemorySample(machine, ram, self._cpu()))
        time.sleep(min(_SLOWEST_S, safe_interval_s(self._limits, machine, ram.at_most_bytes)))

    def _cpu(self) -> float | None:
        (then_s, cpu_then_s), now_s = self._cpu_then, time.monotonic()
        if now_s - then_s >= _SLOWEST_S * 0.9:
            self._cpu_percent = round(100 * (self._usage.cpu_s - cpu_then_s) / (now_s - then_s), 1)
            self._cpu_then = now_s, self._usage.cpu_s
        return self._cpu_percent

    def _measure_memory(self) -> None:
        self._measure.wait()
        decisive, ram = self._decisive, None
        if not self._closed and not self._counted_by_kernel:
            ram = self._usage.measure(decisive=decisive)
        self._decisive = False
        self._measure.clear()
        if ram:
            self._post(Measured(ram))

    def _sample_disks(self) -> None:
        self._read_disks.clear()
        # A disk that is short stays watched, or a pause could outlast the folder that began it.
        short = [
            disk.folder
            for disk in self.disks
            if disk.free_bytes < 2 * least_free_bytes(self._limits, disk.total_bytes)
        ]
        self.disks = read_disks(dict.fromkeys([*self._folders, *short[:_MAX_SHORT_FOLDERS]]))
        rooms = [d.free_bytes - least_free_bytes(self._limits, d.total_bytes) for d in self.disks]
        room_bytes = min(rooms, default=_FASTEST_WRITE_BYTES_PER_S)
        shortest_s, longest_s = _DISK_INTERVALS_S
        if room_bytes < 0:
            self._post(None)  # the loop need not wait for its next reading to act
            self._read_disks.wait(_SLOWEST_S / 2)
        else:
            interval_s = room_bytes / _FASTEST_WRITE_BYTES_PER_S
            self._read_disks.wait(min(max(interval_s, shortest_s), longest_s))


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
