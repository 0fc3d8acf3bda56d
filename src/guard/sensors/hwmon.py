"""The temperatures of the CPU and the board, from the kernel's hwmon files."""

import glob
from pathlib import Path

from guard.core import procfs
from guard.policy.readings import Heat

# By the `name` of a chip's driver. Other chips are disks, cards or radios, or have inputs that are
# wired to nothing, and read anything.
_CPU_CHIPS = ("coretemp", "k10temp", "zenpower", "cpu_thermal", "soc_thermal")
_BOARD_CHIPS = ("acpitz", "pch_")
_BOARD_LABELS = ("SYSTIN", "Motherboard")
_PLAUSIBLE_C = range(1, 126)  # an input with no sensor gives 0, 127, -128 or the like


class Thermometers:
    """A reading may block for a moment, as when ACPI asks the board's controller."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._cpu: list[str] = []
        self._board: list[str] = []
        for chip in glob.glob(f"{glob.escape(str(root))}/sys/class/hwmon/hwmon*"):
            name = _text(f"{chip}/name")
            inputs = {
                file: _text(f"{file.removesuffix('input')}label")
                for file in glob.glob(f"{glob.escape(chip)}/temp*_input")
            }
            if name in _CPU_CHIPS:
                self._cpu += _of_whole_cpu(inputs)
            else:
                is_board = name.startswith(_BOARD_CHIPS)
                self._board += [f for f in inputs if is_board or inputs[f] in _BOARD_LABELS]

    @property
    def exist(self) -> bool:
        return bool(self._cpu or self._board)

    def read(self) -> Heat:
        return Heat(_hottest_c(self._cpu), _hottest_c(self._board))


def _of_whole_cpu(labels: dict[str, str]) -> list[str]:
    """Intel's package is as hot as its hottest core. AMD's Tctl may be Tdie plus an offset."""
    for start in ("Package", "Tdie", "Tctl"):
        if files := [file for file, label in labels.items() if label.startswith(start)]:
            return files
    return list(labels)


def _hottest_c(files: list[str]) -> float | None:
    millidegrees = (int(text) for text in map(_text, files) if text.isdecimal())
    return max(
        (round(n / 1000, 1) for n in millidegrees if n // 1000 in _PLAUSIBLE_C), default=None
    )


def _text(path: str) -> str:
    return procfs.read(path).decode(errors="replace").strip()
