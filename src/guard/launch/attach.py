"""`guard attach`: the checks on a process that is already going, and its job, read from /proc."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from guard.command.launchers import is_python
from guard.command.parse import script_file
from guard.core import locks, procfs
from guard.core.errors import GuardError
from guard.launch.from_record import absolute_option
from guard.provenance.secret_names import is_secret
from guard.runs.records import Process
from guard.runs.run import RunFolder
from guard.runs.settings import RawValue, Settings
from guard.supervisor.job import Attachment, Job

_CAVEATS = (
    "a pause puts a shell's job in the background (fg brings it back), and the job dies if that "
    "shell ends during one, even under nohup. Children that daemonize escape the limits."
)


def job_to_attach(pid: int, flags: Mapping[str, RawValue]) -> Job:
    """The job of a running process, which no other guard can take while this one lives.

    Its settings are those that `guard exec` would have in its directory. Raises GuardError.
    """
    process = _own_process(pid)
    _lock(process)
    _refuse_if_supervised(pid)
    command, variables = procfs.command_line(pid), procfs.environment(pid)
    cwd = _directory(pid, command, variables)
    python = _interpreter(pid, command[0], cwd, variables)
    if not procfs.running(pid, process.start_ticks):  # or what was read may be another's
        raise GuardError(f"process {pid} has ended")

    if runs_dir := os.environ.get("GUARD_RUNS_DIR"):
        flags = {"runs-dir": runs_dir, **flags}
    settings = Settings({name: absolute_option(name, raw) for name, raw in flags.items()}, cwd)
    # These are not recorded as given, so they do not hold for a resume.
    settings.no_agent = settings.no_gpu_hold = True
    warnings = [_CAVEATS]
    if settings.stall_timeout and "stall-timeout" not in flags:
        settings.stall_timeout = None
        warnings.append("the stall-timeout setting is off, since guard sees no output.")
    if (stat := procfs.stat(pid)) and stat.state == "T":
        warnings.append(f"process {pid} is suspended; fg or bg in its shell continues it.")
    own_variables = dict(os.environ)
    # Only from there does the record know them as secrets.
    os.environ.update({k: v for k, v in variables.items() if is_secret(k, v)})
    return Job(
        command=command,
        settings=settings,
        environment=own_variables,
        attachment=Attachment(process, variables, python),
        warnings=warnings,
    )


def _own_process(pid: int) -> Process:
    """Raises GuardError unless the pid is that of a live process which the user may attach to."""
    stat, status = procfs.stat(pid), procfs.fields(procfs.read(f"/proc/{pid}/status"))
    if stat is None or not status:
        raise GuardError(f"there is no process {pid}")
    if status["Tgid"] != pid:
        raise GuardError(f"{pid} is a thread of process {status['Tgid']}; give that pid")
    if pid == 1:
        raise GuardError("process 1 is init, and pausing or stopping it would halt all the rest")
    if status["Uid"] != os.getuid():
        raise GuardError(f"process {pid} is another user's")
    if pid in _lineage(os.getpid()):
        raise GuardError(f"guard itself runs under process {pid}, and would pause with it")
    if not procfs.alive(stat):
        raise GuardError(f"process {pid} has ended")
    if not any(procfs.command_line(pid)):
        raise GuardError(f"process {pid} shows no command; it may be the kernel's")
    return Process(pid=pid, start_ticks=stat.start_ticks)


def _lineage(pid: int) -> list[int]:
    """The process and its ancestors."""
    found = []
    while pid not in found and (stat := procfs.stat(pid)):
        found.append(pid)
        pid = stat.parent
    return found


def _lock(process: Process) -> None:
    if (lock := locks.take(f"attach-{process.pid}-{process.start_ticks}")) is None:
        raise GuardError(f"a guard supervises process {process.pid} already")
    lock.detach()  # so that it is held until this process ends


def _is_attached(pid: int) -> bool:
    stat = procfs.stat(pid)
    return stat is not None and locks.is_taken(f"attach-{pid}-{stat.start_ticks}")


def _refuse_if_supervised(pid: int) -> None:
    """Two guards would end each other's pauses, and a paused guard holds no limit."""
    above, below = _lineage(pid)[1:], procfs.descendants(pid)
    folder = procfs.environment(pid).get("GUARD_RUN_DIR")
    is_of_live_run = folder and os.path.exists(RunFolder(Path(folder)).lock_file)
    if is_of_live_run or any(_is_attached(other) or _is_keeper(other) for other in above):
        raise GuardError(f"a guard supervises process {pid} already")
    if any(
        _is_keeper(other) or "guard.worker_main" in procfs.command_line(other) for other in below
    ):
        raise GuardError(f"process {pid} is part of a guard, or runs one")
    if taken := next(filter(_is_attached, below[1:]), None):
        raise GuardError(f"a guard supervises process {taken} already, which is under {pid}")


def _is_keeper(pid: int) -> bool:
    return any(word.endswith("/guard/supervisor/keeper.py") for word in procfs.command_line(pid))


def _directory(pid: int, command: list[str], variables: dict[str, str]) -> Path:
    """Its working directory or, if it has left its script behind as under Hydra, its first one."""
    link = f"/proc/{pid}/cwd"
    try:
        cwd = Path(os.readlink(link))
    except OSError as error:
        raise GuardError(f"cannot look into process {pid}: {error.strerror}") from None
    if not (os.path.isdir(cwd) and os.path.samefile(cwd, link)):
        raise GuardError(f"the directory of process {pid}, {cwd}, is deleted or in a container")
    first = Path(variables.get("PWD", ""))
    if first.is_absolute() and script_file(command, first) and not script_file(command, cwd):
        return first.resolve()
    return cwd


def _interpreter(pid: int, program: str, cwd: Path, variables: dict[str, str]) -> str | None:
    """Its Python, if it is one, by the path that started it: /proc's own would escape a venv."""
    link = f"/proc/{pid}/exe"
    if not is_python(program):
        return None
    for folder in [""] if "/" in program else os.get_exec_path(variables):
        with suppress(OSError):
            if os.path.samefile(path := cwd / folder / program, link):
                return str(path)
    return os.path.realpath(link) if os.path.exists(os.path.realpath(link)) else None
