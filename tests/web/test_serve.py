"""`guard serve`, asked over HTTP. test_browser.py has what needs a browser."""

import socket
import stat
import subprocess
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from guard.core.units import GIB
from guard.provenance import fingerprints
from guard.runs.records import Attempt, Frame, Gpu, Hang, Limits, Reason, Stack
from guard.runs.run import this_supervisor

from support.nvml import Cards
from support.pages import HOSTILE, Page, Server, log, started_run, sweep_of
from support.records import add_checkpoint, ago, make_run, set_status, update
from support.waiting import wait_for


def test_it_needs_its_token_and_its_own_name_and_only_reads(project):
    run = started_run(project)
    server = Server(project, "--allow-host", "Box.example")
    [listener] = psutil.Process(server.process.pid).net_connections()
    assert listener.laddr.ip == "127.0.0.1"
    for path in ("/", "/charts", f"/runs/{run.id}", f"/runs/{run.id}/charts", "/static/page.js"):
        assert server.ask(path).status == 200
        assert {server.ask(path, token=wrong).status for wrong in ("", "é", "0" * 32)} == {403}
        assert server.ask(path, "POST").status == 405
    own = "localhost:9", "[::1]:8470", "box.example"
    others = "site.example", "127.0.0.1.site.example", "192.0.2.1", "[", ""
    statuses = [server.ask(headers={"Host": host}).status for host in (*own, *others)]
    assert statuses == [200] * len(own) + [403] * len(others)
    known = {"If-None-Match": server.ask("/charts").headers["ETag"]}
    assert server.ask("/charts", headers=known).status == 304
    assert server.stop() == 0


@pytest.mark.slow
def test_an_address_outlasts_its_server_until_the_token_is_replaced(project):
    first, second, renewed = Server(project), Server(project), Server(project, "--new-token")
    assert first.token == second.token != renewed.token
    [file] = Path(project.env["XDG_STATE_HOME"]).rglob("serve.token")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert first.ask().status == 403


def test_a_port_that_is_taken_gets_one_line(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = project.guard("serve", "--port", taken.getsockname()[1], expect=1)
    assert done.stderr.endswith("is taken; for any free one, give --port 0\n")


def test_no_request_reaches_a_file_outside_the_runs(project):
    run, linked = started_run(project), started_run(project, "linked")
    private = project.write("private/output.log", "private words")
    (private.parent / "manifest.json").write_bytes(run.manifest_file.read_bytes())
    linked.log_file.symlink_to(private)
    (project.runs_dir / "link__x").symlink_to(private.parent)
    server = Server(project)
    keys = (
        "../private",
        "..%2Fprivate",
        "%2E%2E",
        "link__x",
        linked.id,
        f"{run.id}%00",
        private.parent,
    )
    for path in (*(f"/runs/{key}" for key in keys), "/static/../app.py", "/static/..%2Fapp.py"):
        answer = server.ask(path)
        assert answer.status in (404, 422) and "private words" not in answer.body
    assert "unreadable" in server.text()


def test_a_project_that_is_away_for_a_while_is_not_forgotten(project, tmp_path):
    started_run(project, "kept")
    project.guard("ls")
    project.path.rename(tmp_path / "away")
    server = Server(project, "--all-projects", cwd=tmp_path)
    assert "No runs yet" in server.text()
    (tmp_path / "away").rename(project.path)
    wait_for(lambda: "kept" in server.text())


def test_a_lost_run_is_shown_as_lost_and_no_record_changes(project):
    dead = replace(this_supervisor(), boot_id="earlier")
    lost = make_run(
        project, "lost", "running", attempts=[Attempt(number=1, started_at=ago(9), supervisor=dead)]
    )
    lost.lock_file.touch()
    failed = make_run(project, "failed", "failed", reason=Reason("exit", "it exited with status 1"))
    add_checkpoint(failed, failed.output_dir / "last.pt", step=3)
    (project.runs_dir / "damaged__x").mkdir()

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in project.path.rglob("*")}

    before, server = contents(), Server(project)
    overview = server.text()
    assert "2 things need a look" in overview and "s ago: the machine went down" in overview
    assert "failed failed 46 min ago: it exited with status 1" in overview
    assert "damaged__x unreadable" in overview
    assert f"guard show {lost.id}" in server.text(f"/runs/{lost.id}")
    assert "its date or size has changed" in server.text(f"/runs/{failed.id}")
    assert "manifest.json" in server.ask("/runs/damaged__x").body
    assert server.charts() == server.charts(f"/runs/{lost.id}") == {}
    assert contents() == before


