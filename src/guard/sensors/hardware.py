"""The machine, as a manifest describes it.

What the machine has, in more detail than a run needs.
"""

import math
import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from guard.core import procfs
from guard.runs.records import Hardware
from guard.sensors.amd import Amd
from guard.sensors.card import Card
from guard.sensors.memory import memory_cgroups
from guard.sensors.nvidia import Nvidia

_DRIVER_TIMEOUT_S = 4.0  # without persistence mode, a healthy driver can take seconds to wake

_PROFILE_TIMEOUT_S = 5.0
_SHUTDOWN_THRESHOLD, _OPERATING_THRESHOLD = 0, 3  # constants of nvml.h


def describe() -> tuple[Hardware, str | None]:
    """The machine with all its cards, and the GPU driver's version. A hung driver is left out."""
    drivers: list[Amd | Nvidia] = []

    def ask_drivers() -> None:
        drivers.append(Amd(Path("/")))
        drivers.insert(0, Nvidia())

    asking = threading.Thread(target=ask_drivers, name="describe-gpus", daemon=True)
    asking.start()
    asking.join(_DRIVER_TIMEOUT_S)
    answered = drivers.copy()
    hardware = Hardware(
        host=os.uname().nodename,
        cpu=_cpu_model(),
        cpu_count=os.cpu_count(),
        ram_total_bytes=procfs.fields(procfs.read("/proc/meminfo")).get("MemTotal"),
        gpus=[card.identity() for driver in answered for card in driver.cards],
    )
    return hardware, next((driver.version for driver in answered if driver.version), None)


def _cpu_model() -> str:
    """ARM kernels name no model, and there the architecture has to do."""
    match = re.search(rb"(?m)^model name\s*: (.+)$", procfs.read("/proc/cpuinfo"))
    return match[1].decode(errors="replace").strip() if match else os.uname().machine


class CardProfile(Struct, frozen=True, kw_only=True):
    uuid: str
    index: int | None
    name: str | None
    vendor: Literal["nvidia", "amd"]
    driver_version: str | None
    visible: bool  # to a run started with this environment
    vram_total_bytes: int | None
    vram_used_bytes: int | None
    tells_vram_by_process: bool
    temperature_c: float | None
    slowdown_temperature_c: float | None
    max_operating_temperature_c: float | None = None
    shutdown_temperature_c: float | None = None
    compute_capability: tuple[int, int] | None = None


def read_cards(environ: Mapping[str, str]) -> tuple[list[CardProfile], str | None]:
    """Every card, and why a driver that is installed gave none."""
    cards: list[CardProfile] = []
    problems: list[str | None] = ["the GPU driver does not answer"]

    def ask_drivers() -> None:
        amd = Amd(Path("/"))
        shown = [card for card in amd.visible(environ) if not card.integrated]
        cards.extend(_profile(card, "amd", amd.version, card in shown) for card in amd.cards)
        nvidia = Nvidia()
        visible = nvidia.visible(environ)
        cards[:0] = [
            replace(_profile(card, "nvidia", nvidia.version, card in visible), **_more(card.index))
            for card in nvidia.cards
        ]
        problems.append(nvidia.problem)

    asking = threading.Thread(target=ask_drivers, daemon=True)  # a hung driver may keep it
    asking.start()
    asking.join(_PROFILE_TIMEOUT_S)
    return cards.copy(), problems[-1]


def usable_cores(root: Path = Path("/")) -> int:
    """Those that this process may run on, or fewer under a container's quota."""
    version_2 = (cgroup.path for cgroup in memory_cgroups(root) if cgroup.version == 2)
    quotas = [procfs.read(f"{folder}/cpu.max").split() for folder in version_2]
    version_1 = (root / f"sys/fs/cgroup/cpu/cpu.cfs_{name}_us" for name in ("quota", "period"))
    quotas.append([procfs.read(str(file)).strip() for file in version_1])
    limited = (quota for quota in quotas if len(quota) == 2 and all(map(bytes.isdigit, quota)))
    shares = [math.ceil(int(quota_us) / int(period_us)) for quota_us, period_us in limited]
    return min([len(os.sched_getaffinity(0)), *shares])


def _profile(
    card: Card, vendor: Literal["nvidia", "amd"], driver_version: str | None, visible: bool
) -> CardProfile:
    gpu = card.read()
    return CardProfile(
        uuid=gpu.uuid,
        index=gpu.index,
        name=gpu.name,
        vendor=vendor,
        driver_version=driver_version,
        visible=visible,
        vram_total_bytes=gpu.vram_total_bytes,
        vram_used_bytes=gpu.vram_used_bytes,
        tells_vram_by_process=card.use(()).vram_bytes is not None,
        temperature_c=gpu.temperature_c,
        slowdown_temperature_c=gpu.slowdown_temperature_c,
    )


def _more(index: int) -> dict[str, Any]:
    """The fields that only NVIDIA's driver tells, as far as it does."""
    import pynvml

    def ask(call: Any, *arguments: int) -> Any:
        with suppress(pynvml.NVMLError):
            return call(pynvml.nvmlDeviceGetHandleByIndex(index), *arguments)
        return None

    def threshold_c(which: int) -> float | None:
        return float(ask(pynvml.nvmlDeviceGetTemperatureThreshold, which) or 0) or None

    return {
        "max_operating_temperature_c": threshold_c(_OPERATING_THRESHOLD),
        "shutdown_temperature_c": threshold_c(_SHUTDOWN_THRESHOLD),
        "compute_capability": ask(pynvml.nvmlDeviceGetCudaComputeCapability),
    }
