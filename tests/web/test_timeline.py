import math

import numpy as np
import pytest

from guard.core import jsonio
from guard.metrics import history
from guard.metrics.history import Point
from guard.web.charts import Subject, metric_charts
from guard.web.timeline import MetricCurves, ReadingCurves, Timelines

from support.pages import START_S, log, started_run, status_line

nan = math.nan


def losses(reader):
    return reader.update().curves["loss"].bins.mean.tolist()


def test_energy_is_integrated_over_all_cards_and_not_across_gaps(project):
    run, line = started_run(project), status_line
    jsonio.append_line(
        run.history_file,
        *(line(0, watts=(100.0, 100.0)), line(10, "paused", watts=(300.0, 100.0), step=7)),
        line(15, "paused", watts=(300.0, 100.0)),
    )
    readings = ReadingCurves(run).update()
    jsonio.append_line(
        run.history_file,
        *(line(20, watts=(300.0, 100.0)), line(25, watts=(None,)), line(30, "failed")),
        *(line(40, attempt=2), line(50, attempt=2), line(5000, attempt=2)),
    )
    readings.update()
    assert readings.energy_kwh == pytest.approx((300 * 10 + 400 * 10 + 300 * 10) / 3.6e6)
    assert (readings.pauses, readings.gaps) == ([(10, 20, 7)], [(30, 40), (50, 5000)])
    drawn = readings.curves["power"].bins.mean
    np.testing.assert_equal(drawn, [200, 400, 400, 400, nan, 300, nan, 300, 300, nan, 300])


def test_each_line_is_read_once_when_it_is_whole_and_a_resume_replaces_them(project):
    log(run := started_run(project), "loss", [3, 2])
    reader = MetricCurves(run, ["loss"], "step")
    whole = run.metrics_file.read_bytes()
    run.metrics_file.write_bytes(whole[:-9])
    assert losses(reader) == [3]
    run.metrics_file.write_bytes(whole)
    assert losses(reader) == losses(reader) == [3, 2]
    first, second = history.read_all(run)
    second.superseded = True
    history.rewrite(run, [first, second])
    log(run, "loss", [5, 4], first_step=1)
    assert losses(reader) == [3, 5, 4]


@pytest.mark.parametrize("axis", ["step", "time"])
@pytest.mark.parametrize(
    "damage",
    [b"\0" * 600_000, b'{"step": 1, "lo', b"[1]", b'{"loss": 9}', b'{"step": [], "loss": {}}'],
    ids=range(5),
)
def test_a_damaged_line_costs_only_itself(project, axis, damage):
    log(run := started_run(project), "loss", [3])
    run.metrics_file.write_bytes(run.metrics_file.read_bytes() + damage)
    log(run, "loss", [1], first_step=2)
    assert losses(MetricCurves(run, ["loss"], axis)) == [3, 1]


def test_a_line_by_time_breaks_between_attempts(project):
    log(run := started_run(project), "loss", [3, 2])
    log(run, "loss", [1], first_step=9, attempt=2)
    np.testing.assert_equal(losses(MetricCurves(run, ["loss"], "time")), [3, 2, nan, 1])


def test_a_metric_with_no_steps_is_drawn_by_time(project):
    log(run := started_run(project), "loss", [3, nan])
    history.append(run, [Point(step=None, values={"acc": 1}, time_s=START_S + 60, source="output")])
    subjects = [Subject("a", "", [run])]
    loss, acc = metric_charts(Timelines(), subjects, ["loss", "acc", "absent"], "step", {})
    assert (loss.axis, acc.axis, acc.x.tolist()) == ("step", "time", [60])
    assert loss.notes == ["loss is first NaN or infinite at step 1."]
