"""`guard exec --detach` and `guard resume --detach`. tests/vm/guest_detach.py has the logout."""

import signal
import subprocess

import pexpect
import pytest

from support.project import GUARD
from support.trainers import IDLE, script
from support.waiting import wait_for


def ended(project):
    return wait_for(lambda: (manifest := project.manifest())["ended_at"] and manifest)


def test_it_prints_the_id_and_the_run_outlives_its_terminal(project):
    body = f"assert not sys.stdin.read()\n{IDLE}\nprint(os.environ['GREETING'])"
    line = 'echo "id $(GREETING=hello "$@" 3>&1)."; sleep 1000'
    command = ["-c", line, "-", GUARD, "exec", "--detach", script(project, body)]
    shell = pexpect.spawn("bash", command, cwd=project.path, env=project.env, timeout=60)
    shell.expect(r"id (\S+)\.")
    assert shell.match[1].decode() == project.latest.name
    project.wait_file("ready")
    shell.close()  # hangs up
    project.write("end")
    manifest = ended(project)
    assert (manifest["state"], manifest["warnings"]) == ("completed", [])
    assert project.guard("logs").stdout == "hello\n"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["missing.py"], 127, "no such script"),
        (["--max-system-ram", "1M", "true"], 124, "not started"),
    ],
)
def test_an_error_before_the_start_reaches_the_user(project, arguments, status, words):
    result = project.guard("exec", "--detach", *arguments, expect=status)
    assert words in result.stderr
    assert not result.stdout
    assert not project.runs_dir.exists()


def test_ctrl_c_ends_a_wait_for_the_start(project):
    arguments = "--detach", "--wait", "--max-system-ram", "1M", "true"
    guard = project.start("exec", *arguments, stderr=subprocess.PIPE, text=True)
    assert "waiting to start" in guard.stderr.readline()
    guard.send_signal(signal.SIGINT)
    guard.communicate()
    assert guard.returncode == -signal.SIGINT
    assert not project.processes()
