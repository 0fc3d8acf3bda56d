import os
import signal
import subprocess
import time

import pytest

from guard.core.units import GIB
from guard.sensors.memory import SystemMemory
from guard.slurm.client import JobInfo, cause_of_stop, due_in_s

from support.nvml import Cards
from support.resumable import RESUME_ARGS, contents, started_from, starts, trainer
from support.slurm import Slurm
from support.stepper import stepper, steps
from support.stepper import train as stepping
from support.sysfs import mount_cgroups, write_tree
from support.trainers import STUBBORN, events, outcome, script, start
from support.waiting import wait_for

HOUR_S = 3600


@pytest.fixture
def slurm(project):
    return Slurm(project)


@pytest.fixture
def inside(slurm):
    slurm.enter()
    return slurm


def interrupt(project, slurm, *args, **job_fields):
    """Start the trainer, wait until it blocks, then change the job and send Slurm's SIGTERM."""
    (project.path / "holding").unlink(missing_ok=True)
    guard = project.start("exec", "--keep=none", *args, stderr=subprocess.PIPE, text=True)
    project.wait_file("holding")
    slurm.set(**job_fields)
    guard.terminate()
    return guard.communicate()[1]


def job_info(left_s, limit_s=8 * HOUR_S, **fields):
    end_s = left_s and int(time.time() + left_s)
    usual = JobInfo("7", "RUNNING", "None", True, True, 0, None, None, False, False)
    return usual._replace(start_s=end_s and end_s - limit_s, end_s=end_s, **fields)


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"left_s": 150}, "time_limit"),
        ({"left_s": 600}, "time_limit"),  # a script's own --signal
        ({"left_s": HOUR_S}, None),  # scancel --signal
        ({"left_s": None}, None),
        ({"left_s": None, "preempted": True}, "preemption"),
        ({"left_s": 30, "state": "COMPLETING"}, None),  # scancel
        ({"left_s": 30, "state": "COMPLETING", "preempted": True}, None),
        ({"left_s": -5, "state": "COMPLETING", "reason": "TimeLimit"}, "time_limit"),
    ],
)
def test_a_sigterm_is_known_by_the_state_of_the_job(job, cause):
    assert cause_of_stop(job_info(**job), grace_s=60) == cause


def test_the_stop_leaves_room_for_the_grace_but_not_more_than_half_of_the_job():
    assert 650 < due_in_s(job_info(1000), grace_s=300) <= 670
    assert 40 < due_in_s(job_info(120, limit_s=120), grace_s=300) <= 60


@pytest.mark.slow
def test_a_submitted_job_keeps_text_as_text_and_secrets_off_the_disk(project, slurm):
    words = ["a\n#SBATCH --hold\n#PBS -h\r\n", "$(touch x) 'q' {}", "", os.fsdecode(b"\xff")]
    words += ["--token", "hunter2-hunter2"]
    options = ["--slurm", "--gpus=2", "--sbatch-args=--comment 'a b'", "--runs-dir=100%j"]
    options += ["--quiet", "--name=x\n#SBATCH --hold", "--resume-args=--api-key swordfish-1234"]
    assert project.guard("submit", *options, trainer(project), *words).stdout == "7\n"
    output = f"--output={project.path}/100%%j/.slurm/%j.out"
    assert slurm.arguments == ["--parsable", output, "--gres=gpu:2", "--comment", "a b"]
    lines = (slurm.folder / "script").read_text().splitlines()
    assert [line for line in lines if line.startswith(("#SBATCH", "#PBS"))] == [
        "#SBATCH --job-name=x-sbatch-hold",
        "#SBATCH --requeue",
        "#SBATCH --open-mode=append",
        "#SBATCH --signal=B:TERM@90",
    ]
    assert slurm.start_submitted().wait() == 0
    [start] = starts(project)
    assert start["argv"] == words
    assert "hunter2" not in str(start["env"])
    written = contents(project.path / "100%j")
    assert written[".slurm/7.sh"] == (slurm.folder / "script").read_bytes()
    for text in (b"hunter2", b"swordfish"):
        assert not [name for name, data in written.items() if text in data]


