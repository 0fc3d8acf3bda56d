"""guard service install, and the daemon's jobs, under a real systemd."""

import subprocess
import time
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from support import trainers
from support.guest import cgroup_of, eventually, guest_project, output, user_systemctl
from support.project import GUARD

MANAGER = "user@1000.service"
# Removing the file itself would have logind stop the manager.
HIDE_LINGER = 'mount -t tmpfs none /var/lib/systemd/linger && exec "$@"'
SECRET = "s3cr3t-of-the-job"
STATE = "/home/dev/state 100% $x"

# Each attempt saves one step further, and another if it is asked to stop while its worker lives.
RESUMER = """
step = len(list(Path().glob("attempt-*"))) * 10
worker = spawn(signal.pause)
def on_term(*_):
    time.sleep(1)
    assert os.waitpid(worker, os.WNOHANG) == (0, 0)
    save(f"step-{step + 2}.pt", step=step + 2)
    os._exit(0)
signal.signal(signal.SIGTERM, on_term)
save(f"step-{step + 1}.pt", step=step + 1)
print(os.environ["API_KEY"], flush=True)
note(f"attempt-{step // 10 + 1}", os.path.basename(os.environ.get("GUARD_CHECKPOINT", "")))
signal.pause()  # polling would take the guest's one core
"""


def guard(project, *arguments, way=()):
    variables = [f"{name}={project.env[name]}" for name in ("VIRTUAL_ENV", "TEST_PROJECT")]
    variables += [f"XDG_STATE_HOME={STATE}", f"API_KEY={SECRET}"]
    command = [*way, "as-dev", "env", "--chdir", project.path, *variables, GUARD, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def daemon_pid():
    return int(user_systemctl("show", "--value", "--property", "MainPID", "guard"))


def page_pid():
    return int(user_systemctl("show", "--value", "--property", "MainPID", "guard-serve"))


def patiently(condition):
    """Asking more often would take the guest's one core."""
    return eventually(lambda: condition() or time.sleep(1))


def attempt(project, number):
    """Wait until it has saved once. Returns what it was started from."""
    note = project.path / f"attempt-{number}"
    patiently(lambda: note.exists() and project.status().get("attempt") == number)
    return note.read_text()


@pytest.fixture
def project():
    with guest_project() as project:
        yield project
        output("systemctl", "start", MANAGER)
        guard(project, "service", "uninstall")
        assert daemon_pid() == 0


def test_the_live_page_is_kept_running_at_one_address_that_no_log_has(project):
    address = guard(project, "service", "install", "--serve", "8470").stdout.strip()
    assert b"All is well" in urlopen(address).read()
    first_pid = page_pid()
    psutil.Process(first_pid).kill()
    patiently(lambda: page_pid() not in (0, first_pid))
    user_systemctl("start", "guard-serve")  # which waits until it is ready
    assert b"All is well" in urlopen(address).read()
    log = output("journalctl", "--identifier", "guard-serve")
    assert "ssh -L" in log and address.rpartition("=")[2] not in log
    assert "guard-serve.service" in guard(project, "service", "install").stderr
    assert page_pid() == 0


@pytest.mark.timeout(900)
def test_a_job_outlives_its_daemon_a_shutdown_and_the_loss_of_every_process(project):
    unlingering = ["unshare", "--mount", "sh", "-c", HIDE_LINGER, "-"]
    assert "enable-linger" in guard(project, "service", "install", way=unlingering).stderr
    script = trainers.script(project, RESUMER)
    options = ["--self-resuming", "--max-system-ram", "none"]  # watching 1.5 GiB takes the core
    submitted = guard(project, "submit", *options, script, "--token", SECRET)
    assert submitted.stderr == ""
    assert attempt(project, 1) == ""
    trainer = eventually(project.status)["pid"]
    backstop = cgroup_of(trainer)
    assert backstop.name == "job-1"
    assert backstop.parent.name.startswith(f"guard-run-{submitted.stdout.strip()}")
    units = [*Path("/run/user/1000/systemd/transient").iterdir()]
    assert [SECRET in unit.read_text() for unit in units if "guard-run" in unit.name] == [False]

    assert "linger" not in guard(project, "service", "install", "--cpu-jobs", "2").stderr
    psutil.Process(killed := daemon_pid()).kill()
    patiently(lambda: daemon_pid() not in (0, killed))
    user_systemctl("start", "guard")  # returns once it is up
    assert (project.status()["state"], psutil.pid_exists(trainer)) == ("running", True)

    output("systemctl", "stop", MANAGER)  # as at a shutdown
    assert trainers.outcome(project) == ("interrupted", "signal")
    output("systemctl", "start", MANAGER)
    assert attempt(project, 2) == "step-2.pt"

    manager = Path("/sys/fs/cgroup/user.slice/user-1000.slice", MANAGER)
    (manager / "cgroup.kill").write_text("1")
    patiently(lambda: not project.processes())
    output("systemctl", "restart", MANAGER)
    assert attempt(project, 3) == "step-11.pt"

    user_systemctl("stop", "guard-run-*")  # by a person
    patiently(lambda: not [*Path(STATE).glob("guard/*/queue/*")])
    states = [each["state"] for each in project.manifest()["attempts"]]
    assert states == ["interrupted", "lost", "interrupted"]
    journal = output("journalctl", "--no-pager")
    assert "will be resumed" in journal
    assert SECRET not in journal
