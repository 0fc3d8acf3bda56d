"""Every command and message that names RUN@PICK means the same checkpoint."""

import json

import pytest

from support.resumable import RESUME_ARGS, started_from, trainer
from support.trainers import script

READS_STEP = """
data = Path(sys.argv[1]).read_bytes()
print("read step", data[data.index(b"stepJ") + 5])
"""


def crashed_after_three_saves(project, *options):
    train = trainer(project, "crash-4")
    project.guard("exec", "--name=r", *options, *RESUME_ARGS, train, "--steps=4", expect=3)


def evaluated_step(project, reference):
    reader = script(project, READS_STEP, "read.py")
    return project.guard("eval", reference, reader, "{checkpoint}").stdout.strip()


@pytest.mark.slow
def test_after_going_back_every_command_takes_that_step_for_the_last(project, tmp_path):
    crashed_after_three_saves(project, "--keep=all")
    project.write("crash-3")
    assert "step-2.pt, step 2" in project.guard("resume", "r@2", expect=3).stderr
    assert "step 2" in project.guard("show", "r").stdout.partition("Last good")[2].split("\n")[0]

    project.guard("store", "checkout", "r@last", "--to", "back.pt")
    assert (project.path / "back.pt").read_bytes() == (project.path / "out/step-2.pt").read_bytes()

    project.guard("push", "r", tmp_path / "remote")
    elsewhere = "--runs-dir", tmp_path / "elsewhere"
    pulled = project.guard("pull", "--json", *elsewhere, "r@last", tmp_path / "remote")
    assert [c["step"] for c in json.loads(pulled.stdout)["checkpoints"]] == [2]

    project.write("crash-3")
    project.guard("resume", "r", expect=3)
    assert started_from(project) == [0, 2, 2]
    assert evaluated_step(project, "r@last") == "read step 2"


def test_the_last_is_the_newest_that_has_not_changed(project):
    crashed_after_three_saves(project, "--keep=none")
    (project.path / "out/step-3.pt").write_bytes(b"")
    assert evaluated_step(project, "r@last") == "read step 2"

    said = project.guard("resume", "r@last").stderr
    assert "step-3.pt (step 3) was newer, but is gone or has changed" in said
    assert started_from(project) == [0, 2]


def test_a_best_that_has_changed_is_refused_and_not_replaced_by_the_second_best(project):
    body = """
    for step, loss in ((1, 0.9), (2, 0.1), (3, 0.5)):
        print(f"step={step} val_loss={loss}")
        save(f"step-{step}.pt", step=step)
    """
    project.guard("exec", "--name=r", "--keep=none", *RESUME_ARGS, script(project, body))
    assert evaluated_step(project, "r@best") == "read step 2"
    (project.path / "step-2.pt").write_bytes(b"")
    for command in (("eval", "r@best", "read.py", "{checkpoint}"), ("resume", "r@best")):
        assert "step-2.pt (step 2) has changed" in project.guard(*command, expect=125).stderr
