"""The result of `guard profile`: the hardware, the safe settings, and which protections work.

Each protection is tested by trying what it depends on. So those probes read the same /proc files as
the supervisor does, and do not ask psutil.
"""

import ctypes
import os
import re
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

from guard.core import procfs
from guard.core.errors import GuardError
from guard.core.units import GIB
from guard.policy.suggestions import CardSize, Suggested, suggest
from guard.process.cgroup import cgroup_of, create_job_cgroup, lingers
from guard.process.worker import worker_command
from guard.provenance.environment import add_python
from guard.provenance.redaction import Redactor
from guard.runs.records import SCHEMA_VERSION, Environment, Limits
from guard.runs.run import RunFolder
from guard.sensors.disk import read_disks
from guard.sensors.hardware import CardProfile, describe, read_cards, usable_cores
from guard.sensors.memory import SystemMemory
from guard.watch import inotify

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
_TIMEOUT_S = 10.0

_Finding = tuple[bool | None, str]  # a Protection's `works` and `detail`


class Protection(Struct, frozen=True):
    """Whether one of guard's protections works on this machine, and why."""

    name: str
    works: bool | None  # None if only a run can tell
    detail: str


class HardwareProfile(Struct, frozen=True, kw_only=True):
    """What `guard profile --json` prints, and `guard.hardware_profile()` returns."""

    schema_version: int = SCHEMA_VERSION
    cpu: str | None
    cpu_count: int | None
    usable_cpu_count: int
    ram_total_bytes: int  # a container's limit, if that is tighter
    ram_available_bytes: int
    swap_total_bytes: int | None
    shm_total_bytes: int | None
    gpus: list[CardProfile]
    python: str | None
    python_version: str | None
    torch_version: str | None
    cuda_version: str | None
    rocm_version: str | None
    suggested: Suggested
    protections: list[Protection]
    warnings: list[str]


def take_profile(python: str | None, cwd: Path, runs_dir: Path) -> HardwareProfile:
    """Profile this machine, with the torch that the interpreter `python` has."""
    cards, gpu_problem = read_cards(os.environ)
    hardware, memory, cores = describe()[0], SystemMemory().read(), usable_cores()
    shm = read_disks(filter(os.path.isdir, ["/dev/shm"]))
    shm_bytes = shm[0].total_bytes if shm else None
    env, python_problem = _read_environment(python, cwd)
    sizes = [
        CardSize(
            card.vram_total_bytes,
            card.slowdown_temperature_c,
            card.compute_capability,
            card.max_operating_temperature_c,
        )
        for card in cards
        if card.visible
    ]
    return HardwareProfile(
        cpu=hardware.cpu,
        cpu_count=hardware.cpu_count,
        usable_cpu_count=cores,
        ram_total_bytes=memory.total_bytes,
        ram_available_bytes=memory.available_bytes,
        swap_total_bytes=_swap_total_bytes(),
        shm_total_bytes=shm_bytes,
        gpus=cards,
        python=env.python,
        python_version=env.python_version,
        torch_version=env.torch_version,
        cuda_version=env.cuda_version,
        rocm_version=env.rocm_version,
        suggested=suggest(cores, memory.total_bytes, shm_bytes, sizes),
        protections=_probe_protections(cards, gpu_problem, runs_dir),
        warnings=list(
            filter(None, [gpu_problem, python_problem, _torch_build_warning(env, cards)])
        ),
    )


def _swap_total_bytes() -> int:
    with warnings.catch_warnings():
        # Without /proc/vmstat, as in some sandboxes, psutil warns about fields that are not used.
        warnings.simplefilter("ignore", RuntimeWarning)
        return psutil.swap_memory().total


def _read_environment(python: str | None, cwd: Path) -> tuple[Environment, str | None]:
    """The interpreter's versions, as a run would record them, and any problem. Imports no torch."""
    env = Environment()
    if python is None:
        return env, "found no python or python3 on PATH; name one with --python"
    try:
        with tempfile.TemporaryDirectory() as folder:
            run = RunFolder(Path(folder))
            run.inputs_dir.mkdir()
            add_python(env, run, python, cwd, time.time_ns(), Redactor())
    except (GuardError, OSError) as error:
        return env, str(error)
    return env, None


