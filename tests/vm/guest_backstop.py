"""The job's cgroup, under a real systemd and kernel."""

import os
import signal
import sys
from pathlib import Path

import pytest

from guard.core.units import MIB

from support import trainers
from support.guest import (
    DELEGATED_SCOPE,
    LOGIN,
    USER_SCOPE,
    cgroup_of,
    eventually,
    guest_project,
    output,
    user_systemctl,
)
from support.project import GUARD
from support.stepper import stepper, steps

SYSTEM_SERVICE = ("systemd-run", "--quiet", "--wait")
USER_SERVICE = ("as-dev", "systemd-run", "--user", "--quiet", "--wait")
TERMINAL = (*USER_SCOPE, "--unit=vte-spawn-1", "--slice=terminals")

CLAIM = """
from guard.runs.records import Limits
from guard.process.cgroup import create_job_cgroup

before = open("/proc/self/cgroup").read()
job = create_job_cgroup(Limits(), 2**30)
stayed = open("/proc/self/cgroup").read() == before
open("claimed", "w").write(job.procs_file if job else "stayed" if stayed else "moved")
"""

LEAK = """
signal.signal(signal.SIGTERM, lambda *_: (save("last.pt", step=7), os._exit(0)))
note("ready", os.getpid())
until("go")
held = []
while True:
    held.append(b"x" * 2**22)
    time.sleep(0.05)
"""


@pytest.fixture
def project():
    with guest_project() as project:
        yield project


def claimed(project, way):
    assert project.command(way, sys.executable, project.write("claim.py", CLAIM)).wait() == 0
    return (project.path / "claimed").read_text()


@pytest.mark.parametrize(
    ("way", "place"),
    [
        ((*SYSTEM_SERVICE, "-pDelegate=yes"), "system.slice/run-*.service"),
        ((*SYSTEM_SERVICE, "-pDelegate=yes", "-pUser=dev"), "system.slice/run-*.service"),
        ((*USER_SERVICE, "-pDelegate=yes"), "app.slice/run-*.service"),
        (DELEGATED_SCOPE, "app.slice/run-*.scope"),
        (LOGIN, "user@1000.service/app.slice/guard-*.scope"),
        (TERMINAL, "terminals.slice/guard-*.scope"),
    ],
    ids=["system unit", "system unit as dev", "user unit", "scope", "login", "terminal"],
)
def test_a_cgroup_is_had_where_one_is_delegated_or_safe_to_ask_for(project, way, place):
    procs_file = Path(claimed(project, way))
    assert procs_file.match(f"{place}/job-1/cgroup.procs")
    eventually(lambda: not procs_file.parents[1].exists())


STAYS = {
    "system unit": SYSTEM_SERVICE,
    "user unit": USER_SERVICE,
    "scope that the user made": USER_SCOPE,
    "delegated scope with others in it": (*DELEGATED_SCOPE, "timeout", "300"),
    "terminal with a memory limit": (*USER_SCOPE, "--unit=app-1", "-pMemoryMax=1G"),
    "terminal with a CPU limit": (*USER_SCOPE, "--unit=app-2", "-pCPUQuota=90%"),
    "pid namespace": (*LOGIN, "unshare", "--map-current-user", "--pid", "--fork", "--mount-proc"),
    "no bus": (*LOGIN, "env", "--unset=XDG_RUNTIME_DIR"),
}


@pytest.mark.parametrize("way", STAYS.values(), ids=STAYS)
def test_elsewhere_guard_stays_in_the_cgroup_that_it_was_put_in(project, way):
    assert claimed(project, way) == "stayed"


def test_a_scheduler_s_cgroup_inside_a_delegated_one_is_not_left(project):
    enter = 'c=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/job_7; mkdir "$c"'
    enter += '; echo 0 >"$c/cgroup.procs"; exec "$@"'
    assert claimed(project, (*DELEGATED_SCOPE, "sh", "-ec", enter, "-")) == "stayed"


def test_a_login_is_not_left_for_a_manager_that_ends_at_logout(project):
    linger = Path("/var/lib/systemd/linger/dev")
    linger.unlink()
    try:
        assert claimed(project, LOGIN) == "stayed"
    finally:
        linger.touch()


def test_a_manager_that_does_not_answer_only_delays_the_start(project):
    manager = int(output("systemctl", "show", "--value", "-pMainPID", "user@1000.service"))
    freeze = f'kill -STOP {manager}; exec "$@"'
    try:
        assert claimed(project, (*LOGIN, "sh", "-ec", freeze, "-")) == "stayed"
    finally:
        os.kill(manager, signal.SIGCONT)


