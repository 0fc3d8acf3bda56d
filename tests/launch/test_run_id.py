"""guard exec --run-id, on one node."""

import pytest

from guard.launch.lock import is_locked, locked_run

from support.stores import make_run
from support.trainers import IDLE, finish, script, start

CRASHES_ONCE = """
if len(sys.argv) == 1:
    save(os.environ["GUARD_OUTPUT_DIR"] + "/last.pt", step=3)
    sys.exit(1)
note("given", " ".join(sys.argv[1:]))
"""


def test_the_same_id_resumes_an_unfinished_run_with_the_command_given_now(project):
    script(project, CRASHES_ONCE)
    project.guard("exec", "--run-id", "exp-1", "train.py", expect=1)
    refused = project.guard("exec", "--run-id", "exp-1", "train.py", expect=125)
    assert "guard exec --run-id exp-1 --resume-args" in refused.stderr

    resumed = project.guard("exec", "--run-id", "exp-1", "train.py", "--from", "{checkpoint}")
    assert "the command has changed" in resumed.stderr
    run = project.runs_dir / "exp-1"
    assert (project.path / "given").read_text() == f"--from {run}/output/last.pt"
    assert [a["resumed_from"] for a in project.manifest(run)["attempts"]] == [None, 1]
    assert "has completed" in project.guard("exec", "--run-id", "exp-1", "true", expect=125).stderr


def test_a_named_run_is_listed_by_its_start_and_the_users_own_folders_are_left_alone(project):
    project.write("guard-runs/site/manifest.json", '{"name": "mine"}')
    project.guard("exec", "--run-id", "zebra", "true")
    project.guard("exec", "true")
    newest = project.latest.name
    (project.runs_dir / "latest").unlink()
    assert [run["run_id"] for run in project.json("ls")] == ["zebra", newest]
    assert project.json("show")["run_id"] == newest
    assert project.json("show", "zeb")["run_id"] == "zebra"
    assert "there already" in project.guard("exec", "--run-id", "site", "true", expect=125).stderr
    assert [path.name for path in (project.runs_dir / "site").iterdir()] == ["manifest.json"]


def test_a_second_guard_for_a_live_run_on_one_node_is_refused(project):
    guard = start(project, IDLE, "--run-id", "one")
    assert "live already" in project.guard("exec", "--run-id", "one", "train.py", expect=125).stderr
    finish(project, guard)


@pytest.mark.parametrize("run_id", ["", "../up", "latest", "a@1", "x" * 101])
def test_an_id_that_could_not_name_a_run_is_refused(project, run_id):
    assert "--run-id" in project.guard("exec", "--run-id", run_id, "true", expect=2).stderr
    assert not project.runs_dir.exists()


def test_nodes_that_were_given_no_id_are_told_of_it(project):
    env = project.env | {"NNODES": "2", "NODE_RANK": "1"}
    assert "the same --run-id" in project.guard("exec", "true", env=env).stderr


def test_other_nodes_can_tell_a_claim_from_what_a_killed_guard_left(project):
    run = make_run(project.runs_dir, state="failed")
    with locked_run(run, "resume"):
        assert is_locked(run)
        left = (run.path / ".claim").read_bytes()
    (run.path / ".claim").write_bytes(left)
    assert not is_locked(run)