def test_what_cannot_be_submitted_gets_one_line(project, slurm):
    (slurm.folder / "refusal").write_text("sbatch: error: no such partition\nsbatch: error: No\n")
    said = project.guard("submit", "--slurm", "true", expect=1).stderr
    assert said == "guard: Slurm refused the job: no such partition; No\n"
    project.env["PATH"] = str(project.path)
    [line] = project.guard("submit", "--slurm", "/bin/true", expect=1).stderr.splitlines()
    assert "sbatch is not on PATH" in line


@pytest.mark.slow
def test_a_requeued_script_skips_what_has_ended_and_resumes_the_rest(project, inside):
    train = (*RESUME_ARGS, trainer(project, "hold-3"))
    run_two_identical_lines(project)
    said = interrupt(project, inside, *train, left_s=100, array="ArrayJobId=7 ArrayTaskId=4 ")
    assert "job 7 is at its time limit" in said
    assert inside.requeues == ["requeue Incomplete 7_4"]
    run = project.latest
    assert run.name == "20231114-221320__train__slurm-7-3"

    inside.next_round()
    (project.path / "hold-3").unlink()
    run_two_identical_lines(project)
    project.guard("exec", *train)
    assert (project.path / "ran").read_text() == "\n\n"
    assert started_from(project) == [0, 2]
    assert project.manifest(run)["state"] == "completed"


def run_two_identical_lines(project):
    for code in (0, 3):
        env = project.env | {"CODE": str(code)}
        project.guard("exec", "sh", "-c", "echo >> ran; exit $CODE", expect=code, env=env)


def test_guard_stops_by_its_own_clock_and_leaves_an_interactive_job_alone(project, inside):
    inside.set(batch=0, left_s=35)
    guard = project.start("exec", "--grace=1", "--self-resuming", "sleep", "200")
    project.wait_state("running")
    inside.set(left_s=20)
    assert guard.wait() == 128 + signal.SIGTERM
    assert "slurm" in events(project)
    assert "slurm" not in project.latest.name
    assert inside.requeues == []


@pytest.mark.slow
def test_a_script_with_no_checkpoint_code_is_requeued_and_loses_no_step(project, inside):
    for _ in range(4):  # more than a job gets that makes no progress
        inside.set(left_s=35)
        guard = stepping(project, "exec", "--grace=3", stepper(project))
        inside.set(left_s=20)
        guard.communicate()
        inside.next_round()
    assert len(inside.requeues) == 4
    assert [a["exact"] for a in project.manifest()["attempts"]] == [None, True, True, True]
    assert steps(project) == list(range(1, len(steps(project)) + 1))


def test_scancel_never_requeues(project, inside):
    train = (*RESUME_ARGS, trainer(project, "hold-2"))
    interrupt(project, inside, *train, left_s=100, state="COMPLETING")
    assert outcome(project) == ("interrupted", "signal")
    assert inside.requeues == []
    assert "Slurm is ending job 7" in project.guard("exec", "true", expect=125).stderr


def test_guard_stop_during_the_last_save_calls_off_the_requeue(project, inside):
    guard = start(project, STUBBORN, "--self-resuming")
    inside.set(left_s=100)
    guard.terminate()
    project.wait_file("asked")
    project.guard("stop", "--now")
    guard.wait()
    assert inside.requeues == []


@pytest.mark.slow
def test_a_job_that_makes_no_progress_is_not_requeued_for_ever(project, inside):
    train = (*RESUME_ARGS, trainer(project, "hold-1"))
    for _ in range(3):
        said = interrupt(project, inside, *train, preempted=1)
        inside.next_round()
    assert len(inside.requeues) == 2
    assert "not requeueing job 7: it made no progress 3 times in a row" in said


@pytest.mark.slow
def test_a_job_that_would_start_afresh_is_not_requeued(project, inside):
    train = trainer(project, "hold-2")
    assert "--resume-args" in interrupt(project, inside, train, preempted=1)
    inside.next_round()
    said = interrupt(project, inside, *RESUME_ARGS, train, "--port=2", preempted=1)
    assert "did not come back to" in said
    assert inside.requeues == []


def test_a_line_that_is_reached_too_late_waits_for_the_next_round(project, inside):
    inside.set(left_s=20)
    project.guard("exec", "touch", "ran", expect=-signal.SIGTERM)
    assert inside.requeues == ["requeue Incomplete 7"]
    assert not (project.path / "ran").exists()


