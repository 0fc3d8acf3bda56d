"""guard on a real Slurm. `make test-slurm` runs these; the usual run does not collect them."""

import os
import shlex

import pytest

from support import slurm_cluster
from support.resumable import RESUME_ARGS, started_from, starts, trainer
from support.trainers import events, good_steps, outcome, script
from support.waiting import wait_for

# Saves on SIGTERM, and completes when it is resumed. It has a real DataLoader worker.
LOADING = """
import torch
workers_ignore = (lambda _: signal.signal(15, signal.SIG_IGN)) if "--deaf" in sys.argv else None
loader = torch.utils.data.DataLoader(range(10**9), num_workers=1, worker_init_fn=workers_ignore)
if os.environ.get("GUARD_CHECKPOINT"):
    note("resumed", os.environ["GUARD_CHECKPOINT"])
    sys.exit()
asked = []
for step, batch in enumerate(loader):
    if step == 0:
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        note("ready")
    time.sleep(0.1)
    if asked:
        time.sleep(2)
        save("last.pt", step=7)
        break
"""

ON_EACH_NODE = """
node = os.environ["SLURM_NODEID"]
if os.environ.get("SLURM_RESTART_COUNT"):
    note(f"resumed-{node}", os.environ["GUARD_CHECKPOINT"])
    sys.exit()
signal.signal(signal.SIGTERM, lambda *_: Path(f"asked-{node}").touch())
note(f"ready-{node}", os.environ["GUARD_RUN_ID"])
until(f"asked-{node}")
time.sleep(1)
if node == "0":
    save("last.pt", step=7)
"""


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster.running() as cluster:
        yield cluster


@pytest.fixture
def slurm(cluster, project):
    project.env |= cluster.env
    yield cluster
    cluster.cancel_all()


def submit(project, sbatch_args, *args, **popen):
    done = project.guard("submit", "--slurm", "--sbatch-args", sbatch_args, *args, **popen)
    return done.stdout.strip()


def wait_ready(project, name="ready"):
    wait_for((project.path / name).exists, timeout_s=180)


def assert_resumed_once(project, slurm, job):
    slurm.wait_state(job, "COMPLETED")
    assert slurm.field(job, "Restarts") == "1"
    assert [a["state"] for a in project.manifest()["attempts"]] == ["interrupted", "completed"]
    assert (project.path / "resumed").read_text().endswith("last.pt")


def test_at_the_time_limit_the_run_saves_and_its_requeued_job_resumes_it(project, slurm):
    job = submit(project, "--time=2", "--grace=20", "--self-resuming", script(project, LOADING))
    assert_resumed_once(project, slurm, job)
    assert project.latest.name.endswith(f"__train__slurm-{job}")
    assert "at its time limit" in (project.runs_dir / f".slurm/{job}.out").read_text()


def test_a_preemption_with_a_grace_time_is_a_graceful_stop(project, slurm):
    job = submit(project, "-p gentle", "--self-resuming", script(project, LOADING))
    wait_ready(project)
    slurm.preempt()
    assert_resumed_once(project, slurm, job)
    assert "requeued" in events(project)


def test_without_a_grace_time_a_save_survives_if_the_workers_ignore_sigterm(project, slurm):
    job = submit(project, "-p abrupt", "--self-resuming", script(project, LOADING), "--deaf")
    wait_ready(project)
    slurm.preempt()
    assert_resumed_once(project, slurm, job)
    assert "requeued" not in events(project)


def test_without_a_grace_time_dying_workers_take_the_save_with_them(project, slurm):
    job = submit(project, "-p abrupt", "--self-resuming", script(project, LOADING))
    wait_ready(project)
    slurm.preempt()
    wait_for(lambda: len(project.manifest()["attempts"]) == 2, timeout_s=180)
    assert slurm.field(job, "Restarts") == "1"
    assert project.manifest()["attempts"][0]["state"] == "interrupted"
    assert "DataLoader worker" in (project.latest / "output.log").read_text()
    assert good_steps(project) == []


