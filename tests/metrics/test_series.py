import json
import math
import os
import time

import pytest

from guard.core import clock
from guard.metrics.history import read_history

from support.collecting import append, collect, collecting, latest, log, resume, series, start_run
from support.records import add_checkpoint
from support.waiting import wait_for


def train(run, steps, loss):
    log(run, *({"step": step, "loss": loss, "_time": time.time()} for step in steps))


def save(run, step):
    """A checkpoint that is dated strictly between what is logged before and after it."""
    written_s = math.ceil(time.time() * 1000 + 10) / 1000
    wait_for(lambda: time.time() > written_s + 0.02)
    number = run.read_manifest().attempts[-1].number
    path = run.output_dir / f"{number}-{step}.pt"
    return add_checkpoint(run, path, step=step, attempt=number, written_at=clock.stamp(written_s))


def test_a_value_that_is_printed_and_later_logged_is_recorded_once_and_exactly(project):
    run = start_run(project)
    with collecting(run) as reported:
        append(run.log_file, "step=1 loss=0.33\nstep=2 loss=0.17 acc=0.5\n")
        wait_for(lambda: reported.last.get("step") == 2)
        append(run.output_dir / "metrics.csv", "step,train/loss\n1,0.3333\n2,0.1667\n")
        wait_for(lambda: "train/loss" in reported.last)
        append(run.log_file, "step=3 loss=0.11\n")
        wait_for(lambda: reported.last == {"step": 3, "train/loss": 0.11, "acc": 0.5})
    assert series(run, "train/loss") == [(1, 0.3333), (2, 0.1667), (3, 0.11)]
    assert (series(run, "loss"), series(run, "acc")) == ([], [(2, 0.5)])


def test_printed_dicts_add_only_what_came_after_the_last_saved_state(project):
    run = start_run(project)
    losses = [0.51234, 0.41234, 0.31234]
    append(run.log_file, "".join(f"{{'loss': '{loss:.3f}'}}\n" for loss in losses))
    append(run.log_file, "{'train_runtime': '3.1', 'train_loss': '0.412'}\n")
    entries = [{"step": step, "loss": loss} for step, loss in enumerate(losses[:2], 1)]
    append(run.output_dir / "checkpoint-2/trainer_state.json", json.dumps({"log_history": entries}))
    collect(run)
    assert series(run) == [(1, 0.51234), (2, 0.41234), (None, 0.312)]
    assert latest(run) == {"step": 2, "loss": 0.312, "train_runtime": 3.1, "train_loss": 0.412}


@pytest.mark.parametrize(
    ("logged", "printed", "extra"),
    [
        (0.0008, "0.001", []),
        (0.0004, "0.000", []),
        (0.00081234, "0.000812", []),
        (0.46, "0.460 0.500", [0.5]),
        (0.0008, "0.001 0.002", [0.002]),
    ],
)
def test_a_printed_value_is_extra_only_if_rounding_cannot_explain_it(
    project, logged, printed, extra
):
    run = start_run(project)
    log(run, {"step": 1, "loss": 0.7121, "_time": 1.0}, {"step": 2, "loss": logged, "_time": 2.0})
    append(run.log_file, "".join(f"loss={text}\n" for text in ["0.712", *printed.split()]))
    collect(run)
    assert [value for _, value in series(run)] == [0.7121, logged, *extra]


def test_batches_that_were_printed_before_their_epochs_mean_do_not_follow_it(project):
    run = start_run(project)
    append(run.log_file, "loss: 0.83\nloss: 0.95\n")  # the first equals the mean by chance
    os.utime(run.log_file, (time.time() - 1,) * 2)
    append(run.output_dir / "summary.csv", "epoch,train_loss\n0,0.828\n")
    collect(run)
    assert latest(run) == {"epoch": 0, "train_loss": 0.828}


def test_a_collector_that_is_started_again_reads_nothing_twice(project):
    run = start_run(project)
    for step in (1, 2):
        log(run, {"step": step, "loss": 0.5})
        append(run.log_file, f"acc=0.{step}\n")
        append(run.output_dir / "log.csv", "step,f1\n" * (step == 1) + f"{step},0.5\n")
        collect(run)
    assert [len(series(run, name)) for name in ("loss", "acc", "f1")] == [2, 2, 2]


def test_metrics_that_cannot_be_written_are_still_reported_and_are_written_later(project):
    run = start_run(project)
    with collecting(run) as reported:
        wait_for(lambda: reported.polls)
        run.metrics_file.mkdir()
        log(run, {"step": 1, "loss": 0.5})
        wait_for(lambda: reported.last)
        run.metrics_file.rmdir()
    assert series(run) == [(1, 0.5)]
    assert len(reported.warnings) == 1


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"loss": math.nan}, ["loss is NaN at step 7"]),
        ({"train/box_loss": math.inf, "acc": 0.5}, ["train/box_loss is infinite at step 7"]),
        ({"val_loss": math.nan}, ["val_loss is NaN at step 7"]),
        ({"loss": 0.5, "val_loss": math.nan}, []),
        ({"loss": 0.5, "mask_loss": math.nan}, []),
        ({"d_loss": 0.5, "g_loss": math.nan}, ["g_loss is NaN at step 7"]),
        ({"best_val_loss": math.inf, "max_loss": math.inf}, []),
        ({"grad_norm": math.inf, "loss_scale": math.inf, "f1": math.nan}, []),
    ],
)
def test_only_a_loss_that_is_not_finite_is_divergence(project, values, said):
    run = start_run(project)
    log(run, {"step": 7, **values}, {"step": 8, **values}, {"step": 9, "acc": 0.5})
    assert collect(run).diverged == said


