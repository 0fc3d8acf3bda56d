"""The hardware profile: what the machine has, what guard can do on it, and what is safe."""

import os
import tempfile
import time
from pathlib import Path

from msgspec import Struct

from guard.core import procfs
from guard.core.errors import GuardError
from guard.policy.suggestions import CardSize, Suggested, suggest
from guard.provenance.environment import add_python
from guard.provenance.redaction import Redactor
from guard.runs.folder import RunFolder
from guard.runs.records import SCHEMA_VERSION, Environment
from guard.sensors.disk import read_disks
from guard.sensors.hardware import describe
from guard.sensors.profile import CardProfile, read_cards, usable_cores
from guard.sensors.system import SystemMemory
from guard.workflows.probes import Protection, probe


class HardwareProfile(Struct, frozen=True, kw_only=True):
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
    cards, gpu_problem = read_cards(os.environ)
    hardware, memory, cores = describe()[0], SystemMemory().read(), usable_cores()
    shm = read_disks(filter(os.path.isdir, ["/dev/shm"]))
    shm_bytes = shm[0].total_bytes if shm else None
    env, python_problem = _interpreter(python, cwd)
    sizes = [
        CardSize(card.vram_total_bytes, card.slowdown_temperature_c, card.compute_capability)
        for card in cards
        if card.visible
    ]
    return HardwareProfile(
        cpu=hardware.cpu,
        cpu_count=hardware.cpu_count,
        usable_cpu_count=cores,
        ram_total_bytes=memory.total_bytes,
        ram_available_bytes=memory.available_bytes,
        swap_total_bytes=procfs.fields(procfs.read("/proc/meminfo")).get("SwapTotal"),
        shm_total_bytes=shm_bytes,
        gpus=cards,
        python=env.python,
        python_version=env.python_version,
        torch_version=env.torch_version,
        cuda_version=env.cuda_version,
        rocm_version=env.rocm_version,
        suggested=suggest(cores, memory.total_bytes, shm_bytes, sizes),
        protections=probe(cards, gpu_problem, runs_dir),
        warnings=list(filter(None, [gpu_problem, python_problem, _mismatch(env, cards)])),
    )


def _interpreter(python: str | None, cwd: Path) -> tuple[Environment, str | None]:
    """As a run would record it, and so without importing torch."""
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


def _mismatch(env: Environment, cards: list[CardProfile]) -> str | None:
    builds = {"nvidia": env.cuda_version, "amd": env.rocm_version}
    vendors = {card.vendor for card in cards if card.visible}
    if env.torch_version and vendors and not any(builds[vendor] for vendor in vendors):
        needed = "CUDA" if "nvidia" in vendors else "ROCm"
        return f"this torch was built without {needed}, so it cannot use the GPU"
    return None
