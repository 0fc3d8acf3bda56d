"""What a resume starts from when a run has a snapshot, and what it says of that."""

import shutil

import pytest

from support.project import Project
from support.stepper import finish, snapshot_folders, stepper, steps, stop, train
from support.trainers import script
from support.waiting import wait_for

pytestmark = pytest.mark.slow  # each takes several attempts

SAVES_ON_REQUEST = """
def after_step(step):
    if os.path.exists("save-now"):
        os.remove("save-now")
        save(f"out/step-{step}.pt", step=step)
"""


def stopped(project, *arguments, set_up=""):
    """Returns the step of the snapshot."""
    stop(project, train(project, "exec", stepper(project, set_up), *arguments))
    return project.manifest()["snapshot"]["step"]


def save_own(project):
    project.write("save-now")
    return wait_for(lambda: project.manifest()["checkpoints"])[-1]["step"]


def last_attempt(project):
    return project.manifest()["attempts"][-1]


def test_an_inexact_resume_says_why_and_exact_refuses_it(project):
    step = stopped(project)
    project.write("inexact")
    refused = finish(project, "--exact", expect=125).stderr
    assert "it cannot resume, because --exact was given, and a generator was not saved" in refused
    assert (last_attempt(project)["reason"]["kind"], snapshot_folders(project)) == (
        "refused",
        ["1"],
    )

    assert f"at step {step}, but not exactly: a generator was not saved" in finish(project).stderr
    attempt = last_attempt(project)
    assert (attempt["exact"], attempt["inexact_because"]) == (False, ["a generator was not saved"])
    assert "not exactly: a generator was not saved" in project.guard("show").stdout


def test_a_refusal_ends_a_shell_script_and_puts_back_what_the_set_up_emptied(project):
    stepper(project, "with open('log.txt', 'w') as log: log.write(str(os.getpid()))")
    project.write("all.sh", "python train.py\nsleep 60\ntouch uploaded\n")
    stop(project, train(project, "exec", "bash", "all.sh"))
    log = (project.path / "log.txt").read_text()
    project.write("refuse")
    assert "because its loop has changed" in finish(project, expect=125).stderr
    assert (project.path / "log.txt").read_text() == log
    assert not (project.path / "uploaded").exists()


def test_a_set_up_that_is_cut_short_costs_neither_the_log_nor_the_snapshot(project):
    set_up = """
with open("log.txt", "w") as log:
    log.write(str(os.getpid()))
if resume.parts:
    os._exit(3)
"""
    step = stopped(project, set_up=set_up)
    log = (project.path / "log.txt").read_text()
    said = project.guard("resume", expect=3).stderr
    assert "before it had used the snapshot" in said
    assert f"Snapshot at step {step}; no work is lost" in said
    assert (project.path / "log.txt").read_text() == log


def test_a_snapshot_that_no_process_takes_is_said_to_be_unused_and_is_kept(project):
    stopped(project)
    project.write("train.py", "print('another script now')")
    assert "no process took the snapshot" in project.guard("resume").stderr
    assert (last_attempt(project)["exact"], snapshot_folders(project)) == (False, ["1"])


def test_after_a_refusal_a_framework_is_given_its_own_checkpoint(project):
    guard = train(project, "exec", stepper(project, SAVES_ON_REQUEST), "--framework", "some")
    own = save_own(project)
    stop(project, guard)
    project.write("refuse")
    said = finish(project).stderr
    assert "trying the script's own checkpoint instead" in said
    assert f"resumed at step {own}, but not exactly" in said
    assert [a["state"] for a in project.manifest()["attempts"][1:]] == ["failed", "completed"]


@pytest.mark.parametrize("way", ["framework", "arguments", "none"])
def test_a_newer_checkpoint_is_taken_if_guard_can_pass_it(project, way):
    arguments = ["--framework", "some"] if way == "framework" else []
    guard = train(project, "exec", stepper(project, SAVES_ON_REQUEST), *arguments)
    project.guard("snapshot")
    own = save_own(project)
    project.guard("stop", "--now")
    assert ("unless the script can start from" in guard.communicate()[1]) == (way != "framework")
    snapshot = project.manifest()["snapshot"]["step"]

    options = ["--resume-args", "--resume {checkpoint}"] if way == "arguments" else []
    said, attempt = finish(project, *options).stderr, last_attempt(project)
    expected = {"framework": (1, own), "arguments": (1, None), "none": (None, snapshot)}[way]
    assert (attempt["resumed_from"], attempt["resumed_step"]) == expected
    assert ("is newer than the snapshot" in said) == (way == "none")
    assert (attempt["exact"] is None) == (way == "arguments")


