"""Files that were saved side by side come back together."""

import pytest

from support.checkpoint_files import torch_bytes
from support.tracking import ENV
from support.waiting import wait_for

SCRIPT = """
    import sys, time
    from pathlib import Path
    from support.checkpoint_files import write_torch
    if len(sys.argv) > 1:
        sys.exit(print(sys.argv[1]))
    write_torch("model.pt", seed=1)
    write_torch("optimizer.pt", optimizer=True)
    while not Path("go").exists():
        time.sleep(0.01)
    write_torch("model.pt", seed=2)
    sys.exit(1)
"""


@pytest.mark.slow
def test_a_run_cut_off_between_two_files_resumes_with_both_of_the_save_before(project):
    project.write("train.py", SCRIPT)
    project.env["PYTHONPATH"] = ENV["PYTHONPATH"]
    run = project.start("exec", "--resume-args={checkpoint}", "train.py")
    wait_for(
        lambda: any(c["entry"] and c["stored"] for c in project.manifest().get("checkpoints", ()))
    )
    project.write("go")
    run.wait()
    project.guard("store", "checkout", "model.pt", "--to", "copy")
    assert {path.name for path in (project.path / "copy").iterdir()} == {"model.pt", "optimizer.pt"}
    assert project.guard("resume").stdout.strip() == str(project.path / "model.pt")
    assert (project.path / "model.pt").read_bytes() == torch_bytes(seed=1)
