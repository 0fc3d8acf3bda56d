import math
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from guard.views.plots import BINS, downsample
from guard.views.timeline import Curve, read_timeline

from guard.core import clock, jsonio
from guard.core.units import GIB
from guard.metrics.history import Point, to_record
from guard.runs.records import Attempt, Event, Gpu, Reason
from guard.views.run_view import view_run

from support.records import add_checkpoint, make_run, update

START_S = 1_790_000_000
HOSTILE = '</svg></title><script src="//x.invalid/a"></script> $\\frac{$ &amp; _模型'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else "", data))


def started_run(project, name="train"):
    started_at = clock.stamp(START_S)
    return make_run(project, name, attempts=[Attempt(number=1, started_at=started_at)])


def line(at_s, state="running", attempt=1, watts=(300.0,), **fields):
    gpus = [Gpu(uuid=f"GPU-{n}", temperature_c=60.0, power_w=w) for n, w in enumerate(watts)]
    time = clock.stamp(START_S + at_s)
    return {
        "time": time,
        "attempt": attempt,
        "state": state,
        "ram_bytes": GIB,
        "gpus": gpus,
    } | fields


def log(run, name, values):
    points = (
        Point(step=step, values={name: value}, time_s=START_S + step, source="logged")
        for step, value in enumerate(values)
    )
    jsonio.append_line(run.metrics_file, *map(to_record, points))


def test_energy_is_integrated_over_all_cards_and_not_across_gaps(project):
    run = started_run(project)
    jsonio.append_line(
        run.history_file,
        *(line(0, watts=(100.0, 100.0)), line(10, "paused", watts=(300.0, 100.0))),
        *(line(15, "paused", watts=(300.0, 100.0)), line(20, watts=(300.0, 100.0))),
        *(line(25, watts=(None,)), line(30, "failed")),
        *(line(40, attempt=2), line(50, attempt=2), line(5000, attempt=2)),
    )
    timeline = read_timeline(view_run(run))
    assert timeline.energy_kwh == pytest.approx((300 * 10 + 400 * 10 + 300 * 10) / 3.6e6)
    assert (timeline.pauses, timeline.gaps) == ([(10, 20)], [(30, 40), (50, 5000)])
    drawn = downsample(timeline.readings["power"]).mean
    nan = math.nan
    np.testing.assert_equal(drawn, [200, 400, 400, 400, nan, 300, nan, 300, 300, nan, 300])


def test_downsampling_keeps_the_highest_and_the_lowest():
    series = Curve()
    for x in range(20_000):
        series.add(x, {777: -5, 778: math.inf}.get(x, 1), 0, peak=9 if x == 12_345 else None)
    binned = downsample(series)
    assert len(binned.x) == BINS
    assert (binned.low.min(), binned.high.max()) == (-5, 9)


def test_a_week_makes_a_small_page_with_its_peak_pauses_and_energy(project):
    run = started_run(project)
    week = (line(at_s, "running" if at_s % 3600 else "paused") for at_s in range(0, 604_801, 30))
    jsonio.append_line(run.history_file, *week, line(604_801, peaks={"temperature_c": 86}))
    log(run, "loss", [1 / n for n in range(1, 5000)])
    add_checkpoint(run, run.output_dir / "a.pt", written_at=clock.stamp(START_S + 999))
    path = project.path / project.guard("report").stdout.strip()
    text = path.read_text()
    assert path.parent == run.path and len(text) < 300_000
    for fact in ("86 °C", "50.4 kWh", "integrated from", "169×", 'id="pauses"', 'id="checkpoints"'):
        assert fact in text


def test_hostile_words_stay_text_and_the_page_asks_for_nothing(project):
    run, other = started_run(project), started_run(project, "other")
    reason = Reason("exit", HOSTILE)
    update(run, name=HOSTILE, reason=reason, command=[HOSTILE], config={HOSTILE: {"lr": HOSTILE}})
    jsonio.append_line(run.history_file, line(0), line(5))
    event = Event(time=HOSTILE, attempt=1, event=HOSTILE, message=HOSTILE)
    jsonio.append_line(run.events_file, event)
    for name in ("$\\frac{$ </text><script>", "$x$"):
        log(run, name, [1, math.nan, 1e308, -math.inf, 2])
    secret = "hf_" + "aB3x" * 9
    run.log_file.write_bytes(
        f"10%\r\x1b[31m{HOSTILE}\x1b[0m\nHF_TOKEN={secret}\n".encode() + b"\xff"
    )
    project.write("matplotlibrc", "text.usetex: True")

    done = project.guard("report", run.id, other.id, "-o", "-")
    page = Page(done.stdout)
    assert "$x$ is first NaN or infinite at step 1." in done.stdout
    assert not done.stderr and secret not in done.stdout
    assert not {"script", "img", "image", "iframe", "a", "object"} & set(page.tags)
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    links += re.findall(r"url\((.)", done.stdout)
    assert all(link.startswith(("#", "data:")) for link in links)
    assert ("title", f"{HOSTILE}, other") in page.texts
    assert {("text", "$x$"), ("text", "$\\frac{$ </text><script>")} <= set(page.texts)
    assert any(tag == "pre" and text.startswith(HOSTILE) for tag, text in page.texts)


def test_a_report_replaces_only_an_earlier_report(project):
    started_run(project)
    mine = project.write("notes.html", "mine")
    assert "--force" in project.guard("report", "-o", "notes.html", expect=1).stderr
    assert mine.read_text() == "mine"
    mine.write_text("<!doctype html>\n<!-- guard report -->\nolder")
    project.guard("report", "-o", "notes.html")
    assert "No readings yet" in mine.read_text()


def test_without_matplotlib_it_says_what_to_install(project):
    code = "import sys; sys.modules['matplotlib'] = None; from guard.cli.main import main; main()"
    command = [sys.executable, "-c", code, "report"]
    done = subprocess.run(
        command, cwd=project.path, env=project.env, capture_output=True, text=True
    )
    assert done.returncode == 1 and 'pip install ".[plots]"' in done.stderr


def test_a_large_sweep_gets_a_report_of_its_best_eight_and_says_so(project):
    runs = [started_run(project, f"run{number}") for number in range(10)]
    for number, run in enumerate(runs):
        update(run, sweep="s", state="failed" if number == 9 else "completed")
        log(run, "val_acc", [number])
    done = project.guard("report", "--sweep", "s", "-o", "-")
    assert [run.id in done.stdout for run in runs] == [False, *[True] * 8, False]
    note = "Of the 10 runs of s, this shows the best 8 that completed, by the highest val_acc"
    assert note in done.stdout and note in done.stderr
