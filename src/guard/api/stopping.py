"""`should_stop`: catches guard's stop signal, and makes all ranks act on it at the same step."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from guard.api import context


class _StopHandler:
    """Records that the stop signal arrived, and calls any handler that the script had set."""

    def __init__(self) -> None:
        self.requested = False
        self._number: signal.Signals | None = None
        self._previous: Any = signal.SIG_DFL
        self._handling = False
        self._fork_state = threading.local()
        # The signal must still kill a forked worker, or `Pool.terminate` would wait for ever. It
        # is blocked across the fork, until the child has restored the previous handler.
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=self._restore_mask,
            after_in_child=self._after_fork_in_child,
        )

    def install(self) -> None:
        """Install the handler. Called often, since a trainer may replace it at any time."""
        number = signal.Signals[f"SIG{os.environ.get('GUARD_STOP_SIGNAL', 'TERM')}"]
        if signal.getsignal(number) == self._handle or number in (signal.SIGKILL, signal.SIGSTOP):
            return
        if threading.current_thread() is threading.main_thread():
            self._number, self._previous = number, signal.signal(number, self._handle)
        elif self._number is None:
            message = "guard.should_stop() hears nothing until the main thread has called it once."
            context.warn_once("thread", message)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.requested = True
        previous = self._previous
        if callable(previous) and previous is not signal.default_int_handler and not self._handling:
            self._handling = True  # the previous handler may call this one in turn
            try:
                previous(number, frame)
            finally:
                self._handling = False

    def _before_fork(self) -> None:
        blocked = [self._number] if self._number else []
        self._fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)

    def _restore_mask(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._fork_state.mask)

    def _after_fork_in_child(self) -> None:
        if self._number and signal.getsignal(self._number) == self._handle:
            signal.signal(self._number, self._previous or signal.SIG_DFL)
        self._restore_mask()


class _Agreement:
    """Gives the nth call the same answer on every rank, and makes none of them wait.

    One key in the process group's store holds either the last call that any rank has answered
    with no, or the first that all are to answer with yes. An all-reduce would also do, but it
    stalls the GPU at each step, and hangs a script that asks on one rank only.
    """

    def __init__(self) -> None:
        self._key = f"guard/stop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._state = ""
        self._calls = 0

    def answer(self, store: Any, requested: bool) -> bool:
        self._calls += 1
        while not self._state.startswith("stop "):
            last_no = int(self._state or 0)
            if last_no >= self._calls and not requested:
                return False
            wanted = f"stop {last_no + 1}" if requested else str(self._calls)
            state = store.compare_set(self._key, self._state, wanted).decode()
            # If the key is missing, as in a new group, compare_set returns the expected value.
            self._state = "" if state == self._state else state
        return self._calls >= int(self._state.removeprefix("stop "))


_handler = _StopHandler()
_agreement = _Agreement()


def should_stop() -> bool:
    """Whether guard has asked the run to end, so that it is time to save and exit.

    From the first call on, the stop signal no longer kills the process. Ranks that call it equally
    often get True at the same call. Outside guard it is always False, and changes nothing.
    """
    if not context.supervised_run():
        return False
    _handler.install()
    group = context.distributed()
    if group is None or group.get_world_size() == 1:
        return _handler.requested
    try:
        stopping = _agreement.answer(
            group.distributed_c10d._get_default_store(), _handler.requested
        )
    except RuntimeError:  # rank 0 and its store are gone, so no collective is left to hang in
        return _handler.requested
    _handler.requested |= stopping  # so that the answer outlives the process group
    return stopping
