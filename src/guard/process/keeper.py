"""The keeper: the child's parent, which holds its output and outlives guard.

Without it, killing guard during a pause would leave the tree frozen for ever, and a trainer whose
reader had gone would die at its next print, before it could save. It stays small by importing
little until guard is gone.

It and guard exchange marshalled tuples. It is told "hurry", "asked", "drain" and "bye"; it reports
"exit", "suspended", "drained", "flushed" and whatever the relay does.
"""

import marshal
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

from guard.process.output import Relay, Report

_JOB_CONTROL = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


class Reaper:
    """Reaping and relaying, which guard takes on itself if the keeper dies."""

    def __init__(self, orders: dict[str, Any], report: Report) -> None:
        self._report = report
        self._child: int = orders["child"]
        self._reaping = threading.Lock()
        self.child_code: int | None = None
        self.asked = False
        self.relay = Relay(
            orders["streams"], orders["log"], orders["max_log_bytes"], orders["heartbeat"], report
        )
        threading.Thread(target=self._reap_until_none, daemon=True).start()

    def obey(self, order: str) -> None:
        if order == "hurry":
            self.relay.hurry()
        elif order == "asked":
            self.asked = True
        elif order == "drain":
            threading.Thread(target=self._drain, daemon=True).start()

    def reap(self) -> None:
        """Report every change that is waiting. Each is reported before it is consumed."""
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
                code = status if change.si_code == os.CLD_EXITED else -status
                if pid == self._child:
                    self.child_code = code
                self._report("exit", pid, code)
                os.waitpid(pid, 0)

    def _reap_until_none(self) -> None:
        with suppress(ChildProcessError):
            while os.waitid(os.P_ALL, 0, os.WEXITED | os.WSTOPPED | os.WNOWAIT):
                self.reap()

    def _drain(self) -> None:
        self.reap()
        self._report("drained", self.relay.drain())
        self.relay.flush()
        self._report("flushed")


def main(channel: int, child: int) -> None:
    sending = threading.Lock()

    def report(*message: Any) -> None:
        with sending, suppress(OSError), open(channel, "wb", closefd=False) as file:
            marshal.dump(message, file)

    with open(channel, "rb", closefd=False) as received:
        orders = marshal.load(received) | {"child": child}
        duties = Reaper(orders, report)
        with suppress(EOFError, OSError):
            while (order := marshal.load(received)) != "bye":
                duties.obey(order)
            os._exit(0)
    sys.path[:] = orders["path"]
    from guard.supervisor.orphaned import take_over

    take_over(orders, duties)
    os._exit(0)
