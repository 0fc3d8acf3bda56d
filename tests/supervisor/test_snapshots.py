"""Snapshots at a stop, on request and by the clock, of a script that needs no torch."""

import json
import os
import signal

import pytest

from guard.process.cgroup import SCOPE_STOP_SIGNAL

from support.nvml import Cards
from support.stepper import (
    finish,
    kill_everything,
    snapshot_folders,
    stepper,
    steps,
    stop,
    train,
)
from support.trainers import outcome
from support.waiting import wait_for


def counted_once(project):
    return steps(project) == list(range(1, len(steps(project)) + 1))


def test_a_run_that_is_stopped_twice_does_each_step_once_and_ends_with_no_snapshot(project):
    said = stop(project, train(project, "exec", stepper(project)))
    first = project.manifest()["snapshot"]
    assert first["step"] == steps(project)[-1] == project.status()["snapshot"]["step"]
    assert (first["state"], first["finite"], first["entry"]) == (
        "intact",
        True,
        "rank0/snapshot.pt",
    )
    assert f"Snapshot at step {first['step']}; no work is lost." in said
    assert "Carry on with: guard resume" in said
    assert not (project.path / "done").exists()

    said = stop(project, train(project, "resume"))
    assert f"resumed exactly, at step {first['step']}." in said
    assert snapshot_folders(project) == ["2"]

    finish(project)
    manifest = project.manifest()
    assert counted_once(project)
    assert [attempt["exact"] for attempt in manifest["attempts"]] == [None, True, True]
    assert (manifest["snapshot"], manifest["checkpoints"], manifest["warnings"]) == (None, [], [])
    assert not {"snapshots", ".agent", "kept"} & set(os.listdir(project.latest))


