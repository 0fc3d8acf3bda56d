"""Starting a job's process where the daemon's end cannot reach it.

The process is told only which job it is. It reads the rest from the queue, so that no command or
variable of a job passes through systemd, which would show it to every user.
"""

import os
import subprocess
import sys

from guard.core.errors import GuardError
from guard.service import manager
from guard.service.queue import Queue
from guard.supervisor import systemd

# The reasons for these are in systemd/guard-job@.service.
_PROPERTIES = (
    *("Type=exec", "NotifyAccess=all", "KillMode=mixed", "TimeoutStopSec=2min"),
    *("SuccessExitStatus=130 143", "Delegate=memory", "OOMPolicy=continue"),
    *("StandardOutput=null", "StandardError=null"),  # output.log has it, and it may hold secrets
)


def program(module: str, queue: Queue, run_id: str, token: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"guard.service.{module}", str(queue.state), run_id, token]


def start(queue: Queue, run_id: str, token: str) -> "subprocess.Popen[bytes] | None":
    """Returns the process if it is the daemon's child. Raises GuardError."""
    command = program("entrance", queue, run_id, token)
    if manager.runs_this_process():
        _start_unit(command, run_id, token)
        return None
    try:
        return subprocess.Popen(
            command,
            cwd="/",
            env={k: v for k, v in os.environ.items() if k not in systemd.VARIABLES},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        raise GuardError(f"cannot run {command[0]}: {error.strerror}") from None


def _start_unit(command: list[str], run_id: str, token: str) -> None:
    """A service, not a scope: at shutdown systemd signals a scope's loader workers too."""
    options = ["--user", "--quiet", "--collect", f"--unit=guard-run-{run_id}-{token[:6]}"]
    options += [f"--description=guard run {run_id}", *(f"--property={p}" for p in _PROPERTIES)]
    if path := os.environ.get("PYTHONPATH"):
        options.append(f"--setenv=PYTHONPATH={path}")
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    try:
        manager.run("systemd-run", *options, "--property=ExitType=cgroup", "--", *words)
    except GuardError as error:
        if "ExitType" not in str(error):  # which is unknown before systemd 250
            raise
        manager.run("systemd-run", *options, "--", *words)
