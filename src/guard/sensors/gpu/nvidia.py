"""NVIDIA cards, through NVML. Any call may block in a faulty driver, but none raises."""

import ctypes
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from guard.runs.records import Gpu
from guard.sensors.gpu.base import (
    CardRatings,
    CardUsage,
    apply_device_list,
    cards_in,
    split_device_list,
)

# Constants of nvml.h. Older releases of pynvml do not name them all.
_DIE_SENSOR = 0
_SHUTDOWN_THRESHOLD = 0
_SLOWDOWN_THRESHOLD = 1
_OPERATING_THRESHOLD = 3
_MEMORY_V2 = 0x02000028
_LOST_ERRORS = (15, 16, 28)  # GPU_IS_LOST, RESET_REQUIRED, GPU_NOT_FOUND


class NvidiaDriver:
    """The `Driver` for NVIDIA. Without NVML's library it has no cards, and reports no problem."""

    vendor: ClassVar[str] = "nvidia"
    visibility_variables: ClassVar[tuple[str, ...]] = ("CUDA_VISIBLE_DEVICES",)

    def __init__(self, root: Path) -> None:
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
        # By default CUDA puts the fastest card first and promises no more: any number, any card.
        slots = [self.cards] * self._count
        if environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            slots = [[card for card in self.cards if card.index == i] for i in range(self._count)]
        for card in self.cards:
            card.select_mig_instance(split_device_list(variable or ""))
        return cards_in(apply_device_list(variable, slots))

    def variables_for(self, uuids: Sequence[str]) -> dict[str, str]:
        """Numbers where they are certain, since deepspeed and others call int() on each entry."""
        own = [card for uuid in uuids for card in self.cards if card.uuid == uuid]
        if not own:
            return {}
        # CUDA may skip a card that does not answer or is split by MIG, and number the rest anew.
        if len(self.cards) < self._count or not all(card.is_whole() for card in self.cards):
            return {"CUDA_VISIBLE_DEVICES": ",".join(card.uuid for card in own)}
        numbers = ",".join(str(card.index) for card in own)
        return {"CUDA_VISIBLE_DEVICES": numbers, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def _find_cards(self) -> None:
        import pynvml  # slow to import, so only a machine with the library does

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
    """The `Card` for one NVIDIA GPU. Under MIG, memory figures may be those of one instance."""

    integrated = False

    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml = nvml
        self._handle = self._memory_handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self._lost = False
        self._lists_our_pids = False
        self.index = index
        self.uuid: str = nvml.nvmlDeviceGetUUID(self._handle)
        self._instances = self._mig_instances()
        power_limits_mw = self._query("GetPowerManagementLimitConstraints", self._handle)
        self._identity = Gpu(
            uuid=self.uuid,
            index=index,
            name=self._query("GetName", self._handle),
            slowdown_temperature_c=self._threshold_c(_SLOWDOWN_THRESHOLD),
            max_operating_temperature_c=self._threshold_c(_OPERATING_THRESHOLD),
            vram_total_bytes=self._memory_bytes()[1],
            min_power_limit_w=power_limits_mw[0] / 1000 if power_limits_mw else None,
        )

    def matches(self, identifier: str) -> bool:
        # Old drivers name a MIG instance after its card: MIG-GPU-<uuid>/<gi>/<ci>.
        prefix = identifier.removeprefix("MIG-").partition("/")[0]
        if prefix.startswith("GPU-"):
            return self.uuid.lower().startswith(prefix.lower())
        return self._mig_handle(identifier) is not None

    def is_whole(self) -> bool:
        """Whether it answered its last reading, and has no MIG instances."""
        return not (self._lost or self._instances)

    def select_mig_instance(self, identifiers: list[str]) -> None:
        """If one of these is a MIG instance of this card, report that instance's memory."""
        named = (handle for name in identifiers if (handle := self._mig_handle(name)) is not None)
        self._memory_handle = next(named, self._handle)

    def identity(self) -> Gpu:
        return self._identity

    def ratings(self) -> CardRatings:
        return CardRatings(
            shutdown_temperature_c=self._threshold_c(_SHUTDOWN_THRESHOLD),
            compute_capability=self._query("GetCudaComputeCapability", self._handle),
        )

    def driver_bytes(self) -> int:
        memory = self._query("GetMemoryInfo", self._memory_handle, _MEMORY_V2)
        return 0 if memory is None else int(memory.reserved)

    def power_limit_w(self) -> float | None:
        limit_mw = self._query("GetEnforcedPowerLimit", self._handle)
        return limit_mw / 1000 if limit_mw else None

    def temperature_c(self) -> float | None:
        degrees = self._query("GetTemperatureV", self._handle, _DIE_SENSOR)
        if degrees is None:
            degrees = self._query("GetTemperature", self._handle, _DIE_SENSOR)
        return None if degrees is None else float(degrees)

    def usage(self, pids: Collection[int]) -> CardUsage:
        listed = self._processes()
        if listed is None:
            return CardUsage(False, None)
        own = [process.usedGpuMemory for process in listed if process.pid in pids]
        if own:
            self._lists_our_pids = True
            return CardUsage(True, None if None in own else sum(own))
        # The run may be there unseen: WSL2 can list nothing, and a container gets the host's pids.
        may_be_hidden = "microsoft" in os.uname().release.lower() or not (
            self._lists_our_pids or all(os.path.exists(f"/proc/{p.pid}") for p in listed)
        )
        return CardUsage(False, None if may_be_hidden else 0)

    def pids(self) -> list[int]:
        return [process.pid for process in self._processes() or ()]

    def read(self) -> Gpu:
        self._lost = False
        temperature_c = self.temperature_c()
        used_bytes, total_bytes = self._memory_bytes()
        power_mw = self._query("GetPowerUsage", self._handle)
        utilization = self._query("GetUtilizationRates", self._handle)
        return replace(
            self._identity,
            temperature_c=temperature_c,
            vram_used_bytes=used_bytes,
            vram_total_bytes=total_bytes,
            power_w=None if power_mw is None else power_mw / 1000,
            utilization_percent=None if utilization is None else float(utilization.gpu),
            lost=self._lost,
        )

    def _threshold_c(self, threshold: int) -> float | None:
        degrees = self._query("GetTemperatureThreshold", self._handle, threshold)
        return float(degrees) if degrees else None

    def _memory_bytes(self) -> tuple[int | None, int | None]:
        """Used and total memory, by version 2 of the call if the driver has it.

        Version 1 counts what the driver reserves as used: 615 MiB on an H200.
        """
        memory = self._query("GetMemoryInfo", self._memory_handle, _MEMORY_V2)
        if memory is None:
            memory = self._query("GetMemoryInfo", self._memory_handle)
        return (None, None) if memory is None else (memory.used, memory.total)

    def _processes(self) -> list[Any] | None:
        """The compute processes. Under MIG, only root may ask the card, so ask each instance."""
        lists = []
        for handle in self._instances.values() or [self._handle]:
            listed = self._query("GetComputeRunningProcesses_v3", handle)
            if listed is None:
                listed = self._query("GetComputeRunningProcesses_v2", handle)
            if listed is not None:
                lists.append(listed)
        return [process for listed in lists for process in listed] if lists else None

    def _mig_instances(self) -> dict[str, Any]:
        slots = range(self._query("GetMaxMigDeviceCount", self._handle) or 0)
        handles = (self._query("GetMigDeviceHandleByIndex", self._handle, slot) for slot in slots)
        return {self._query("GetUUID", h) or "": h for h in handles if h is not None}

    def _mig_handle(self, identifier: str) -> Any:
        if not identifier.startswith("MIG-"):
            return None
        prefix = identifier.lower()
        return next(
            (h for id_, h in self._instances.items() if id_.lower().startswith(prefix)), None
        )

    def _query(self, call: str, *arguments: object) -> Any:
        """The result of `nvmlDevice<call>`, or None if the card, driver or binding lacks it."""
        try:
            return getattr(self._nvml, f"nvmlDevice{call}")(*arguments)
        except self._nvml.NVMLError as error:
            self._lost |= error.value in _LOST_ERRORS
        except (AttributeError, UnicodeDecodeError):
            pass  # an older pynvml; or the bytes that some WSL2 drivers give for a name
        return None
