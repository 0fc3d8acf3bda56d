"""The threads that read the sensors, and send each reading to the loop.

Whatever can block has a thread of its own, so that a hung disk or driver delays no other reading.
"""

import threading
import time
from collections.abc import Mapping

from msgspec.structs import replace

from guard.core.units import GIB
from guard.policy.limits import least_free_bytes
from guard.policy.memory import is_near_limit, safe_interval_s
from guard.policy.readings import Disk, MachineRam, Ram
from guard.process.cgroup import JobCgroup
from guard.runs.records import Gpu, Limits
from guard.sensors.disk import read_disks
from guard.sensors.gpu import Gpus
from guard.sensors.hwmon import Thermometers
from guard.sensors.memory import SystemMemory
from guard.sensors.tree_usage import TreeUsage
from guard.supervisor.isolation import ErrorBoundary
from guard.supervisor.messages import (
    DiskReading,
    GpuReading,
    HeatReading,
    LoopMessage,
    Post,
    RamMeasured,
    RamReading,
)

_INTERVAL_S = 1.0  # between readings far from any limit, and between tries after an error
_TEMPERATURE_INTERVAL_S = 0.25  # half of the time allowed from a hot card to a paused tree
_STATUS_ONLY_INTERVAL_S = 5.0
_FIRST_GPU_READING_S = 3.0
_GPU_HUNG_AFTER_S = 5.0
_MIN_DISK_INTERVAL_S, _MAX_DISK_INTERVAL_S = 0.1, 3.0
_FASTEST_WRITE_BYTES_PER_S = 4 * GIB
_MAX_SHORT_FOLDERS = 100


class ReadingSender:
    """Gives one sampler's readings to the loop, without waking it for those far from any limit.

    Those go by `post_later`, which the loop reads whenever it is awake. The first of them still
    wakes it, since it may end a pause.
    """

    def __init__(self, post: Post, post_later: Post) -> None:
        self._post, self._post_later = post, post_later
        self._last_had_to_wake = True

    def send(self, reading: LoopMessage, *, wakes: bool) -> None:
        (self._post if wakes or self._last_had_to_wake else self._post_later)(reading)
        self._last_had_to_wake = wakes