def test_new_arguments_are_recorded_and_kept_by_later_resumes(project):
    stopped(project, "--steps", 10**6)
    stop(project, train(project, "resume", "--", "--steps", 999999, "--api-key", "hunter2hunter2"))
    attempt = last_attempt(project)
    assert attempt["added_arguments"] == ["--steps", "999999", "--api-key", "<redacted>"]
    assert attempt["inexact_because"] == ["its arguments have changed"]

    assert "had a secret; give it again" in finish(project, expect=125).stderr
    finish(project, "--", "--api-key", "hunter2hunter2")
    attempt = last_attempt(project)
    assert (attempt["command"][2:4], attempt["exact"]) == (["--steps", "999999"], True)
    assert "hunter2" not in (project.latest / "manifest.json").read_text()


@pytest.mark.parametrize("option", ["--config", "--input"])
def test_a_resume_is_inexact_if_an_input_has_changed_since_its_snapshot(project, option):
    project.write("extra.yaml", "lr: 1")
    guard = train(project, "exec", option, "extra.yaml", stepper(project))
    wait_for(lambda: any(one["sha256"] for one in project.manifest()["inputs"]))
    stop(project, guard)
    project.write("extra.yaml", "lr: 2")
    assert "not exactly: extra.yaml has changed" in stop(project, train(project, "resume"))
    assert "resumed exactly" in stop(project, train(project, "resume"))
    project.write("extra.yaml", "lr: 1")
    assert "and extra.yaml has changed" in finish(project, "--exact", expect=125).stderr


def test_a_branch_keeps_added_arguments_and_is_given_a_snapshot_only_if_it_can_read_it(project):
    step = stopped(project, "--steps", 10**6)
    stop(project, train(project, "resume", "--", "--steps", 999999))
    run, last = project.latest.name, steps(project)[-1]
    assert f"It has a snapshot: {run}@snapshot" in project.guard("branch", expect=125).stderr
    assert "plain loop's snapshot" in project.guard("branch", "@snapshot", expect=125).stderr

    stop(project, train(project, "branch", "@snapshot", "--", "--resume", "{checkpoint}"))
    assert project.manifest()["command"][1:] == ["--steps", "999999", "--resume", "{checkpoint}"]
    assert project.manifest()["parent"]["step"] == last > step


def test_a_snapshot_is_private_and_is_not_pushed_unasked_with_a_secret_in_it(project, tmp_path):
    project.env["SOME_API_KEY"] = "hunter2-hunter2"
    set_up = """
plain_write = write
def write(folder):
    Path(folder, "variables").write_text(os.environ["SOME_API_KEY"])
    return plain_write(folder)
"""
    stopped(project, set_up=set_up)
    assert (project.latest / "snapshots/1").stat().st_mode & 0o077 == 0
    del project.env["SOME_API_KEY"]
    remote = tmp_path / "remote"
    assert "holds a secret" in project.guard("push", remote, expect=1).stderr
    assert list(remote.rglob("*.pack")) == []

    assert "it has a snapshot" in project.guard("push", "--all", remote).stderr
    project.guard("store", "checkout", "@snapshot", "--to", "copy")
    copies = [*remote.rglob("*.pack"), project.path / "copy/rank0/variables"]
    assert {path.stat().st_mode & 0o077 for path in copies} == {0}


def test_a_snapshot_is_picked_checked_and_never_resumed_from_once_it_has_changed(project):
    step = stopped(project)
    file = project.latest / "snapshots/1/rank0/snapshot.pt"
    assert project.json("which", file)[0]["step"] == step
    project.guard("verify", "latest")
    project.guard("diff", "latest@snapshot", "latest@snapshot")
    project.guard("store", "checkout", "latest@snapshot", "--to", "copy")
    assert (project.path / "copy/rank0/snapshot.pt").read_bytes() == file.read_bytes()
    assert "has no checkpoint" in project.guard("resume", "@last", expect=125).stderr
    run = project.latest.name
    project.guard("eval", "@snapshot", "cmp", file, "{checkpoint}")

    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert "snapshot.pt" in project.guard("verify", run, expect=1).stdout
    assert "has changed since it was recorded" in finish(project, run, expect=125).stderr
    shutil.rmtree(file.parents[1])
    assert "is gone" in finish(project, run, expect=125).stderr