def test_a_job_whose_limit_was_cut_before_guard_looked_is_still_requeued(project, slurm):
    command = f"exec guard exec {shlex.join(RESUME_ARGS)} {trainer(project, 'hold-2')}"
    sbatch = ("sbatch", "--parsable", "-p", "urgent", "--open-mode=append", "--wrap", command)
    job = slurm.run(*sbatch, cwd=project.path, env=project.env)
    wait_ready(project, "holding")
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=1")
    wait_for(lambda: slurm.field(job, "Restarts") == "1", timeout_s=180)
    (project.path / "hold-2").unlink()
    slurm.wait_state(job, "COMPLETED")
    assert "DUE TO TIME LIMIT" in (project.path / f"slurm-{job}.out").read_text()
    assert started_from(project) == [0, 1]


def test_a_script_written_by_hand_skips_what_completed_and_resumes_the_rest(project, slurm):
    train = f"guard exec --grace 5 {shlex.join(RESUME_ARGS)} {trainer(project, 'hold-3')}"
    lines = [f"{train} --out first --steps 1", f"{train} --out second", "echo done >> after"]
    project.write("job.sh", "\n".join(["#!/bin/sh", "#SBATCH --time=1", *lines, ""]))
    job = slurm.run("sbatch", "--parsable", "job.sh", cwd=project.path, env=project.env)
    wait_for(lambda: slurm.field(job, "Restarts") == "1", timeout_s=120)
    (project.path / "hold-3").unlink()
    slurm.wait_state(job, "COMPLETED")
    assert started_from(project) == [0, 0, 2]
    assert (project.path / "after").read_text() == "done\n"


@pytest.mark.parametrize("how", ["scancel", "guard stop"])
def test_a_job_ended_by_hand_in_its_last_minutes_is_not_requeued(project, slurm, how):
    job = submit(project, "--time=1", "--grace=1", *RESUME_ARGS, trainer(project, "hold-2"))
    wait_ready(project, "holding")
    slurm.run("scancel", job) if how == "scancel" else project.guard("stop")
    slurm.wait_state(job, "CANCELLED" if how == "scancel" else "FAILED")
    assert slurm.field(job, "Restarts") == "0"
    assert outcome(project) == ("interrupted", "signal" if how == "scancel" else "user")


def test_each_task_of_an_array_has_a_run_and_is_requeued_alone(project, slurm):
    body = """
    if os.environ["SLURM_ARRAY_TASK_ID"] == "1" and "GUARD_CHECKPOINT" not in os.environ:
        save(os.environ["GUARD_OUTPUT_DIR"] + "/last.pt", step=1)
        note("ready")
        until("never")
    until("end")
    """
    job = submit(project, "--array=0-1 --time=60", "--self-resuming", script(project, body))
    wait_ready(project)
    slurm.run("scontrol", "update", f"JobId={job}_1", "TimeLimit=2")
    wait_for(lambda: slurm.field(f"{job}_1", "Restarts") == "1", timeout_s=180)
    project.write("end")
    for task, restarts in (("0", "0"), ("1", "1")):
        slurm.wait_state(f"{job}_{task}", "COMPLETED")
        assert slurm.field(f"{job}_{task}", "Restarts") == restarts
    assert len(list(project.runs_dir.glob("*__slurm-*"))) == 2


def test_two_nodes_share_a_run_and_come_back_to_it(project, slurm):
    job = submit(project, "-N2 -p gentle", "--self-resuming", script(project, ON_EACH_NODE))
    for node in "01":
        wait_ready(project, f"ready-{node}")
        assert (project.path / f"ready-{node}").read_text() == project.latest.name
    slurm.preempt()
    slurm.wait_state(job, "COMPLETED")
    for node in "01":
        assert (project.path / f"resumed-{node}").read_text().endswith("last.pt")


@pytest.mark.parametrize("folder", ["100%j it's", "back\\slash"])
def test_odd_text_reaches_the_script_as_typed(project, slurm, folder):
    words = ["a\n#SBATCH --hold\n#PBS -h\r\n", "$(touch x) %j", "", os.fsdecode(b"\xff")]
    words += ["--token", "hunter2-hunter2"]
    train = project.path / trainer(project)
    project.path = project.path / folder
    project.path.mkdir()
    job = submit(project, "--time=10", train, *words)
    slurm.wait_state(job, "COMPLETED")
    assert starts(project)[0]["argv"] == words
    assert len(list(project.path.rglob(f"*{job}.out"))) == 1


def test_a_refused_job_gets_one_line(project, slurm):
    done = project.guard("submit", "--slurm", "--sbatch-args=-p nowhere", "true", expect=1)
    [line] = done.stderr.splitlines()
    assert line.startswith("guard: Slurm refused the job: invalid partition specified: nowhere")
