import csv
import io
import math
import shutil
import statistics

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.core.errors import GuardError
from guard.metrics import history
from guard.metrics.best import best_values
from guard.metrics.history import Point
from guard.metrics.series import Series
from guard.runs.lookup import all_runs
from guard.runs.records import Parent, Reason
from guard.views.table.groups import mean_and_deviation
from guard.views.table.query import Query, Selection, build_table
from guard.views.table.summaries import summaries

from support.records import make_run, update
from support.screen import on_terminal, uncoloured_lines


def ask(project, **query):
    lists = {key: [value] if key != "sweep" else value for key, value in query.items()}
    return build_table(summaries(project.runs_dir), Query(**lists))


def names(project, **query):
    return "".join(record["name"] for record in ask(project, **query).records())


def settings(project):
    return [heading.name for heading in ask(project).headings if heading.role == "setting"]


def member(project, lr, seed, state="completed", **metrics):
    config = {"optim": {"lr": float(lr)}, "seed": seed, "out": "{output_dir}", "epochs": 3}
    params = {"lr": lr, "seed": str(seed)}
    name = f"s,lr={lr},seed={seed}"
    fields = {"config": config, "seed": seed, "params": params, "metrics": metrics}
    return make_run(project, name, state, sweep="s", **fields)


def test_means_across_seeds_never_mix_sweeps_and_need_no_key_twice(project):
    def keys():
        return Selection(summaries(project.runs_dir), Query()).keys_across_seeds()

    member(project, "1e-3", 0), member(project, "3e-4", 0)
    assert keys() == []
    other = member(project, "1e-3", 1)
    assert keys() == ["lr"]
    update(other, sweep="another")
    assert keys() == ["sweep", "lr"]
    make_run(project, config={"depth": 1, "width": 2})
    assert keys() == ["sweep", "lr"]


def test_a_grid_value_that_the_run_did_not_use_is_noted(project):
    make_run(project, params={"lr": "0.2", "seed": "1"}, config={"lr": 0.1, "seed": 1})
    assert ask(project).notes == ["lr is the grid's value, but 1 run recorded another"]


@pytest.fixture
def sweep(project):
    member(project, "1e-3", 0, loss=0.1, val_loss=0.5, val_acc=0.7)
    member(project, "0.001", 1, loss=0.1, val_loss=0.7)
    update(member(project, "1e-3", 2, "failed", val_loss=9), reason=Reason("exit", "it raised"))
    member(project, "3e-4", 0, loss=0.2, val_loss=0.25, val_acc=0.9)
    member(project, "1", 0, "stopped", val_loss=0.0)
    make_run(project, "other", config={"lr": 0.001}, metrics={"val_loss": 100})
    return project


def test_groups_have_means_of_the_completed_runs_and_count_the_others_apart(sweep):
    listed = sweep.guard("ls", "--sweep", "s", "--group-by", "lr", "--sort", "val_loss", "--csv")
    table = pandas.read_csv(io.StringIO(listed.stdout))
    assert list(table)[:5] == ["lr", "n", "incomplete", "val_loss", "val_loss_sd"]
    assert table[["lr", "n", "incomplete"]].values.tolist() == [
        [3e-4, 1, 0],
        [1e-3, 2, 1],
        [1, 0, 1],
    ]
    assert list(table.val_loss) == pytest.approx([0.25, 0.6, math.nan], nan_ok=True)
    assert list(table.val_loss_sd) == pytest.approx([math.nan, 0.02**0.5, math.nan], nan_ok=True)
    assert list(table.val_acc_n) == [1, 1, 0]
    assert "averaged over seed\n" in listed.stderr and "1 failed, 1 stopped" in listed.stderr
    options = ["--group-by", "lr", "--columns", "val_loss", "--sort", "-n", "--where", "sweep=s"]
    assert sweep.json("ls", *options)[1] == {
        "lr": 3e-4,
        "n": 1,
        "incomplete": 0,
        "val_loss": 0.25,
        "val_loss_sd": None,
    }


def test_a_setting_that_a_resume_changed_has_its_new_value(project):
    member(project, "1e-3", 0, val_loss=1)
    run = member(project, "1e-3", 1, val_loss=3)
    (attempt,) = run.read_manifest().attempts
    attempt.added_arguments = ["--lr", "0.5", "--epochs=3", "--batch-size", "16"]
    update(run, attempts=[attempt])
    table = ask(project, group_by="lr", columns="batch_size,val_loss")
    assert table.rows == [[1e-3, None, 1, 0, 1, None], [0.5, 16, 1, 0, 3, None]]
    assert "a resume changed lr, batch_size in 1 run" in table.notes[0]
    assert "seed=1 lr=0.5 " in project.guard("ls").stdout