def test_a_shutdown_that_signals_all_of_guards_scope_loses_no_step(project):
    guard = train(project, "exec", stepper(project, "spawn()"))
    for process in project.processes():
        process.send_signal(SCOPE_STOP_SIGNAL)
    guard.communicate()
    assert outcome(project) == ("interrupted", "signal")
    assert project.manifest()["snapshot"]["step"] == steps(project)[-1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_waits_for_a_snapshot_unless_it_is_ctrl_c(project, number):
    guard = train(project, "exec", stepper(project))
    guard.send_signal(number)
    said = guard.communicate()[1]
    manifest = project.manifest()
    assert (manifest["state"], manifest["exit_code"]) == ("interrupted", 128 + number)
    saved = manifest["snapshot"] and manifest["snapshot"]["step"]
    assert saved == (None if number == signal.SIGINT else steps(project)[-1])
    if number == signal.SIGINT:
        for text in (said, project.guard("resume", expect=125).stderr):
            assert "Ctrl-C saves no snapshot; guard stop does." in text
            assert "--watch" not in text and "--self-resuming" not in text


def test_sigkill_of_everything_loses_only_the_work_since_the_last_snapshot(project):
    train(project, "exec", stepper(project))
    assert "saved a snapshot" in project.guard("snapshot").stderr
    step = wait_for(lambda: project.manifest()["snapshot"])["step"]
    project.write("stick")
    project.start("snapshot")
    project.wait_file("stuck")
    kill_everything(project)
    assert snapshot_folders(project) == ["1", "2"]
    assert project.json("show")["snapshot"]["step"] == step
    assert snapshot_folders(project) == ["1"]
    assert f"resumed exactly, at step {step}" in finish(project).stderr


@pytest.mark.parametrize(
    ("fault", "why"),
    [("no-space", "No space left"), ("tear", "is torn"), ("nan", "NaN or infinity")],
)
@pytest.mark.slow
def test_a_snapshot_that_fails_leaves_the_one_before_and_the_run_going(project, fault, why):
    guard = train(project, "exec", stepper(project))
    project.guard("snapshot")
    good = wait_for(lambda: project.manifest()["snapshot"])
    project.write(fault)
    assert why in project.guard("snapshot", expect=1).stderr
    wait_for(lambda: snapshot_folders(project) == ["1"])
    assert why in stop(project, guard)
    assert (project.manifest()["snapshot"], snapshot_folders(project)) == (good, ["1"])


def test_a_whole_snapshot_that_was_never_recorded_is_found(project):
    stop(project, train(project, "exec", stepper(project)))
    manifest = project.manifest()
    snapshot, [attempt] = manifest["snapshot"], manifest["attempts"]
    cut_short = manifest | {"snapshot": None}
    lost = cut_short | {"state": "running", "attempts": [attempt | {"ended_at": None}]}

    (project.latest / "manifest.json").write_text(json.dumps(lost))
    assert project.json("show")["snapshot"] == snapshot
    (project.latest / "manifest.json").write_text(json.dumps(cut_short))
    assert f"resumed exactly, at step {snapshot['step']}" in finish(project).stderr


def test_the_keeper_asks_for_a_snapshot_when_guard_is_killed(project):
    train(project, "exec", stepper(project)).kill()
    project.wait_state("lost")
    assert project.manifest()["snapshot"]["step"] == steps(project)[-1]


def test_a_limit_and_a_restart_lose_no_step(project):
    set_up = """
def after_step(step):
    global ballast
    if step == 5:
        ballast = b"x" * (160 << 20)
    if len(resume.parts):
        note("end")
"""
    project.guard("exec", "--max-ram", "150M", "--restart", 1, stepper(project, set_up))
    first, second = project.manifest()["attempts"]
    assert (first["reason"]["kind"], second["exact"]) == ("ram", True)
    assert counted_once(project)


def test_a_paused_run_is_woken_for_the_snapshot_of_a_stop_and_for_no_other(project):
    guard = train(project, "exec", stepper(project))
    project.guard("pause")
    before = len(steps(project))
    assert "paused" in project.guard("snapshot", expect=1).stderr
    assert "paused" in project.guard("stack", expect=1).stderr
    stop(project, guard)
    assert before <= project.manifest()["snapshot"]["step"] == steps(project)[-1] <= before + 1


def test_a_step_that_never_ends_is_waited_for_only_within_the_grace(project):
    guard = train(project, "exec", "--grace", "1s", stepper(project, "", "wait-5"))
    project.wait_file("waiting")
    assert "no snapshot was saved, because no step ended within 1 s" in stop(project, guard)
    assert (project.manifest()["exit_code"], snapshot_folders(project)) == (143, [])


def test_an_abort_for_heat_does_not_wait_out_the_grace_for_a_step(project, tmp_path):
    cards = Cards(project, tmp_path)
    guard = train(project, "exec", "--grace", "1h", stepper(project, "", "wait-5"))
    project.wait_file("waiting")
    cards.set(0, temperature=90)
    assert guard.wait() == 124
    assert project.manifest()["attempts"][0]["child_exit_code"] == 128 + signal.SIGTERM


@pytest.mark.slow
def test_a_framework_that_keeps_saving_its_own_state_gets_no_periodic_snapshot(project):
    set_up = """
def after_step(step):
    if step % 15 == 1 and not os.path.exists("enough"):
        save(f"out/step-{step}.pt", step=step)
"""
    train(project, "exec", "--snapshot-every", "4s", stepper(project, set_up), "--framework=some")
    wait_for(lambda: project.status()["elapsed_s"] > 5)
    assert snapshot_folders(project) == []
    project.write("enough")
    wait_for(lambda: project.manifest()["snapshot"])


def test_a_plain_loops_own_saves_do_not_put_off_its_snapshots(project):
    set_up = 'def after_step(step): step % 9 == 1 and save("last.pt", step=step)'
    train(project, "exec", "--snapshot-every", "2s", stepper(project, set_up))
    assert wait_for(lambda: project.manifest()["snapshot"])["state"] == "intact"


@pytest.mark.parametrize("crash", [None, "1 / 0", "sys.exit('NaN loss')"])
def test_a_crash_that_a_pipe_hides_does_not_cost_the_snapshot(project, crash):
    set_up, has_crashed = f'def after_step(step): os.path.exists("fail") and {crash}', bool(crash)
    guard = train(project, "exec", "sh", "-c", f"python {stepper(project, set_up)} | cat")
    project.guard("snapshot")
    project.write("fail" if has_crashed else "end")
    said = guard.communicate()[1]
    assert (guard.returncode, "a trainer crashed" in said) == (0, has_crashed)
    assert snapshot_folders(project) == ["1"] * has_crashed
    if has_crashed:
        assert (
            "resumed exactly"
            in finish(project, said.partition("that: guard resume ")[2].split()[0]).stderr
        )


@pytest.mark.slow
def test_periodic_snapshots_replace_each_other(project):
    train(project, "exec", "--snapshot-every", "1s", stepper(project))
    wait_for(lambda: (project.status()["snapshot"] or {}).get("number", 0) >= 2)
    assert "1" not in snapshot_folders(project)


def test_periodic_snapshots_are_skipped_near_a_limit(project):
    ballast = 'ballast = b"x" * (270 << 20)'
    train(project, "exec", "--snapshot-every=1s", "--max-ram=305M", stepper(project, ballast))
    [warning] = wait_for(lambda: project.manifest()["warnings"])
    assert warning == "periodic snapshots are skipped while the run is too near --max-ram."
    assert snapshot_folders(project) == []


HANDLES_TERM = "signal.signal(signal.SIGTERM, lambda *_: (save('own.pt', step=9), os._exit(0)))"


@pytest.mark.parametrize(
    ("options", "set_up"),
    [
        (["--self-resuming"], ""),
        (["--resume-args", "--resume {checkpoint}"], ""),
        ([], "import guard; guard.checkpoint()"),
        ([], HANDLES_TERM),
    ],
)
def test_a_script_that_resumes_or_stops_by_its_own_means_is_left_to(project, options, set_up):
    stop(project, train(project, "exec", *options, stepper(project, set_up)))
    manifest = project.manifest()
    assert (manifest["snapshot"], manifest["warnings"], snapshot_folders(project)) == (None, [], [])
    assert (project.path / "own.pt").exists() == (set_up == HANDLES_TERM)


def test_a_run_that_cannot_be_saved_says_so_once_and_stops_at_once(project):
    guard = train(project, "exec", stepper(project), "--problem", "it uses FSDP")
    assert "because it uses FSDP" in project.guard("snapshot", expect=1).stderr
    assert stop(project, guard).count("it uses FSDP") == 1
    assert "none can be saved, because it uses FSDP" in project.guard("show").stdout


def test_a_script_that_ends_by_itself_while_a_stop_waits_for_its_snapshot_has_completed(project):
    set_up = """
import atexit
@atexit.register
def linger():
    while not this.request:
        time.sleep(0.02)
"""
    guard = train(project, "exec", stepper(project, set_up), "--steps", 3)
    project.wait_file("done")
    assert "completed" in stop(project, guard)
    assert (guard.returncode, project.manifest()["warnings"]) == (0, [])


@pytest.mark.slow
def test_a_stop_lets_a_periodic_snapshot_finish_that_outlasts_the_grace(project):
    options = "--snapshot-every", "1s", "--grace", "1s"
    guard = project.start("exec", *options, stepper(project, "", "stick"))
    project.wait_file("stuck")
    project.guard("stop", "--no-wait")
    stopping_s = project.wait_state("stopping")["elapsed_s"]
    wait_for(lambda: project.status()["elapsed_s"] > stopping_s + 3)
    (project.path / "stick").unlink()
    guard.wait()
    assert project.manifest()["snapshot"]["state"] == "intact"
