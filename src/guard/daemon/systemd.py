"""Calling systemd's tools, and installing guard's user units (`guard service`)."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from guard.core import procfs
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.daemon.status import read_status
from guard.runs.state import state_home

_TIMEOUT_S = 60.0


class Unit(NamedTuple):
    """One of the unit files beside this module."""

    name: str
    subject: str  # its first line starts with "# guard's" and this
    command: str  # of guard's


DAEMON = Unit("guard.service", "daemon", "daemon")
LIVE_PAGE = Unit("guard-serve.service", "live page", "serve")


def run(*command: str) -> str:
    """Run a systemd tool and return its output. Raises GuardError with its error message."""
    done = _run(*command)
    if done.returncode:
        raise GuardError(f"{command[0]} failed: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def runs_this_process() -> bool:
    """Whether this process is under the user's systemd manager.

    If not, jobs must not be its units: it could end them at a logout that the daemon survives.
    """
    return f"/user@{os.getuid()}.service/".encode() in procfs.read("/proc/self/cgroup")


def is_going_down() -> bool:
    """Whether the machine is shutting down, or the user's manager is, as it may at a logout."""
    try:
        scopes = ["--user", "--system"] if runs_this_process() else ["--system"]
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
            timeout=_TIMEOUT_S,
        )
    except OSError as error:
        raise GuardError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise GuardError(f"{command[0]} does not answer") from None


def unit_file(unit: Unit) -> Path:
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config_home, "systemd/user", unit.name).absolute()


def unit_text(unit: Unit, arguments: Sequence[str]) -> str:
    """The unit file. A unit reads no shell profile, so this names the interpreter and the queue."""
    if re.search(r"""["'\\$\x00-\x1f\x7f]""", sys.executable):
        raise GuardError(f"systemd cannot run {sys.executable}; install guard at a plainer path")
    command = [sys.executable, "-P", "-m", "guard", unit.command, *arguments]
    variables = {"XDG_STATE_HOME": str(state_home()), "PYTHONPATH": os.environ.get("PYTHONPATH")}
    lines = ["ExecStart=" + " ".join(_quoted(word.replace("$", "$$")) for word in command)]
    lines += [f"Environment={_quoted(f'{k}={v}')}" for k, v in variables.items() if v]
    template = Path(__file__).with_name(unit.name).read_text(encoding="utf-8")
    return re.sub(r"(?m)^ExecStart=.*$", lambda _: "\n".join(lines), template)


def install(unit: Unit, arguments: Sequence[str]) -> None:
    """Write the unit, enable it, and start or restart it. Raises GuardError."""
    text, path = unit_text(unit, arguments), unit_file(unit)
    main_pid, daemon = _main_pid(unit), read_status()
    if unit == DAEMON and daemon and (pid := daemon.daemon.process.pid) != main_pid:
        raise GuardError(f"a daemon is running already; first: kill {pid}. Its runs carry on")
    _refuse_if_foreign(unit)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, text.encode())
    run("systemctl", "--user", "enable", str(path))
    try:
        run("systemctl", "--user", "restart", unit.name)
    except GuardError:
        log = f"journalctl --user -u {path.stem}"
        raise GuardError(f"the {unit.subject} did not start; see: {log}") from None


def is_installed(unit: Unit) -> bool:
    """Whether its file is there, and is guard's rather than the user's own."""
    path, header = unit_file(unit), f"# guard's {unit.subject}"
    return path.exists() and path.read_bytes().startswith(header.encode())


def uninstall(unit: Unit) -> None:
    if not (path := unit_file(unit)).exists():
        raise GuardError(f"the {unit.subject} is not installed: there is no {path}")
    _refuse_if_foreign(unit)
    run("systemctl", "--user", "disable", "--now", unit.name)
    path.unlink(missing_ok=True)
    run("systemctl", "--user", "daemon-reload")


def _main_pid(unit: Unit) -> int:
    try:
        return int(run("systemctl", "--user", "show", "--value", "-p", "MainPID", unit.name))
    except GuardError as error:
        raise GuardError(
            f"found no systemd user manager ({error}).\n"
            "Log in directly, not through su or sudo; or do without: nohup guard daemon &"
        ) from None


def _refuse_if_foreign(unit: Unit) -> None:
    if (path := unit_file(unit)).exists() and not is_installed(unit):
        raise GuardError(f"{path} is not the unit that guard installs, so it is left alone")


def _quoted(word: str) -> str:
    """Quote a word by the rules of systemd.syntax(7), so that no specifier in it is expanded."""
    if re.fullmatch(r"[\w/.:=+-]+", word, re.ASCII):
        return word
    text = re.sub(
        rb'[^ -~]|["\\]', lambda byte: b"\\x%02x" % byte[0][0], os.fsencode(word)
    ).decode()
    return '"' + text.replace("%", "%%") + '"'