def test_a_mean_counts_no_replay_and_says_that_it_mixes_sweeps_and_commits(project):
    original = member(project, "1", 0, val_loss=1)
    fields = {"config": {"lr": 1}, "seed": 0, "git_sha": "3f9c2ab"}
    replayed = Parent(run_id=original.id, kind="replay")
    make_run(project, parent=replayed, metrics={"val_loss": 1}, **fields)
    make_run(project, metrics={"val_loss": 3}, **fields)
    table = ask(project, group_by="lr")
    assert [(record["n"], record["val_loss"]) for record in table.records()] == [(2, 2)]
    assert "over sweep, git_sha" in table.notes[0] and table.notes[1].endswith("1 replay")


def test_a_frameworks_many_settings_do_not_push_the_metrics_out_of_a_piped_listing(project):
    make_run(project, config={f"setting_{n}": n for n in range(100)})
    make_run(project, metrics={"loss": 1})
    assert project.guard("ls").stdout.index("METRICS") < 200


def test_json_has_the_settings_and_follows_the_filters(sweep):
    first, second = sweep.json("ls", "--where", "lr=1e-3", "--where", "seed<2", "--sort", "-seed")
    assert (first["seed"], first["sweep"], first["params"]) == (
        1,
        "s",
        {"lr": "0.001", "seed": "1"},
    )
    assert second["config"]["optim"] == {"lr": 0.001}


def test_a_narrow_terminal_keeps_the_params_and_the_validation_loss(sweep):
    metrics = {f"train_loss_{n}": 0.5 for n in range(9)} | {"val_loss": 0.123456}
    for run in all_runs(sweep.runs_dir):
        update(run, metrics=metrics)
    plain = uncoloured_lines(on_terminal(sweep, "ls"))
    assert plain[1].split()[-3:] == ["lr=1e-3", "seed=0", "val_loss=0.1235"]
    *table, note = uncoloured_lines(on_terminal(sweep, "ls", "--sweep", "s"))[:7]
    assert table[0].split()[:5] == ["NAME", "STATE", "lr", "seed", "val_loss"]
    assert "no room for" in note and max(map(len, plain + table)) <= 80


def test_only_settings_that_say_something_new_are_shown(project):
    for number, state in enumerate(["completed", "completed", "failed"]):
        run = member(project, f"{number + 1}e-3", 0, state)
        config = run.read_manifest().config | {
            "model": {"depth": number // 2, "act": "relu"},
            "decay": ["1e-2", 0.01, 0.01][number],
            "samples": f"{run.output_dir}/samples",
            "output_dir": f"results/{number}",
            **([{"amp": True}, {}, {}][number]),
            **([{"late": 1}, {"late": 1}, {}][number]),
        }
        update(run, config=config)
    assert settings(project) == ["lr", "seed", "model.depth", "amp"]


def test_conditions_and_sorting_go_by_meaning_with_nan_and_absent_values_last(project):
    make_run(project, "a", config={"batch-size": 8, "opt": "adam"}, metrics={"loss": "NaN"})
    make_run(project, "b", config={"batch_size": 16, "opt": "sgd,m"}, metrics={"loss": 10})
    make_run(project, "c", "failed", config={"dims": [1, 2], "amp": True, "opt": None})
    make_run(project, "d", config={"batch_size": "1e1"}, metrics={"loss": -9.5})
    expected = {
        "batch-size>=10": "bd",
        "batch_size = 8.0": "a",
        "batch_size=8,10": "ad",
        "opt=sgd,m": "b",
        "opt~AD": "a",
        "opt!=adam": "bcd",
        "opt=none": "cd",
        "opt>b": "b",
        "dims=[1, 2]": "c",
        "amp=true": "c",
        "state!=completed": "c",
        "started_at>2000": "abcd",
        "loss<100": "bd",
        "loss=nan": "a",
        "loss=": "c",
        "loss<-1": "d",
    }
    assert {where: names(project, where=where) for where in expected} == expected
    orders = [names(project, sort=sort) for sort in ("loss", "-loss", "-state,-batch_size")]
    assert orders == ["dbac", "bdac", "cbda"]


def test_a_name_that_two_columns_have_reaches_both(project):
    config = {"lr": 1, "loss": "mse", "name": "x"}
    metrics = {"lr": 0.5, "loss": 2, "loss_sd": 7}
    make_run(project, "a", config=config, params={"n": "4"}, metrics=metrics)
    table = ask(project, columns="lr,metrics.lr,loss,config.loss,name,config.name")
    assert table.rows == [[1, 0.5, 2, "mse", "a", "x"]]
    assert table.notes == ["loss is the metric; the setting of that name is config.loss"]
    assert ask(project, group_by="n", columns="loss*", sort="loss_sd").records() == [
        {"config.n": 4, "n": 1, "incomplete": 0, "loss": 2, "loss_sd": None}
        | {"metrics.loss_sd": 7, "metrics.loss_sd_sd": None}
    ]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"sort": "val_los"}, "no column 'val_los'; did you mean val_loss"),
        ({"columns": "best.acc"}, "did you mean best.val_acc"),
        ({"group_by": "optim"}, "did you mean optim.lr"),
        ({"where": "zzz=1"}, "the settings are lr, seed"),
        ({"where": "lr"}, "takes a column"),
        ({"where": "lr=>1"}, "takes a column"),
        ({"where": "lr<low"}, "takes a number"),
        ({"where": "lr=1e-3 and seed=0"}, "its own --where"),
        ({"sort": "lr,,seed"}, "names with commas"),
        ({"sweep": "t"}, "the sweeps are s"),
    ],
)
def test_a_bad_query_gets_one_line(sweep, query, message):
    with pytest.raises(GuardError, match=rf"^.*{message}.*\Z"):
        ask(sweep, **query)


