"""Running guard under the real systemd of the guest in tests/vm, as the user dev."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import trainers
from support.project import BIN, GUARD, Project
from support.waiting import wait_for

CGROUPS = Path("/sys/fs/cgroup")
TIMEOUT_S = 180  # the guest's CPU is emulated
USER_SCOPE = ("as-dev", "systemd-run", "--user", "--quiet", "--scope")
DELEGATED_SCOPE = (*USER_SCOPE, "--property=Delegate=yes")
LOGIN = ("runuser", "--login", "dev", "--command", 'exec "$@"', "--", "-")


def eventually(condition):
    return wait_for(condition, TIMEOUT_S)


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def user_systemctl(*arguments):
    return output("as-dev", "systemctl", "--user", *arguments)


def cgroup_of(pid):
    return CGROUPS / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


class GuestProject(Project):
    def command(self, way, *words):
        """Start `words` in the project's folder, by way of a prefix such as LOGIN."""
        variables = [f"{name}={self.env[name]}" for name in ("VIRTUAL_ENV", "TEST_PROJECT")]
        command = [*way, "env", "--chdir", self.path, *variables, *words]
        self._started.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        return self._started[-1]

    def train(self, way, body, *options):
        """Start one of support.trainers' scripts under guard, and wait until it is ready."""
        process = self.command(way, GUARD, "exec", *options, trainers.script(self, body))
        self.wait_ready()
        return process

    def wait_ready(self):
        eventually(lambda: (self.path / "ready").exists() and self.status())
        self.trainer = int((self.path / "ready").read_text())
        self.keeper = trainers.keeper(self).pid
        self.supervisor = trainers.keeper(self).ppid()

    def job_file(self, *arguments):
        return (
            f"cd {shlex.quote(str(self.path))}\n"
            f"source {shlex.quote(str(BIN / 'activate'))}\n"
            f"export TEST_PROJECT={shlex.quote(self.env['TEST_PROJECT'])}\n"
            f"arguments=({shlex.join(arguments)})\n"
        )


@contextmanager
def guest_project():
    if not Path("/usr/local/sbin/vm-job").exists():
        sys.exit("These tests change cgroups and units. Run them with: make test-systemd")
    home = Path(tempfile.mkdtemp(suffix=" 100%"))
    project = GuestProject(home)
    for folder in (home, project.path):
        shutil.chown(folder, "dev", "dev")
    try:
        yield project
    finally:
        project.close()
        shutil.rmtree(home)
