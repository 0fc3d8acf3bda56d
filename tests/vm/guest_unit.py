"""systemd/guard-job@.service, under a real systemd."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support import trainers
from support.guest import cgroup_of, eventually, guest_project, output, user_systemctl
from support.project import GUARD, ROOT

CONFIG = Path("/home/dev/.config")
WATCHDOG_S = 20

# Saves when the test lets it, and only if nobody has signalled its worker.
SLOW_SAVER = """
worker = spawn()
def on_term(*_):
    note("asked")
    until("may-save")
    assert os.waitpid(worker, os.WNOHANG) == (0, 0)
    save("last.pt", step=7)
    os._exit(0)
signal.signal(signal.SIGTERM, on_term)
note("ready", os.getpid())
until("end")
"""

_numbers = itertools.count()


class Unit:
    def __init__(self):
        self.job = f"job-{os.getpid()}-{next(_numbers)}"
        self.name = f"guard-job@{self.job}.service"
        self.file = CONFIG / f"guard/jobs/{self.job}.sh"

    def start(self, project, body, *options):
        self.file.write_text(project.job_file(*options, trainers.script(project, body)))
        user_systemctl("start", self.name)
        project.wait_ready()

    def __getitem__(self, name):
        return user_systemctl("show", "--value", "--property", name, self.name)

    def ending(self):
        while (state := self["ActiveState"]) not in ("inactive", "failed"):
            time.sleep(1)  # asking more often would take the guest's one core
        return state, self["Result"]


@pytest.fixture
def project():
    with guest_project() as project:
        yield project


@pytest.fixture
def unit(project):
    """The shipped unit, with timeouts that a test can outlast."""
    units = CONFIG / "systemd/user"
    drop_in = units / "guard-job@.service.d/short.conf"
    if not drop_in.exists():
        # As dev, because the daemon's test installs into the same folders, before or after this.
        output("as-dev", "mkdir", "--parents", CONFIG / "guard/jobs", drop_in.parent)
        shutil.copy(ROOT / "systemd/guard-job@.service", units)
        drop_in.write_text(f"[Service]\nWatchdogSec={WATCHDOG_S}\nTimeoutStopSec={WATCHDOG_S}\n")
        user_systemctl("daemon-reload")
    return Unit()


def outlast(project, seconds):
    """Wait until the run is that much older, by its own status."""
    until_s = project.status()["elapsed_s"] + seconds
    eventually(lambda: project.status()["elapsed_s"] > until_s)


def test_a_job_outlasts_the_timeouts_while_paused_and_while_it_saves_for_a_stop(project, unit):
    unit.start(project, SLOW_SAVER, "--grace", "5m")
    assert int(unit["MainPID"]) == project.supervisor
    assert project.manifest()["name"] == unit.job
    assert f'Status: "running ({project.latest.name})"' in user_systemctl("status", unit.name)
    assert cgroup_of(project.trainer) == cgroup_of(project.supervisor).with_name("job-1")

    output("as-dev", GUARD, "pause", project.latest)
    outlast(project, WATCHDOG_S + 3)
    assert unit["StatusText"].startswith("paused: guard pause was run")
    assert unit["SubState"] == "running"

    user_systemctl("stop", "--no-block", unit.name)
    project.wait_file("asked")
    outlast(project, 35)  # longer than one extension of the timeout
    project.write("may-save")
    assert unit.ending() == ("inactive", "success")
    assert trainers.outcome(project) == ("interrupted", "signal")
    assert trainers.good_steps(project) == [7]


def test_stopping_a_trainer_with_no_handler_is_no_failure(project, unit):
    unit.start(project, trainers.IDLE)
    user_systemctl("stop", unit.name)
    assert unit.ending() == ("inactive", "success")
    assert project.manifest()["exit_code"] == 143


def test_arguments_arrive_as_typed_and_a_limit_fails_the_unit_with_124(project, unit):
    words = ["50% of $HOME", "%i", "a\\tb", "it's", "", "*", "é;`id`"]
    body = "import json; note('words', json.dumps(sys.argv[1:])); until('end')"
    text = project.job_file("--timeout", "10s", trainers.script(project, body), *words)
    unit.file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    user_systemctl("start", unit.name)
    assert unit.ending() == ("failed", "exit-code")
    assert unit["ExecMainStatus"] == "124"
    assert unit["StatusText"].startswith("stopped after")
    assert json.loads((project.path / "words").read_text()) == words


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, ".sh: No such file"),
        ("cd /nowhere\narguments=(true)\n", "cd: /nowhere: No such file"),
        ("cd /\n", "must set arguments="),
    ],
)
def test_a_faulty_job_file_fails_the_start_and_the_journal_says_why(unit, text, complaint):
    if text:
        unit.file.write_text(text)
    with pytest.raises(subprocess.CalledProcessError):
        user_systemctl("start", unit.name)
    eventually(lambda: complaint in output("journalctl", "--identifier=guard-job"))


def test_the_kernel_killing_one_worker_ends_neither_guard_nor_the_run(project, unit):
    body = """
    note("ready", os.getpid())
    until("go")
    note("worker", os.waitpid(spawn(lambda: b"x" * 2**30), 0)[1])
    until("end")
    """
    unit.start(project, body)
    job = cgroup_of(project.trainer)
    (job.parent / "memory.max").write_text("300M")
    project.write("go")
    assert int(project.wait_file("worker").read_text()) == signal.SIGKILL
    assert "oom_kill 1" in (job / "memory.events").read_text()
    trainers.wait_statuses(project)
    project.write("end")
    assert unit.ending() == ("inactive", "success")
    assert trainers.outcome(project) == ("completed", None)


@pytest.mark.parametrize(
    ("number", "result"), [(signal.SIGKILL, "signal"), (signal.SIGSTOP, "watchdog")]
)
def test_the_keeper_gets_to_stop_the_run_when_guard_dies_or_hangs(project, unit, number, result):
    unit.start(project, SLOW_SAVER, "--grace", "5m")
    cgroup = cgroup_of(project.trainer).parent
    os.kill(project.supervisor, number)
    project.wait_file("asked")
    time.sleep(WATCHDOG_S + 3)  # what is tested is that nothing happens
    assert unit["StatusText"] == "guard died; stopping the run"
    project.write("may-save")
    assert unit.ending() == ("failed", result)
    assert trainers.outcome(project) == ("lost", "guard_died")
    assert trainers.good_steps(project) == [7]
    assert not cgroup.exists()