def test_a_lost_run_has_its_last_values_and_is_news_for_a_night(project):
    dead = replace(this_supervisor(), boot_id="earlier")
    attempts = [Attempt(number=1, started_at=ago(90_000), supervisor=dead)]
    run = make_run(project, "lost", "running", attempts=attempts, metrics={"loss": 9})
    set_status(run, time=ago(80_000), elapsed_s=700, metrics={"loss": 0.1})
    text = Server(project).text()
    assert "All is well" in text and "lost lost 0.1 11 min 40 s" in text


def test_a_failure_is_news_until_its_name_is_started_again(project):
    def failed(name, **fields):
        return make_run(project, name, "failed", reason=Reason("exit", f"{name} broke"), **fields)

    failed("retried"), make_run(project, "retried", started_at=ago(60), ended_at=ago(1))
    failed("beside"), make_run(project, "beside")
    make_run(project, "diverged", metrics={"loss": "NaN"})
    notebook = make_run(project, "notebook", "running")
    notebook.lock_file.touch()
    set_status(notebook, time=ago(600))
    verdict = Server(project).text().partition("Machine")[0]
    assert verdict.endswith(
        "2 things need a look 1 run live diverged completed 46 min ago: its loss is NaN "
        "beside #1 failed 46 min ago: beside broke "
    )


def test_a_line_keeps_its_colour_and_a_link_all_its_picks(project):
    runs = [started_run(project, f"{number}{'long' * 20}") for number in range(60)]
    for run in runs[:3]:
        log(run, "loss", [1])
    server = Server(project)

    def colours(*numbers):
        lines = server.charts(pick=[runs[number].id for number in numbers])["loss"]["lines"]
        return [line["colour"] for line in lines]

    assert colours(0, 1, 2)[1:] == colours(1, 2) == colours(2, 1)[::-1]
    links = [v for _, v in Page(server.ask(pick=[run.id for run in runs]).body).attributes if v]
    assert [link.count("pick=") for link in links if link.endswith("log=1")] == [60]


def test_the_machine_comes_first_with_its_limits_users_and_queue(project, tmp_path):
    cards = Cards(project, tmp_path, count=2)
    other = int(subprocess.check_output("sleep 100 >&- & echo $!", shell=True, env=project.env))
    cards.set(0, temperature=71, power_w=315, used=6 * GIB)
    cards.set(1, temperature=None, processes={other: GIB})
    run = make_run(project, "mine", "running", limits=Limits(gpu_pause_temp_c=75.0))
    run.lock_file.touch()
    own = Gpu(uuid=cards.uuids[0], vram_bytes=6 * GIB)
    set_status(run, gpus=[own], step=40, steps_per_s=2.0, eta_s=3600)
    server = Server(project)
    text = server.text()
    assert "All is well 1 run live GPU 0" in text and "step 40 · 2.0 steps/s · 1 h left" in text
    assert "Temperature 71/75 °C VRAM 6.0/24 GiB Power 315/350 W mine GPU 1" in text
    assert "Temperature unknown" in text and f"sleep (pid {other})" in text

    first = project.guard("submit", "--name", "first", "true").stdout.strip()
    project.guard("submit", "--name", "second", "--after", first, "true")
    cards.set(0, temperature=76)
    cards.set(1, lost=True)
    text = server.text()
    assert "GPU 0 is at 76 °C (limit 75) GPU 1 is lost No daemon is running, so no job" in text
    assert f"first waits for the daemon second waits for {first}" in text


