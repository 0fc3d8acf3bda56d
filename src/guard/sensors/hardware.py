"""The machine, as a manifest describes it."""

import os
import re
import threading
from pathlib import Path

from guard.core import procfs
from guard.runs.records import Hardware
from guard.sensors.amd import Amd
from guard.sensors.nvidia import Nvidia

_DRIVER_PATIENCE_S = 4.0  # without persistence mode, a healthy driver can take seconds to wake


def describe() -> tuple[Hardware, str | None]:
    """The machine with all its cards, and the GPU driver's version. A hung driver is left out."""
    drivers: list[Amd | Nvidia] = []

    def ask_drivers() -> None:
        drivers.append(Amd(Path("/")))
        drivers.insert(0, Nvidia())

    asking = threading.Thread(target=ask_drivers, name="describe-gpus", daemon=True)
    asking.start()
    asking.join(_DRIVER_PATIENCE_S)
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
