import math
import re
import subprocess
import sys

import pytest

from guard.core import clock, jsonio
from guard.runs.records import Event, Reason

from support.pages import HOSTILE, START_S, Page, log, started_run, status_line, sweep_of
from support.records import add_checkpoint, update


@pytest.mark.slow
def test_a_week_makes_a_small_page_with_its_peak_pauses_and_energy(project):
    run = started_run(project)
    week = (
        status_line(at_s, "running" if at_s % 3600 else "paused") for at_s in range(0, 604_801, 30)
    )
    jsonio.append_line(run.history_file, *week, status_line(604_801, peaks={"temperature_c": 86}))
    log(run, "loss", [1 / n for n in range(1, 5000)])
    add_checkpoint(run, run.output_dir / "a.pt", written_at=clock.stamp(START_S + 999))
    path = project.path / project.guard("report").stdout.strip()
    text = path.read_text()
    assert path.parent == run.path and len(text) < 300_000
    for fact in ("86 °C", "50.4 kWh", "integrated from", "169×", 'id="pauses"', 'id="saved"'):
        assert fact in text


def test_hostile_words_stay_text_and_the_page_asks_for_nothing(project):
    run, other = started_run(project), started_run(project, "other")
    reason = Reason("exit", HOSTILE)
    update(run, name=HOSTILE, reason=reason, command=[HOSTILE], config={HOSTILE: {"lr": HOSTILE}})
    jsonio.append_line(run.history_file, status_line(0), status_line(5))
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
    assert "$x$ is first NaN or infinite at step 1 in" in done.stdout
    assert not done.stderr and secret not in done.stdout
    assert not {"script", "img", "image", "iframe", "a", "object"} & set(page.tags)
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    links += re.findall(r"url\((.)", done.stdout)
    assert all(link.startswith(("#", "data:")) for link in links)
    assert ("title", f"{HOSTILE}, other") in page.texts
    assert {("text", "$x$"), ("text", "$\\frac{$ </text><script>")} <= set(page.texts)
    assert any(tag == "pre" and text.lstrip().startswith(HOSTILE) for tag, text in page.texts)


@pytest.mark.slow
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


def test_a_sweep_gets_the_means_of_its_completed_runs_and_a_row_for_every_run(project):
    runs = sweep_of(project, rates=("0.3", "0.1", "0.2"))
    update(runs[0], state="failed")
    done = project.guard("report", "--sweep", "s", "-o", "-")
    page = Page(done.stdout)
    assert "lr=0.1 3 0 1.1 1 lr=0.2 3 0 1.2 1 lr=0.3 2 1 1.8 0.7071" in page.text
    assert "incomplete, and so in no mean: 1 failed" in page.text
    assert all(run.id in page.text for run in runs) and "script" not in page.tags
    assert page.text.index(runs[0].id) > max(page.text.index(run.id) for run in runs[1:])
    assert done.stdout.count("PolyCollection_") == 3  # a band for each group
    by_seed = project.guard("report", "--sweep", "s", "--group-by", "seed", "-o", "-")
    assert "seed=0 2 1 0.15" in Page(by_seed.stdout).text
