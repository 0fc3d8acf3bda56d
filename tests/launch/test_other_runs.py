"""No command costs another run its checkpoint, and no other file passes for the run's own."""

import os
import shutil
import subprocess

import pytest

from guard.launch import final_checkpoints
from guard.launch.final_checkpoints import may_save_over_one
from guard.launch.set_aside import set_aside_newer
from guard.runs.settings import Settings
from guard.store import Store
from guard.supervisor.job import Job

from support.records import add_checkpoint, make_run
from support.resumable import RESUME_ARGS, contents, trainer


def job_of(project, line):
    return Job(command=line.split(), settings=Settings({}, project.path), environment={})


def finished(project, line, *paths, **fields):
    run = make_run(project, command=line.split())
    for number, path in enumerate(paths, 1):
        add_checkpoint(run, project.path / path, path.encode(), step=number * 100, **fields)
    return run


@pytest.mark.parametrize(
    ("earlier", "saved", "now", "is_at_risk"),
    [
        ("t.py", "out/ckpt_100.pt", "t.py", True),
        ("t.py --lr 1 --steps 100", "out/ckpt_100.pt", "python t.py --lr 2 --steps 900", True),
        ("t.py --out a", "a/x/ckpt_100.pt", "other.py --output_dir=./a", True),
        ("t.py", "out/ckpt_100.pt", "other.py --save-dir out", True),
        ("t.py", "out/ckpt_100.pt", "other.py", False),
        ("t.py --out a", "a/ckpt_100.pt", "t.py --out b", False),
        ("t.py --seed 1", "out/seed1/ckpt_100.pt", "t.py --seed 2", False),
        ("t.py --config a.yaml", "out/ckpt_100.pt", "t.py --config b.yaml", False),
        ("t.py", "lightning_logs/version_0/checkpoints/step=100.ckpt", "t.py", False),
        ("t.py", "outputs/2026-01-02/10-11-12/ckpt_100.pt", "t.py", False),
    ],
)
def test_where_a_new_run_may_save(project, earlier, saved, now, is_at_risk):
    project.write("a.yaml")
    finished(project, earlier, saved)
    assert may_save_over_one(job_of(project, now)) == is_at_risk


def test_a_rerun_that_clears_its_folder_first_has_the_final_checkpoint_stored(project):
    project.write("go.sh", "rm -rf out")
    earlier = finished(project, "sh go.sh", "out/ckpt_100.pt", "out/ckpt_200.pt")
    assert "ckpt_200.pt (step 200)" in project.guard("exec", "sh", "go.sh").stderr
    project.guard("store", "checkout", earlier.id)
    assert contents(project.path / "out") == {"ckpt_200.pt": b"out/ckpt_200.pt"}
    assert not may_save_over_one(job_of(project, "sh go.sh"))


def test_a_removed_run_delays_only_one_rerun(project):
    earlier = finished(project, "true", "out/ckpt_100.pt")
    assert may_save_over_one(job_of(project, "true"))
    shutil.rmtree(earlier.path)
    project.guard("exec", "true")
    assert not may_save_over_one(job_of(project, "true"))


def test_a_rerun_is_refused_if_that_cannot_be_stored_unless_it_keeps_nothing(project):
    project.write("go.sh", "touch ran")
    finished(project, "sh go.sh", "out/ckpt_100.pt")
    project.write("guard-runs/.store")  # a file, where the store would be
    assert "--keep none" in project.guard("exec", "sh", "go.sh", expect=125).stderr
    assert not (project.path / "ran").exists()
    assert "cannot be stored" in project.guard("exec", "--keep=none", "sh", "go.sh").stderr


@pytest.mark.slow
def test_a_resume_first_stores_the_final_checkpoint_of_an_earlier_run(project):
    shutil.copy(project.path / trainer(project), project.path / "other.py")
    project.guard("exec", "--name=done", "other.py", "--seed=9")
    final = (project.path / "out/step-3.pt").read_bytes()
    project.guard("exec", "--name=r", *RESUME_ARGS, trainer(project, "crash-2"), expect=3)
    project.guard("resume", "r")
    assert (project.path / "out/step-3.pt").read_bytes() != final
    project.guard("store", "checkout", "done", "--to", "back.pt")
    assert (project.path / "back.pt").read_bytes() == final


def test_a_script_that_finds_its_own_finds_no_nan_or_foreign_save_and_none_is_lost(project):
    project.write("go.sh", "ls out > saw; cat out/given.pt")
    finished(project, "x.py", "out/theirs_100.pt")
    run = finished(project, "sh go.sh", "out/ckpt_100.pt")
    add_checkpoint(run, project.path / "out/ckpt_200.pt", b"nan", step=200, finite=False)
    for name in ("ckpt_900.pt", "copy.pt", "given.pt", "notes.txt"):
        project.write(f"out/{name}", name)
    chosen = run.read_manifest().checkpoints[0]
    list(set_aside_newer(run, job_of(project, "sh go.sh"), chosen, [], lambda *_: None))
    left = ["ckpt_100.pt", "given.pt", "notes.txt", "theirs_100.pt"]
    assert sorted(os.listdir(project.path / "out")) == left

    assert ".set-aside" in project.guard("rm", run.id).stderr
    [kept] = project.runs_dir.glob(f".set-aside/{run.id}-*")
    assert contents(kept) == {
        "ckpt_200.pt": b"nan",
        "ckpt_900.pt": b"ckpt_900.pt",
        "copy.pt": b"copy.pt",
    }


@pytest.mark.parametrize(("answer", "left"), [("1\n", [1]), ("\n", [0, 1])])
def test_rm_asks_on_a_terminal_which_run_of_a_name_is_meant(project, answer, left):
    runs = [make_run(project, "twin"), make_run(project, "twin")]
    master, terminal = os.openpty()
    os.write(master, answer.encode())
    project.start("rm", "twin", stdin=terminal, stderr=terminal, stdout=subprocess.DEVNULL).wait()
    assert all(run.id.encode() in said for said in [os.read(master, 4096)] for run in runs)
    assert [number for number, run in enumerate(runs) if run.path.exists()] == left
    os.close(master)
    os.close(terminal)


def test_a_run_that_ends_while_the_runs_are_being_listed_stays_listed(project, monkeypatch):
    finished(project, "a.py", "a/ckpt_100.pt")

    def list_slowly(runs_dir):
        monkeypatch.undo()
        listed = final_checkpoints.all_runs(runs_dir)
        final_checkpoints.update_index(finished(project, "b.py", "b/ckpt_100.pt"))
        return listed

    monkeypatch.setattr(final_checkpoints, "all_runs", list_slowly)
    assert may_save_over_one(job_of(project, "a.py"))
    assert may_save_over_one(job_of(project, "b.py"))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["resume", "restart"])
def test_a_later_attempt_stores_another_runs_final_checkpoint_despite_its_damaged_hold(
    project, how
):
    earlier = finished(project, "other.py", "out/step-3.pt")
    project.write("elsewhere.pt")
    Store(project.runs_dir).add(project.path / "elsewhere.pt")
    project.write(f"guard-runs/.store/holds/{earlier.id}/damaged", "{")
    command = "--name=r", *RESUME_ARGS, trainer(project, "crash-2")
    if how == "restart":
        project.guard("exec", "--restart=1", *command)
    else:
        project.guard("exec", *command, expect=3)
        project.guard("resume", "r")
    project.guard("store", "checkout", earlier.id, "--to", "back.pt")
    assert (project.path / "back.pt").read_bytes() == b"out/step-3.pt"
    assert (project.path / "out/step-3.pt").read_bytes() != b"out/step-3.pt"