@pytest.mark.parametrize(
    ("printed", "said"),
    [
        ("step 9, loss 0.5, best val loss: inf", []),
        ("step 9, best train loss: inf", []),
        ("last loss = inf", []),
        ("step=3 loss=0.5\nstep=3 val_loss=nan", []),
        ("loss=0.5\nloss=inf", ["loss is infinite"]),
        ("loss=nan", ["loss is NaN"]),
    ],
)
def test_a_starting_value_or_an_unmeasured_set_is_not_divergence(project, printed, said):
    run = start_run(project)
    append(run.log_file, f"{printed}\n")
    assert collect(run).diverged == said


def test_a_resume_supersedes_what_came_after_its_checkpoint(project):
    run = start_run(project)
    train(run, [1, 2], 0.5)
    checkpoint = save(run, 2)
    log(run, {"step": 2, "val_loss": 0.7}, {"step": 4, "acc": 0.1})
    train(run, [3, 4], math.nan)
    append(run.log_file, "step=4 loss=nan\n")
    assert collect(run).diverged
    resume(run, checkpoint)
    with collecting(run) as reported:
        assert wait_for(lambda: reported.last) == {"step": 2, "loss": 0.5, "val_loss": 0.7}
        assert latest(run) == reported.last
        train(run, [3], 0.25)
    assert (series(run), reported.diverged) == ([(1, 0.5), (2, 0.5), (3, 0.25)], [])
    lines = project.record("metrics.jsonl", run.path)
    assert [line["step"] for line in lines if line.get("superseded")] == [4, 3, 4]


def test_a_step_that_is_logged_again_after_a_resume_replaces_the_old_value(project):
    run = start_run(project)
    train(run, [0, 1], 0.5)
    checkpoint = save(run, 2)  # it counts steps done, and the log counts from 0
    train(run, [2, 3], 0.5)
    collect(run)
    resume(run, checkpoint)
    train(run, [2], 0.25)
    collect(run)
    assert series(run) == [(0, 0.5), (1, 0.5), (2, 0.25)]


def test_a_checkpoint_with_no_step_cuts_by_time(project):
    run = start_run(project)
    log(run, {"loss": 0.5, "_time": time.time()})
    checkpoint = save(run, None)
    log(run, {"loss": 0.4, "_time": time.time()})
    collect(run)
    resume(run, checkpoint)
    collect(run)
    assert latest(run) == {"loss": 0.5}


def test_going_back_to_an_abandoned_checkpoint_brings_its_metrics_back(project):
    run = start_run(project)
    checkpoints = []
    for step in (1, 2, 3):
        train(run, [step], 0.5)
        checkpoints.append(save(run, step))
    collect(run)
    for checkpoint, loss in zip(checkpoints, (0.4, 0.3), strict=False):
        resume(run, checkpoint)
        train(run, [checkpoint.step + 1], loss)
        collect(run)
    assert series(run) == [(1, 0.5), (2, 0.5), (3, 0.3)]


def test_starting_again_from_nothing_supersedes_everything(project):
    run = start_run(project)
    train(run, [1], 0.5)
    collect(run)
    resume(run, None)
    assert collect(run).metrics == []
    assert (list(read_history(run)), latest(run)) == ([], {})


def test_what_a_trainer_replays_after_a_resume_is_neither_doubled_nor_divergence(project):
    run = start_run(project)
    entries = [{"step": 1, "loss": math.nan}, {"step": 2, "loss": 0.5}, {"step": 3, "loss": 0.4}]
    state = run.output_dir / "trainer_state.json"
    state.write_text(json.dumps({"log_history": entries[:2]}))
    append(run.output_dir / "results.csv", "epoch,acc\n1,0.1\n")
    checkpoint = save(run, 2)
    collect(run)
    resume(run, checkpoint)
    state.write_text(json.dumps({"log_history": entries}))
    append(run.output_dir / "results.csv", "2,0.2\n")
    assert collect(run).diverged == []
    assert [step for step, _ in series(run)] == [1, 2, 3]
    assert series(run, "acc") == [(None, 0.1), (None, 0.2)]


def test_the_unread_output_of_a_lost_attempt_is_not_the_next_ones(project):
    run = start_run(project)
    append(run.log_file, "step=9 loss=nan\n")
    resume(run, save(run, 1))
    assert collect(run).diverged == []