def test_a_run_is_pushed_with_its_snapshot_and_resumed_elsewhere(project, tmp_path):
    step = stopped(project)
    assert "it has a snapshot" in project.guard("push", tmp_path / "remote").stderr
    assert "already has" in project.guard("push", tmp_path / "remote").stderr
    (tmp_path / "elsewhere").mkdir()
    other = Project(tmp_path / "elsewhere")
    try:
        stepper(other)
        assert "with a snapshot" in other.guard("pull", "@snapshot", tmp_path / "remote").stderr
        other.guard("verify", "latest")
        stop(other, train(other, "resume"))
        assert (steps(other)[0], last_attempt(other)["exact"]) == (step + 1, True)
        other.guard("push", tmp_path / "remote")
    finally:
        other.close()
    project.guard("pull", tmp_path / "remote")
    assert snapshot_folders(project) == ["2"]
    assert f"resumed exactly, at step {steps(other)[-1]}" in finish(project).stderr


def test_replay_proves_a_resume_through_the_agent(project):
    set_up = """
def after_step(step):
    if step == args.steps:
        save("final.pt", step=step)
"""
    project.guard("exec", stepper(project, set_up), "--steps", 100)
    assert project.status()["step"] == 100
    report = project.json("replay", "--interrupt")
    assert report["ok"]
    assert 0 < report["resume"]["from_step"] == last_attempt(project)["resumed_step"] < 100


@pytest.mark.slow
def test_replay_proves_nothing_by_a_checkpoint_from_before_the_resume(project):
    project.guard("exec", stepper(project, "resume.parts or save('first.pt')"), "--steps", 100)
    report = project.json("replay", "--interrupt", expect=1)
    assert report["resume"]["unproven"] == "it saved no checkpoint after the resume"


def test_arguments_with_which_the_script_fails_at_once_are_not_kept(project):
    stopped(project)
    finish(project, "--", "--steps", "many", expect=2)
    said = finish(project).stderr
    assert "resumed exactly" in said
    assert "are dropped: --steps many" in said


def test_only_what_follows_two_dashes_goes_to_the_script(project):
    stop(project, train(project, "exec", "--name", "lr=0.1", stepper(project)))
    project.guard("exec", "--name", "other", "true")
    assert "stray" in project.guard("resume", "lr=0.1", "stray", expect=None).stderr
    assert "resumed exactly" in finish(project, "lr=0.1").stderr


def test_the_saved_copy_of_an_edited_config_is_no_new_argument(project):
    project.write("config.yaml", "lr: 1")
    stopped(project, "--config", "config.yaml")
    project.write("config.yaml", "lr: 2")
    assert "resumed exactly" in finish(project, "--exact").stderr


@pytest.mark.parametrize("keep", ["1", "none"])
def test_a_checkpoint_that_was_overwritten_since_the_stop_is_put_back(project, keep):
    set_up = 'def after_step(step): step == 1 and save("best.pt", step=step)'
    named = "--best", "best.pt"  # or so small a save may be the run's only by a guess
    stop(project, train(project, "exec", "--keep", keep, stepper(project, set_up), *named))
    best, run = project.path / "best.pt", project.latest.name
    own = best.read_bytes()
    project.guard("exec", "--keep=none", script(project, 'save("best.pt", step=7)', "other.py"))
    said = finish(project, run).stderr
    assert (best.read_bytes() == own, "resumed exactly" in said) == (keep == "1",) * 2
    assert ("best.pt has changed" in said) == (keep == "none")


@pytest.mark.parametrize("keep", ["1", "none"])
def test_a_deleted_last_checkpoint_is_put_back_or_the_resume_is_inexact(project, keep):
    set_up = 'def after_step(step): step == 1 and save("best.pt", step=step)'
    named = "--best", "best.pt"
    stop(project, train(project, "exec", "--keep", keep, stepper(project, set_up), *named))
    (best := project.path / "best.pt").unlink()
    said = finish(project).stderr
    assert (best.exists(), "resumed exactly" in said) == (keep == "1",) * 2
    assert ("not exactly: best.pt is gone" in said) == (keep == "none")


@pytest.mark.parametrize("change", ["is gone", "has changed"])
def test_a_lost_checkpoint_stays_lost_after_a_refusal_until_it_is_brought_back(project, change):
    set_up = 'def after_step(step): step == 1 and save("best.pt", step=step)'
    named = "--best", "best.pt"
    stop(project, train(project, "exec", "--keep=none", stepper(project, set_up), *named))
    best = project.path / "best.pt"
    backup = best.rename(project.path.parent / "backup")
    if change == "has changed":
        best.write_bytes(b"another's")
    project.write("end")
    for _ in range(2):
        assert f"best.pt {change}" in project.guard("resume", "--exact", expect=125).stderr
    backup.replace(best)
    assert "resumed exactly" in finish(project, "--exact").stderr


