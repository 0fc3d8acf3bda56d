"""Logs that were there before the run, and logs whose headers change."""

import json
import os
import time

import pytest

from guard.core.birth import birth_ns
from guard.runs import old_tables

from support.collecting import append, collect, collecting, latest, resume, series, start_run
from support.records import add_checkpoint
from support.waiting import wait_for

OLD = "epoch,loss\n0,0.9\n1,nan\n"


def write_old(path, text=OLD):
    append(path, text)
    os.utime(path, (time.time() - 60,) * 2)
    return path


def start_after_a_look(project):
    run = start_run(project)
    old_tables.write(run, 1, old_tables.look(run, str(project.path), ["train.py"], []))
    return run


def losses(run):
    return [value for _, value in series(run)]


def test_a_script_that_appends_at_once_does_not_get_the_old_rows(project):
    write_old(project.path / "logs/a/history.csv")
    project.guard("exec", "--stop-on-nan", "sh", "-c", "echo 2,0.7 >> logs/a/history.csv")
    assert [(line["epoch"], line["loss"]) for line in project.record("metrics.jsonl")] == [(2, 0.7)]


@pytest.mark.parametrize(
    ("mode", "text"),
    [
        ("a", "2,0.7\n3,0.6\n"),
        ("a", "epoch,loss\n0,0.7\n1,0.6\n"),
        ("a", "loss;lr;epoch\n0,7;0,1;0\n0,6;0,1;1\n"),
        ("w", "epoch,loss\n0,0.7\n1,0.6\n"),
        ("w", "epoch,loss\n0,0.7\n1,0.6000000000000\n"),
    ],
)
def test_every_new_row_is_read_and_no_old_one(project, mode, text):
    path = write_old(project.path / "log.csv")
    run = start_after_a_look(project)
    with path.open(mode) as file:
        file.write(text)
    reported = collect(run)
    assert (losses(run), reported.diverged, reported.warnings) == ([0.7, 0.6], [], [])


def test_rows_follow_the_last_header_of_an_old_table(project):
    path = write_old(project.path / "log.csv", OLD + "epoch,acc,loss\n0,0.1,0.8\n")
    run = start_after_a_look(project)
    append(path, "1,0.2,0.7\n")
    collect(run)
    assert latest(run) == {"epoch": 1, "acc": 0.2, "loss": 0.7}


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["epoch,acc,loss\n0.0,,0.90\n1.0,,nan\n2.0,0.5,0.7\n"], [0.7]),  # as pandas adds a row
        ([OLD, OLD + "2,0.7\n"], [0.7]),  # touched first
        (["epoch,loss\n0,0.9\n1,0.8\n2,0.7\n"], [0.9, 0.8, 0.7]),  # a rerun that starts alike
        (["", "epoch,loss\n0,0.9\n1,nan\n2,0.7\n"], [0.9, float("nan"), 0.7]),  # or is alike
    ],
)
def test_an_old_table_that_is_written_again(project, texts, expected):
    path = write_old(project.path / "log.csv")
    run = start_run(project)
    with collecting(run) as reported:
        wait_for(lambda: reported.polls > 1)
        for text in texts:
            path.with_suffix(".new").write_text(text)
            path.with_suffix(".new").replace(path)
            wait_for(lambda polls=reported.polls: reported.polls > polls + 2)
    assert repr(losses(run)) == repr(expected)


def test_an_old_table_that_is_found_late_is_read_from_its_last_start_with_a_warning(project):
    path = write_old(project.path / "log.csv")
    if (born_ns := birth_ns(path)) is None:
        pytest.skip("this filesystem does not date a file's creation")
    wait_for(lambda: time.time() > born_ns / 1e9 + 0.05)
    run = start_run(project)
    append(path, "0,0.7\n1,0.6\n")
    reported = collect(run)
    assert (losses(run), reported.diverged) == ([0.7, 0.6], [])
    assert "which rows are new is a guess" in reported.warnings[0]


def test_a_new_table_keeps_every_fold_and_header_but_no_summary(project):
    run = start_run(project)
    text = "epoch,loss\n0,0.9\nbest,0.1\nepoch,phase,loss\n0,train,0.8\n0,val,0.7\nMean,,0.2\n"
    append(project.path / "log.csv", text)
    assert collect(run).warnings == []
    assert (losses(run), series(run, "val_loss")) == ([0.9, 0.8], [(None, 0.7)])


def test_stable_baselines_progress_gains_columns_in_place(project):
    run, path = start_run(project), project.path / "logs/progress.csv"
    with collecting(run) as reported:
        append(path, "time/iterations,rollout/ep_rew_mean,time/total_timesteps\n1,21.5,128\n")
        wait_for(lambda: reported.last)
        with path.open("r+") as file:
            file.write("time/iterations,rollout/ep_rew_mean,time/total_timesteps,train/loss\n")
            file.write("1,21.5,128,\n2,30.0,256,61.5\n")
    assert series(run, "rollout/ep_rew_mean") == [(128, 21.5), (256, 30.0)]
    assert series(run, "train/loss") == [(256, 61.5)]


@pytest.mark.parametrize(
    ("rows", "steps"), [("10,0.9\n20,0.8\n60,0.5\n", [60]), ("10,0.9\n20,0.8\n", [10, 20])]
)
def test_after_a_resume_a_restored_history_is_skipped_but_a_new_count_is_not(project, rows, steps):
    run = start_run(project)
    resume(run, add_checkpoint(run, project.path / "50.pt", step=50))
    append(project.path / "log.csv", "step,loss\n" + rows)
    collect(run)
    assert [step for step, _ in series(run)] == steps


def test_a_history_is_inherited_even_if_its_checkpoint_is_deleted_first(project):
    entries = [{"step": 1, "loss": 0.9}, {"step": 2, "loss": 0.4}]
    old = project.path / "out/checkpoint-1/trainer_state.json"
    write_old(old, json.dumps({"log_history": entries[:1]}))
    run = start_run(project)
    with collecting(run) as reported:
        wait_for(lambda: reported.polls > 1)
        old.unlink()
        new = project.path / "out/checkpoint-2/trainer_state.json"
        append(new, json.dumps({"log_history": entries}))
    assert series(run) == [(2, 0.4)]
