from msgspec.structs import replace

from guard.core import jsonio
from guard.metrics import history
from guard.metrics.history import Point, to_record
from guard.remotes.wandb.rows import RowReader, RowsTaken
from guard.runs.records import Attempt, Gpu, Manifest, Status
from guard.runs.run import RunFolder

TIME = "2026-01-01T00:00:00.000Z"
ATTEMPTS = [Attempt(number=1, started_at=TIME, duration_s=100), Attempt(number=2, started_at=TIME)]
MANIFEST = Manifest(
    run_id="id", name="n", state="running", command=[], cwd="/", started_at=TIME, attempts=ATTEMPTS
)


def losses(*steps, source="output", time_s=1.0):
    return [Point(step=step, values={"loss": 1}, time_s=time_s, source=source) for step in steps]


def new_steps(rows):
    return [row.get("guard/step") for row in rows.new()]


def test_a_line_that_is_half_written_waits_for_its_end(tmp_path):
    rows = RowReader(run := RunFolder(tmp_path), MANIFEST, RowsTaken())
    assert new_steps(rows) == []
    data = b"".join(jsonio.encode(to_record(point)) for point in losses(1, 2))
    run.metrics_file.write_bytes(b"damaged\n" + data[:-9])
    assert new_steps(rows) == [1]
    with run.metrics_file.open("ab") as file:
        file.write(data[-9:])
    assert new_steps(rows) == [2]


def test_steps_that_repeat_or_go_back_are_all_given_and_only_once(tmp_path):
    rows = RowReader(run := RunFolder(tmp_path), MANIFEST, taken := RowsTaken())
    history.rewrite(run, losses(1, 2, 1, None))
    assert new_steps(rows) == [1, 2, 1, None]
    history.rewrite(run, losses(1, 2, 1, None, None, 2))
    restored = jsonio.decode(jsonio.encode(taken), RowsTaken)
    assert new_steps(RowReader(run, MANIFEST, restored)) == new_steps(rows) == [None, 2]


def test_a_better_source_adds_only_the_steps_that_the_worse_one_had_not_reached(tmp_path):
    rows = RowReader(run := RunFolder(tmp_path), MANIFEST, RowsTaken())
    history.rewrite(run, losses(1, 2))
    assert new_steps(rows) == [1, 2]
    history.rewrite(run, losses(1, 2, 3, source="csv", time_s=2) + losses(4, time_s=3))
    assert new_steps(rows) == [3, 4]


def test_superseded_points_are_named_and_held_back_until_the_run_returns_to_them(tmp_path):
    rows = RowReader(run := RunFolder(tmp_path), MANIFEST, RowsTaken())
    history.rewrite(run, losses(1) + [replace(p, superseded=True) for p in losses(2, 3)])
    assert new_steps(rows) == [1]
    assert rows.facts(MANIFEST)["summary"]["guard_run/superseded"] == "attempt 1: steps 2 to 3"
    history.rewrite(run, losses(1, 2, 3))
    assert new_steps(rows) == [2, 3]
    assert rows.facts(MANIFEST)["summary"]["guard_run/superseded"] == ""


def test_readings_count_time_across_attempts_and_leave_out_what_is_unknown(tmp_path):
    gpus = [Gpu(uuid="GPU-a", index=1, temperature_c=70)]
    status = Status(run_id="id", attempt=2, state="running", time=TIME, elapsed_s=5, gpus=gpus)
    jsonio.append_line((run := RunFolder(tmp_path)).history_file, status)
    [row] = RowReader(run, MANIFEST, RowsTaken()).new()
    assert {key: value for key, value in row.items() if "readings" in key} == {
        "guard_readings/elapsed_s": 105,
        "guard_readings/paused_s": 0,
        "guard_readings/gpu1_temperature_c": 70,
    }
