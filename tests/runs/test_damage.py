"""One run's damaged record is refused as it is read, and ends no command about another run."""

import json
from datetime import date, timedelta

import pytest
from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.records import Process, Stamp
from guard.runs.run import RecordError
from guard.views.table.summaries import summaries

from support.records import add_checkpoint, make_run, set_status, update
from support.transfers import make_run as make_ended_run


def test_a_time_is_accepted_exactly_if_the_calendar_has_that_day():
    real = {str(date(2023, 1, 1) + timedelta(days)) for days in range(731)}
    for day in (f"{y}-{m:02}-{d:02}" for y in (2023, 2024) for m in range(14) for d in range(33)):
        text = jsonio.encode(f"{day}T23:59:59.999Z")
        if day in real:
            assert clock.epoch_s(jsonio.decode(text, Stamp))
        else:
            with pytest.raises(ValueError, match=r"^a value is not a time$"):
                jsonio.decode(text, Stamp)


@pytest.mark.parametrize(
    "damage",
    [
        {"ended_at": "soon"},
        {"started_at": "0001-01-01T00:00:00"},
        {"cwd": "/a\0b"},
        {"duration_s": 1e308},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_a_value_that_cannot_be_used_is_found_by_the_reader(project, damage):
    update(run := make_run(project), **damage)
    with pytest.raises(RecordError, match=rf"is damaged: .*\$\.{next(iter(damage))}"):
        run.read_manifest()


@pytest.mark.parametrize("damage", ["folder", "loop", "binary", "date", "size"])
def test_the_manifest_stands_in_for_a_damaged_ledger(project, damage):
    run = make_run(project)
    add_checkpoint(run, project.path / "last.pt")
    [checkpoint] = run.read_manifest().checkpoints
    ledger, line = run.checkpoints_file, jsonio.to_plain(checkpoint)
    ledger.unlink(missing_ok=True)
    {
        "folder": ledger.mkdir,
        "loop": lambda: ledger.symlink_to(ledger.name),
        "binary": lambda: ledger.write_bytes(bytes(range(256))),
        "date": lambda: ledger.write_text(json.dumps(line | {"written_at": ""}) + "\n"),
        "size": lambda: ledger.write_text(json.dumps(line | {"size_bytes": 10**400}) + "\n"),
    }[damage]()
    assert recorded_checkpoints(run) == [checkpoint]


def test_lost_runs_that_are_damaged_are_listed_with_the_others(project):
    lost = [make_run(project, state="running", options={"keep": {}}) for _ in range(3)]
    for run in lost:
        [attempt] = run.read_manifest().attempts
        attempt.supervisor = replace(attempt.supervisor, process=Process(pid=1, start_ticks=-1))
        attempt.supervisor.control = "guard-gone"
        update(run, attempts=[attempt])
    set_status(lost[0], time="soon")
    lost[1].history_file.mkdir()
    lost[2].events_file.mkdir()
    good = make_ended_run(project.runs_dir)
    states = {summary.run_id: summary.state for summary in summaries(project.runs_dir)}
    assert (states.pop(good.id), states.pop(lost[0].id)) == ("failed", "lost")
    assert states.keys() == {lost[1].id, lost[2].id}
