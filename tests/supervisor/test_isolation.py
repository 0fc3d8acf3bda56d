"""A bug in one part of the supervisor switches off no other limit, and stalls no stop."""

import pytest

from support import trainers
from support.nvml import Cards
from support.waiting import wait_for

GROWS = """
note("ready", os.getpid())
until("grow")
held = b"x" * (300 << 20)
until("end")
"""


def plant_bug(project, module, attribute):
    """Make a function or method raise in the supervisor, and nowhere else."""
    project.write(
        "bug/sitecustomize.py",
        f"""
import os
del os.environ["PYTHONPATH"]
import {module} as module
def planted_bug(*args, **kwargs):
    raise ZeroDivisionError("planted")
module.{attribute} = planted_bug
""",
    )
    project.env["PYTHONPATH"] = str(project.path / "bug")


def assert_reported_once_with_traceback(project):
    [warning] = [w for w in project.manifest()["warnings"] if "ZeroDivisionError" in w]
    log = project.latest / "guard-errors.log"
    assert str(log) in warning
    assert log.read_text().count("in planted_bug") == 1


@pytest.mark.parametrize(
    ("module", "attribute"),
    [
        ("guard.policy.memory", "MemoryPolicy.decide"),
        ("guard.policy.disk", "DiskPolicy.decide"),
        ("guard.sensors.tree_usage", "TreeUsage.read"),
        ("guard.supervisor.samplers", "read_disks"),
        ("guard.supervisor.parking", "Parking.advance"),
        ("guard.supervisor.recorder", "_as_peaks"),
        ("guard.runs.writer", "RunWriter.append_event"),
        ("guard.supervisor.hooks", "Hooks.fire"),
    ],
)
@pytest.mark.slow
def test_a_hot_card_still_pauses_the_run_and_then_stops_it_with_a_save(
    project, tmp_path, module, attribute
):
    cards = Cards(project, tmp_path, count=1)
    plant_bug(project, module, attribute)
    guard = project.start("exec", trainers.script(project, trainers.SAVER))
    project.wait_file("ready")
    cards.set(0, temperature=83)
    trainers.wait_frozen(project)
    cards.set(0, temperature=90)
    assert guard.wait() == 124
    assert trainers.outcome(project) == ("stopped", "gpu_temp")
    assert trainers.good_steps(project) == [7]
    assert_reported_once_with_traceback(project)


@pytest.mark.parametrize(
    ("module", "attribute"),
    [("guard.policy.gpu", "GpuPolicy.decide"), ("guard.sensors.gpu", "Gpus.read")],
)
def test_the_ram_limit_holds_without_the_gpu_limits(project, module, attribute):
    plant_bug(project, module, attribute)
    guard = trainers.start(project, GROWS, "--max-ram", "200M")
    trainers.wait_warning(project, "the GPU")
    project.write("grow")
    assert guard.wait() == 124
    assert trainers.outcome(project) == ("stopped", "ram")
    assert_reported_once_with_traceback(project)


def test_the_traceback_of_a_worker_is_kept_too(project):
    project.write(
        "bug/sitecustomize.py",
        """
import sys
if "provenance" in sys.orig_argv:
    import guard.provenance.capture as module
    def planted_bug(*args):
        raise ZeroDivisionError("planted")
    module.capture = planted_bug
""",
    )
    project.env["PYTHONPATH"] = str(project.path / "bug")
    guard = trainers.start(project, trainers.IDLE)
    wait_for((project.latest / "guard-errors.log").exists)
    trainers.finish(project, guard)
    assert_reported_once_with_traceback(project)
