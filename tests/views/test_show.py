import shlex

from guard.core import jsonio
from guard.runs.records import Event, Input, Peaks, Reason

from support.records import add_checkpoint, ago, make_run, set_status, update
from support.screen import on_terminal, uncoloured_lines


def next_commands(output):
    return [shlex.split(line) for line in output.partition("\nNext\n")[2].splitlines()]


def test_a_stopped_run_is_told_whole_with_commands_that_work(project):
    reason = Reason("ram", "the run holds too much", "Lower the batch size.")
    facts = {"peaks": Peaks(ram_bytes=2**31), "metrics": {"loss": 0.5}, "warnings": ["disk is low"]}
    run = make_run(project, state="stopped", reason=reason, command=["t.py", "a b"], **facts)
    for step in range(10):
        add_checkpoint(run, project.path / f"out/{step}.pt", step=step)
    add_checkpoint(run, project.path / "out/cut.pt", state="torn", problem="it ends early")
    jsonio.append_line(
        run.events_file, Event(time=ago(0), attempt=1, event="paused", message="hot")
    )
    output = project.guard("show").stdout
    for words in (
        "stopped after 2 h 14 min",
        "the run holds too much",
        "Lower the batch size.",
        "t.py 'a b'",
        "RAM 2 GiB",
        "loss=0.5",
        "and 3 earlier",
        "cut.pt: it ends early",
        "Last good   out/9.pt, step 9",
        "paused: hot",
        "disk is low",
    ):
        assert words in output
    assert [command[1] for command in next_commands(output)] == ["logs", "verify"]
    for command in next_commands(output):
        project.guard(*command[1:])


def test_a_checkpoint_deleted_since_the_run_is_not_offered_as_good(project):
    run = make_run(project)
    add_checkpoint(run, project.path / "1.pt")
    add_checkpoint(run, project.path / "2.pt")
    (project.path / "2.pt").unlink()
    assert "Last good   1.pt" in project.guard("show").stdout


def test_a_run_kept_elsewhere_is_named_by_its_folder(project):
    run = make_run(project, state="paused")
    set_status(run, "paused", reason=Reason("user", "paused by hand"))
    project.runs_dir.rename(project.path / "my runs")
    output = project.guard("show", "--runs-dir", "my runs").stdout
    assert next_commands(output) == [["guard", "resume", f"my runs/{run.id}"]]


def test_users_text_stays_text_and_is_wrapped_to_the_terminal(project):
    reason = Reason("exit", "[red]KeyError \x1b[2J" + " and so on" * 20)
    run = make_run(project, state="failed", reason=reason, command=["t.py", "\x1b]0;title\x07"])
    add_checkpoint(run, project.path / "caf\udce9\n.pt")
    lines = uncoloured_lines(on_terminal(project, "show"))
    output = "\n".join(lines)
    assert "\x1b" not in output
    assert "[red]KeyError \\x1b[2J" in output
    assert "caf\\xe9\\n.pt" in output
    assert max(len(line) for line in lines if str(project.path) not in line) <= 80


def test_json_is_the_manifest(project):
    run = make_run(project)
    assert project.json("show", "train") == project.manifest(run.path) | {"stale": False}


def test_a_newer_guards_run_gets_one_clear_line(project):
    update(make_run(project), schema_version=99)
    [line] = project.guard("show", expect=1).stderr.splitlines()
    assert "upgrade guard" in line


def test_a_sweeps_run_shows_its_params_its_pin_and_the_hashes_of_its_inputs(project):
    data = Input(kind="data", path=str(project.path / "data"), sha256="ab" * 32, file_count=3)
    make_run(project, sweep="search", params={"lr": "1e-3"}, pin="0a", inputs=[data])
    output = project.guard("show").stdout
    for words in ("search", "lr=1e-3", "pinned at submission", "data  3 files", "ab" * 32):
        assert words in output
