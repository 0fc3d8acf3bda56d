import pytest

from support.checkpoint_files import pack_safetensors, weights, write_torch
from support.comparing import commit_all, git, run_with

TRAIN = 'import os\nopen(os.environ["GUARD_OUTPUT_DIR"] + "/m.onnx", "w").write("weights")\n'


def test_any_two_of_runs_steps_files_and_folders_can_be_compared(project):
    run_with(project, "a", {1: 1, 2: 2})
    stray = pack_safetensors({"model.weight": ("F32", [256], weights(1024, 2))}, step=2)
    (project.path / "stray\udcff").write_bytes(stray)
    assert "identical in tensors" in project.guard("diff", "a", "stray\udcff").stdout
    assert "tensor model.weight" in project.guard("diff", "a@1", "a@last", expect=1).stdout
    write_torch(project.path / "later/step-1.pt", step=7, seed=1)
    assert "values.step: 1 → 7" in project.guard("diff", "a@1", "later", expect=1).stdout
    assert "no run 'nope'" in project.guard("diff", "a", "nope", expect=1).stderr


@pytest.mark.slow
def test_code_is_compared_by_what_the_files_held_and_the_repository_is_untouched(project):
    project.write("train.py", TRAIN)
    commit_all(project)
    project.guard("exec", "--name", "clean", "train.py")
    project.write("train.py", TRAIN + "rate = 2  # \x1b[2J\n")
    project.guard("exec", "--name", "dirty", "train.py")
    commit_all(project)
    project.write("results.json", "{}")
    project.guard("exec", "--name", "committed", "train.py")
    objects = git(project, "count-objects")
    said = project.guard("diff", "clean", "dirty", expect=1).stdout
    assert "Inputs that differ: code.train.py." in said
    assert said.endswith("+rate = 2  # \\x1b[2J\n")
    project.guard("verify", "dirty", "committed")
    assert git(project, "count-objects") == objects
    (project.path / ".git").rename(project.path / "moved")
    assert "is gone" in project.guard("diff", "clean", "committed", expect=1).stdout
