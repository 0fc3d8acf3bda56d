import shutil

import pytest

from guard.core.units import GIB
from guard.sensors.gpu import Gpus

from support.sysfs import write_tree

NO_NVIDIA = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "0,1"}


def add_card(root, number, **hwmon):
    device = root / f"sys/devices/0000:0{number}:00.0"
    sensors = {"temp1_input": 61000, "temp1_crit": 100000, "temp2_input": 95000} | hwmon
    files = {
        "mem_info_vram_total": 16 * GIB,
        "mem_info_vram_used": 3 * GIB,
        "gpu_busy_percent": 88,
        "unique_id": f"{number}{number}ab",
        f"drm/renderD{128 + number}/dev": f"226:{128 + number}",
    }
    files |= {f"hwmon/hwmon3/{name}": v for name, v in sensors.items() if v is not None}
    write_tree(device, files)
    (root / f"sys/class/drm/card{number}-DP-1").mkdir(parents=True)
    (root / f"sys/class/drm/card{number}").mkdir()
    (root / f"sys/class/drm/card{number}/device").symlink_to(device)
    return device


def open_card(root, pid, number, *, client, memory):
    info = f"pos:\t0\ndrm-client-id:\t{client}\ndrm-pdev:\t0000:0{number}:00.0\n{memory}"
    write_tree(root, {f"proc/{pid}/fdinfo/{5 + number}": info})
    (root / f"proc/{pid}/fd").mkdir(exist_ok=True)
    (root / f"proc/{pid}/fd/{5 + number}").symlink_to(f"/dev/dri/renderD{128 + number}")


def test_a_card_is_read_from_sysfs_at_its_edge_sensor(tmp_path):
    add_card(tmp_path, 0, power1_average=212_000_000)
    [gpu] = Gpus(NO_NVIDIA, tmp_path).read([])
    assert (gpu.uuid, gpu.temperature_c, gpu.slowdown_temperature_c) == ("GPU-00ab", 61, 100)
    assert (gpu.vram_bytes, gpu.vram_used_bytes, gpu.vram_total_bytes) == (0, 3 * GIB, 16 * GIB)
    assert (gpu.power_w, gpu.utilization_percent, gpu.lost) == (212, 88, False)


def test_a_card_with_other_sensors_is_read_from_those(tmp_path):
    add_card(tmp_path, 0, temp1_input=None, power1_input=90_000_000)
    [gpu] = Gpus(NO_NVIDIA, tmp_path).read([])
    assert (gpu.temperature_c, gpu.slowdown_temperature_c, gpu.power_w) == (95, None, 90)


def test_forked_workers_count_once_and_a_card_merely_opened_not_at_all(tmp_path):
    add_card(tmp_path, 0)
    add_card(tmp_path, 1)
    for pid in (10, 11):
        open_card(tmp_path, pid, 0, client=1, memory="drm-memory-vram:\t0 KiB")
        open_card(tmp_path, pid, 1, client=2, memory="drm-memory-vram:\t1048576 KiB")
    open_card(tmp_path, 12, 1, client=3, memory="drm-resident-vram:\t2048 MiB")
    open_card(tmp_path, 13, 1, client=4, memory="drm-resident-vram:\t9000 MiB")
    [gpu] = Gpus(NO_NVIDIA, tmp_path).read([10, 11, 12, 99])
    assert (gpu.uuid, gpu.vram_bytes) == ("GPU-11ab", 3 * GIB)


def test_a_kernel_that_tells_no_process_memory_gives_none(tmp_path):
    add_card(tmp_path, 0)
    open_card(tmp_path, 10, 0, client=1, memory="")
    assert Gpus(NO_NVIDIA, tmp_path).read([10])[0].vram_bytes is None


def test_an_integrated_gpu_counts_only_once_the_run_uses_it(tmp_path):
    add_card(tmp_path, 0, in1_input=900)
    gpus = Gpus(NO_NVIDIA, tmp_path)
    assert (gpus.count, gpus.read([10]), gpus.temperatures()) == (1, [], {})
    open_card(tmp_path, 10, 0, client=1, memory="drm-memory-vram:\t4 KiB")
    assert [gpus.read([10]) for _ in range(5)][-1][0].vram_bytes == 4096


def test_a_card_that_leaves_the_bus_is_lost(tmp_path):
    device = add_card(tmp_path, 0)
    gpus = Gpus(NO_NVIDIA, tmp_path)
    shutil.rmtree(device)
    [gpu] = gpus.read([])
    assert (gpu.lost, gpu.temperature_c, gpu.vram_used_bytes) == (True, None, None)


@pytest.mark.parametrize(
    ("environ", "numbers"),
    [
        ({}, "012"),
        ({"HIP_VISIBLE_DEVICES": "0"}, "2"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "0"),
        ({"CUDA_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "2"}, "1"),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, "1"),
        ({"ROCR_VISIBLE_DEVICES": "0,GPU-11AB"}, "12"),
        ({"HIP_VISIBLE_DEVICES": "-1"}, ""),
    ],
)
def test_visible_cards_are_numbered_as_rocm_numbers_them(tmp_path, environ, numbers):
    for number in range(3):
        add_card(tmp_path, number)
    for node, minor in enumerate((0, 130, 128, 129)):  # the first node is the CPU
        nodes = tmp_path / "sys/class/kfd/kfd/topology/nodes"
        write_tree(nodes, {f"{node}/properties": f"drm_render_minor {minor}"})
    amd = [uuid for uuid in Gpus(environ, tmp_path).temperatures() if len(uuid) == 8]
    assert amd == [f"GPU-{n}{n}ab" for n in numbers]


def test_without_a_topology_an_index_could_be_any_card(tmp_path):
    add_card(tmp_path, 0)
    add_card(tmp_path, 1)
    assert Gpus(NO_NVIDIA | {"HIP_VISIBLE_DEVICES": "1"}, tmp_path).count == 2