@pytest.mark.slow
def test_a_run_on_a_node_that_failed_is_resumed_on_another(project, inside):
    train = (*RESUME_ARGS, trainer(project, "hold-2"))
    project.start("exec", *train)
    wait_for(lambda: project.manifest().get("checkpoints"))
    project.close()
    manifest = project.latest / "manifest.json"
    manifest.write_text(manifest.read_text().replace(f'"{os.uname().nodename}"', '"another"'))
    (project.latest / "status.json").unlink(missing_ok=True)
    (project.path / "hold-2").unlink()
    inside.next_round()
    project.guard("exec", *train)
    assert [a["state"] for a in project.manifest()["attempts"]] == ["lost", "completed"]
    assert started_from(project) == [0, 1]


def test_a_hot_card_of_another_job_does_not_count_even_without_scontrol(project, inside, tmp_path):
    Cards(project, tmp_path, count=2).set(0, temperature=95)
    (inside.folder / "job").unlink()
    project.env |= {"SLURM_JOB_GPUS": "1", "CUDA_VISIBLE_DEVICES": "1"}
    done = project.guard("exec", script(project, "print(os.environ['CUDA_DEVICE_ORDER'])"))
    assert done.stdout == "PCI_BUS_ID\n"
    assert "cannot see job 7's time limit" in done.stderr


def test_the_memory_of_a_job_is_that_of_its_cgroup(tmp_path):
    job = "system.slice/slurmstepd.scope/job_7"
    mount = mount_cgroups(tmp_path, 2, f"/{job}/step_batch/user/task_0")
    meminfo = "MemTotal: 999999999 kB\nMemAvailable: 888888888 kB\nAnonPages: 1 kB\nShmem: 1 kB"
    write_tree(tmp_path, {"proc/meminfo": meminfo})
    stat = "active_file 0\ninactive_file 0\nslab_reclaimable 0"
    files = {"memory.max": 8 * GIB, "memory.current": 6 * GIB, "memory.stat": stat}
    write_tree(mount / job, files | {"step_batch/user/task_0/memory.max": "max"})
    assert SystemMemory(tmp_path).read()[:2] == (8 * GIB, 2 * GIB)


@pytest.mark.parametrize("command", ["resume", "branch", "eval", "replay", "calibrate"])
@pytest.mark.slow
def test_every_way_to_start_a_run_stops_by_slurms_clock(project, slurm, command):
    train = trainer(project, "crash-2")
    project.guard("exec", "--name=r", *RESUME_ARGS, train, expect=3)
    project.write("hold-2")
    slurm.enter()
    slurm.set(batch=0, left_s=38 if command == "calibrate" else 98)
    arguments = {
        "eval": ["r", train, "--out={output_dir}"],
        "calibrate": [train, "--out={output_dir}", "--seed={batch_size}"],
    }.get(command, ["r"])
    guard = project.start(command, *arguments, stderr=subprocess.PIPE, text=True)
    project.wait_file("holding")
    slurm.set(left_s=20 if command == "calibrate" else 80)  # a trial has no grace to leave time for
    guard.communicate()
    assert guard.returncode == 128 + signal.SIGTERM
    assert slurm.requeues == []


@pytest.mark.parametrize("command", [("resume", "r@1"), ("branch", "r@1")])
@pytest.mark.slow
def test_a_requeued_resume_or_branch_carries_on_and_does_not_go_back(project, slurm, command):
    train = trainer(project, "crash-2")
    project.guard("exec", "--name=r", *RESUME_ARGS, train, "--out={output_dir}", expect=3)
    project.write("hold-3")
    slurm.enter()
    guard = project.start(*command, stdin=subprocess.DEVNULL)
    project.wait_file("holding")
    slurm.set(left_s=100)
    guard.terminate()
    guard.wait()
    assert slurm.requeues == ["requeue Incomplete 7"]

    slurm.next_round()
    (project.path / "hold-3").unlink()
    project.guard(*command)
    assert started_from(project) == [0, 1, 2]
    assert project.manifest()["state"] == "completed"
    slurm.next_round()
    assert "it has ended (completed)" in project.guard(*command).stderr
