"""Killed daemons, killed jobs, shutdowns and power cuts."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

from msgspec.structs import replace

from guard.daemon.queue import JobStart
from guard.process.worker import worker_command
from guard.runs.records import Manifest
from guard.runs.run import RunFolder, this_supervisor
from guard.runs.writer import RunWriter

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


def submit_resumer(station, name, *options, resumes=True):
    told = ["--resume-args", "--resume {checkpoint}"] * resumes
    command = [script(station.project, RESUMER), name, "--token", "s3cr3t-argument"]
    station.submit(name, *told, *options, command=command)


def wait_saved(station, name):
    wait_for(lambda: station.manifest(name)["checkpoints"])


def supervisor(station, name):
    return station.manifest(name)["attempts"][-1]["supervisor"]["process"]["pid"]


def test_no_job_starts_twice_or_is_lost_whenever_the_daemon_is_killed(station):
    station.submit("long")
    for name in "abc":
        station.submit(name)
        station.end(name)
    station.start_daemon("--cpu-jobs", "2")
    station.wait_start("long")
    chance = random.Random(6)
    for _ in range(6):
        time.sleep(chance.random() / 3)  # chooses the moment, and waits for nothing
        station.kill_daemon()
        station.start_daemon("--cpu-jobs", "2")
    station.end("long")
    station.wait_empty()
    for name in station.ids:
        assert (station.manifest(name)["state"], len(station.starts(name))) == ("completed", 1)


def test_a_start_that_a_dead_daemon_gave_is_withdrawn_and_its_late_process_does_nothing(station):
    station.submit("a")
    [entry] = station.queue.entries()
    station.queue.save(
        replace(entry, start=JobStart(token="old", boot_id=this_supervisor().boot_id))
    )
    station.start_daemon()
    station.wait_start("a")
    signed = station.queue.entries()
    subprocess.run(
        worker_command("job-entry", station.queue.state, entry.run_id, "old"), check=True
    )
    assert (station.queue.entries(), len(station.starts("a"))) == (signed, 1)


def test_a_broken_guard_costs_no_job_and_a_job_that_breaks_guard_costs_only_itself(
    project, station
):
    station.submit("poisoned")
    station.submit("sound")
    launch = station.queue.submission(station.ids["poisoned"])
    launch.environment["PYTHONHOME"] = "/nowhere"
    site = project.write("site/sitecustomize.py", "import os\nif os.getcwd() == '/': os._exit(1)")
    station.queue.add(station.queue.entries()[0], launch)
    station.start_daemon(env=project.env | {"PYTHONPATH": str(site.parent)})
    station.wait_reason("poisoned", "guard's own process did not come up")
    site.unlink()
    assert "process died" in station.wait_state("poisoned", "failed")["reason"]["message"]
    station.wait_start("sound")


def test_after_a_power_cut_what_can_resume_does_and_the_rest_says_why_not(project, station):
    submit_resumer(station, "able")
    submit_resumer(station, "untold", resumes=False)
    submit_resumer(station, "stubborn")
    station.start_daemon("--cpu-jobs", "3")
    for name in station.ids:
        wait_saved(station, name)
    project.guard("stop", "--no-wait", "stubborn")
    wait_for(lambda: "stopping" in str(project.record("events.jsonl", station.folder("stubborn"))))
    station.lose_power()
    assert {job["state"] for job in project.json("queue")} == {"ended"}

    station.start_daemon()
    station.wait_empty()
    assert [a["state"] for a in station.manifest("able")["attempts"]] == ["lost", "completed"]
    checkpoint = station.folder("able") / "output/last.pt"
    assert station.starts("able")[1:] == [f"--token s3cr3t-argument --resume {checkpoint}"]
    for name, why in (("untold", "guard knows no way"), ("stubborn", "it was being stopped")):
        assert f"{station.ids[name]} is left lost: {why}" in station.log
        assert (station.manifest(name)["state"], len(station.starts(name))) == ("lost", 1)
    assert "Not resumed: guard knows no way" in project.guard("status", "untold").stdout
    assert "s3cr3t" not in station.log


def test_a_run_that_a_shutdown_stopped_resumes_and_those_that_a_person_ended_do_not(
    project, station
):
    systemctl = project.write("bin/systemctl", f"#!/bin/sh\ncat '{project.path}/system-state'")
    systemctl.chmod(0o755)
    project.env["PATH"] = f"{systemctl.parent}:{project.env['PATH']}"
    for name in ("terminated", "killed", "shut-down"):
        submit_resumer(station, name)
    station.start_daemon("--cpu-jobs", "3")
    for name in station.ids:
        wait_saved(station, name)
    station.kill_daemon()
    os.kill(supervisor(station, "terminated"), signal.SIGTERM)
    os.kill(supervisor(station, "killed"), signal.SIGKILL)
    station.wait_state("killed", "lost")
    wait_for(lambda: not Path(f"/proc/{supervisor(station, 'terminated')}/cwd").exists())
    project.write("system-state", "stopping")
    os.kill(supervisor(station, "shut-down"), signal.SIGTERM)
    wait_for(lambda: not project.processes())

    project.write("system-state", "running")
    station.start_daemon()
    station.wait_empty()
    attempts = {n: [a["state"] for a in station.manifest(n)["attempts"]] for n in station.ids}
    assert attempts == {
        "terminated": ["interrupted"],
        "killed": ["lost"],
        "shut-down": ["interrupted", "completed"],
    }


def test_a_job_of_format_1_that_a_reboot_cut_off_before_its_script_still_runs(project, station):
    with station.queue.locked():
        for sample in Path(__file__).with_name("format-1").iterdir():
            text = sample.read_text().replace("PROJECT", str(project.path))
            (station.queue.folder / sample.name).write_text(text)
    run = RunFolder(project.runs_dir / sample.stem)
    run.inputs_dir.mkdir(parents=True)
    fields = {"command": ["sh"], "cwd": str(project.path), "started_at": "2026-12-25T11:30:00Z"}
    RunWriter(run).write_manifest(Manifest(run_id=run.id, name="train", state="queued", **fields))
    station.start_daemon()
    station.wait_empty()
    assert (project.path / "greeting").read_text() == "hello\n"
    assert run.read_manifest().limits.max_ram_bytes == 256 << 20
