"""Finding out which GPUs are free for a queued job.

A card is in use if its driver shows work on it (`GpuScanner`), if another user's daemon has given
it to a job (`GpuLocks`), or if a live run is about to use it or to return to it (`LiveRun`).
"""

import os
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from socket import socket
from typing import NamedTuple

from msgspec import Struct, field

from guard.command.parse import script_name
from guard.core import locks, procfs
from guard.daemon.admission import CardState, user_by_memory
from guard.runs.records import Gpu, Peaks
from guard.runs.run import RecordError, RunFolder
from guard.sensors.gpu import DRIVER_HUNG, DRIVER_TIMEOUT_S, DRIVERS, VISIBILITY_VARIABLES
from guard.sensors.gpu.base import Card, Driver

_REOPEN_EVERY_S = 30.0  # at boot, the daemon may be up before the driver
# Drivers do not list a desktop among the compute processes, and under AMD or WSL2 they list
# nothing. So a card also counts as used if it has more memory or load than a desktop would need.
_DESKTOP_PERCENT = 50

_LOADING_S = 120.0  # a run that has touched no card by then is assumed to need none


class GpuScan(NamedTuple):
    cards: list[CardState]
    problem: str | None  # why a driver gave no cards


class GpuScanner:
    """Reads every discrete GPU and who uses it, on a thread in case a driver hangs.

    Programs named in `shared_with` do not make a card count as used.
    """

    def __init__(self, shared_with: Collection[str] = ()) -> None:
        self._shared_with = shared_with
        self._drivers: list[Driver] = []
        self._requested = threading.Event()
        self._results: SimpleQueue[GpuScan] = SimpleQueue()
        self._hung = False
        self._job_pids: Collection[int] = ()
        threading.Thread(target=self._serve, daemon=True).start()

    def scan(self, job_pids: Collection[int] = ()) -> GpuScan:
        """Read the cards. The result is never older than the call.

        The processes in `job_pids`, and those below them, are the queue's jobs.
        """
        if self._hung:
            if self._results.empty():
                return GpuScan([], DRIVER_HUNG)
            self._results.get()  # the late answer to an earlier call
            self._hung = False
        self._job_pids = job_pids
        self._requested.set()
        with suppress(Empty):
            return self._results.get(timeout=DRIVER_TIMEOUT_S)
        self._hung = True
        return GpuScan([], DRIVER_HUNG)

    def visible(self, environment: Mapping[str, str]) -> list[str]:
        """The UUIDs that this environment selects, numbered as by nvidia-smi. Call `scan` first."""
        numbered = {**environment, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        cards = (card for driver in self._drivers for card in driver.visible(numbered))
        return [card.uuid for card in cards if not card.integrated]

    def variables_for(self, uuids: Sequence[str]) -> dict[str, str]:
        """The environment variables that show a job only these cards."""
        # Only one vendor's are set, since HIP also obeys CUDA_VISIBLE_DEVICES.
        for driver in reversed(self._drivers):
            if variables := driver.variables_for(uuids):
                return variables
        return {"CUDA_VISIBLE_DEVICES": ""}

    def _serve(self) -> None:
        self._requested.wait()
        self._drivers, opened_at_s = [driver(Path("/")) for driver in DRIVERS], time.monotonic()
        while self._requested.wait():
            self._requested.clear()
            if self._problem() and time.monotonic() - opened_at_s > _REOPEN_EVERY_S:
                self._drivers = [type(d)(Path("/")) if d.problem else d for d in self._drivers]
                opened_at_s = time.monotonic()
            cards = (card for driver in self._drivers for card in driver.cards)
            states = [self._read(card) for card in cards if not card.integrated]
            self._results.put(GpuScan(states, self._problem()))

    def _problem(self) -> str | None:
        return next((driver.problem for driver in self._drivers if driver.problem), None)

    def _read(self, card: Card) -> CardState:
        pids = card.pids()
        of_jobs = set(procfs.descendants(*self._job_pids))
        usage = card.usage(of_jobs) if of_jobs else None
        others = [pid for pid in pids if pid not in of_jobs]
        if usage and not usage.seen and usage.vram_bytes is None:
            # In a container the driver gives the host's pids, which may be those of the jobs.
            others = list(filter(procfs.running, others))
        gpu = card.read()
        return CardState(
            gpu,
            user=self._program(pids) or _unlisted_user(gpu),
            outside_user=self._program(others),
            jobs_bytes=usage.vram_bytes if usage else None,
            driver_bytes=card.driver_bytes(),
            power_limit_w=card.power_limit_w(),
        )

    def _program(self, pids: list[int]) -> str | None:
        for pid in pids:
            command = procfs.command_line(pid)
            program = os.path.basename(command[0].partition(" ")[0])
            name = script_name(command) or program
            if program not in self._shared_with and name not in self._shared_with:
                return f"{name or 'a program'} (pid {pid})"
        return None


def _unlisted_user(gpu: Gpu) -> str | None:
    # The load is an average, so it stays high for a second after a job ends.
    is_busy = (gpu.utilization_percent or 0) > _DESKTOP_PERCENT
    by_load = "programs that keep it busy" if is_busy else None
    return user_by_memory(gpu, gpu.vram_used_bytes or 0) or by_load


class GpuLocks:
    """Machine-wide locks on the cards that this daemon has given to jobs.

    The daemons of all users see a card come free at once, and a new job takes seconds to show on
    it. Without a lock, each would start a job there.
    """

    def __init__(self) -> None:
        self._locks: dict[str, socket] = {}  # by UUID

    def take(self, uuids: Collection[str]) -> bool:
        """Lock as many of these cards as possible, and return whether that was all of them."""
        for uuid in uuids:
            if uuid not in self._locks and (lock := locks.take(_lock_name(uuid))):
                self._locks[uuid] = lock
        return all(uuid in self._locks for uuid in uuids)

    def keep_only(self, uuids: Collection[str]) -> None:
        """Lock these cards, and unlock all others."""
        for uuid in self._locks.keys() - uuids:
            self._locks.pop(uuid).close()
        self.take(uuids)

    def other_user(self, uuid: str) -> str | None:
        """A description of whoever else has locked this card."""
        is_theirs = uuid not in self._locks and locks.is_taken(_lock_name(uuid))
        return "another user's queue" if is_theirs else None


def _lock_name(uuid: str) -> str:
    return f"card-{uuid}"


class _ManifestPeaks(Struct):
    peaks: Peaks = field(default_factory=Peaks)


class LiveRun(NamedTuple):
    """A live run of this user's, whether or not the queue started it.

    No driver lists a run that is still loading its data, or one that is parked, yet its cards are
    not free.
    """

    run: RunFolder
    pid: int  # of one of its processes
    chose_cards: bool  # with CUDA_VISIBLE_DEVICES or the like

    def cards(self) -> list[str]:
        """The UUIDs of the cards that the run has used, or may be about to use."""
        status = self.run.read_status()
        if status is None or not procfs.running(self.pid):
            return []
        has_used = status.state == "parked" or any(gpu.vram_bytes for gpu in status.gpus)
        with suppress(RecordError):
            has_used = has_used or bool(self.run.read_manifest_as(_ManifestPeaks).peaks.vram_bytes)
        needs_cards = has_used or self.chose_cards or status.elapsed_s < _LOADING_S
        return [gpu.uuid for gpu in status.gpus] if needs_cards else []


def find_live_runs() -> list[LiveRun]:
    """Find runs by the environment of every process, which is too slow to do on every tick."""
    import psutil  # here, so that `guard submit` and `guard queue` do not load it

    found: dict[RunFolder, LiveRun] = {}
    for process in psutil.process_iter():
        try:
            environment = process.environ()
        except (psutil.Error, OSError):  # it has exited, or is another user's
            continue
        if folder := environment.get("GUARD_RUN_DIR"):
            run = RunFolder(Path(folder))
            if os.path.exists(run.lock_file):
                chose_cards = any(map(environment.get, VISIBILITY_VARIABLES))
                found.setdefault(run, LiveRun(run, process.pid, chose_cards))
    return list(found.values())
