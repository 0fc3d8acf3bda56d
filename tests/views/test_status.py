import json
import subprocess

import pexpect

from guard.core.units import GIB
from guard.runs.records import Gpu, Limits, Reason

from support.records import add_checkpoint, ago, make_run, set_status, update
from support.screen import spawn

HOT = Reason("gpu_temp", "GPU 1 is at 83 °C")


def test_a_live_run_shows_its_readings_and_leaves_out_those_unknown(project):
    run = make_run(project, state="running", limits=Limits(max_ram_bytes=16 * GIB))
    add_checkpoint(run, project.path / "out/a.pt", step=100)
    torn = add_checkpoint(run, project.path / "out/b.pt", step=200, state="torn")
    gpus = [Gpu(uuid="a", index=1, temperature_c=83, vram_bytes=0), Gpu(uuid="b", lost=True)]
    metrics = {"step": 210, "loss": 0.123456}
    readings = {"ram_bytes": 2 * GIB, "gpus": gpus, "checkpoint": torn, "metrics": metrics}
    set_status(run, "paused", reason=HOT, time=ago(-600), **readings)
    assert project.guard("status").stdout.replace("4 min", "3 min").splitlines() == [
        f"{run.id}  paused after 1 min 30 s",
        "  Why         GPU 1 is at 83 °C",
        "  RAM         2 GiB (limit 16 GiB)",
        "  GPU 1       83 °C, VRAM 0 B",
        "  GPU         lost",
        "  Checkpoint  out/b.pt, step 200, 3 min ago, torn",
        "  Last good   out/a.pt, step 100, 3 min ago",
        "  Metrics     loss=0.1235 step=210",
    ]


def test_the_manifest_overrules_a_status_that_a_crash_left_behind_or_emptied(project):
    run = make_run(project, state="lost", reason=Reason("guard_died", "guard died"))
    set_status(run, "running")
    assert project.json("status")["state"] == "lost"
    run.status_file.write_bytes(b"")
    assert project.json("status")["reason"]["kind"] == "guard_died"


def test_a_run_on_another_host_is_stale_only_once_it_has_gone_quiet(project):
    run = make_run(project, state="running", host="far")
    set_status(run)
    assert project.json("status")["stale"] is False
    set_status(run, time=ago(3600))
    assert "stale" in project.guard("status").stdout.splitlines()[0]
    assert run.read_manifest().state == "running"


def test_following_as_json_gives_each_change_once_and_ends_with_the_run(project):
    run = make_run(project, state="running")
    set_status(run)
    follower = project.start("status", "--follow", "--json", stdout=subprocess.PIPE)
    records = map(json.loads, follower.stdout)
    assert next(records)["state"] == "running"
    set_status(run, "paused", reason=HOT)
    assert next(records)["state"] == "paused"
    update(run, state="completed")
    assert [record["state"] for record in records] == ["completed"]
    assert follower.wait() == 0


def test_following_into_a_pipe_gives_plain_lines(project):
    run = make_run(project, state="running")
    set_status(run, ram_bytes=GIB)
    follower = project.start("status", "-f", stdout=subprocess.PIPE, text=True)
    assert follower.stdout.readline().endswith("  running  1 min 30 s  RAM 1 GiB\n")
    update(run, state="stopped", reason=HOT)
    assert follower.communicate()[0].endswith("  stopped  1 min 30 s  GPU 1 is at 83 °C\n")


def test_ctrl_c_ends_following_and_gives_the_cursor_back(project):
    run = make_run(project, state="running")
    set_status(run, metrics={"[bold]loss": 1})
    with spawn(project, "status", "-f") as terminal:
        terminal.expect_exact("[bold]loss=1")
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
    assert "\x1b[?25h" in terminal.before
    assert "Traceback" not in terminal.before


def test_other_live_runs_are_mentioned(project):
    for name, host in (("first", None), ("silent", "far"), ("shown", None)):
        run = make_run(project, name, "running", host=host, params={"lr": "1e-3"})
        run.lock_file.touch()
    shown = project.guard("status").stdout
    assert "Params      lr=1e-3\n" in shown and shown.endswith("Also live   first. See guard top\n")
