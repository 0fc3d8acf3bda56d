"""AMD cards, through the amdgpu driver's files in /sys and /proc."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from guard.core import procfs
from guard.core.units import KIB, MIB
from guard.runs.records import Gpu
from guard.sensors.gpu.base import CardRatings, CardUsage, apply_device_list, cards_in

_READS_PER_SCAN = 5  # a loader worker has hundreds of descriptors, so they are not listed each time
_UNITS = {"": 1, "KiB": KIB, "MiB": MIB}


class AmdDriver:
    """The `Driver` for AMD."""

    vendor: ClassVar[str] = "amd"
    visibility_variables: ClassVar[tuple[str, ...]] = (
        "HIP_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
    )
    problem: str | None = None

    def __init__(self, root: Path) -> None:
        self._root = root
        drm = root / "sys/class/drm"
        devices = [drm / f"card{n}/device" for n in _numbered(drm, r"card(\d+)")]
        amdgpu = [device for device in devices if os.path.exists(device / "mem_info_vram_total")]
        self.cards = [AmdCard(root, device, index) for index, device in enumerate(amdgpu)]
        self.version = _text(root / "sys/module/amdgpu/version") if amdgpu else None

    def visible(self, environ: Mapping[str, str]) -> list["AmdCard"]:
        """ROCr's list applies first, and HIP's (or else CUDA's) numbers the remaining cards."""
        if not self.cards:
            return []
        hip = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
        slots = apply_device_list(environ.get("ROCR_VISIBLE_DEVICES"), self._slots())
        return cards_in(apply_device_list(hip, slots))

    def variables_for(self, uuids: Sequence[str]) -> dict[str, str]:
        cards = {card.uuid: card for card in self.cards}
        names = [self._rocm_name(cards[uuid]) for uuid in uuids if uuid in cards]
        return {"ROCR_VISIBLE_DEVICES": ",".join(names)} if names else {}

    def _rocm_name(self, card: "AmdCard") -> str:
        """The card's UUID or, as ROCm gives none to a card without a serial number, its index."""
        if card.matches(card.uuid):
            return card.uuid
        in_order = self.visible({})
        return str(in_order.index(card)) if card in in_order else "-1"

    def _slots(self) -> list[list["AmdCard"]]:
        """The cards that each ROCm device number could be, from the compute driver's topology."""
        nodes = self._root / "sys/class/kfd/kfd/topology/nodes"
        properties = (procfs.read(f"{nodes}/{n}/properties") for n in _numbered(nodes, r"(\d+)"))
        minors = (procfs.fields(data).get("drm_render_minor") for data in properties)
        slots = [[c for c in self.cards if minor in c.render_minors] for minor in minors if minor]
        return slots or [self.cards] * len(self.cards)


class AmdCard:
    """The `Card` for one AMD GPU, whose folder in /sys is `device`."""

    def __init__(self, root: Path, device: Path, index: int) -> None:
        self._proc = root / "proc"
        self._device = device
        self._address = os.path.basename(os.path.realpath(device))
        self._descriptors: dict[int, list[str]] = {}
        self._reads = 0
        number = min(_numbered(device / "hwmon", r"hwmon(\d+)"), default=0)
        self._hwmon = device / f"hwmon/hwmon{number}"
        # Sensor 1 is the die's edge. Sensor 2, its hottest spot, is built to run past 100 °C, and
        # so is read only on cards that have no other.
        self._sensor = f"temp{min(_numbered(self._hwmon, 'temp([0-9]+)_input'), default=1)}"
        self.render_minors = _numbered(device / "drm", r"renderD(\d+)")
        self.integrated = os.path.exists(self._hwmon / "in1_input")  # the northbridge's voltage
        serial = _text(device / "unique_id")
        self.uuid = f"GPU-{serial}" if serial else f"PCI-{self._address}"
        self._identity = Gpu(
            uuid=self.uuid,
            index=index,
            name=_text(device / "product_name") or "AMD GPU",
            slowdown_temperature_c=_scaled(self._hwmon / f"{self._sensor}_crit", 1000) or None,
            vram_total_bytes=_integer(device / "mem_info_vram_total"),
        )

    def matches(self, identifier: str) -> bool:
        return identifier.startswith("GPU-") and self.uuid.lower().startswith(identifier.lower())

    def identity(self) -> Gpu:
        return self._identity

    def driver_bytes(self) -> int:
        return 0

    def ratings(self) -> CardRatings:
        return CardRatings()

    def power_limit_w(self) -> float | None:
        return _scaled(self._hwmon / "power1_cap", 1e6) or None

    def temperature_c(self) -> float | None:
        return _scaled(self._hwmon / f"{self._sensor}_input", 1000)

    def usage(self, pids: Collection[int]) -> CardUsage:
        known = self._descriptors if self._reads % _READS_PER_SCAN else {}
        self._reads += 1
        self._descriptors = {
            pid: known[pid] if pid in known else self._find_descriptors(pid) for pid in pids
        }
        clients: dict[str | None, int | None] = {}  # forked workers share their parent's client
        for path in (path for paths in self._descriptors.values() for path in paths):
            info = dict(re.findall(r"(?m)^([\w-]+):\s*(.*)$", _text(path) or ""))
            if info.get("drm-pdev", self._address) == self._address:
                clients[info.get("drm-client-id")] = _vram_bytes(info)
        held = [size for size in clients.values() if size is not None]
        # Starting ROCm opens every card, so only memory on one shows that it is in use.
        return CardUsage(any(held), sum(held) if held or not clients else None)

    def pids(self) -> list[int]:
        return []  # `usage` can only inspect processes that it is given

    def read(self) -> Gpu:
        power_w = _scaled(self._hwmon / "power1_average", 1e6)
        return replace(
            self._identity,
            temperature_c=self.temperature_c(),
            vram_used_bytes=_integer(self._device / "mem_info_vram_used"),
            power_w=_scaled(self._hwmon / "power1_input", 1e6) if power_w is None else power_w,
            utilization_percent=_scaled(self._device / "gpu_busy_percent", 1),
            lost=not os.path.exists(self._device / "mem_info_vram_total"),
        )

    def _find_descriptors(self, pid: int) -> list[str]:
        """The fdinfo file of each descriptor that the process has on this card."""
        nodes = [f"/dev/dri/renderD{minor}" for minor in self.render_minors]
        process, found = f"{self._proc}/{pid}", []
        with suppress(OSError):
            for descriptor in os.listdir(f"{process}/fd"):
                with suppress(OSError):
                    if os.readlink(f"{process}/fd/{descriptor}") in nodes:
                        found.append(f"{process}/fdinfo/{descriptor}")
        return found


def _vram_bytes(info: dict[str, str]) -> int | None:
    size = info.get("drm-resident-vram") or info.get("drm-memory-vram") or ""
    match = re.fullmatch(r"(\d+)\s*(KiB|MiB|)", size)
    return int(match[1]) * _UNITS[match[2]] if match else None


def _numbered(folder: Path, pattern: str) -> list[int]:
    """The numbers in the names in `folder` that match `pattern`, in order."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(pattern, name)))


def _text(path: Path | str) -> str | None:
    return procfs.read(str(path)).decode(errors="replace").strip() or None


def _integer(path: Path) -> int | None:
    try:
        return int(procfs.read(str(path)))
    except ValueError:
        return None


def _scaled(path: Path, per_unit: float) -> float | None:
    value = _integer(path)
    return None if value is None else value / per_unit
