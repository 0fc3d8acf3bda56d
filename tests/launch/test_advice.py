"""What guard says when a run has ended, and that it runs each command that it suggests."""

import sys

import pytest
from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.launch.advice import how_to_carry_on
from guard.launch.from_record import Secrets
from guard.launch.resume import Resume, check_checkpoints, job_to_resume, plan_resume
from guard.launch.selection import select
from guard.runs.records import Node, Reason
from guard.supervisor.summary import closing_message

from support.checkpoint_files import torch_bytes
from support.records import add_checkpoint, make_run, update
from support.resumable import RESUME_ARGS, started_from, starts, trainer
from support.suggestions import suggested
from support.trainers import script

TOKEN = "hf_" + "a1B2" * 9


def ended(project, *saves, state="failed", command=("train.py",), **options):
    """A run of the test trainer, written by hand, that saved steps 1, 2… with these fields."""
    trainer(project)
    reason = None if state == "completed" else Reason(options.pop("kind", "exit"), "it ended")
    run = make_run(project, "r", state, reason=reason, command=list(command), options=options)
    [attempt] = run.read_manifest().attempts
    ran = [sys.executable, *command] if command[0].endswith(".py") else list(command)
    update(run, attempts=[replace(attempt, command=ran, ended_at=run.read_manifest().ended_at)])
    for step, fields in enumerate(saves, 1):
        data = torch_bytes(step=step, optimizer=True)
        add_checkpoint(run, project.path / f"out/step-{step}.pt", data, step=step, **fields)
    return run


@pytest.mark.parametrize(
    ("saves", "said", "is_lost"),
    [
        ([], "No checkpoint was seen", False),
        ([{"state": "unchecked"}], "could not check out/step-1.pt", False),
        ([{"owner": "unknown"}], "cannot tell whether this run wrote out/step-1.pt", False),
        ([{}, {"owner": "unknown"}], "step-1.pt, step 1. A newer one may be good", False),
        ([{}, {"evidence": "guess"}], "step-1.pt, step 1. A newer one may be good", False),
        ([{}, {"state": "torn", "suspect": True}], "step-2.pt seems incomplete", False),
        ([{"evidence": "guess"}], "only guesses", True),
        ([{}, {"finite": False}], "Last good checkpoint: out/step-1.pt", True),
        ([{"finite": False}, {"state": "torn"}], "No good checkpoint is left", True),
    ],
)
def test_work_is_called_lost_only_if_guard_knows(project, monkeypatch, saves, said, is_lost):
    monkeypatch.chdir(project.path)
    run = ended(project, *saves)
    line = closing_message(run, run.read_manifest())[-1]
    assert said in line
    assert ("is lost" in line) == is_lost


def test_a_suspect_is_had_only_by_its_step_and_with_a_warning(project):
    run = ended(project, {}, {"state": "torn", "suspect": True, "problem": "it has no ema.pt"})
    assert f"ask for it as {run.id}@2" in closing_message(run, run.read_manifest())[-1]
    said = []
    assert select(run.runs_dir, run.id, said.append)[1].step == 1 and not said
    assert select(run.runs_dir, f"{run.id}@2", said.append)[1].step == 2
    assert "may be incomplete, since it has no ema.pt" in said[0]
    checkout = project.guard("store", "checkout", f"{run.id}@2", "--to", "copy.pt")
    assert "may be incomplete" in checkout.stderr


def test_a_suspect_is_backed_up_before_a_branch_can_save_over_it(project):
    run = ended(project, {}, {"state": "torn", "suspect": True}, **{"self-resuming": "true"})
    assert "2 existing checkpoints" in project.guard("branch", "--dry-run", run.id).stdout


@pytest.mark.parametrize(
    ("rival", "step"),
    [
        ({"role": "artifact"}, 1),
        ({"role": "weights"}, 2),
        ({"role": "artifact", "state": "unchecked"}, 2),
    ],
)
def test_only_what_may_be_a_model_outranks_a_guess(project, rival, step):
    run = ended(project, {"evidence": "guess"}, {"evidence": "open", **rival})
    assert select(run.runs_dir, run.id)[1].step == step


def test_a_completed_runs_last_checkpoint_is_not_its_nan_one(project):
    run = ended(project, {}, {"finite": False}, state="completed")
    [line] = closing_message(run, run.read_manifest())
    assert "1 with NaN weights" in line and line.endswith("step-1.pt.")


def test_nothing_is_suggested_that_could_only_be_refused(project):
    project.write("go.sh", "python train.py")
    deaf_shell = ended(project, {}, command=["bash", "go.sh"])
    only_nan = ended(project, {"finite": False}, **{"self-resuming": "true"})
    for run in (deaf_shell, only_nan):
        assert how_to_carry_on(run, run.read_manifest()) is None
    refusal = project.guard("resume", deaf_shell.id, expect=125).stderr
    assert "--self-resuming" in refusal and "--resume-args" not in refusal


@pytest.mark.parametrize("state", ["completed", "failed"])
def test_an_option_that_the_script_lacks_is_called_an_example(project, state):
    run = ended(project, {"role": "weights"}, state=state)
    for has_option in (True, False):
        job = job_to_resume(run, {}, Secrets())
        with pytest.raises(GuardError, match="even so: guard resume") as refusal:
            plan_resume(job, Resume(run=run, by_user=True))
            check_checkpoints(run, job, None)
        assert ("--resume is only an example" in str(refusal.value)) != has_option
        project.write("train.py", "")


