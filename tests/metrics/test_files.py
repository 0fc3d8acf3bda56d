import json
import math
import os
import subprocess
import time

import pytest

from guard.core import procfs
from guard.runs.records import Checkpoint

from support.collecting import append, collect, collecting, latest, log, series, start_run
from support.records import update
from support.waiting import wait_for

CLEAN = "epoch,step,loss\n0,10,0.5\n1,20,0.25\n"


def writer(folder):
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(folder))


def save_state(folder, *entries):
    append(folder / "trainer_state.json", json.dumps({"log_history": entries}))


def make_old(path):
    os.utime(path, (time.time() - 60,) * 2)


def test_an_appended_line_is_in_both_files_as_strict_json(project):
    run = start_run(project)
    log(run, {"step": 1, "loss": 0.5}, {"step": 2, "loss": math.nan, "val": {"acc": 1}, "time": 3})
    reported = collect(run)
    first, second = project.record("metrics.jsonl", run.path)
    assert (first["step"], first["loss"], second["loss"]) == (1, 0.5, "NaN")
    assert latest(run) == reported.last == {"step": 2, "loss": "NaN", "val/acc": 1, "time_": 3}


def test_a_bad_line_is_named_and_costs_no_other(project):
    run = start_run(project)
    text = (
        '\ufeff{"step": 1, "loss": 0.5}\r\n\r\n{oops\n[1]\n{"Step": 2, "loss": "0.4", "token": 7}'
    )
    append(run.logged_metrics_file(1), text)
    (trouble,) = collect(run).warnings
    assert "not a JSON object" in trouble
    assert series(run) == [(1, 0.5), (2, 0.4)]
    assert latest(run) == {"step": 2, "loss": 0.4}


def test_a_script_that_overwrites_its_metrics_file_is_still_read(project):
    run = start_run(project)
    with collecting(run) as reported:
        log(run, {"step": 1, "loss": 0.5})
        wait_for(lambda: reported.last)
        run.logged_metrics_file(1).write_text('{"step": 2, "loss": 0.4}\n')
    assert series(run) == [(1, 0.5), (2, 0.4)]


@pytest.mark.parametrize("is_used", [True, False])
def test_the_metrics_file_is_there_to_be_watched_and_stays_only_if_used(project, is_used):
    run = start_run(project)
    with collecting(run):
        wait_for(run.logged_metrics_file(1).exists)
        if is_used:
            log(run, {"step": 1, "loss": 0.5})
    assert run.logged_metrics_file(1).exists() == is_used


def test_countless_names_are_bounded_and_the_loss_is_still_shown(project):
    run = start_run(project)
    log(run, {f"layer{n}": n for n in range(500)} | {"loss": 0.5})
    log(run, {f"other{n}": n for n in range(600)})
    reported = collect(run)
    assert (len(reported.last), reported.last["loss"], len(latest(run))) == (48, 0.5, 1000)
    assert "first 1000" in reported.warnings[0]


@pytest.mark.slow
def test_tensorboard_scalars_are_read_and_its_other_events_are_not(project):
    import torch

    run = start_run(project)
    with writer(project.path / "runs" / "today") as board:
        board.add_scalar("Loss/train", 0.1, 1)
        board.add_histogram("weights", torch.arange(100.0), 1)
        board.add_text("notes", "x" * 100_000, 1)
        board.add_scalar("Loss/train", 0.0, 2**40, new_style=True)
        board.add_scalar("exact", 1 / 3, 3, new_style=True, double_precision=True)
        board.add_scalars("acc", {"a": 0.5, "b": 0.75}, 3)
        board.add_scalar("hp_metric", -1)
    assert collect(run).warnings == []
    assert series(run, "Loss/train") == [(1, 0.1), (2**40, 0.0)]
    expected = {"step": 2**40, "Loss/train": 0.0, "exact": 1 / 3, "acc/a": 0.5, "acc/b": 0.75}
    assert latest(run) == expected


def test_megatrons_events_and_printed_lines_give_one_series(project):
    run = start_run(project)
    with writer(run.output_dir) as board:
        board.add_scalar("lm loss", 9.5, 10)
        board.add_scalar("lm loss vs samples", 9.5, 640)
    append(run.log_file, " iteration  10/ 100 | lm loss: 9.500000E+00 |\n")
    collect(run)
    assert latest(run) == {"step": 10, "lm loss": 9.5}


