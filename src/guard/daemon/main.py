"""`guard daemon`: the loop that runs the scheduler and publishes the machine's status."""

import fcntl
import os
import signal
import sys
import time
from typing import NamedTuple, NoReturn

import psutil

from guard.core import clock
from guard.core.errors import GuardError
from guard.core.text import plural
from guard.daemon.admission import reservation_bytes
from guard.daemon.gpus import GpuScanner
from guard.daemon.log import log
from guard.daemon.queue import Queue, make_private
from guard.daemon.scheduler import Scheduler
from guard.daemon.status import MachineStatus, read_status, write_status
from guard.process import sd_notify
from guard.runs.run import this_supervisor
from guard.sensors.memory import SystemMemory

_IDLE_TICK_S = 1.0
_BUSY_TICK_S = 0.25
_STATUS_EVERY_S = 2.0


class DaemonOptions(NamedTuple):
    cpu_jobs: int  # how many jobs without a GPU may run at once
    share_with: tuple[str, ...]  # programs that do not make a GPU count as used
    metrics: tuple[str, int] | None  # the host and port for Prometheus


def serve(options: DaemonOptions) -> NoReturn:
    """Run the daemon until SIGTERM or SIGINT. Raises GuardError if it cannot start."""
    queue, scanner = Queue(), GpuScanner(options.share_with)
    _take_daemon_lock(queue)
    os.chdir("/")  # so that the daemon does not keep a disk from being unmounted
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _exit_on_signal)
    if options.metrics:
        from guard.daemon.prometheus import serve_metrics

        log(f"metrics are at {serve_metrics(queue.state, *options.metrics)}")
    scheduler = Scheduler(queue, scanner, options.cpu_jobs)
    scheduler.recover()
    publisher = _StatusPublisher(queue, scanner, scheduler)
    log(f"the daemon is running, with its queue in {queue.folder}.")
    last_error = None
    while True:
        is_busy = False
        try:
            try:
                is_busy = scheduler.tick()
            finally:
                publisher.publish()
            last_error = None
        except (OSError, GuardError) as error:  # such as a full disk, which may be temporary
            cause = getattr(error, "strerror", None) or str(error)
            if cause != last_error:
                log(f"warning: {error}. The daemon keeps trying.")
            last_error = cause
        time.sleep(_BUSY_TICK_S if is_busy else _IDLE_TICK_S)


def _take_daemon_lock(queue: Queue) -> None:
    """Make sure that the queue has only one daemon. The lock is held until the process exits."""
    make_private(queue.state)
    descriptor = os.open(queue.state / "daemon.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        other = read_status(queue.state)
        which = f", as pid {other.daemon.process.pid}" if other else ""
        raise GuardError(f"a daemon is running already{which}") from None


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    log("the daemon has stopped. Its runs carry on.")
    sys.exit(0)


class _StatusPublisher:
    """Writes status.json and notifies systemd, at intervals and whenever `waiting` changes."""

    def __init__(self, queue: Queue, scanner: GpuScanner, scheduler: Scheduler) -> None:
        self._state, self._scanner, self._scheduler = queue.state, scanner, scheduler
        self._systemd = sd_notify.Notifier(sd_notify.own_variables())
        self._daemon, self._memory = this_supervisor(), SystemMemory()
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
        holders = self._scheduler.holders
        users = {card.gpu.uuid: card.user for card in cards if card.user}
        users |= {uuid: entries[0].run_id for uuid, entries in holders.items()}
        reservations = {
            gpu.uuid: {entry.run_id: reservation_bytes(entry.limits, gpu) for entry in sharers}
            for gpu in (card.gpu for card in cards)
            if (sharers := [entry for entry in holders.get(gpu.uuid, []) if entry.shares_gpu])
        }
        cpu_percent = psutil.cpu_percent()  # since the previous call, so the first is meaningless
        self._last = MachineStatus(
            time=clock.stamp(),
            daemon=self._daemon,
            ram_total_bytes=memory.total_bytes,
            ram_available_bytes=memory.available_bytes,
            cpu_percent=cpu_percent if last else None,
            gpus=[card.gpu for card in cards],
            gpu_problem=problem,
            users=users,
            reservations=reservations,
            waiting=waiting,
        )
        try:
            write_status(self._state, self._last)
        finally:
            self._systemd.ready(f"{len(users)} of {plural(len(cards), 'GPU')} in use")
