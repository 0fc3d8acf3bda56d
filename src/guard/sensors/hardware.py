"""The machine's CPU, RAM and cards: briefly for a manifest, and in detail for `guard profile`."""

import math
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from guard.core import procfs
from guard.runs.records import Hardware
from guard.sensors.gpu import DRIVER_HUNG, DRIVER_TIMEOUT_S, DRIVERS
from guard.sensors.gpu.base import Card, Driver
from guard.sensors.memory import memory_cgroups

T = TypeVar("T")

_PROFILE_TIMEOUT_S = DRIVER_TIMEOUT_S + 1  # a profile also reads every card


class CardProfile(Struct, frozen=True, kw_only=True):
    """One card, as `guard profile --json` prints it."""

    uuid: str
    index: int | None
    name: str | None
    vendor: str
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


def describe() -> tuple[Hardware, str | None]:
    """The machine with all its cards, and the GPU driver's version. A hung driver is left out."""
    import psutil  # here, so that importing this module does not load it into a supervisor

    drivers = _query_drivers(lambda driver: driver, DRIVER_TIMEOUT_S)
    hardware = Hardware(
        host=os.uname().nodename,
        cpu=_cpu_model(),
        cpu_count=psutil.cpu_count(),
        ram_total_bytes=psutil.virtual_memory().total,
        gpus=[card.identity() for driver in drivers for card in driver.cards],
    )
    return hardware, next((driver.version for driver in drivers if driver.version), None)


def read_cards(environ: Mapping[str, str]) -> tuple[list[CardProfile], str | None]:
    """A profile of every card, and why a driver that is installed gave none."""

    def profile(driver: Driver) -> tuple[list[CardProfile], str | None]:
        visible = [card for card in driver.visible(environ) if not card.integrated]
        return [_profile(card, driver, card in visible) for card in driver.cards], driver.problem

    answers = _query_drivers(profile, _PROFILE_TIMEOUT_S)
    cards = [card for profiles, _ in answers for card in profiles]
    if len(answers) < len(DRIVERS):
        return cards, DRIVER_HUNG
    return cards, next((problem for _, problem in answers if problem), None)


def usable_cores(root: Path = Path("/")) -> int:
    """The number of cores that this process may run on, or fewer under a cgroup's CPU quota."""
    version_2 = (cgroup.path for cgroup in memory_cgroups(root) if cgroup.version == 2)
    quotas = [procfs.read(f"{folder}/cpu.max").split() for folder in version_2]
    version_1 = (root / f"sys/fs/cgroup/cpu/cpu.cfs_{name}_us" for name in ("quota", "period"))
    quotas.append([procfs.read(str(file)).strip() for file in version_1])
    limited = (quota for quota in quotas if len(quota) == 2 and all(map(bytes.isdigit, quota)))
    shares = [math.ceil(int(quota_us) / int(period_us)) for quota_us, period_us in limited]
    return min([len(os.sched_getaffinity(0)), *shares])


def _query_drivers(query: Callable[[Driver], T], timeout_s: float) -> list[T]:
    """Open and query each driver on a thread of its own, and return the answers that came in time.

    A call into a hung driver cannot be interrupted, so its thread is abandoned.
    """
    answers: dict[type[Driver], T] = {}

    def run(driver: type[Driver]) -> None:
        answers[driver] = query(driver(Path("/")))

    threads = [threading.Thread(target=run, args=(driver,), daemon=True) for driver in DRIVERS]
    deadline_s = time.monotonic() + timeout_s
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline_s - time.monotonic())
    return [answers[driver] for driver in DRIVERS if driver in answers]


def _cpu_model() -> str:
    """The CPU's model name or, as ARM kernels give none, its architecture. psutil has neither."""
    match = re.search(rb"(?m)^model name\s*: (.+)$", procfs.read("/proc/cpuinfo"))
    return match[1].decode(errors="replace").strip() if match else os.uname().machine


def _profile(card: Card, driver: Driver, visible: bool) -> CardProfile:
    gpu = card.read()
    return CardProfile(
        uuid=gpu.uuid,
        index=gpu.index,
        name=gpu.name,
        vendor=driver.vendor,
        driver_version=driver.version,
        visible=visible,
        vram_total_bytes=gpu.vram_total_bytes,
        vram_used_bytes=gpu.vram_used_bytes,
        tells_vram_by_process=card.usage(()).vram_bytes is not None,
        temperature_c=gpu.temperature_c,
        slowdown_temperature_c=gpu.slowdown_temperature_c,
        max_operating_temperature_c=gpu.max_operating_temperature_c,
        **card.ratings()._asdict(),
    )
