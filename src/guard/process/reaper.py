"""Reaping a run's processes and relaying their output.

The keeper process (supervisor/keeper.py) does this work, and the supervisor takes it over if the
keeper dies. A process may outlive an upgrade, so its reports must stay readable by later releases.
"""

from __future__ import annotations

import os
import signal
import threading
from contextlib import suppress

from guard.process.output import Relay, Report, start_lasting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from guard.process.keeper_messages import KeeperOrder, ReaperConfig

_JOB_CONTROL = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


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
