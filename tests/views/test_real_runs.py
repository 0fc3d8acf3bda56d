"""The commands that inspect a run, while a real supervisor is writing it."""

import subprocess

import pytest

from support.nvml import Cards
from support.waiting import wait_for

TRAINER = """
    import os, pathlib, time
    print("first", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.02)
    pathlib.Path("model.onnx").write_bytes(b"weights")
    print("last", flush=True)
    raise KeyError("lr")
"""


@pytest.mark.slow
def test_a_run_is_followed_through_a_pause_to_its_failure(project, tmp_path):
    Cards(project, tmp_path).set(0, temperature=61)
    project.write("train.py", TRAINER)
    guard = project.start("exec", "train.py")
    wait_for(lambda: project.status().get("gpus"))
    logs = project.start("logs", "-f", stdout=subprocess.PIPE)
    assert logs.stdout.readline() == b"first\n"
    assert "GPU 0       61 °C" in project.guard("status").stdout

    project.guard("pause")
    project.wait_state("paused")
    assert "paused: user" in project.guard("ls").stdout
    suggested = project.guard("show").stdout.splitlines()[-1].split()
    assert suggested[:2] == ["guard", "resume"]
    project.guard(*suggested[1:])
    project.write("go")

    assert logs.stdout.read() == (project.latest / "output.log").read_bytes()[len("first\n") :]
    assert guard.wait() == 1
    shown = project.guard("show").stdout
    assert "exited with status 1: KeyError: 'lr'" in shown
    assert "model.onnx" in shown
    assert project.json("verify")["ok"]
    project.write("model.onnx", "other")
    assert "changed  model.onnx" in project.guard("verify", expect=1).stdout