@pytest.mark.slow
def test_the_closing_command_runs_from_another_runs_folder_and_asks_for_the_secret(project):
    command = trainer(project, "crash-2"), "--hub-token", TOKEN, "--steps", 2
    said = project.guard("exec", "--runs-dir", "my runs", *command, expect=3).stderr
    words = suggested(said, "as in:")
    project.guard(*(word.replace("VALUE", TOKEN) for word in words))
    assert started_from(project) == [0, 1]
    assert TOKEN in starts(project)[1]["argv"] and TOKEN not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "typed", "after"),
    [
        ({"state": "completed"}, ["resume"], "To resume it even so:"),
        ({"state": "completed"}, ["resume"], "with other arguments:"),
        ({"role": "weights"}, ["resume", *RESUME_ARGS], "To resume from it even so:"),
        ({}, ["branch", "r", "--", "--steps", "1"], "Say how, as in:"),
        ({}, ["exec", "--run-id", "ID", "train.py", "--steps", "1"], "Say how, as in:"),
        ({"kind": "diverged"}, ["show"], "Next"),
    ],
)
def test_a_suggested_command_starts_from_the_checkpoint(project, run, typed, after):
    save = {"role": run.pop("role", "resume")}
    run = ended(project, save, command=["train.py", "--steps", "1"], **run)
    said = project.guard(*(word.replace("ID", run.id) for word in typed), expect=None)
    assert starts(project) == []
    project.guard(*suggested(said.stdout + said.stderr, after))
    assert started_from(project) == [1]


@pytest.mark.parametrize("after", ["To start it afresh:", "If it finds its own:"])
def test_a_run_with_no_checkpoint_is_offered_commands_that_run(project, after):
    ended(project, command=["train.py", "--steps", "0"], grace="7")
    project.guard(*suggested(project.guard("resume", expect=125).stderr, after))
    assert (started_from(project), project.manifest()["limits"]["grace_s"]) == ([0], 7)


@pytest.mark.slow
def test_a_save_that_was_not_watched_for_is_seen_by_the_suggested_run(project):
    body = "open('state-1.pkl', 'w').write(str(time.time())); sys.exit(1)"
    project.guard("exec", *RESUME_ARGS, script(project, body), expect=1)
    refusal = project.guard("resume", expect=125).stderr
    project.guard(*suggested(refusal, "of a new run:"), expect=1)
    assert project.manifest()["checkpoints"][0]["path"].endswith("state-1.pkl")


@pytest.mark.slow
def test_commands_suggested_for_a_live_run_reach_it_among_others(project):
    runs = [project.start("exec", "--run-id", name, "sleep", 300) for name in "ab"]
    for name in "ab":
        project.wait_file(f"guard-runs/{name}/status.json")
    project.guard("pause", "a")
    project.guard(*suggested(project.guard("status", "a").stdout, "Carry on with:"))
    assert project.json("status", "a")["state"] == "running"
    project.guard(*suggested(project.guard("rm", "a", expect=1).stderr, "first:"))
    runs[0].wait()
    project.guard("rm", "a")
    refusal = project.guard("resume", "b", "--grace=1", expect=1).stderr
    project.guard(*suggested(refusal, "first:"))
    runs[1].wait()


@pytest.mark.slow
def test_the_command_that_a_pause_prints_names_the_runs_folder(project):
    elsewhere = "--runs-dir", "my runs"
    run = project.start("exec", *elsewhere, "--run-id", "a", "sleep", 300)
    project.wait_file("my runs/a/status.json")
    project.guard("pause", *elsewhere)
    advice = project.json("status", *elsewhere)["reason"]["advice"]
    project.guard(*suggested(advice, "Carry on with:"))
    assert project.json("status", *elsewhere)["state"] == "running"
    project.guard("stop", *elsewhere)
    run.wait()


@pytest.mark.slow
def test_the_line_for_node_0_resumes_the_run(project):
    run = ended(
        project, {}, command=["train.py", "--steps", "1"], **{"resume-args": RESUME_ARGS[1]}
    )
    manifest = replace(run.read_manifest(), nodes=[Node(number=0, host="a")])
    project.guard(*suggested(str(how_to_carry_on(run, manifest).command), ""))
    assert started_from(project) == [1]


@pytest.mark.slow
def test_the_stores_hints_are_commands_that_run_on_the_same_store(project):
    def follow(after, *typed):
        said = project.guard("store", *typed, "--runs-dir", "my runs", expect=None)
        hint = suggested((said.stdout + said.stderr).replace(" and guard ls", ""), after)
        return project.guard(*(word.replace("PATH", "m.pt") for word in hint)).stdout

    project.write("m.pt", "first")
    follow("first:", "commit", "-m", "first")
    follow("make one with:", "log")
    assert "m.pt" in follow("see", "checkout", "--step", "9")
    project.write("m.pt", "second")
    follow("first keep them:", "checkout", "m.pt")
    project.guard("store", "checkout", "m.pt", "--runs-dir", "my runs")
    assert (project.path / "m.pt").read_text() == "first"
    assert not (project.path / "guard-runs").exists()
