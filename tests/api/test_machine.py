import subprocess
import sys

import pytest

from support.nvml import Cards

PRELUDE = """
import guard
def outcome(function, *args, **kwargs):
    try:
        print(function(*args, **kwargs))
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
"""


def run(project, text):
    script = project.write("script.py", PRELUDE + text)
    done = subprocess.run(
        [sys.executable, script], cwd=project.path, env=project.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
def test_a_script_sees_the_profile_and_is_refused_a_hot_or_full_machine(project, tmp_path):
    Cards(project, tmp_path).set(0, temperature=70)
    project.write("guard.toml", "gpu-pause-temp = 60\ngpu-abort-temp = 65")
    name, hot, fine, ram, disk = run(
        project,
        """
print(guard.hardware_profile().gpus[0].name)
outcome(guard.assert_within_limits)
outcome(guard.assert_within_limits, gpu_abort_temp=75)
outcome(guard.assert_within_limits, gpu_abort_temp=75, max_system_ram="1M")
outcome(guard.assert_within_limits, gpu_abort_temp=75, min_disk="99999T")
""",
    )
    assert (name, fine) == ("NVIDIA Stand-in", "None")
    assert hot == "ResourceLimitError: GPU 0 is at 70 °C (limit 65)"
    assert ram.startswith("ResourceLimitError: the machine is using")
    assert disk.startswith(f"ResourceLimitError: {project.path} has")


def test_under_guard_the_check_is_against_the_runs_own_limits(project, tmp_path):
    Cards(project, tmp_path).set(0, temperature=89)
    project.write("script.py", PRELUDE + "outcome(guard.assert_within_limits)")
    assert (
        project.guard(
            "exec", "--gpu-pause-temp", "none", "--gpu-abort-temp", "95", "script.py"
        ).stdout
        == "None\n"
    )


@pytest.mark.slow
def test_calibrating_in_process_counts_only_memory_as_too_large(project):
    project.write("guard.toml", 'max-ram = "200M"')
    lines = run(
        project,
        """
def raising(error):
    def trial(size):
        if size > 16:
            raise error
    return trial
sizes = [64, 8, 32, 16]
outcome(guard.calibrate_batch_size, raising(RuntimeError("CUDA out of memory. Tried")), sizes)
outcome(guard.calibrate_batch_size, raising(MemoryError()), sizes)
outcome(guard.calibrate_batch_size, raising(ValueError("shapes differ")), sizes)
outcome(guard.calibrate_batch_size, raising(MemoryError()), [32])
outcome(guard.calibrate_batch_size, lambda size: b"x" * (size << 20), [20, 100, 220])
outcome(guard.calibrate_batch_size, print, [])
""",
    )
    assert lines[:3] == ["16", "16", "ValueError: shapes differ"]
    assert lines[3:5] == ["ResourceLimitError: even a batch of 32 is too large", "100"]
    assert lines[5].startswith("ValueError")