def test_a_second_attempt_gets_a_fresh_cgroup_and_kill_empties_it(project):
    script = """
    import os, subprocess
    from guard.runs.records import Limits
    from guard.process.cgroup import create_job_cgroup

    def inside(job, command):
        return subprocess.Popen(["sh", "-c", f'echo 0 >"$0"; {command}', job.procs_file], stdout=-1)

    first = create_job_cgroup(Limits(max_ram_bytes=2**20), 2**30)
    assert first.ram_bytes() is None
    assert inside(first, "exec tail /dev/zero").wait() == -9
    assert first.oom_killed()
    first.remove()
    assert not os.path.exists(first.procs_file)

    second = create_job_cgroup(Limits(), 2**30)
    assert not second.oom_killed()
    shell = inside(second, "setsid sleep 999 & echo; wait")
    shell.stdout.readline()
    assert second.ram_bytes() > 0
    assert second.holds([shell.pid]) and not second.holds([shell.pid, os.getpid()])
    second.kill()
    assert shell.stdout.read() == b"" and shell.wait() == -9
    """
    assert project.command(LOGIN, sys.executable, project.write("two.py", script)).wait() == 0


def test_only_the_job_is_in_its_cgroup_and_nothing_is_left_behind(project):
    guard = project.train(LOGIN, trainers.FAMILY)
    job = cgroup_of(project.trainer)
    inside = {process.pid for process in trainers.job(project)}
    assert len(inside) == 4
    assert set(map(int, (job / "cgroup.procs").read_text().split())) == inside
    assert cgroup_of(project.supervisor) == cgroup_of(project.keeper) == job.with_name("supervisor")
    trainers.finish(project, guard)
    eventually(lambda: not job.parent.exists())
    assert user_systemctl("list-units", "--all", "--no-legend", job.parent.name) == ""


def test_the_end_of_guard_s_own_scope_is_a_graceful_stop_with_a_snapshot(project):
    project.command(TERMINAL, GUARD, "exec", stepper(project))
    eventually(lambda: project.status().get("step"))
    user_systemctl("stop", cgroup_of(project.status()["pid"]).parent.name)
    assert trainers.outcome(project) == ("interrupted", "signal")
    assert project.manifest()["snapshot"]["step"] == steps(project)[-1]


def test_shared_pages_count_once_and_a_dataset_beyond_the_limit_stays_cached(project):
    body = """
    import mmap
    array = b"x" * 60 * 2**20
    for _ in range(4):
        spawn()
    with open("dataset", "w+b") as file:
        file.truncate(600 * 2**20)
        dataset = mmap.mmap(file.fileno(), 0)
    for start in range(0, len(dataset), 2**23):
        dataset[start : start + 2**23 : 4096]
        time.sleep(0.05)
    note("ready", os.getpid())
    until("end")
    """
    guard = project.train(DELEGATED_SCOPE, body, "--max-ram", "120M")
    trainers.wait_statuses(project)
    job = cgroup_of(project.trainer)
    assert 60 * MIB < project.status()["ram_bytes"] < 100 * MIB
    assert int((job / "memory.current").read_text()) > 660 * MIB
    assert "\nmax 0\n" in (job / "memory.events").read_text()
    trainers.finish(project, guard)


@pytest.mark.parametrize(
    ("way", "options", "in_cgroup"),
    [(DELEGATED_SCOPE, [], True), (LOGIN, ["--no-cgroup"], False), (USER_SCOPE, [], False)],
    ids=["with a cgroup", "--no-cgroup", "not delegated"],
)
def test_a_leak_meets_guard_s_graceful_stop_first(project, way, options, in_cgroup):
    guard = project.train(way, LEAK, "--max-ram", "100M", *options)
    assert (cgroup_of(project.trainer) != cgroup_of(project.supervisor)) == in_cgroup
    project.write("go")
    assert guard.wait() == 124
    assert trainers.outcome(project) == ("stopped", "ram")
    assert trainers.good_steps(project) == [7]


def test_the_kernel_catches_a_leak_while_guard_is_frozen(project):
    guard = project.train(DELEGATED_SCOPE, LEAK, "--max-ram", "100M")
    job = cgroup_of(project.trainer)
    os.kill(project.supervisor, signal.SIGSTOP)
    project.write("go")
    eventually(lambda: "populated 0" in (job / "cgroup.events").read_text())
    assert 400 * MIB < int((job / "memory.peak").read_text()) <= 406 * MIB
    os.kill(project.supervisor, signal.SIGCONT)
    assert guard.wait() == 137
    assert trainers.outcome(project) == ("failed", "kernel_oom")


@pytest.mark.parametrize("leaver", ["child", "worker"])
def test_the_limit_holds_for_processes_outside_the_cgroup(project, leaver):
    """Each of three processes is under the limit, so only measuring them can tell."""
    body = f"""
    def leave():
        own = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text()[3:].strip())
        (own.with_name("supervisor") / "cgroup.procs").write_text("0")
    def grow():
        leave()
        until("go")
        held.append(b"x" * 50 * 2**20)
    held = []
    if {leaver == "child"}:
        leave()
    for _ in range(3):
        spawn(grow)
    note("ready", os.getpid())
    until("end")
    """
    guard = project.train(DELEGATED_SCOPE, body, "--max-ram", "120M")
    project.write("go")
    assert guard.wait(timeout=60) == 124
    assert trainers.outcome(project) == ("stopped", "ram")
