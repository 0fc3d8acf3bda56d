"""`guard exec --detach` at a logout, under a logind that ends what a login leaves running."""

from pathlib import Path

import pytest

from guard.core import procfs

from support import trainers
from support.guest import LOGIN, cgroup_of, eventually, guest_project, output, user_systemctl
from support.project import GUARD

LINGER = Path("/var/lib/systemd/linger/dev")
LOGIND_CONF = Path("/run/systemd/logind.conf.d/kill.conf")
IN_A_LOGIN = """
sleep 1000 &
echo $! >bystander
API_TOKEN=hunter2hunter2 "$@" >id 2>said
"""


@pytest.fixture
def project():
    with guest_project() as project:
        yield project


@pytest.fixture
def kills_at_logout():
    LOGIND_CONF.parent.mkdir(exist_ok=True)
    LOGIND_CONF.write_text("[Login]\nKillUserProcesses=yes\n")
    output("systemctl", "restart", "systemd-logind")
    yield
    LOGIND_CONF.unlink()
    output("systemctl", "restart", "systemd-logind")


@pytest.fixture
def no_lingering():
    LINGER.unlink()
    yield
    LINGER.touch()


def detach_and_log_out(project, *options):
    """Returns what guard said, and the pid of another process that the login left running."""
    script = trainers.script(project, trainers.IDLE)
    command = GUARD, "exec", "--detach", *options, script, "--lr=0.123"
    assert project.command(LOGIN, "sh", "-ec", IN_A_LOGIN, "-", *command).wait() == 0
    assert (project.path / "id").read_text() == f"{project.latest.name}\n"
    return (project.path / "said").read_text(), int((project.path / "bystander").read_text())


def complete(project):
    project.write("end")
    eventually(lambda: project.manifest()["ended_at"])
    assert project.manifest()["state"] == "completed"


@pytest.mark.parametrize("options", [(), ("--no-cgroup",)])
def test_a_lingering_users_run_outlives_the_logout(project, kills_at_logout, options):
    said, bystander = detach_and_log_out(project, *options)
    assert "warning" not in said
    eventually(lambda: not procfs.running(bystander))
    project.wait_ready()
    cgroup = cgroup_of(project.trainer)
    assert (cgroup.name == "job-1") == (not options)
    properties = user_systemctl("show", (cgroup if options else cgroup.parent).name)
    assert "Description=guard exec" in properties
    assert not any(text in properties for text in ("hunter2", "train.py", "0.123"))
    complete(project)


def test_without_lingering_it_says_that_the_logout_ends_it(project, kills_at_logout, no_lingering):
    said, _ = detach_and_log_out(project)
    assert "systemd ends this guard at logout" in said
    assert "loginctl enable-linger" in said
    eventually(lambda: not project.processes())
    assert project.manifest()["state"] == "interrupted"


def test_where_logind_spares_a_login_there_is_no_warning(project, no_lingering):
    said, _ = detach_and_log_out(project)
    assert "warning" not in said
    project.wait_ready()
    session = cgroup_of(project.trainer).name.removeprefix("session-").removesuffix(".scope")
    eventually(lambda: output("loginctl", "show-session", "-pState", session) == "State=closing")
    complete(project)
