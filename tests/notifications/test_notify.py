import json
import os
import signal
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import replace

from guard.core import jsonio
from guard.core.errors import GuardError
from guard.daemon.notifier import Notifier
from guard.daemon.queue import JobStart
from guard.daemon.records import record_start_failure
from guard.notifications import delivery
from guard.provenance.redaction import redact_command, redact_text
from guard.runs.records import Event
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.runs.writer import new_event
from guard.slurm.submit import batch_script
from guard.supervisor.job import Job
from guard.supervisor.notify import Alerts

from support.job_queue import QueueHarness
from support.waiting import wait_for

SECRET = "made-up-topic-7c1e9b"
# Logs two losses, waits for the file `end`, and exits with its second argument.
JOB = """
echo "step 1 val_loss=$1"; echo "step 2 val_loss=9"
until [ -e end ]; do sleep 0.05; done
exit $2
"""


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with suppress(OSError):
            while self.server.drips and not self.server.closed.wait(0.05):
                self.wfile.write(b"H")
            self.server.messages.append(body)
            self.send_response(self.server.status)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(project, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    project.env["no_proxy"] = "127.0.0.1"
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.messages, server.status, server.drips = [], 200, False
        server.closed = threading.Event()
        server.url = f"json://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closed.set()
        server.shutdown()


def titles(server):
    return [message["title"].removeprefix("guard: ") for message in server.messages]


def wait_until_only(project, *daemon):
    wait_for(lambda: {process.pid for process in project.processes()} <= {p.pid for p in daemon})


@pytest.mark.slow
def test_restarts_end_in_one_message_a_refusal_in_one_warning_and_no_record_has_the_url(
    project, server
):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    project.write("guard.toml", "keep = 1\n")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run([*git, *words], cwd=project.path, check=True)
    project.write("guard.toml", f'keep = 1\nnotify = [\n  "{server.url}",  # a phone\n]\n')
    project.write("end")
    server.status = 500
    done = project.guard("exec", "--restart", 1, "sh", "-c", JOB, "sh", 0.25, 3, expect=3)

    assert titles(server) == ["sh failed"]
    for words in ("status 3", "attempt 2", "val_loss=0.25", project.latest.name):
        assert words in server.messages[0]["message"]
    assert done.stderr.count("--notify could not send") == 1
    assert project.record("events.jsonl")[-1]["kind"] == "notify"
    recorded = b"".join(f.read_bytes() for f in project.runs_dir.rglob("*") if f.is_file())
    assert b"# a phone" in recorded
    assert SECRET not in recorded.decode(errors="replace") + done.stderr + str(server.messages)


def test_the_keeper_sends_the_message_if_the_supervisor_is_killed(project, server):
    guard = project.start("exec", "--notify", server.url, "sh", "-c", JOB, "sh", 1, 0)
    project.wait_state("running")
    guard.kill()
    wait_until_only(project)
    assert titles(server) == ["sh lost"]


def test_a_bad_url_or_a_missing_extra_gets_one_line_and_starts_nothing(project, tmp_path):
    def refusal(verb, url, **popen):
        stderr = project.guard(verb, "--notify", url, "true", expect=2, **popen).stderr
        assert stderr.count("\n") == 1 and SECRET not in stderr and not project.runs_dir.exists()
        return stderr

    assert "ntfy://TOPIC" in refusal("exec", SECRET)
    assert "does not accept its URL" in refusal("submit", f"nosuch://{SECRET}")
    (tmp_path / "apprise.py").write_text("raise ModuleNotFoundError(name='apprise')")
    without = project.env | {"PYTHONPATH": str(tmp_path)}
    assert 'pip install ".[notify]"' in refusal("exec", "json://127.0.0.1:1", env=without)


def test_the_url_is_kept_from_a_slurm_script_and_from_a_scripts_arguments(project, server):
    settings = Settings({"notify": [server.url]}, project.path)
    script, variables = batch_script(
        Job(command=["true"], settings=settings, environment=os.environ)
    )
    assert SECRET not in script and list(variables.values()) == [f"--notify={server.url}"]
    assert SECRET not in str(redact_command(["train.py", "--notify", server.url]))
    for text in ("guard exec --notify {} a.py", "notify = '{}'", '["--notify", "{}"]'):
        assert redact_text(text.format(server.url)) == text.format("<redacted>")


def test_a_server_that_never_finishes_its_answer_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr(delivery, "_TIMEOUT_S", 0.2)
    server.drips = True
    services = delivery.services_for([server.url])
    with pytest.raises(GuardError, match=r"could not send to its URL \(JSON\)"):
        delivery.send(services, delivery.Notification("title", ["text"], "success"))


@pytest.mark.slow
def test_only_a_trouble_that_lasts_is_reported_and_only_once(project, server):
    project.guard("exec", "true")
    run = RunFolder(project.latest)
    brief = Alerts([server.url], run, print, is_queued=False, patience_s=60)
    lasting = Alerts([server.url], run, print, is_queued=False, patience_s=0)
    threads = set(threading.enumerate())
    for alerts, name, kind in (
        *((brief, "paused", "disk"), (brief, "resumed", None), (brief, "paused", "user")),
        *((lasting, "stacks", None), (lasting, "paused", "disk"), (lasting, "paused", "disk")),
    ):
        alerts.on_event(new_event(1, name, "/data is full", kind), run.read_manifest())
    wait_for(lambda: set(threading.enumerate()) <= threads)
    assert titles(server) == ["true needs attention"]
    assert "paused, as /data is full" in server.messages[0]["message"]


@pytest.mark.slow
def test_a_nan_that_has_passed_is_not_said_to_last(project, server):
    project.guard("exec", "sh", "-c", "echo step 1 loss=nan; echo step 2 loss=0.5")
    run = RunFolder(project.latest)
    (warning,) = (e for e in jsonio.read_lines(run.events_file, Event) if e.event == "warning")
    alerts = Alerts([server.url], run, print, is_queued=False, patience_s=0)
    alerts.on_event(warning, run.read_manifest())
    text = wait_for(lambda: server.messages)[0]["message"]
    assert "after this warning: loss is NaN" in text and "Latest values: loss=0.5" in text


def submit_sweep(harness, server, losses, statuses):
    grids = f"--grid=loss={losses}", f"--grid=status={statuses}"
    options = "--sweep=s", "--in-place", "--gpus=0", "--notify", server.url, *grids
    command = "sh", "-c", JOB, "sh", "{loss}", "{status}"
    return harness.project.guard("submit", *options, *command).stdout.split()


@pytest.mark.slow
def test_a_sweep_whose_runs_end_together_with_no_daemon_sends_one_message(project, server):
    harness = QueueHarness(project)
    ids = submit_sweep(harness, server, "0.5,0.2", "0,1")
    harness.start_daemon("--cpu-jobs", 4)
    wait_for(lambda: all(project.status(project.runs_dir / run_id) for run_id in ids))
    harness.kill_daemon()
    project.write("end")
    wait_until_only(project)
    assert titles(server) == ["sweep s ended: 2 completed, 2 failed"]
    assert "loss=0.2 status=0" in server.messages[0]["message"]

    harness.start_daemon("--cpu-jobs", 4)
    harness.wait_empty()
    project.guard("resume", "--sweep", "s")
    wait_for(lambda: len(server.messages) > 1)
    harness.wait_empty()
    wait_until_only(project, harness.daemon)
    assert titles(server) == ["sweep s ended: 2 completed, 2 failed"] * 2


@pytest.mark.slow
def test_the_daemon_reports_a_lost_last_job_one_that_cannot_start_and_a_held_one(project, server):
    harness = QueueHarness(project)
    (run_id,) = submit_sweep(harness, server, "1", "0")
    gone = project.write("gone/file").parent
    harness.submit("homeless", "--notify", server.url, "--runs-dir", project.runs_dir, cwd=gone)
    gone.rename(project.path / "moved")
    for name in ("held", "also held", "cancelled"):
        harness.submit(name, "--notify", server.url, "--after", run_id)
    project.guard("queue", "cancel", "cancelled")
    harness.start_daemon()
    wait_for(lambda: project.status(project.runs_dir / run_id))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in project.processes():
            if process.pid != harness.daemon.pid:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)
    wait_for(lambda: len(server.messages) >= 3)
    wait_until_only(project, harness.daemon)
    expected = ["held needs attention", "homeless failed", "sweep s ended: 1 lost"]
    assert sorted(titles(server)) == expected


def test_a_failure_in_a_sweep_that_goes_on_is_reported(project, server):
    harness = QueueHarness(project)
    submit_sweep(harness, server, "1,2", "0")
    first, second = harness.queue.entries()
    notifier = Notifier(harness.state, patience_s=0)
    notifier.tick([replace(first, start=JobStart(token="", boot_id="")), second])
    record_start_failure(first, "no such script")
    notifier.tick([second])
    assert "ended as failed: no such script" in wait_for(lambda: server.messages)[0]["message"]
