"""The daemon's life: the one instance, its loop and its status."""

import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from guard.core import clock, procfs
from guard.core.errors import GuardError
from guard.core.text import plural
from guard.daemon.gpus import GpuScanner
from guard.daemon.log import log
from guard.daemon.queue import Queue, make_private
from guard.daemon.scheduler import Scheduler
from guard.daemon.status import MachineStatus, read_status, write_status
from guard.process import sd_notify
from guard.runs.run import this_supervisor
from guard.sensors.memory import SystemMemory

_IDLE_TURN_S = 1.0
_BUSY_TURN_S = 0.25
_STATUS_EVERY_S = 2.0


class DaemonOptions(NamedTuple):
    cpu_jobs: int
    share_with: tuple[str, ...]
    metrics: tuple[str, int] | None


def serve(options: DaemonOptions) -> NoReturn:
    """Until a signal. Raises GuardError if it cannot begin."""
    queue, scanner = Queue(), GpuScanner(options.share_with)
    _become_the_only_one(queue)
    os.chdir("/")  # so as to keep no disk from being unmounted
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _leave)
    if options.metrics:
        from guard.daemon.prometheus import export

        log(f"metrics are at {export(queue.state, *options.metrics)}")
    scheduler = Scheduler(queue, scanner, options.cpu_jobs)
    scheduler.take_over()
    publisher = _Publisher(queue, scanner, scheduler)
    log(f"the daemon is running, with its queue in {queue.folder}.")
    complaint = None
    while True:
        is_busy = False
        try:
            try:
                is_busy = scheduler.turn()
            finally:
                publisher.publish()
            complaint = None
        except (OSError, GuardError) as error:  # such as a full disk, which may pass
            if complaint != (complaint := getattr(error, "strerror", None) or str(error)):
                log(f"warning: {error}. The daemon keeps trying.")
        time.sleep(_BUSY_TURN_S if is_busy else _IDLE_TURN_S)


def _become_the_only_one(queue: Queue) -> None:
    make_private(queue.state)
    descriptor = os.open(queue.state / "daemon.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        other = read_status(queue.state)
        which = f", as pid {other.daemon.process.pid}" if other else ""
        raise GuardError(f"a daemon is running already{which}") from None


def _leave(number: int, frame: object) -> NoReturn:
    log("the daemon has stopped. Its runs carry on.")
    sys.exit(0)


class _Publisher:
    def __init__(self, queue: Queue, scanner: GpuScanner, scheduler: Scheduler) -> None:
        self._state, self._scanner, self._scheduler = queue.state, scanner, scheduler
        self._systemd = sd_notify.Notifier(sd_notify.own_variables())
        self._daemon, self._memory, self._cpu = this_supervisor(), SystemMemory(), _cpu_percents()
        self._due_s = 0.0
        self._last: MachineStatus | None = None

    def publish(self) -> None:
        waiting, last = self._scheduler.waiting, self._last
        if time.monotonic() < self._due_s and last and last.waiting == waiting:
            return
        self._due_s = time.monotonic() + _STATUS_EVERY_S
        (cards, problem), memory = self._scanner.scan(), self._memory.read()
        if problem and problem != (last and last.gpu_problem):
            log(f"warning: {problem}. Jobs that need a GPU wait.")
        users = {gpu.uuid: user for gpu, user in cards if user} | self._scheduler.holders
        self._last = MachineStatus(
            time=clock.stamp(),
            daemon=self._daemon,
            ram_total_bytes=memory.total_bytes,
            ram_available_bytes=memory.available_bytes,
            cpu_percent=next(self._cpu),
            gpus=[card.gpu for card in cards],
            gpu_problem=problem,
            users=users,
            waiting=waiting,
        )
        try:
            write_status(self._state, self._last)
        finally:
            self._systemd.ready(f"{len(users)} of {plural(len(cards), 'GPU')} in use")


def _cpu_percents() -> Iterator[float | None]:
    """The load of all the cores together, each time since the time before."""
    before = None
    while True:
        ticks = [int(word) for word in procfs.read("/proc/stat").split(maxsplit=9)[1:9]]
        total, idle = sum(ticks), sum(ticks[3:5])
        if before and total > before[0]:
            yield round(100 * max(0, 1 - (idle - before[1]) / (total - before[0])), 1)
        else:
            yield None
        before = total, idle