def _torch_build_warning(env: Environment, cards: list[CardProfile]) -> str | None:
    builds = {"nvidia": env.cuda_version, "amd": env.rocm_version}
    vendors = {card.vendor for card in cards if card.visible}
    if env.torch_version and vendors and not any(builds[vendor] for vendor in vendors):
        needed = "CUDA" if "nvidia" in vendors else "ROCm"
        return f"this torch was built without {needed}, so it cannot use the GPU"
    return None


def _probe_protections(
    cards: list[CardProfile], problem: str | None, runs_dir: Path
) -> list[Protection]:
    visible = [card for card in cards if card.visible]

    def on_cards(check: Callable[[list[CardProfile]], _Finding]) -> _Finding:
        none = "every GPU is hidden from this environment" if cards else "no GPU was found"
        return check(visible) if visible else (False, problem or none)

    findings = {
        "process_tree": _process_tree(),
        "ram": _ram(),
        "kernel_backstop": _kernel_backstop(),
        "gpu_temp": on_cards(_gpu_temp),
        "vram": on_cards(_vram),
        "parking": on_cards(_parking),
        "disk": _disk(runs_dir),
        "file_events": _file_events(),
        "logout": _logout(),
    }
    return [Protection(name, *finding) for name, finding in findings.items()]


def _process_tree() -> _Finding:
    if os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        return True, "pauses and stops reach every process of a run"
    return False, "this kernel lists no children in /proc, so guard starts no run"


def _ram() -> _Finding:
    if "Pss_Anon" in procfs.fields(procfs.read("/proc/self/smaps_rollup")):
        return True, "shared pages count once, and page cache not at all"
    if "VmRSS" in procfs.fields(procfs.read("/proc/self/status")):
        return True, "but this kernel tells shared pages apart only roughly"
    return False, "this kernel does not tell what a process holds"


def _kernel_backstop() -> _Finding:
    if re.search(r"\.(scope|service)/job-\d+$", cgroup_of(os.getpid()) or ""):
        return True, "this run is in a cgroup of its own"
    with suppress(OSError, subprocess.TimeoutExpired):
        command = worker_command("cgroup-probe")
        if b"claimed" in subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S).stdout:
            return True, "each run gets a cgroup with a memory limit"
    return False, "systemd gives guard no cgroup here; RAM limits hold by polling"


def probe_cgroup() -> None:
    """Print "claimed" if a run could get a cgroup. A worker runs it: a claim moves the caller."""
    if job := create_job_cgroup(Limits(max_ram_bytes=GIB), GIB):
        job.remove()
        print("claimed")


def _gpu_temp(cards: list[CardProfile]) -> _Finding:
    if unreported := [card for card in cards if card.temperature_c is None]:
        return False, f"no temperature is told for {_gpu_names(unreported)}"
    return True, "every card tells its temperature"


def _vram(cards: list[CardProfile]) -> _Finding:
    if unreported := [card for card in cards if not card.tells_vram_by_process]:
        return False, f"a run's own memory cannot be told apart on {_gpu_names(unreported)}"
    with suppress(OSError):
        is_contained = os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE
        if is_contained and any(card.vendor == "nvidia" for card in cards):
            return None, "in a container the driver may name the host's pids; a run will say"
    return True, "the driver tells what each process holds"


def _parking(cards: list[CardProfile]) -> _Finding:
    if all(card.vendor != "nvidia" for card in cards):
        return False, "only NVIDIA's driver can move a run's VRAM to RAM"
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False, "libcuda.so.1 was not found"
    if not hasattr(library, "cuCheckpointProcessLock"):
        return False, "it needs NVIDIA's driver 570 or newer"
    return True, "the driver can move a run's VRAM to RAM"


def _disk(runs_dir: Path) -> _Finding:
    if read_disks([str(runs_dir)]):
        return True, "the runs folder's filesystem tells its free space"
    return False, "the runs folder's filesystem tells no size"


def _file_events() -> _Finding:
    descriptor = inotify.new_instance()
    if descriptor < 0:
        return False, f"inotify: {os.strerror(ctypes.get_errno())}; scans find checkpoints later"
    os.close(descriptor)
    return True, "a checkpoint is noticed as it is saved"


def _logout() -> _Finding:
    if not os.path.isdir("/run/systemd/system"):
        return False, "systemd is not running; keep guard in tmux or under nohup"
    if lingers():
        return True, "your services outlive a logout"
    return False, "your services end at logout; run: loginctl enable-linger"


def _gpu_names(cards: list[CardProfile]) -> str:
    return ", ".join(f"GPU {card.index}" for card in cards)