def test_csv_keeps_numbers_as_numbers_and_text_as_text(project):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "+a", 'say "é", and\nmore', "\x1b[2J\r=1", "-5"]
    values = [-0.5, "NaN", "-Infinity", "Infinity", -3, -1e-9, 1]
    for text, value in zip(texts, values, strict=True):
        make_run(project, config={"=note": text}, metrics={"reward": value})
    data = project.guard("ls", "--csv", "--columns", "*note,reward", text=False).stdout
    header, *rows = csv.reader(io.StringIO(data.decode("utf-8-sig")))
    assert data.startswith(b"\xef\xbb\xbf") and header == ["'=note", "reward"]
    safe = ["'=1+1", "' @SUM(A1)", "'-2+3", "'+a", texts[4], r"\x1b[2J\r=1", "-5"]
    assert [row[0] for row in rows] == safe
    assert not any(row[1].startswith(("-i", "-I", "'")) for row in rows)
    read = pandas.read_csv(io.BytesIO(data)).reward
    assert list(read) == pytest.approx(list(map(float, values)), nan_ok=True)


def point(step, **values):
    return Point(step=step, values=values, time_s=0, source="logged")


def test_best_values_follow_the_history_with_or_without_their_record(project):
    run = make_run(project, metrics={"val_loss": "NaN", "val_acc": 0.6, "kl": 2, "mae": "NaN"})
    series = Series(run, 1)
    for step, (loss, accuracy) in enumerate([(0.5, 0.5), (0.2, 0.9), (math.nan, 0.6)]):
        series.add(point(step, val_loss=loss, val_acc=accuracy, kl=step, mae=math.nan))
        series.save()
        series.save_latest(sync=False)

    def best():
        return ask(project, columns="best.val_loss,best.val_acc,max.kl,min.val_acc").rows[0]

    lines = run.metrics_file.read_bytes()
    run.metrics_file.write_bytes(b" " * len(lines))  # so only the record can answer
    assert best() == [0.2, 0.9, 2, 0.5]
    assert best_values(run, run.read_manifest()) == {"val_loss": 0.2, "val_acc": 0.9}
    assert math.isnan(ask(project, columns="best.mae").rows[0][0])
    run.metrics_file.write_bytes(lines)
    points = list(history.read_all(run))
    points[1].superseded = True
    history.rewrite(run, points)
    assert best() == [0.5, 0.6, 2, 0.5]
    run.metric_ranges_file.unlink()
    assert best() == [0.5, 0.6, 2, 0.5]
    with pytest.raises(GuardError, match=r"min\.kl or max\.kl"):
        ask(project, sort="best.kl")


def test_a_metric_that_the_manifest_has_no_room_for_is_a_column_too(project):
    series = Series(run := make_run(project), 1)
    series.add(point(1, **{f"m{number}": number for number in range(60)}))
    series.save_latest(sync=False)
    update(run, metrics=series.summary())
    assert ask(project, columns="m59").rows == [[59]]


@given(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=9))
def test_means_and_deviations_agree_with_the_standard_librarys(values):
    expected = statistics.mean(values), statistics.stdev(values)
    assert mean_and_deviation(values) == pytest.approx(expected, abs=1e-6)
    assert all(map(math.isnan, mean_and_deviation([*values, math.nan])))


def test_all_projects_are_listed_from_the_home_folder(project, tmp_path):
    home = tmp_path / "home"
    project.env["HOME"] = str(home)
    make_run(project, "earlier-release")
    (home / "code/old").mkdir(parents=True)
    project.runs_dir.rename(home / "code/old/guard-runs")
    project.guard("exec", "--name", "new", "true")
    listed = project.guard("ls", "--all-projects", cwd=home).stdout.splitlines()[1:]
    assert [line.split()[0] for line in listed] == ["~/code/old", str(project.path)]
    assert "--all-projects" in project.guard("ls", cwd=home).stderr
    shutil.rmtree(project.runs_dir)
    assert [run["name"] for run in project.json("ls", "--all-projects", cwd=home)] == [
        "earlier-release"
    ]
    assert len(list(tmp_path.glob("state/guard/*/projects/*"))) == 1
