"""The real pynvml over the stand-in library, which only a new process can be given."""

import json
import os
import subprocess
import sys

import pytest

from guard.core.units import GIB, MIB

from support.nvml import ABSENT, DRIVER_NOT_LOADED, DRIVER_VERSION, NO_PERMISSION, Cards

PID, OTHER_PID, HOST_PID = os.getpid(), os.getppid(), 2**22 + 1  # no pid here is that high
PCI_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
PROBE = """
import sys
from pathlib import Path
from guard.core import jsonio
from guard.sensors.gpu import Gpus
from guard.sensors.gpu.nvidia import NvidiaDriver
from guard.sensors.hardware import describe
for line in sys.stdin:
    sys.stdout.buffer.write(jsonio.encode(eval(line)))
    sys.stdout.flush()
"""


class Probe:
    def __init__(self, folder):
        self.folder, env = folder, dict(os.environ)
        self.cards = Cards(env, folder, count=3)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-c", PROBE], env=env, text=True, **pipes)

    def ask(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def open(self, **environ):
        return self.ask(f"(gpus := Gpus({environ!r}, Path({str(self.folder)!r}))).count")

    def read(self, *pids):
        return self.ask(f"gpus.read({pids!r})")

    def indices(self, *pids):
        return [gpu["index"] for gpu in self.read(*pids)]


@pytest.fixture(scope="module")
def shared_probe(tmp_path_factory):
    probe = Probe(tmp_path_factory.mktemp("probe"))
    with probe.process:
        yield probe


@pytest.fixture
def probe(shared_probe):
    shared_probe.cards = Cards({}, shared_probe.folder, count=3)
    return shared_probe


def test_a_reading_has_the_runs_own_memory_beside_the_cards(probe):
    processes = {PID: 2 * GIB, 7: GIB, OTHER_PID: 5 * GIB}
    probe.cards.set(1, temperature=71, power_w=310.5, utilization=97, processes=processes)
    probe.open()
    assert probe.read(PID, 7) == [
        {
            "uuid": probe.cards.uuids[1],
            "index": 1,
            "name": "NVIDIA Stand-in",
            "temperature_c": 71,
            "slowdown_temperature_c": 92,
            "max_operating_temperature_c": None,
            "vram_bytes": 3 * GIB,
            "vram_used_bytes": 8 * GIB,
            "vram_total_bytes": 24 * GIB,
            "power_w": 310.5,
            "min_power_limit_w": 100,
            "utilization_percent": 97,
            "lost": False,
        }
    ]


def test_limits_narrow_to_the_cards_that_the_run_was_ever_seen_on(probe):
    probe.open()
    assert probe.indices(PID) == [0, 1, 2]
    probe.cards.set(2, processes={PID: GIB}, temperature=66)
    assert probe.indices(PID) == [2]
    assert probe.ask("gpus.temperatures()") == {probe.cards.uuids[2]: 66}
    probe.cards.set(2, processes={HOST_PID: GIB})
    probe.cards.set(0, processes={PID: GIB})
    assert [(gpu["index"], gpu["vram_bytes"]) for gpu in probe.read(PID)] == [(0, GIB), (2, 0)]


def test_a_script_that_chooses_another_card_for_itself_is_followed(probe):
    probe.open(CUDA_VISIBLE_DEVICES="0", **PCI_ORDER)
    probe.cards.set(1, processes={PID: GIB})
    assert probe.indices(PID) == [1]


@pytest.mark.parametrize(
    ("variable", "order", "indices"),
    [
        ("1", PCI_ORDER, [1]),
        (" 2, 0 ", PCI_ORDER, [0, 2]),
        ("0,-1,1", PCI_ORDER, [0]),
        ("1,7,2", PCI_ORDER, [1]),
        ("1,", PCI_ORDER, [1]),
        ("1", {}, [0, 1, 2]),
        ("3", {}, []),
        ("", {}, []),
        ("-1", {}, []),
        ("NoDevFiles", {}, []),
        ("GPU-a1a1", {}, [1]),
        ("GPU-A2,GPU-a0a0a0a0-0000-4000-8000-000000000000", {}, [0, 2]),
        ("GPU-ff,GPU-a1", {}, []),
        ("MIG-GPU-a1a1a1a1-0000-4000-8000-000000000001/3/0", {}, [1]),
    ],
)
def test_visible_cards_are_all_that_cuda_could_mean(probe, variable, order, indices):
    assert probe.open(CUDA_VISIBLE_DEVICES=variable, **order) == len(indices)
    assert probe.indices() == indices
    assert probe.ask("gpus.problem") is None


def test_a_mig_instance_has_its_own_memory_and_its_cards_temperature(probe):
    probe.cards.set_mig(1, 0, total=10 * GIB, processes={OTHER_PID: 9 * GIB})
    instance = probe.cards.set_mig(1, 2, total=5 * GIB, processes={PID: GIB})
    probe.cards.set(1, temperature=77)
    assert probe.open(CUDA_VISIBLE_DEVICES=instance) == 1
    [gpu] = probe.read(PID)
    assert (gpu["uuid"], gpu["temperature_c"]) == (probe.cards.uuids[1], 77)
    assert (gpu["vram_bytes"], gpu["vram_total_bytes"]) == (GIB, 5 * GIB)


@pytest.mark.parametrize(
    ("processes", "vram_bytes"),
    [({}, 0), ({OTHER_PID: GIB}, 0), ({HOST_PID: GIB}, None), ({PID: None}, None), (None, None)],
    ids=["idle", "another's", "host pids", "no sizes", "no list"],
)
def test_the_runs_memory_is_zero_only_when_that_is_known(probe, processes, vram_bytes):
    probe.cards.set(0, processes=processes)
    probe.open()
    assert probe.read(PID)[0]["vram_bytes"] == vram_bytes


@pytest.mark.parametrize(
    ("reading", "fields"),
    [
        ({"temperature": None}, {"temperature_c"}),
        ({"slowdown": None}, {"slowdown_temperature_c"}),
        ({"min_power_limit_mw": None}, {"min_power_limit_w"}),
        ({"total": None}, {"vram_used_bytes", "vram_total_bytes"}),
        ({"power_w": None}, {"power_w"}),
        ({"utilization": None}, {"utilization_percent"}),
        ({"name": "\udcf8\udc95"}, {"name"}),
    ],
)
def test_an_unsupported_call_loses_that_reading_only(probe, reading, fields):
    probe.cards.set(0, max_operating=88, **reading)
    probe.open()
    gpu = probe.read(PID)[0]
    assert {field for field, value in gpu.items() if value is None} == fields
    assert not gpu["lost"]


def test_an_old_driver_is_read_through_the_old_calls(probe):
    for call in ("TemperatureV", "MemoryInfo_v2", "ComputeRunningProcesses_v3"):
        probe.cards.fail(f"nvmlDeviceGet{call}", ABSENT)
    probe.cards.set(0, temperature=55, processes={PID: GIB})
    probe.open()
    [gpu] = probe.read(PID)
    assert (gpu["temperature_c"], gpu["vram_bytes"]) == (55, GIB)
    assert gpu["vram_used_bytes"] == GIB + 512 * MIB


def test_a_lost_card_says_so_until_it_is_back_and_the_others_are_still_read(probe):
    probe.open()
    probe.cards.set(1, lost=True)
    gpus = probe.read(PID)
    assert [(g["lost"], g["temperature_c"]) for g in gpus] == [
        (False, 40),
        (True, None),
        (False, 40),
    ]
    assert (gpus[1]["uuid"], gpus[1]["vram_bytes"]) == (probe.cards.uuids[1], None)
    probe.cards.set(1, lost=False)
    assert not probe.read(PID)[1]["lost"]


def test_a_card_lost_before_the_start_does_not_renumber_the_others(probe):
    probe.cards.set(0, lost=True)
    probe.open(CUDA_VISIBLE_DEVICES="0,2", **PCI_ORDER)
    assert probe.indices() == [2]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("nvmlInitWithFlags", DRIVER_NOT_LOADED, "Driver Not Loaded"),
        ("nvmlDeviceGetHandleByIndex_v2", NO_PERMISSION, "Insufficient Permissions"),
    ],
)
def test_a_driver_that_gives_no_cards_says_why(probe, call, error, words):
    probe.cards.fail(call, error)
    assert probe.open() == 0
    assert words in probe.ask("gpus.problem")
    assert probe.read(PID) == []


