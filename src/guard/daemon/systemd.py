"""Calling systemd's tools, and installing the daemon as a user unit (`guard service`)."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from guard.core import procfs
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.daemon.status import read_status
from guard.runs.state import state_home

_TIMEOUT_S = 60.0

_UNIT = "guard.service"
_UNIT_HEADER = "# guard's daemon"  # the start of the unit file that guard writes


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


def unit_file() -> Path:
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config_home, "systemd/user", _UNIT).absolute()


def unit_text(daemon_arguments: Sequence[str]) -> str:
    """The unit file. A unit reads no shell profile, so this names the interpreter and the queue."""
    if re.search(r"""["'\\$\x00-\x1f\x7f]""", sys.executable):
        raise GuardError(f"systemd cannot run {sys.executable}; install guard at a plainer path")
    command = [sys.executable, "-P", "-m", "guard", "daemon", *daemon_arguments]
    variables = {"XDG_STATE_HOME": str(state_home()), "PYTHONPATH": os.environ.get("PYTHONPATH")}
    lines = ["ExecStart=" + " ".join(_quoted(word.replace("$", "$$")) for word in command)]
    lines += [f"Environment={_quoted(f'{k}={v}')}" for k, v in variables.items() if v]
    template = Path(__file__).with_name(_UNIT).read_text(encoding="utf-8")
    return re.sub(r"(?m)^ExecStart=.*$", lambda _: "\n".join(lines), template)


def install(daemon_arguments: Sequence[str]) -> None:
    """Write the unit, enable it, and start or restart it. Raises GuardError."""
    text, path = unit_text(daemon_arguments), unit_file()
    main_pid = _main_pid()
    if (daemon := read_status()) and (pid := daemon.daemon.process.pid) != main_pid:
        raise GuardError(f"a daemon is running already; first: kill {pid}. Its runs carry on")
    _refuse_if_foreign(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, text.encode())
    run("systemctl", "--user", "enable", str(path))
    try:
        run("systemctl", "--user", "restart", _UNIT)
    except GuardError:
        raise GuardError("the daemon did not start; see: journalctl --user -u guard") from None


def uninstall() -> None:
    if not (path := unit_file()).exists():
        raise GuardError(f"the daemon is not installed: there is no {path}")
    _refuse_if_foreign(path)
    run("systemctl", "--user", "disable", "--now", _UNIT)
    path.unlink(missing_ok=True)
    run("systemctl", "--user", "daemon-reload")


def _main_pid() -> int:
    try:
        return int(run("systemctl", "--user", "show", "--value", "-p", "MainPID", _UNIT))
    except GuardError as error:
        raise GuardError(
            f"found no systemd user manager ({error}).\n"
            "Log in directly, not through su or sudo; or do without: nohup guard daemon &"
        ) from None


def _refuse_if_foreign(path: Path) -> None:
    if path.exists() and not path.read_bytes().startswith(_UNIT_HEADER.encode()):
        raise GuardError(f"{path} is not the unit that guard installs, so it is left alone")


def _quoted(word: str) -> str:
    """Quote a word by the rules of systemd.syntax(7), so that no specifier in it is expanded."""
    if re.fullmatch(r"[\w/.:=+-]+", word, re.ASCII):
        return word
    text = re.sub(
        rb'[^ -~]|["\\]', lambda byte: b"\\x%02x" % byte[0][0], os.fsencode(word)
    ).decode()
    return '"' + text.replace("%", "%%") + '"'
