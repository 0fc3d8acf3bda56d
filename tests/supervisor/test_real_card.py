"""Readings, limits and parking, with NVIDIA's real driver."""

import pytest

from guard.core.units import GIB

from support.trainers import finish, script, start
from support.waiting import wait_for

pytestmark = pytest.mark.gpu

HOLDS_2_GIB = """
import torch
values = torch.arange(1 << 28, device="cuda")
total = values.sum().item()
note("ready", os.getpid())
until("end")
assert values.sum().item() == total
"""


def vram_bytes(project):
    return sum(card["vram_bytes"] or 0 for card in project.status()["gpus"])


def test_a_parked_run_gives_up_its_vram_and_gets_the_same_back(project):
    guard = start(project, HOLDS_2_GIB, "--gpu-pause-temp", "auto")
    wait_for(lambda: vram_bytes(project) > 2 * GIB)
    project.guard("pause", "--release-gpu")
    wait_for(lambda: vram_bytes(project) == 0)
    project.guard("resume")
    wait_for(lambda: vram_bytes(project) > 2 * GIB)
    finish(project, guard)
    assert project.manifest()["warnings"] == []


def test_a_run_past_max_vram_is_stopped(project):
    project.guard("exec", "--max-vram", "2G", script(project, HOLDS_2_GIB), expect=None)
    assert project.manifest()["reason"]["kind"] == "vram"
