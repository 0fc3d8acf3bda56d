"""Reaping a run's processes and relaying their output, and the messages that go with that.

The keeper process (supervisor/keeper.py) does this work, and the supervisor takes it over if the
keeper dies. The two exchange `marshal`led values, since msgspec would make the keeper larger. A
process may outlive an upgrade, so these values must stay readable by later releases.
"""

import os
import signal
import threading
from contextlib import suppress
from typing import Literal, NotRequired, TypedDict

from guard.process.output import Relay, Report, start_lasting

_JOB_CONTROL = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)

_NamedOrder = Literal[
    "hurry",  # stop waiting for a stalled reader of the output
    "asked",  # the trainers have had the stop signal, and must not get it again
    "drain",  # the tree has ended: relay the rest of its output
    "bye",  # exit, because the record is finished
]
KeeperOrder = _NamedOrder | dict[int, int]  # or more of an attached tree: start ticks by pid


class KeeperConfig(TypedDict):
    """What the keeper must know to log a run's output, and to stop the run on its own."""

    run: str  # the run folder
    log: str
    max_log_bytes: int | None
    heartbeat: bool  # whether to report that there is output, for --stall-timeout
    stop_signal: str
    grace_s: float
    patterns: list[str]
    ignore: list[str]
    snapshot_attempt: int | None  # the attempt's number, if its stop is to wait for a snapshot
    hooks: list[tuple[str, str]]
    notify: list[str]  # URLs
    is_queued: bool
    systemd: dict[str, str]  # sd_notify's environment variables
    attached: NotRequired[tuple[int, int]]  # the pid and start ticks of a process that is no child


class ReaperConfig(KeeperConfig):
    """The keeper's configuration, with what is only known once the child starts."""

    streams: list[tuple[int, int]]  # file descriptors: where to read, where to write
    path: list[str]  # the supervisor's sys.path
    child: int


class Reaper:
    """Waits for this process's children and relays their output, in threads of its own.

    Besides what `Relay` reports, it reports ("exit", pid, returncode), ("suspended", signal) when
    job control stops the child, and after a "drain" order ("drained", tail) and ("flushed",).
    """

    def __init__(self, config: ReaperConfig, report: Report) -> None:
        self._report = report
        self._child = config["child"]
        self._reaping = threading.Lock()
        self.asked = False
        self.relay = Relay(
            config["streams"], config["log"], config["max_log_bytes"], config["heartbeat"], report
        )
        start_lasting(self._reap_until_childless)

    def obey(self, order: KeeperOrder) -> None:
        if order == "hurry":
            self.relay.hurry()
        elif order == "asked":
            self.asked = True
        elif order == "drain":
            start_lasting(self._drain)

    def reap(self) -> None:
        """Report each child that has exited or stopped.

        An exit is reported before it is collected, so that it is not lost if the keeper dies.
        """
        flags = os.WEXITED | os.WSTOPPED | os.WNOHANG
        with self._reaping, suppress(ChildProcessError):
            while change := os.waitid(os.P_ALL, 0, flags | os.WNOWAIT):
                pid, status = change.si_pid, change.si_status
                if change.si_code in (os.CLD_STOPPED, os.CLD_TRAPPED):
                    with suppress(ChildProcessError):  # it has died since
                        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG)
                    if pid == self._child and status in _JOB_CONTROL:
                        self._report("suspended", status)
                    continue
                self._report("exit", pid, status if change.si_code == os.CLD_EXITED else -status)
                os.waitpid(pid, 0)

    def _reap_until_childless(self) -> None:
        with suppress(ChildProcessError):
            while os.waitid(os.P_ALL, 0, os.WEXITED | os.WSTOPPED | os.WNOWAIT):
                self.reap()

    def _drain(self) -> None:
        self.reap()
        self._report("drained", self.relay.drain())
        self.relay.flush()
        self._report("flushed")
