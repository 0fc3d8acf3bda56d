"""Snapshots at a stop, on request and by the clock, of a script that needs no torch."""

import os
import signal

import pytest

from support.stepper import (
    finish,
    kill_everything,
    snapshot_folders,
    stepper,
    steps,
    stop,
    train,
)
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


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_waits_for_a_snapshot_unless_it_is_ctrl_c(project, number):
    guard = train(project, "exec", stepper(project))
    guard.send_signal(number)
    guard.communicate()
    manifest = project.manifest()
    assert (manifest["state"], manifest["exit_code"]) == ("interrupted", 128 + number)
    saved = manifest["snapshot"] and manifest["snapshot"]["step"]
    assert saved == (None if number == signal.SIGINT else steps(project)[-1])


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