def test_the_hardware_lists_every_card_and_the_driver(probe):
    hardware, version = probe.ask("describe()")
    assert [gpu["uuid"] for gpu in hardware["gpus"][:3]] == probe.cards.uuids
    assert hardware["gpus"][0]["vram_total_bytes"] == 24 * GIB
    assert version == DRIVER_VERSION


def test_a_hung_driver_stops_neither_the_description_nor_the_exit(tmp_path):
    probe = Probe(tmp_path)
    probe.cards.hang(True)
    with probe.process:
        hardware, _ = probe.ask("describe()")
    assert probe.process.returncode == 0
    assert hardware["cpu_count"] == os.cpu_count()
    assert not {gpu["uuid"] for gpu in hardware["gpus"]} & set(probe.cards.uuids)


def test_without_a_library_that_loads_pynvml_is_not_imported(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").touch()
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    question = b"[Gpus({}).problem, 'pynvml' in sys.modules]"
    answer = subprocess.check_output([sys.executable, "-c", PROBE], input=question, env=env)
    assert json.loads(answer) == [None, False]


def test_a_job_gets_its_cards_by_number_unless_cuda_may_count_them_otherwise(probe):
    chosen = [probe.cards.uuids[2], probe.cards.uuids[1]]
    question = f"NvidiaDriver(Path('/')).variables_for({chosen!r})"
    assert probe.ask(question) == {"CUDA_VISIBLE_DEVICES": "2,1"} | PCI_ORDER
    probe.cards.set(0, lost=True)
    assert probe.ask(question) == {"CUDA_VISIBLE_DEVICES": ",".join(chosen)}
    probe.cards.set(0, lost=False)
    probe.cards.set_mig(0, 0, total=GIB, processes={})
    assert probe.ask(question) == {"CUDA_VISIBLE_DEVICES": ",".join(chosen)}