class GpuSampler:
    """Reads temperatures four times a second, and the cards' other figures once a second.

    It starts before the child does, and commands that run no loop use it too, so it also offers
    its `latest` reading.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.answered = threading.Event()  # set once the first reading is done
        self._reading = GpuReading()
        self._asked_at_s: float | None = time.monotonic()  # None between calls to the driver
        self._usage: TreeUsage | None = None
        self._post: Post = lambda _: None
        self._posted: GpuReading | None = None
        self._errors = ErrorBoundary(self._post)
        self._closed = False
        threading.Thread(target=self._run, args=(environment,), daemon=True).start()

    @property
    def reading(self) -> GpuReading:
        asked_at_s = self._asked_at_s
        if asked_at_s is not None and time.monotonic() - asked_at_s > _GPU_HUNG_AFTER_S:
            return GpuReading(_without_figures(self._reading.cards), hung=True)
        return self._reading

    @property
    def latest(self) -> list[Gpu]:
        return self.reading.cards

    def wait_for_first_reading(self) -> None:
        """Wait for the driver, but not so long that a slow or hung one holds up the caller."""
        self.answered.wait(_FIRST_GPU_READING_S)

    def connect(self, usage: TreeUsage, post: Post) -> None:
        """From now on, count the VRAM of this tree, and post each reading that is news."""
        self._usage, self._post, self._errors = usage, post, ErrorBoundary(post)

    def post_news(self) -> None:
        """The loop calls this too, each second: a thread that hangs in a driver cannot say so."""
        reading = self.reading
        is_news = reading != self._posted and (reading.hung or self.answered.is_set())
        if is_news and self._usage and not self._closed:
            self._posted = reading
            self._post(reading)

    def close(self) -> None:
        self._closed = True

    def _run(self, environment: Mapping[str, str]) -> None:
        while not self._closed:
            try:
                self._sample(Gpus(environment))
                return
            except Exception as error:
                self._errors.report("the GPU readings", error)
                self._publish(GpuReading(_without_figures(self._reading.cards)))
                time.sleep(_INTERVAL_S)

    def _sample(self, gpus: Gpus) -> None:
        read_all_at_s = 0.0
        while not self._closed:
            self._asked_at_s = now_s = time.monotonic()
            if now_s >= read_all_at_s:
                cards = gpus.read(self._usage.pids if self._usage else [])
                read_all_at_s = now_s + _INTERVAL_S
            else:
                heat = gpus.temperatures()
                cards = [replace(c, temperature_c=heat.get(c.uuid)) for c in self._reading.cards]
            self._publish(GpuReading(cards, gpus.problem))
            if not gpus.installed:
                return
            # With none visible it goes on looking, since a script can choose a card for itself.
            time.sleep(_TEMPERATURE_INTERVAL_S if cards or gpus.count else _INTERVAL_S)

    def _publish(self, reading: GpuReading) -> None:
        self._reading, self._asked_at_s = reading, None
        self.answered.set()
        self.post_news()


def _without_figures(cards: list[Gpu]) -> list[Gpu]:
    return [Gpu(uuid=card.uuid, index=card.index, name=card.name) for card in cards]


class HeatSampler:
    """Reads the CPU's and the board's temperatures: each second if there is a limit on them."""

    def __init__(self, limits: Limits, post: Post, post_later: Post) -> None:
        self._has_limit = bool(limits.cpu_pause_temp_c)
        self._sender = ReadingSender(post, post_later)
        self._post, self._closed = post, False
        threading.Thread(target=self._sample_until_closed, daemon=True).start()

    def close(self) -> None:
        self._closed = True

    def _sample_until_closed(self) -> None:
        with ErrorBoundary(self._post).around("the CPU's temperature readings"):
            thermometers = Thermometers()
            while not self._closed:
                self._sender.send(HeatReading(thermometers.read()), wakes=self._has_limit)
                if not thermometers.exist:
                    return
                time.sleep(_INTERVAL_S if self._has_limit else _STATUS_ONLY_INTERVAL_S)


class MemorySampler:
    """Reads RAM and CPU, more often the nearer RAM is to a limit.

    A second thread makes the exact measurements, which are slow (see sensors/tree_usage.py). A
    cgroup that holds the whole tree makes them needless.
    """

    def __init__(
        self,
        limits: Limits,
        system: SystemMemory,
        usage: TreeUsage,
        cgroup: JobCgroup | None,
        post: Post,
        post_later: Post,
    ) -> None:
        self._limits, self._system, self._usage, self._cgroup = limits, system, usage, cgroup
        self._sender = ReadingSender(post, post_later)
        self._post, self._errors = post, ErrorBoundary(post)
        self._closed = self._decisive = self._counted_by_kernel = False
        self._measurement_due = threading.Event()
        self._cpu_percent: float | None = None
        self._cpu_before = time.monotonic(), usage.cpu_s
        for work in (self._sample_until_closed, self._measure_until_closed):
            threading.Thread(target=work, daemon=True).start()

    def measure_now(self) -> None:
        """Ask for an exact reading, because a decision depends on it."""
        self._decisive = True
        self._measurement_due.set()

    def close(self) -> None:
        self._closed = True
        self._measurement_due.set()

    def _sample_until_closed(self) -> None:
        while not self._closed:
            try:
                interval_s = min(_INTERVAL_S, self._sample())
            except Exception as error:
                self._errors.report("the RAM readings", error)
                self._sender.send(RamReading(), wakes=True)
                interval_s = _INTERVAL_S
            time.sleep(interval_s)

    def _sample(self) -> float:
        """Send a reading, and return how long the next one can safely wait."""
        total_bytes, available_bytes, held_bytes = self._system.read()
        machine = MachineRam(total_bytes, available_bytes)
        ram, pids = self._usage.read(held_bytes), self._usage.pids
        exact = self._cgroup.ram_bytes() if self._cgroup else None
        self._counted_by_kernel = bool(exact and self._cgroup and self._cgroup.holds(pids))
        if exact and self._counted_by_kernel:
            ram = Ram(exact, exact, exact)
        elif self._usage.measurement_due():
            self._measurement_due.set()
        interval_s = safe_interval_s(self._limits, machine, ram.at_most_bytes)
        # One that comes each second brings the status with it, while the CPU's caches are warm.
        wakes = interval_s >= _INTERVAL_S or is_near_limit(self._limits, machine, ram.at_most_bytes)
        self._sender.send(RamReading(machine, ram, self._average_cpu(), pids), wakes=wakes)
        return interval_s

    def _average_cpu(self) -> float | None:
        """The tree's use of the CPU, in percent of a core, over about the last second."""
        (then_s, cpu_then_s), now_s = self._cpu_before, time.monotonic()
        if now_s - then_s >= _INTERVAL_S * 0.9:
            self._cpu_percent = round(100 * (self._usage.cpu_s - cpu_then_s) / (now_s - then_s), 1)
            self._cpu_before = now_s, self._usage.cpu_s
        return self._cpu_percent

    def _measure_until_closed(self) -> None:
        while not self._closed:
            try:
                self._measure_when_due()
            except Exception as error:
                self._errors.report("the RAM measurements", error)
                self._post(RamReading())  # or the tree would stay paused, waiting for this one
                time.sleep(_INTERVAL_S)

    def _measure_when_due(self) -> None:
        self._measurement_due.wait()
        decisive, ram = self._decisive, None
        if not self._closed and not self._counted_by_kernel:
            ram = self._usage.measure(decisive=decisive)
        self._decisive = False
        self._measurement_due.clear()
        if ram:
            self._post(RamMeasured(ram))


