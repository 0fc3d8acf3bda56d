from guard.runs.records import Parent, Reason

from support.records import ago, make_run, set_status, update
from support.screen import on_terminal, uncoloured_lines


def test_runs_are_listed_oldest_first_with_how_they_ended(project):
    make_run(project, "a", metrics={"acc": 0.9, "loss": "NaN"})
    make_run(project, "b", "failed", reason=Reason("exit", "it raised"), exit_code=3)
    set_status(make_run(project, "c", "running"), "paused", reason=Reason("disk", "full"))
    set_status(make_run(project, "d", "running", host="far"), time=ago(3600), metrics={"loss": 2})
    assert project.guard("ls").stdout.splitlines() == [
        "RUN                          STATE                 TOOK  AGE  METRICS",
        "20261225-000000__a__3f9c2ab  completed       2 h 14 min  3 h  loss=NaN acc=0.9",
        "20261225-000001__b__3f9c2ab  failed: exit 3  2 h 14 min  3 h",
        "20261225-000002__c__3f9c2ab  paused: disk    1 min 30 s  3 h",
        "20261225-000003__d__3f9c2ab  stale           1 min 30 s  3 h  loss=2",
    ]


def test_an_unreadable_run_is_explained_and_hides_no_other(project):
    make_run(project).manifest_file.write_text("{")
    update(make_run(project), schema_version=99)
    update(make_run(project), started_at="yesterday")
    make_run(project).manifest_file.unlink()
    make_run(project)
    listed = project.guard("ls")
    assert listed.stdout.count("unreadable") == 4
    assert "completed" in listed.stdout.splitlines()[-1]
    causes = ["is damaged", "upgrade guard", "is not a time", "No such file"]
    assert all(map(str.__contains__, listed.stderr.splitlines(), causes))
    assert [run["state"] for run in project.json("ls")] == [None] * 4 + ["completed"]


def test_no_runs_is_said_and_is_not_an_error(project):
    listed = project.guard("ls")
    assert (listed.stdout, "no runs" in listed.stderr) == ("", True)
    assert project.json("ls") == []


def test_a_terminal_gets_colour_and_lines_that_fit(project):
    metrics = {f"metric{number}": 0.5 for number in range(20)} | {"loss": 0.25}
    make_run(project, "long" * 12, "stopped", reason=Reason("system_ram", "short"), metrics=metrics)
    output = on_terminal(project, "ls")
    assert "\x1b[33mstopped: system_ram" in output
    assert "loss=0.25" in output
    assert max(map(len, uncoloured_lines(output))) <= 80
    assert "\x1b" not in on_terminal(project, "ls", NO_COLOR="1")


def test_the_tree_sets_each_run_under_its_parent(project):
    root = make_run(project, "a")
    branch = make_run(project, "b", parent=Parent(run_id=root.id, kind="branch", step=400))
    make_run(project, "c", parent=Parent(run_id="removed", kind="eval"))
    make_run(project, "d", parent=Parent(run_id=root.id, kind="replay"))
    make_run(project, "e", parent=Parent(run_id=branch.id, kind="eval", step=9))
    loop = make_run(project, "f")
    update(loop, parent=Parent(run_id=loop.id, kind="branch"))
    lines = project.guard("ls", "--tree").stdout.splitlines()[1:]
    assert [line.partition("completed")[0].rstrip() for line in lines] == [
        "20261225-000000__a__3f9c2ab",
        "├ branch @400: 20261225-000001__b__3f9c2ab",
        "│ └ eval @9: 20261225-000004__e__3f9c2ab",
        "└ replay: 20261225-000003__d__3f9c2ab",
        "20261225-000002__c__3f9c2ab (eval of removed)",
        f"{loop.id} (branch of {loop.id})",
    ]
    assert [run["depth"] for run in project.json("ls", "--tree")] == [0, 1, 2, 1, 0, 0]
