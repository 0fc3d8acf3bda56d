"""NVIDIA cards for a machine that has none: a stand-in library under the real pynvml.

    cards = Cards(project, tmp_path, count=2)   # or an environment dict; before the process starts
    cards.set(0, temperature=83, processes={pid: 2 * GIB})   # seen by the very next call
    cards.set(1, lost=True)
    cards.set(0, power_w=None)                  # None: that reading is not supported
    cards.set(0, processes={pid: None})         # listed without its memory, as on WSL2
    cards.fail("nvmlDeviceGetTemperatureV", ABSENT)   # an old driver; card=0 for one card alone
    cards.hang(True)                            # every call blocks until hang(False)

`cards.uuids` names them. A card starts as `_IDLE`, whose keys are what `set` takes.
"""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from guard.core.atomic import write_atomic
from guard.core.units import GIB, MIB

UNSUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, ABSENT = 3, 4, 9, 13
DRIVER_VERSION = "580.95.05"

_NOT_AVAILABLE = 2**64 - 1
_IDLE = {
    "name": "NVIDIA Stand-in",
    "temperature": 40,
    "slowdown": 92,
    "max_operating": None,
    "min_power_limit_mw": 100_000,
    "power_limit_mw": 350_000,
    "total": 24 * GIB,
    "reserved": 512 * MIB,
    "used": "sum",  # of the processes, unless set
    "power_w": 100,
    "utilization": 0,
    "processes": {},
    "lost": False,
}


class Cards:
    def __init__(self, project_or_env, tmp_path, count=1):
        folder = tmp_path / "nvml"
        folder.mkdir(exist_ok=True)
        write_atomic(folder / "libnvidia-ml.so.1", _library(), sync=False)
        self._file = folder / "state"
        env = getattr(project_or_env, "env", project_or_env)
        search = [str(folder), env.get("LD_LIBRARY_PATH")]
        env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search))
        env["NVML_STAND_IN"] = str(self._file)
        self.uuids = [f"GPU-{f'{0xA0 + i:x}' * 4}-0000-4000-8000-{i:012x}" for i in range(count)]
        self._devices = {0: {"count": count, "version": DRIVER_VERSION}}
        self._devices |= {i + 1: _IDLE | {"uuid": uuid} for i, uuid in enumerate(self.uuids)}
        self._publish()

    def set(self, card, **readings):
        assert readings.keys() <= _IDLE.keys()
        self._devices[card + 1].update(readings)
        self._publish()

    def fail(self, call, error=UNSUPPORTED, card=None):
        """Make the C function `call` answer `error`; 0 mends it."""
        self._devices[0 if card is None else card + 1][call] = error
        self._publish()

    def hang(self, hanging):
        self._devices[0]["hang"] = hanging
        self._publish()

    def set_mig(self, card, slot, *, total, processes):
        """Give the card a MIG instance, and return its id. The card's own list is then closed."""
        uuid = f"MIG-{card:04x}{slot:04x}-0000-5000-8000-000000000000"
        instance = {"uuid": uuid, "total": total, "used": "sum", "processes": processes}
        self._devices[(card + 1) * 100 + slot] = instance
        self._devices[card + 1].update(mig_slots=7, processes=None, utilization=None)
        self._publish()
        return uuid

    def _publish(self):
        lines = (
            f"\n{device}.{key}={int(value) if isinstance(value, bool) else value}"
            for device, values in self._devices.items()
            for key, value in _as_stored(values).items()
            if value is not None
        )
        write_atomic(self._file, os.fsencode("".join(lines) + "\n"), sync=False)


def _as_stored(values):
    stored, processes = dict(values), values.get("processes")
    if values.get("used") == "sum":
        stored["used"] = sum(size or 0 for size in (processes or {}).values())
    if values.get("power_w") is not None:
        stored["power_mw"] = round(values["power_w"] * 1000)
    if processes is not None:
        pairs = (f"{pid} {_NOT_AVAILABLE if n is None else n}" for pid, n in processes.items())
        stored["processes"] = " ".join([str(len(processes)), *pairs])
    return stored


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-w", "-o", library, source], check=True)
        return library.read_bytes()