def test_the_table_is_that_of_ls_and_its_groups_get_means(project):
    runs = sweep_of(project)
    update(runs[0], state="failed")
    server = Server(project)
    text = server.text(where="val_loss>1.15", sort="-val_loss")
    assert "Runs 3 of 6" in text
    listed = project.json("ls", "--where", "val_loss>1.15", "--sort", "-val_loss")
    places = [text.index(run["name"]) for run in listed]
    assert len(places) == 3 and places == sorted(places)
    assert "no column 'vl_loss'; did you mean val_loss?" in server.text(sort="vl_loss")

    assert "lr=0.1 2 1 1.6 0.7071 lr=0.2 3 0 1.2 1" in server.text(group_by="lr")
    mean, apart, other = server.charts(group_by="lr")["val_loss"]["lines"]
    assert (mean["values"][0], mean["counts"][0], other["low"][0], other["high"][0]) == (
        1.6,
        2,
        0.2,
        2.2,
    )
    assert (apart["kind"], apart["label"]) == ("apart", "s,lr=0.1,seed=0 (failed)")
    [picked] = server.charts(pick=[runs[1].id, "gone"], step="2,4", x="?")["val_loss"]["lines"]
    assert picked["values"] == [1.1] * 5
    assert server.text(page="9" * 5000, step="nan,1", metric="none").count("completed") == 5


def test_a_runs_words_stay_text_and_its_secrets_are_redacted(project):
    hang = Hang(
        time=ago(5), why=HOSTILE, stacks=[Stack(pid=1, frames=[Frame(HOSTILE, 88, "step")])]
    )
    attempt = Attempt(number=1, started_at=ago(90), hang=hang)
    fields = {"reason": Reason("exit", HOSTILE), "config": {HOSTILE: HOSTILE}, "sweep": HOSTILE}
    run = make_run(project, "x", "failed", attempts=[attempt], warnings=[HOSTILE], **fields)
    update(run, name=HOSTILE + "\udcff", params={"k": HOSTILE}, command=[HOSTILE])
    log(run, '"><script>', [1])
    fingerprints.note(run, ["known-only-then"])
    token = "hf_" + "aB3x" * 9
    run.log_file.write_text(f"10%\r\x1b[31m{HOSTILE}\x1b[0m\nknown-only-then {token}\n")
    server = Server(project)
    answers = server.ask(), server.ask(group_by="k", where=HOSTILE), server.ask(f"/runs/{run.id}")
    for page in (Page(answer.body) for answer in answers):
        sources = [value for name, value in page.attributes if name in ("src", "href")]
        assert all(
            source.startswith(("/", "#", "data:")) and "//" not in source for source in sources
        )
        assert page.tags.count("script") == 4 and HOSTILE in page.text
    assert f"{HOSTILE}:88 in step" in page.text and f"{HOSTILE} <redacted> <redacted>" in page.text
    assert list(server.charts()) == ['"><script>']


@pytest.mark.slow
def test_all_projects_has_a_page_for_each_run_though_their_ids_are_the_same(project, tmp_path):
    project.guard("exec", "--run-id", "same", "echo", "first project")
    (other := tmp_path / "other").mkdir()
    server = Server(project, "--all-projects", cwd=tmp_path)
    project.guard("exec", "--run-id", "same", "echo", "second project", cwd=other)

    def links():
        found = (v for name, v in Page(server.ask().body).attributes if name == "href")
        return {link.partition("?")[0] for link in found if link.startswith("/runs/")}

    wait_for(lambda: len(links()) == 2)
    assert {"first project" in server.text(link) for link in links()} == {True, False}
