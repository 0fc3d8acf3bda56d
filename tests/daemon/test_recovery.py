"""Killed daemons, killed jobs, shutdowns and power cuts."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from guard.daemon.queue import JobStart
from guard.process.worker import worker_command
from guard.runs.checkpoints import read_checkpoints
from guard.runs.records import Manifest
from guard.runs.run import RunFolder, this_supervisor
from guard.runs.writer import RunWriter

from support.records import add_checkpoint, make_run
from support.trainers import script
from support.waiting import wait_for

RESUMER = """
name = sys.argv[1]
signal.signal(signal.SIGTERM, signal.SIG_IGN if name == "stubborn" else signal.SIG_DFL)
with open(name + ".starts", "a") as starts:
    print(*sys.argv[2:], file=starts)
if "--resume" not in sys.argv:
    save(os.environ["GUARD_OUTPUT_DIR"] + "/last.pt", step=7)
    until("end")
"""


def submit_resumer(harness, name, *options, resumes=True):
    resume_args = ["--resume-args", "--resume {checkpoint}"] if resumes else []
    command = [script(harness.project, RESUMER), name, "--token", "s3cr3t-argument"]
    harness.submit(name, *resume_args, *options, command=command)


def wait_saved(harness, name):
    wait_for(lambda: harness.manifest(name)["checkpoints"])


def supervisor(harness, name):
    return harness.manifest(name)["attempts"][-1]["supervisor"]["process"]["pid"]


@pytest.mark.slow
def test_no_job_starts_twice_or_is_lost_whenever_the_daemon_is_killed(harness):
    harness.submit("long")
    for name in "abc":
        harness.submit(name)
        harness.end(name)
    harness.start_daemon("--cpu-jobs", "2")
    harness.wait_start("long")
    chance = random.Random(6)
    for _ in range(6):
        time.sleep(chance.random() / 3)  # picks a random moment; it is not a wait for anything
        harness.kill_daemon()
        harness.start_daemon("--cpu-jobs", "2")
    harness.end("long")
    harness.wait_empty()
    for name in harness.ids:
        assert (harness.manifest(name)["state"], len(harness.starts(name))) == ("completed", 1)


def test_a_start_that_a_dead_daemon_gave_is_withdrawn_and_its_late_process_does_nothing(harness):
    harness.submit("a")
    [entry] = harness.queue.entries()
    harness.queue.save(
        replace(entry, start=JobStart(token="old", boot_id=this_supervisor().boot_id))
    )
    harness.start_daemon()
    harness.wait_start("a")
    confirmed = harness.queue.entries()
    subprocess.run(
        worker_command("job-entry", harness.queue.state, entry.run_id, "old"), check=True
    )
    assert (harness.queue.entries(), len(harness.starts("a"))) == (confirmed, 1)


@pytest.mark.slow
def test_a_broken_guard_costs_no_job_and_a_job_that_breaks_guard_costs_only_itself(
    project, harness
):
    harness.submit("poisoned")
    harness.submit("sound")
    launch = harness.queue.submission(harness.ids["poisoned"])
    launch.environment["PYTHONHOME"] = "/nowhere"
    site = project.write("site/sitecustomize.py", "import os\nif os.getcwd() == '/': os._exit(1)")
    harness.queue.add(harness.queue.entries()[0], launch)
    harness.start_daemon(env=project.env | {"PYTHONPATH": str(site.parent)})
    harness.wait_reason("poisoned", "guard's own process did not come up")
    site.unlink()
    assert "process died" in harness.wait_state("poisoned", "failed")["reason"]["message"]
    harness.wait_start("sound")


@pytest.mark.slow
def test_after_a_power_cut_what_can_resume_does_and_the_rest_says_why_not(project, harness):
    submit_resumer(harness, "able")
    submit_resumer(harness, "untold", resumes=False)
    submit_resumer(harness, "stubborn")
    harness.start_daemon("--cpu-jobs", "3")
    for name in harness.ids:
        wait_saved(harness, name)
    project.guard("stop", "--no-wait", "stubborn")
    wait_for(lambda: "stopping" in str(project.record("events.jsonl", harness.folder("stubborn"))))
    harness.lose_power()
    assert {job["state"] for job in project.json("queue")} == {"ended"}

    other = make_run(project, command=harness.manifest("able")["command"])
    add_checkpoint(other, project.path / "theirs.pt")
    harness.start_daemon()
    harness.wait_empty()
    assert read_checkpoints(other)[0].stored  # as the same command may save there
    assert [a["state"] for a in harness.manifest("able")["attempts"]] == ["lost", "completed"]
    checkpoint = harness.folder("able") / "output/last.pt"
    assert harness.starts("able")[1:] == [f"--token s3cr3t-argument --resume {checkpoint}"]
    for name, why in (("untold", "guard knows no way"), ("stubborn", "it was being stopped")):
        assert f"{harness.ids[name]} is left lost: {why}" in harness.log
        assert (harness.manifest(name)["state"], len(harness.starts(name))) == ("lost", 1)
    assert "Not resumed: guard knows no way" in project.guard("status", "untold").stdout
    assert "s3cr3t" not in harness.log


@pytest.mark.slow
def test_a_run_that_a_shutdown_stopped_resumes_and_those_that_a_person_ended_do_not(
    project, harness
):
    systemctl = project.write("bin/systemctl", f"#!/bin/sh\ncat '{project.path}/system-state'")
    systemctl.chmod(0o755)
    project.env["PATH"] = f"{systemctl.parent}:{project.env['PATH']}"
    for name in ("terminated", "killed", "shut-down"):
        submit_resumer(harness, name)
    harness.start_daemon("--cpu-jobs", "3")
    for name in harness.ids:
        wait_saved(harness, name)
    harness.kill_daemon()
    os.kill(supervisor(harness, "terminated"), signal.SIGTERM)
    os.kill(supervisor(harness, "killed"), signal.SIGKILL)
    harness.wait_state("killed", "lost")
    wait_for(lambda: not Path(f"/proc/{supervisor(harness, 'terminated')}/cwd").exists())
    project.write("system-state", "stopping")
    os.kill(supervisor(harness, "shut-down"), signal.SIGTERM)
    wait_for(lambda: not project.processes())

    project.write("system-state", "running")
    harness.start_daemon()
    harness.wait_empty()
    attempts = {n: [a["state"] for a in harness.manifest(n)["attempts"]] for n in harness.ids}
    assert attempts == {
        "terminated": ["interrupted"],
        "killed": ["lost"],
        "shut-down": ["interrupted", "completed"],
    }


def test_a_job_of_format_1_that_a_reboot_cut_off_before_its_script_still_runs(project, harness):
    with harness.queue.locked():
        for sample in Path(__file__).with_name("format-1").iterdir():
            text = sample.read_text().replace("PROJECT", str(project.path))
            state_home = f'"environment":{{"XDG_STATE_HOME":"{project.env["XDG_STATE_HOME"]}",'
            text = text.replace('"environment": {', state_home)  # not the developer's own
            (harness.queue.folder / sample.name).write_text(text)
    run = RunFolder(project.runs_dir / sample.stem)
    run.inputs_dir.mkdir(parents=True)
    fields = {"command": ["sh"], "cwd": str(project.path), "started_at": "2026-12-25T11:30:00Z"}
    RunWriter(run).write_manifest(Manifest(run_id=run.id, name="train", state="queued", **fields))
    harness.start_daemon()
    harness.wait_empty()
    assert (project.path / "greeting").read_text() == "hello\n"
    assert run.read_manifest().limits.max_ram_bytes == 256 << 20
