"""--detach: a supervisor that outlives the terminal, and the command that waits for its start.

The command forks. Its child becomes the supervisor, in a session of its own and with /dev/null for
its standard streams. Only guard's own messages go on reaching the user's stderr, until the run has
started. So the run has the command's environment, limits and open files, and systemd sees none.
"""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from guard.core.progress import ShowProgress
from guard.process.cgroup import leave_login
from guard.process.terminal import fill_standard_streams
from guard.runs.run import RunFolder
from guard.supervisor.inbox import ENDING_SIGNALS
from guard.supervisor.session import Session, raise_unhandled


def detached_session(*, quiet: bool, progress: ShowProgress) -> Session:
    """Fork, and return a session in the child. Call it before any thread starts.

    This process prints the run's id and exits once the run has started. If the child ends first, it
    exits as the child did.
    """
    fill_standard_streams()
    id_reader, id_writer = os.pipe()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would discard the exit status
    if pid := os.fork():
        os.close(id_writer)
        _await_start(pid, id_reader)
    os.close(id_reader)
    os.setsid()
    messages = _leave_standard_streams()
    sys.stderr = open(messages, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    threat = leave_login()
    unreleased = [id_writer]  # a later attempt has nobody to tell

    def on_started(run: RunFolder) -> None:
        if unreleased:
            if threat:
                session.console.warn(f"warning: {threat}")
            with suppress(OSError):
                os.write(unreleased.pop(), os.fsencode(f"{run.id}\n"))
            threading.Thread(target=release, daemon=True).start()  # the limits must not wait

    def release() -> None:
        session.console.flush()
        os.dup2(2, messages, inheritable=False)
        os.close(id_writer)

    session = Session(quiet=quiet, progress=progress, stderr=messages, on_started=on_started)
    return session


def _leave_standard_streams() -> int:
    """Put /dev/null in their place, and return a copy of stderr that no child inherits.

    Their other copies go too, as after `3>&1`: whoever reads them waits for the last to close.
    """
    copies = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own
            if any(os.path.sameopenfile(descriptor, standard) for standard in (0, 1, 2)):
                copies.append(descriptor)
    messages, null = os.dup(2), os.open(os.devnull, os.O_RDWR)
    for descriptor in copies:
        os.dup2(null, descriptor)
    os.close(null)
    return messages


def _await_start(supervisor: int, id_reader: int) -> NoReturn:
    """Until the run has started, a signal that would end this process goes to the supervisor."""

    def forward(number: int, _: object) -> None:
        if not run_id:
            os.kill(supervisor, number)

    run_id = b""
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    with open(id_reader, "rb") as pipe:
        run_id = pipe.readline()
        pipe.read()  # it is closed once the first warnings have been printed
    if run_id:
        with suppress(OSError):
            os.write(1, run_id)
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    code = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    if code == -signal.SIGINT:
        raise_unhandled(signal.SIGINT)
    os._exit(code if code >= 0 else 128 - code)
