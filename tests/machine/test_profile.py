import os
import subprocess
import sys
import tomllib
import venv

from guard.core.units import GIB
from guard.sensors.hardware import usable_cores

from support.nvml import DRIVER_NOT_LOADED, DRIVER_VERSION, Cards
from support.project import ROOT

NEWER_CALLS = """
#define nvmlDeviceGetTemperatureThreshold unused
#include "nvml.c"
#undef nvmlDeviceGetTemperatureThreshold
int nvmlDeviceGetTemperatureThreshold(device d, int which, unsigned *out) {
    *out = (unsigned[]){98, 95, 0, 90}[which];
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(device d, int *major, int *minor) {
    *major = 8, *minor = 9;
    return OK;
}
"""


def build(library, source):
    command = ["cc", "-shared", "-fPIC", "-w", f"-I{ROOT}/tests/support", "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def protections(profile):
    return {protection["name"]: protection for protection in profile["protections"]}


def test_the_profile_has_each_card_and_derives_settings_from_the_visible(project, tmp_path):
    cards = Cards(project, tmp_path, count=2)
    cards.set(1, total=8 * GIB)
    build(tmp_path / "nvml/libnvidia-ml.so.1", NEWER_CALLS)
    build(tmp_path / "nvml/libcuda.so.1", "int cuCheckpointProcessLock(void) { return 0; }")
    project.env["CUDA_VISIBLE_DEVICES"] = cards.uuids[0]
    profile = project.json("profile")
    first, second = profile["gpus"]
    assert (first["visible"], second["visible"]) == (True, False)
    assert first["driver_version"] == DRIVER_VERSION
    limits = ("max_operating", "slowdown", "shutdown")
    assert [first[f"{limit}_temperature_c"] for limit in limits] == [90, 95, 98]
    safe = profile["suggested"]
    assert (safe["gpu_pause_temp_c"], safe["mixed_precision"]) == (88, "bf16")
    assert safe["max_vram_bytes"] == int(24 * GIB * 0.9)
    assert protections(profile)["gpu_temp"]["works"] and protections(profile)["parking"]["works"]


def test_the_written_settings_are_the_next_runs_limits(project, tmp_path):
    Cards(project, tmp_path)
    safe = project.json("profile", "--write")["suggested"]
    project.guard("exec", "true")
    limits = project.manifest()["limits"]
    shared = limits.keys() & safe.keys() - {"max_vram_bytes"}
    assert len(shared) == 5
    assert {name: limits[name] for name in shared} == {name: safe[name] for name in shared}


def test_a_protection_that_fails_here_is_reported_and_not_written(project, tmp_path):
    cards = Cards(project, tmp_path)
    cards.set(0, temperature=None, processes=None)
    build(tmp_path / "nvml/libcuda.so.1", "int cuInit(void) { return 0; }")
    found = protections(project.json("profile", "--write"))
    assert [found[name]["works"] for name in ("gpu_temp", "vram", "parking")] == [False] * 3
    assert "570" in found["parking"]["detail"]
    assert list(tomllib.loads((project.path / "guard.toml").read_text())) == ["max-ram"]


def test_settings_are_replaced_only_with_force_even_if_broken(project, tmp_path):
    Cards(project, tmp_path).fail("nvmlInitWithFlags", DRIVER_NOT_LOADED)
    (project.path / ".git").mkdir()
    file, inside = project.write("guard.toml", "max-ram = ["), project.write("src/a.py").parent
    assert "--force" in project.guard("profile", "--write", expect=1, cwd=inside).stderr
    assert file.read_text() == "max-ram = ["
    shown = project.guard("profile", "--write", "--force", cwd=inside).stdout
    assert "the NVIDIA driver did not answer" in shown
    assert "max-ram" in tomllib.loads(file.read_text())


def test_torch_is_the_projects_and_a_build_without_cuda_is_pointed_out(project, tmp_path):
    Cards(project, tmp_path)
    del project.env["VIRTUAL_ENV"]
    venv.create(project.path / ".venv", symlinks=True)
    packages = ".venv/lib/python{}.{}/site-packages".format(*sys.version_info)
    project.write(f"{packages}/torch/version.py", "__version__ = '1.2.3+cpu'\ncuda = None\n")
    shown = project.guard("profile").stdout
    assert "1.2.3+cpu" in shown and "built without CUDA" in shown


def test_a_containers_quota_limits_the_cores(tmp_path):
    assert usable_cores(tmp_path) == len(os.sched_getaffinity(0))
    for name, text in {
        "proc/self/cgroup": "0::/job\n",
        "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        "sys/fs/cgroup/cpu.max": "50000 100000\n",
        "sys/fs/cgroup/job/cpu.max": "max 100000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == 1