def test_half_an_event_waits_for_its_other_half_and_damage_is_named(project, tmp_path):
    run = start_run(project)
    with writer(tmp_path / "elsewhere") as board:
        for step in (1, 2):
            board.add_scalar("loss", 1 / step, step)
    (written,) = (tmp_path / "elsewhere").iterdir()
    data, path = written.read_bytes(), run.output_dir / written.name
    with collecting(run) as reported:
        append(path, data[:-9])
        wait_for(lambda: reported.last == {"step": 1, "loss": 1.0})
        append(path, data[-9:] + bytes(64))
    assert series(run) == [(1, 1.0), (2, 0.5)]
    assert f"damaged at byte {len(data)}" in reported.warnings[0]


def test_ranks_that_each_write_an_event_file_are_not_doubled(project):
    run = start_run(project)
    for rank in (0, 1):
        with writer(run.output_dir / f"rank{rank}") as board:
            for step in (1, 2):
                board.add_scalar("loss", 1 / step, step)
    collect(run)
    assert series(run) == [(1, 1.0), (2, 0.5)]


@pytest.mark.slow
def test_lightnings_rewrite_for_a_new_column_repeats_no_row(project):
    from lightning.fabric.loggers import CSVLogger

    run = start_run(project)
    logger = CSVLogger(project.path, flush_logs_every_n_steps=1)
    with collecting(run) as reported:
        logger.log_metrics({"loss": 0.5}, 1)
        logger.log_metrics({"loss": 0.4}, 2)
        wait_for(lambda: reported.last.get("step") == 2)
        logger.log_metrics({"acc": 0.75}, 2)
        wait_for(lambda: "acc" in reported.last)
        logger.log_metrics({"loss": 0.3}, 3)
    assert series(run) == [(1, 0.5), (2, 0.4), (3, 0.3)]
    assert series(run, "acc") == [(2, 0.75)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        "     epoch,      step,      loss\n         0,        10,       0.5\n  1,  20,  0.25",
        "My run\n\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        '"epoch","Step","loss",\n"0","10","0.5",\n,,,\n"1","20.0","2.5E-1",\n',
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(project, text):
    run = start_run(project)
    append(project.path / "runs/detect/train/results.csv", text)
    assert collect(run).warnings == []
    assert series(run) == [(10, 0.5), (20, 0.25)]


def test_points_beside_decimal_commas_group_thousands(project):
    run = start_run(project)
    append(run.output_dir / "log.csv", "step;loss\n1.000;1.200,5\n2 000;0,25\n")
    collect(run)
    assert series(run) == [(1000, 1200.5), (2000, 0.25)]


def test_tables_of_data_are_not_metrics(project):
    run = start_run(project)
    append(run.output_dir / "predictions.csv", "id,score\n1,0.5\n")
    append(run.output_dir / "sensors.csv", "step,temperature\n1,20.5\n")
    assert collect(run).metrics == []


def test_only_the_rows_that_this_run_adds_to_an_old_table_are_its_own(project):
    for name in ("log.csv", "logs/untouched.csv"):
        append(project.path / name, "step,loss\n1,nan\n")
        make_old(project.path / name)
    run = start_run(project)
    with collecting(run) as reported:
        wait_for(lambda: reported.polls > 1)
        append(project.path / "log.csv", "1,0.5\n")
    assert (series(run), reported.diverged) == ([(1, 0.5)], [])


def test_a_rerun_that_writes_the_very_same_table_is_recorded(project):
    append(project.path / "log.csv", CLEAN)
    make_old(project.path / "log.csv")
    run = start_run(project)
    with collecting(run) as reported:
        wait_for(lambda: reported.polls > 1)
        (project.path / "log.csv").write_text(CLEAN)
    assert series(run) == [(10, 0.5), (20, 0.25)]


def test_each_saved_trainer_state_adds_only_its_new_entries(project):
    run = start_run(project, "--output_dir", "m")
    entries = [{"step": 1, "loss": 0.5}, {"step": 1, "eval_loss": 0.7}, {"step": 2, "loss": 0.4}]
    with collecting(run) as reported:
        save_state(project.path / "m/checkpoint-1", *entries[:2])
        wait_for(lambda: reported.last)
        save_state(project.path / "m/checkpoint-2", *entries)
    assert (series(run), series(run, "eval_loss")) == ([(1, 0.5), (2, 0.4)], [(1, 0.7)])


@pytest.mark.parametrize("old", ["out/checkpoint-1", "theirs/checkpoint-1"])
def test_the_history_that_a_script_resumed_by_itself_is_not_this_runs(project, old):
    inherited = {"step": 1, "loss": 0.9, "eval_loss": math.nan}
    save_state(project.path / old, inherited)
    make_old(project.path / old / "trainer_state.json")
    run = start_run(project, "--resume=theirs/checkpoint-1")
    save_state(project.path / "out/checkpoint-2", inherited, {"step": 2, "loss": 0.4})
    assert collect(run).diverged == []
    assert latest(run) == {"step": 2, "loss": 0.4}


def test_logs_are_found_beside_checkpoints_and_past_a_dataset(project, tmp_path):
    for number in range(3000):
        append(project.path / "data" / f"{number}.csv", "x\n")
    run = start_run(project)
    (tmp_path / "far/checkpoints").mkdir(parents=True)
    append(tmp_path / "far/tables/metrics.csv", CLEAN)
    append(project.path / "logs/a/b/history.csv", "epoch,acc\n1,0.5\n")
    collect(run, [tmp_path / "far/checkpoints"])
    assert (latest(run)["loss"], latest(run)["acc"]) == (0.25, 0.5)


def test_runs_side_by_side_take_only_their_own_logs(project):
    first, second = (start_run(project, f"--out=exp/{name}", name=name) for name in "ab")
    append(project.path / "exp/a/metrics.csv", "step,loss\n1,0.5\n")
    append(project.path / "exp/b/metrics.csv", "step,loss\n2,nan\n")
    append(project.path / "logs/metrics.csv", "step,acc\n3,0.1\n")
    append(second.output_dir / "metrics.csv", "step,f1\n4,0.1\n")
    reported = collect(first)
    assert (latest(first), reported.diverged) == ({"step": 1, "loss": 0.5}, [])
    assert "logs/metrics.csv may be another run's" in reported.warnings[0]


def test_a_log_beside_a_runs_checkpoints_is_that_runs(project):
    run, _ = start_run(project), start_run(project)
    for version in (0, 1):
        (project.path / f"lightning_logs/version_{version}/checkpoints").mkdir(parents=True)
        path = project.path / f"lightning_logs/version_{version}/metrics.csv"
        append(path, f"step,loss\n{version},0.5\n")
    collect(run, [project.path / "lightning_logs/version_0/checkpoints"])
    assert series(run) == [(0, 0.5)]


@pytest.mark.parametrize("owner", ["run", "unknown"])
def test_only_its_own_checkpoint_gives_another_run_a_claim_to_the_log_beside_it(project, owner):
    run, other = start_run(project), start_run(project)
    folder = project.path / "lightning_logs/version_0/checkpoints"
    folder.mkdir(parents=True)
    save = Checkpoint(number=1, path=f"{folder}/a.ckpt", state="intact", written_at="", owner=owner)
    update(other, checkpoints=[save])
    append(folder.parent / "metrics.csv", CLEAN)
    collect(run, [folder])
    assert series(run, "epoch") == ([] if owner == "run" else [(10, 0), (20, 1)])


@pytest.mark.parametrize("writer_is_ours", [True, False])
def test_an_event_file_is_the_runs_whose_process_it_is_named_after(project, writer_is_ours):
    run, other = start_run(project), start_run(project)
    with writer(project.path / "runs") as board:
        board.add_scalar("loss", 0.5, 1)
    variables = {"GUARD_RUN_DIR": str((run if writer_is_ours else other).path)}
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=variables) as process:
        (path,) = (project.path / "runs").iterdir()
        path.rename(path.with_name(f"events.out.tfevents.1.host.lan.{process.pid}.0"))
        wait_for(lambda: procfs.environment(process.pid) == variables)
        assert collect(run).warnings == []
    assert series(run) == [(1, 0.5)] * writer_is_ours
