import signal
import subprocess
import sys

import pytest

from support.project import ROOT

# Runs the example once for each line of arguments, so that torch is imported only once.
RUN_EACH = f"""
import runpy, sys
for line in sys.stdin:
    sys.argv[1:] = ["--save-every", "1000000", *line.split()]
    try:
        runpy.run_path({str(ROOT / "examples/train.py")!r}, run_name="__main__")
    except SystemExit as exit:
        print(f"exit={{exit.code}}", flush=True)
"""


@pytest.mark.trainers
def test_the_example_saves_on_sigterm_and_resumes_to_the_same_tensors(tmp_path, project):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    runs = subprocess.Popen(
        [sys.executable, "-c", RUN_EACH], cwd=tmp_path, env=project.env, **pipes
    )
    print("--steps 1000000 --log-every 70", file=runs.stdin, flush=True)
    import torch

    assert runs.stdout.readline().startswith("step=70 loss=")
    runs.terminate()
    assert next(line for line in runs.stdout if "exit" in line) == f"exit={128 + signal.SIGTERM}\n"
    [saved] = (tmp_path / "out").iterdir()
    state = torch.load(saved)
    torch.save(state | {"rng": torch.Generator().get_state()}, tmp_path / "forgetful.pt")

    steps = state["step"] + 70  # into another epoch
    runs.communicate(
        f"--steps {steps} --out unbroken\n"
        f"--steps {steps} --out resumed --resume out/{saved.name}\n"
        f"--steps {steps} --out forgetful --resume forgetful.pt\n"
    )
    unbroken, resumed, forgetful = (
        torch.load(tmp_path / out / f"step-{steps}.pt")
        for out in ("unbroken", "resumed", "forgetful")
    )
    for state in (unbroken, resumed):
        state["optimizer"] = state["optimizer"]["state"]
    for part in ("model", "optimizer", "rng"):
        torch.testing.assert_close(resumed[part], unbroken[part], rtol=0, atol=0)
    assert not torch.equal(forgetful["model"]["0.weight"], unbroken["model"]["0.weight"])
