"""guard's side of sd_notify(3), heard on a real socket. tests/vm has systemd itself."""

import os
import socket
import subprocess
from contextlib import suppress

import pytest

from support import trainers
from support.project import GUARD


class Manager:
    def __init__(self, project, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0", 1) if address[0] == "@" else address)
        self.socket.settimeout(60)
        project.env |= {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "60000000"}

    def next(self, status=""):
        """The next message whose status starts like that."""
        while True:
            lines = self.socket.recv(65536).decode().split("\n")
            message = dict(line.split("=", 1) for line in lines)
            if message["STATUS"].startswith(status):
                return message


@pytest.fixture
def manager(project):
    manager = Manager(project, f"@guard-test-{os.urandom(8).hex()}")
    with manager.socket:
        yield manager


@pytest.mark.slow
def test_ready_comes_first_and_the_watchdog_is_fed_in_every_state(project, manager):
    guard = trainers.start(project, trainers.STUBBORN)
    running = {"STATUS": f"running ({project.latest.name})", "WATCHDOG": "1"}
    assert manager.next() == running | {"READY": "1"}
    assert manager.next() == running

    project.guard("pause")
    for _ in range(2):
        assert manager.next("paused: guard pause was run")["WATCHDOG"] == "1"

    guard.terminate()
    for _ in range(2):
        stopping = manager.next("stopping: guard received SIGTERM")
        assert (stopping["WATCHDOG"], stopping["EXTEND_TIMEOUT_USEC"]) == ("1", "30000000")
    project.write("end")
    assert "guard received SIGTERM" in manager.next("interrupted after")["STATUS"]
    assert guard.wait() == 0


@pytest.mark.slow
def test_the_child_inherits_none_of_systemd_s_variables(project, manager):
    as_systemd_does = ["sh", "-c", 'WATCHDOG_PID=$$ exec "$@"', "-", GUARD, "exec", "env"]
    printed = subprocess.check_output(as_systemd_does, cwd=project.path, env=project.env)
    names = {line.partition(b"=")[0] for line in printed.splitlines()}
    assert b"GUARD_RUN_ID" in names
    assert not names & {b"NOTIFY_SOCKET", b"WATCHDOG_USEC", b"WATCHDOG_PID"}
    assert manager.next()["WATCHDOG"] == "1"


def test_another_process_s_watchdog_is_not_fed(project, monkeypatch):
    monkeypatch.chdir(project.path)  # a socket's path may be only 107 bytes long
    manager = Manager(project, "notify")
    project.env["WATCHDOG_PID"] = str(os.getpid())
    with manager.socket:
        project.start("exec", "true")
        assert manager.next().keys() == {"READY", "STATUS"}


def test_the_keeper_speaks_for_a_guard_that_was_killed(project, manager):
    trainers.start(project, trainers.STUBBORN).kill()
    for _ in range(2):
        message = manager.next("guard died; stopping the run")
        assert message.keys() == {"STATUS", "WATCHDOG", "EXTEND_TIMEOUT_USEC"}


def test_a_script_s_words_stay_one_short_line_of_status(project, manager):
    script = trainers.script(project, 'raise ValueError("\\0" + "\\U000e0001" * 1000)')
    project.start("exec", script)
    message = manager.next("failed after")
    assert message.keys() == {"STATUS", "WATCHDOG"}
    assert message["STATUS"].isprintable()
    assert len(message["STATUS"].encode()) < 4000


def test_a_manager_that_has_stopped_reading_holds_nothing_up(project, manager):
    with suppress(BlockingIOError):
        while True:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as filler:
                filler.sendto(b"STATUS=", socket.MSG_DONTWAIT, manager.socket.getsockname())
    project.guard("exec", "--timeout", "0.2s", "sleep", "600", expect=124)
