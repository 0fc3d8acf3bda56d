"""The temperatures of the CPU and the board, from the kernel's hwmon files."""

import glob
import re
from pathlib import Path
from typing import NamedTuple

from guard.core import procfs
from guard.policy.readings import Heat

# By the `name` of a chip's driver. Other chips are disks, cards or radios, or have inputs that are
# wired to nothing, and read anything.
_CPU_CHIP = re.compile(r"coretemp|k10temp|zenpower|(cpu|soc|package|\w*core)\d*_thermal")
_BOARD_CHIPS = ("acpitz", "pch_")
_BOARD_LABELS = ("SYSTIN", "Motherboard")
_PLAUSIBLE_C = range(1, 126)  # an input with no sensor gives 0, 127, -128 or the like
_PLAUSIBLE_LABELLED_C = range(1, 100)  # many boards leave SYSTIN unwired, and it reads 112 to 118


class _Sensor(NamedTuple):
    stem: str  # of its files, such as ".../temp1_"
    plausible_c: range = _PLAUSIBLE_C

    def read_c(self) -> float | None:
        text = _text(f"{self.stem}input")  # empty after an error, such as a disabled one's ENODATA
        is_plausible = text.isdecimal() and int(text) // 1000 in self.plausible_c
        is_sound = is_plausible and _text(f"{self.stem}fault") != "1"
        return round(int(text) / 1000, 1) if is_sound else None


class Thermometers:
    """A reading may block for a moment, as when ACPI asks the board's controller."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._cpu: list[_Sensor] = []
        self._board: list[_Sensor] = []
        for chip in glob.glob(f"{glob.escape(str(root))}/sys/class/hwmon/hwmon*"):
            name = _text(f"{chip}/name")
            inputs = glob.glob(f"{glob.escape(chip)}/temp*_input")
            stems = [file.removesuffix("input") for file in inputs]
            labels = {stem: _text(f"{stem}label") for stem in stems}
            if _CPU_CHIP.fullmatch(name):
                self._cpu += map(_Sensor, _of_whole_cpu(labels))
            elif name.startswith(_BOARD_CHIPS):
                self._board += map(_Sensor, stems)
            else:
                labelled = (stem for stem in stems if labels[stem] in _BOARD_LABELS)
                self._board += (_Sensor(stem, _PLAUSIBLE_LABELLED_C) for stem in labelled)

    @property
    def exist(self) -> bool:
        return bool(self._cpu or self._board)

    def read(self) -> Heat:
        return Heat(_hottest_c(self._cpu), _hottest_c(self._board))


def _of_whole_cpu(labels: dict[str, str]) -> list[str]:
    """Intel's package is as hot as its hottest core. AMD's Tctl may be Tdie plus an offset."""
    for start in ("Package", "Tdie", "Tctl"):
        if stems := [stem for stem, label in labels.items() if label.startswith(start)]:
            return stems
    return list(labels)


def _hottest_c(sensors: list[_Sensor]) -> float | None:
    return max(filter(None, (sensor.read_c() for sensor in sensors)), default=None)


def _text(path: str) -> str:
    return procfs.read(path).decode(errors="replace").strip()
