"""The machine's cards, who is on them, and how to show a job its own.

Telling other users' daemons which cards are this queue's.

When a card comes free they all see it at once, and a new job takes seconds to show on it.

The owner's live runs, however they were started.

No driver lists a run that is still loading its data, or one that its user has parked. Its card is
not free for all that.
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

from guard.core import locks, procfs
from guard.core.units import GIB, format_size
from guard.daemon.admission import CardState
from guard.runs.records import Gpu, Peaks
from guard.runs.run import RecordError, RunFolder
from guard.sensors import card as sensors
from guard.sensors.amd import Amd, AmdCard
from guard.sensors.nvidia import Nvidia

CHOOSING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

_TIMEOUT_S = 4.0  # without persistence mode, a healthy driver can take seconds to wake
_LOOK_AGAIN_S = 30.0  # at boot, the daemon may be up before the driver
_SILENT = "the GPU driver does not answer"
# A desktop is in no list of compute processes, and under AMD or WSL2 nothing is. So more memory or
# work than a desktop would need counts as use too.
_DESKTOP_BYTES = 2 * GIB
_DESKTOP_SHARE = 0.25
_DESKTOP_PERCENT = 50

_LOADING_S = 120.0  # a run that has touched no card by then is taken to need none


class Survey(NamedTuple):
    cards: list[CardState]
    problem: str | None


class Surveyor:
    """Asks the drivers on a thread that a hung one can take with it."""

    def __init__(self, harmless: Collection[str] = ()) -> None:
        self._harmless = harmless
        self._nvidia: Nvidia | None = None
        self._amd = Amd(Path("/"))
        self._found_at_s = 0.0
        self._wanted = threading.Event()
        self._answers: SimpleQueue[Survey] = SimpleQueue()
        self._hung = False
        threading.Thread(target=self._answer, daemon=True).start()

    def survey(self) -> Survey:
        """The cards as they are now, never as they were before the call."""
        if self._hung:
            if self._answers.empty():
                return Survey([], _SILENT)
            self._answers.get()
            self._hung = False
        self._wanted.set()
        with suppress(Empty):
            return self._answers.get(timeout=_TIMEOUT_S)
        self._hung = True
        return Survey([], _SILENT)

    def visible(self, environment: Mapping[str, str]) -> list[str]:
        """After a survey, the UUIDs that this environment chooses, numbered as by nvidia-smi."""
        numbered = {**environment, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        nvidia = self._nvidia.visible(numbered) if self._nvidia else []
        amd = [card for card in self._amd.visible(environment) if not card.integrated]
        return [card.uuid for card in nvidia] + [card.uuid for card in amd]

    def variables(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """Those of CHOOSING_VARIABLES that leave a job with these cards alone."""
        amd = {card.uuid: card for card in self._amd.cards}
        if theirs := [self._rocm_name(amd[gpu.uuid]) for gpu in gpus if gpu.uuid in amd]:
            return {"ROCR_VISIBLE_DEVICES": ",".join(theirs)}
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}

    def _rocm_name(self, card: AmdCard) -> str:
        """ROCm knows a card that has no serial number only by its place."""
        if card.is_called(card.uuid):
            return card.uuid
        return str(self._amd.visible({}).index(card)) if card in self._amd.visible({}) else "-1"

    def _answer(self) -> None:
        while self._wanted.wait():
            self._wanted.clear()
            is_due = time.monotonic() - self._found_at_s > _LOOK_AGAIN_S
            if self._nvidia is None or (self._nvidia.problem and is_due):
                self._nvidia, self._found_at_s = Nvidia(), time.monotonic()
            cards = [self._read(card, card.pids()) for card in self._nvidia.cards]
            cards += [self._read(card, []) for card in self._amd.cards if not card.integrated]
            self._answers.put(Survey(cards, self._nvidia.problem))

    def _read(self, card: sensors.Card, pids: list[int]) -> CardState:
        gpu = card.read()
        for pid in pids:
            program = os.path.basename(procfs.command_line(pid)[0].partition(" ")[0])
            if program not in self._harmless:
                return CardState(gpu, f"{program or 'a program'} (pid {pid})")
        desktop_bytes = int(min(_DESKTOP_BYTES, _DESKTOP_SHARE * (gpu.vram_total_bytes or 0)))
        if desktop_bytes and (gpu.vram_used_bytes or 0) > desktop_bytes:
            return CardState(gpu, f"programs that hold over {format_size(desktop_bytes)} of it")
        # The load is an average, which outlasts by a second the job that made it.
        if (gpu.utilization_percent or 0) > _DESKTOP_PERCENT:
            return CardState(gpu, "programs that keep it busy")
        return CardState(gpu)


class GpuLocks:
    def __init__(self) -> None:
        self._locks: dict[str, socket] = {}  # by UUID

    def take(self, uuids: Collection[str]) -> bool:
        """Tells whether they are all ours now."""
        for uuid in uuids:
            if uuid not in self._locks and (lock := locks.take(_name(uuid))):
                self._locks[uuid] = lock
        return all(uuid in self._locks for uuid in uuids)

    def keep_only(self, uuids: Collection[str]) -> None:
        for uuid in self._locks.keys() - uuids:
            self._locks.pop(uuid).close()
        self.take(uuids)

    def rival(self, uuid: str) -> str | None:
        is_theirs = uuid not in self._locks and locks.is_taken(_name(uuid))
        return "another user's queue" if is_theirs else None


def _name(uuid: str) -> str:
    return f"card-{uuid}"


class _Peaks(Struct):
    peaks: Peaks = field(default_factory=Peaks)


class Neighbour(NamedTuple):
    run: RunFolder
    pid: int  # of one of its processes
    chose_cards: bool

    def cards(self) -> list[str]:
        """The UUIDs of those that it has used, or may be about to."""
        status = self.run.read_status()
        if status is None or not procfs.running(self.pid):
            return []
        has_used = status.state == "parked" or any(gpu.vram_bytes for gpu in status.gpus)
        with suppress(RecordError):
            has_used = has_used or bool(self.run.read_manifest_as(_Peaks).peaks.vram_bytes)
        wants = has_used or self.chose_cards or status.elapsed_s < _LOADING_S
        return [gpu.uuid for gpu in status.gpus if wants]


def find_neighbours() -> list[Neighbour]:
    """This reads every process's environment, so it is not for each turn of a loop."""
    found: dict[str, Neighbour] = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if b"GUARD_RUN_DIR=" in procfs.read(f"/proc/{pid}/environ"):
            environment = procfs.environment(pid)
            run = RunFolder(Path(environment.get("GUARD_RUN_DIR", "/")))
            if os.path.exists(run.lock_file):
                chose_cards = any(map(environment.get, CHOOSING_VARIABLES))
                found.setdefault(str(run.path), Neighbour(run, pid, chose_cards))
    return list(found.values())
