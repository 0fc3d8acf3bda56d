"""When there is time and room for a periodic snapshot."""

import pytest

from guard.core.units import GIB
from guard.policy.readings import Disk, MachineRam, Ram, Readings
from guard.policy.snapshots import is_affordable, why_no_room
from guard.runs.records import Gpu, Limits


@pytest.mark.parametrize("takes_s", [0.5, 20, 300])
def test_after_the_first_they_take_at_most_a_hundredth_of_the_time(takes_s):
    spent_s = takes_s
    for active_s in range(60, 10**6, 60):
        if is_affordable(active_s, spent_s, takes_s):
            spent_s += takes_s
            assert spent_s <= active_s / 100
    assert spent_s > 10**6 / 130


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({}, None),
        ({"max_ram": 10.5}, "--max-ram"),
        ({"available": 7}, "--max-system-ram"),
        ({"free": 5}, "/data has 5 GiB free"),  # but for the script's next save, it would fit
        ({"free": 20, "last": None}, "may need 33 GiB"),  # all of its RAM and VRAM
        ({"free": 40, "last": None}, None),
    ],
)
def test_one_must_fit_the_memory_limits_and_leave_room_for_the_next_save(change, why):
    gib = {"max_ram": 12, "available": 30, "free": 7, "last": 2} | change
    size = {name: value and int(value * GIB) for name, value in gib.items()}
    limits = Limits(max_ram_bytes=size["max_ram"], max_system_ram_fraction=0.9, min_disk_bytes=GIB)
    readings = Readings(
        ram=Ram(10 * GIB, 10 * GIB, 10 * GIB),
        machine=MachineRam(64 * GIB, size["available"]),
        gpus=[Gpu(uuid="GPU-0", vram_bytes=20 * GIB)],
        disks=[Disk("/other", 0, 99 * GIB), Disk("/data", size["free"], 99 * GIB)],
        last_save=("/data/last.pt", 3 * GIB),
    )
    found = why_no_room(limits, readings, "/data/runs/a", size["last"])
    assert found is None if why is None else why in found
