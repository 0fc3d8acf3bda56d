"""Asking systemd."""

import os
import subprocess

from guard.core import procfs
from guard.core.errors import GuardError

_PATIENCE_S = 60.0


def run(*command: str) -> str:
    """One of systemd's tools. Returns what it printed, or raises GuardError with its complaint."""
    done = _run(*command)
    if done.returncode:
        raise GuardError(f"{command[0]} failed: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def runs_this_process() -> bool:
    """Whether the user's manager does. If not, its units could end at a logout that we outlive."""
    return f"/user@{os.getuid()}.service/".encode() in procfs.read("/proc/self/cgroup")


def is_going_down() -> bool:
    """Whether the machine is, or the user's manager, as at a logout without lingering."""
    try:
        scopes = ["--user"] * runs_this_process() + ["--system"]
        answers = (_run("systemctl", scope, "is-system-running").stdout for scope in scopes)
        return any(answer.strip() == "stopping" for answer in answers)
    except GuardError:
        return False


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    # Under VNC or dbus-launch, systemd is not on the bus that this variable names.
    environment = {k: v for k, v in os.environ.items() if k != "DBUS_SESSION_BUS_ADDRESS"}
    try:
        return subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_S,
        )
    except OSError as error:
        raise GuardError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise GuardError(f"{command[0]} does not answer") from None