class DiskSampler:
    """Reads the free space where the run writes, more often the nearer it is to the limit."""

    def __init__(self, limits: Limits, run_folder: str, post: Post, post_later: Post) -> None:
        self._limits, self._errors = limits, ErrorBoundary(post)
        self._sender = ReadingSender(post, post_later)
        self._folders = [run_folder]
        self._disks: list[Disk] = []
        self._due = threading.Event()
        self._closed = False
        threading.Thread(target=self._sample_until_closed, daemon=True).start()

    def watch(self, folders: list[str]) -> None:
        """Read the disks of these folders, besides that of the run's own folder."""
        self._folders = list(dict.fromkeys([self._folders[0], *folders]))
        self._due.set()

    def close(self) -> None:
        self._closed = True
        self._due.set()

    def _sample_until_closed(self) -> None:
        while not self._closed:
            self._due.clear()
            interval_s = _INTERVAL_S
            with self._errors.around("the disk readings"):
                interval_s = self._sample()
            self._due.wait(interval_s)

    def _sample(self) -> float:
        """Send a reading, and return how long the next one can safely wait."""
        # A disk that is short stays watched, or a pause could outlast the folder that began it.
        short = [disk.folder for disk in self._disks if disk.free_bytes < 2 * self._least(disk)]
        self._disks = read_disks(dict.fromkeys([*self._folders, *short[:_MAX_SHORT_FOLDERS]]))
        rooms = (disk.free_bytes - self._least(disk) for disk in self._disks)
        room_bytes = min(rooms, default=_FASTEST_WRITE_BYTES_PER_S)
        interval_s = room_bytes / _FASTEST_WRITE_BYTES_PER_S
        self._sender.send(DiskReading(self._disks), wakes=interval_s < _INTERVAL_S)
        if room_bytes < 0:
            return _INTERVAL_S / 2
        return min(max(interval_s, _MIN_DISK_INTERVAL_S), _MAX_DISK_INTERVAL_S)

    def _least(self, disk: Disk) -> int:
        return least_free_bytes(self._limits, disk.total_bytes)
