"""One look at the machine, before starting something on it."""

from collections.abc import Mapping
from pathlib import Path

from guard.policy.judge import Judge, refusal
from guard.policy.readings import Machine, Readings
from guard.runs.records import Gpu, Limits, Reason
from guard.sensors.disk import read_disks
from guard.sensors.system import SystemMemory
from guard.supervisor.gpu_sampler import GpuSampler

_DRIVER_PATIENCE_S = 3.0


def cards_now(environment: Mapping[str, str]) -> list[Gpu]:
    """Those that a process with this environment can see. A hung driver has none."""
    sampler = GpuSampler(environment)
    sampler.answered.wait(_DRIVER_PATIENCE_S)
    sampler.close()
    return sampler.latest


def breach(limits: Limits, environment: Mapping[str, str], cwd: Path) -> Reason | None:
    """Why guard would refuse a run in `cwd` now, or hold it for lack of disk space."""
    machine = Machine(*SystemMemory().read()[:2])
    full = Judge(limits).judge(Readings(disks=read_disks([str(cwd)])), now_s=0).holds
    readings = Readings(machine=machine, gpus=cards_now(environment))
    return refusal(limits, readings) or next(iter(full), None)
