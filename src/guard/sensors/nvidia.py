"""NVIDIA cards, through NVML. Any call may block in a sick driver; none raises."""

import ctypes
import os
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from guard.runs.records import Gpu
from guard.sensors.card import Use, cards_in, choose, entries

# Constants of nvml.h. Older releases of pynvml do not name them all.
_DIE_SENSOR = 0
_SLOWDOWN_THRESHOLD = 1
_MEMORY_V2 = 0x02000028
_LOST_ERRORS = (15, 16, 28)  # GPU_IS_LOST, RESET_REQUIRED, GPU_NOT_FOUND


class Nvidia:
    """The driver and its cards. Without the library there are none, and that is no problem."""

    def __init__(self) -> None:
        self.cards: list[NvidiaCard] = []
        self.problem: str | None = None
        self.version: str | None = None
        self._count = 0
        try:
            ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return
        try:
            self._find_cards()
        except Exception as error:
            self.problem = f"the NVIDIA driver did not answer: {error}"

    def visible(self, environ: Mapping[str, str]) -> list["NvidiaCard"]:
        """The cards that CUDA may show to a process with this environment."""
        variable = environ.get("CUDA_VISIBLE_DEVICES")
        slots = [self.cards] * self._count  # CUDA puts the fastest first, and promises no more
        if environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            slots = [[card for card in self.cards if card.index == i] for i in range(self._count)]
        for card in self.cards:
            card.confine_to(entries(variable or ""))
        return cards_in(choose(variable, slots))

    def _find_cards(self) -> None:
        import pynvml  # slow to import, which a machine without the library is spared

        pynvml.nvmlInit()
        self.version = pynvml.nvmlSystemGetDriverVersion()
        self._count = pynvml.nvmlDeviceGetCount()
        problem = "the NVIDIA driver lists no cards"
        for index in range(self._count):
            try:
                self.cards.append(NvidiaCard(pynvml, index))
            except pynvml.NVMLError as error:
                problem = f"NVIDIA GPU {index} did not answer: {error}"
        self.problem = None if self.cards else problem


class NvidiaCard:
    integrated = False

    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml = nvml
        self._handle = self._memory_handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self._lost = False
        self._lists_our_pids = False
        self.index = index
        self.uuid: str = nvml.nvmlDeviceGetUUID(self._handle)
        self._instances = self._mig_instances()
        slowdown_c = self._ask("GetTemperatureThreshold", self._handle, _SLOWDOWN_THRESHOLD)
        self._identity = Gpu(
            uuid=self.uuid,
            index=index,
            name=self._ask("GetName", self._handle),
            slowdown_temperature_c=float(slowdown_c) if slowdown_c else None,
            vram_total_bytes=self._memory_bytes()[1],
        )

    def is_called(self, identifier: str) -> bool:
        own = identifier.removeprefix("MIG-").partition("/")[0]  # once MIG-GPU-<uuid>/<gi>/<ci>
        if own.startswith("GPU-"):
            return self.uuid.lower().startswith(own.lower())
        return self._instance(identifier) is not None

    def confine_to(self, identifiers: list[str]) -> None:
        """If one of these is a MIG instance of this card, report that instance's memory."""
        named = (handle for name in identifiers if (handle := self._instance(name)) is not None)
        self._memory_handle = next(named, self._handle)

    def identity(self) -> Gpu:
        return self._identity

    def temperature_c(self) -> float | None:
        degrees = self._ask("GetTemperatureV", self._handle, _DIE_SENSOR)
        if degrees is None:
            degrees = self._ask("GetTemperature", self._handle, _DIE_SENSOR)
        return None if degrees is None else float(degrees)

    def use(self, pids: Collection[int]) -> Use:
        listed = self._processes()
        if listed is None:
            return Use(False, None)
        own = [process.usedGpuMemory for process in listed if process.pid in pids]
        if own:
            self._lists_our_pids = True
            return Use(True, None if None in own else sum(own))
        # The run may be there unseen: WSL2 can list nothing, and a container gets the host's pids.
        unseen = "microsoft" in os.uname().release.lower() or not (
            self._lists_our_pids or all(os.path.exists(f"/proc/{p.pid}") for p in listed)
        )
        return Use(False, None if unseen else 0)

    def pids(self) -> list[int]:
        """Everyone on the card, as the driver numbers them."""
        return [process.pid for process in self._processes() or ()]

    def read(self) -> Gpu:
        self._lost = False
        temperature_c = self.temperature_c()
        used_bytes, total_bytes = self._memory_bytes()
        power_mw = self._ask("GetPowerUsage", self._handle)
        utilization = self._ask("GetUtilizationRates", self._handle)
        return replace(
            self._identity,
            temperature_c=temperature_c,
            vram_used_bytes=used_bytes,
            vram_total_bytes=total_bytes,
            power_w=None if power_mw is None else power_mw / 1000,
            utilization_percent=None if utilization is None else float(utilization.gpu),
            lost=self._lost,
        )

    def _memory_bytes(self) -> tuple[int | None, int | None]:
        """Used and total. Version 1 counts what the driver reserves as used: 615 MiB on an H200."""
        memory = self._ask("GetMemoryInfo", self._memory_handle, _MEMORY_V2)
        if memory is None:
            memory = self._ask("GetMemoryInfo", self._memory_handle)
        return (None, None) if memory is None else (memory.used, memory.total)

    def _processes(self) -> list[Any] | None:
        """Under MIG each instance is asked, because only root may ask the card."""
        lists = []
        for handle in self._instances.values() or [self._handle]:
            listed = self._ask("GetComputeRunningProcesses_v3", handle)
            if listed is None:
                listed = self._ask("GetComputeRunningProcesses_v2", handle)
            if listed is not None:
                lists.append(listed)
        return [process for listed in lists for process in listed] if lists else None

    def _mig_instances(self) -> dict[str, Any]:
        slots = range(self._ask("GetMaxMigDeviceCount", self._handle) or 0)
        handles = (self._ask("GetMigDeviceHandleByIndex", self._handle, slot) for slot in slots)
        return {self._ask("GetUUID", h) or "": h for h in handles if h is not None}

    def _instance(self, identifier: str) -> Any:
        if not identifier.startswith("MIG-"):
            return None
        prefix = identifier.lower()
        return next(
            (h for id_, h in self._instances.items() if id_.lower().startswith(prefix)), None
        )

    def _ask(self, call: str, *arguments: object) -> Any:
        """The answer of `nvmlDevice<call>`, or None if the card, driver or binding has none."""
        try:
            return getattr(self._nvml, f"nvmlDevice{call}")(*arguments)
        except self._nvml.NVMLError as error:
            self._lost |= error.value in _LOST_ERRORS
        except (AttributeError, UnicodeDecodeError):
            pass  # an older pynvml; or the bytes that some WSL2 drivers give for a name
        return None