def test_of_files_saved_together_the_one_that_is_gone_is_named(project):
    saves = '[save(f"out/{name}.pt", step=step) for name in ("model", "optimizer")]'
    trainer = stepper(project, f"def after_step(step): step == 1 and {saves}")
    stop(project, train(project, "exec", "--keep=none", "--watch=out", trainer))
    assert project.manifest()["checkpoints"][-1]["entry"]
    (project.path / "out/optimizer.pt").unlink()
    assert "not exactly: out/optimizer.pt is gone" in finish(project).stderr


def test_an_overwritten_checkpoint_that_is_only_guessed_to_be_the_runs_makes_it_inexact(project):
    set_up = """
def after_step(step):
    if step == 1:
        save("best.pt", step=step)
        open("junk", "wb").write(bytes(900_000))
"""
    stop(project, train(project, "exec", stepper(project, set_up)))
    best, run = project.path / "best.pt", project.latest.name
    assert [c["evidence"] for c in project.manifest()["checkpoints"]] == ["guess"]
    project.guard("exec", "--keep=none", script(project, 'save("best.pt", step=7)', "other.py"))
    others = best.read_bytes()
    assert "not exactly: best.pt has changed" in finish(project, run).stderr
    assert best.read_bytes() == others


def test_a_lost_checkpoint_makes_only_the_next_resume_inexact(project):
    set_up = """
def after_step(step):
    if os.path.exists("save-now"):
        save("best.pt", step=step)
        os.remove("save-now")
"""
    guard = train(project, "exec", "--keep=none", stepper(project, set_up), "--best", "best.pt")
    save_own(project)
    stop(project, guard)
    (project.path / "best.pt").write_bytes(b"another's")
    guard = train(project, "resume")
    project.write("save-now")
    wait_for(lambda: not (project.path / "save-now").exists())
    stop(project, guard)
    assert last_attempt(project)["inexact_because"] == ["best.pt has changed"]
    assert "resumed exactly" in finish(project).stderr


def test_the_last_checkpoint_is_put_back_if_it_was_deleted_since_the_stop(project):
    set_up = 'def after_step(step): step == 1 and save("best.pt", step=step)'
    stop(project, train(project, "exec", stepper(project, set_up)))
    (project.path / "best.pt").unlink()
    assert "resumed exactly" in finish(project).stderr
    assert (project.path / "best.pt").exists()


def test_another_script_may_not_train_from_its_start_in_the_savers_place(project):
    project.write("run.sh", f"python {stepper(project)}")
    stop(project, train(project, "exec", "sh", "run.sh"))
    (project.path / "train.py").rename(project.path / "other.py")
    project.write("run.sh", "python other.py")
    assert "other.py would train from its start" in finish(project, expect=125).stderr


def test_each_command_of_a_shell_script_begins_with_its_own_random_state_again(project):
    set_up = """
import random
with open("draws.txt", "a") as file:
    print(random.random(), file=file)
"""
    train_py = stepper(project, set_up)
    line = f"python {train_py} --steps 1; python {train_py}; python {train_py} --steps 2"
    guard = train(project, "exec", "sh", "-c", line)
    stop(project, guard)
    finish(project)
    first, second, *again, third = (project.path / "draws.txt").read_text().split()
    assert again == [first, second]
    assert len({first, second, third}) == 3


def test_the_snapshot_of_a_stage_that_has_ended_goes_to_no_later_one(project):
    train_py = stepper(project)
    line = (
        f"test -f done || python {train_py} --steps 999; test -f go && python {train_py} --steps 2"
    )
    guard = train(project, "exec", "sh", "-c", line)
    project.guard("snapshot")
    project.write("end")
    assert guard.wait() == 1
    for name in ("end", "steps.txt"):
        (project.path / name).unlink()
    project.write("go")
    assert "this one starts afresh" in project.guard("resume").stderr
    assert steps(project) == [1, 2]


def test_the_set_up_cannot_delete_the_checkpoint_that_a_framework_is_given(project):
    set_up = SAVES_ON_REQUEST + 'import shutil; shutil.rmtree("out", ignore_errors=True)'
    train(project, "exec", stepper(project, set_up), "--framework", "some")
    own = save_own(project)
    project.guard("stop", "--now")
    finish(project)
    assert last_attempt(project)["resumed_step"] == own
