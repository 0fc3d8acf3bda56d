"""The machine's cards, who is on them, and how to show a job its own."""

import os
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from guard.core import procfs
from guard.core.units import GIB, format_size
from guard.runs.records import Gpu
from guard.sensors import cards as sensors
from guard.sensors.amd import Amd, AmdCard
from guard.sensors.nvidia import Nvidia
from guard.service.admission import Card

CHOOSING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

_PATIENCE_S = 4.0  # without persistence mode, a healthy driver can take seconds to wake
_LOOK_AGAIN_S = 30.0  # at boot, the daemon may be up before the driver
_SILENT = "the GPU driver does not answer"
# A desktop is in no list of compute processes, and under AMD or WSL2 nothing is. So more memory or
# work than a desktop would need counts as use too.
_DESKTOP_BYTES = 2 * GIB
_DESKTOP_SHARE = 0.25
_DESKTOP_PERCENT = 50


class Survey(NamedTuple):
    cards: list[Card]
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
            return self._answers.get(timeout=_PATIENCE_S)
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

    def _read(self, card: sensors.Card, pids: list[int]) -> Card:
        gpu = card.read()
        for pid in pids:
            program = os.path.basename(procfs.command_line(pid)[0].partition(" ")[0])
            if program not in self._harmless:
                return Card(gpu, f"{program or 'a program'} (pid {pid})")
        desktop_bytes = int(min(_DESKTOP_BYTES, _DESKTOP_SHARE * (gpu.vram_total_bytes or 0)))
        if desktop_bytes and (gpu.vram_used_bytes or 0) > desktop_bytes:
            return Card(gpu, f"programs that hold over {format_size(desktop_bytes)} of it")
        # The load is an average, which outlasts by a second the job that made it.
        if (gpu.utilization_percent or 0) > _DESKTOP_PERCENT:
            return Card(gpu, "programs that keep it busy")
        return Card(gpu)
