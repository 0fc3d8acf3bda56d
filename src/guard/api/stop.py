"""`should_stop`: hearing guard's stop signal, and having all ranks act on it at the same step."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from guard.api import context


class _Listener:
    """Takes note of the stop signal, and passes it on to any handler of the script's own."""

    def __init__(self) -> None:
        self.heard = False
        self._number: signal.Signals | None = None
        self._theirs: Any = signal.SIG_DFL
        self._handling = False
        self._forking = threading.local()
        # A forked worker must die of the signal, or `Pool.terminate` would wait for it for ever.
        # Until it has the old handler back, the signal is held.
        os.register_at_fork(
            before=self._hold, after_in_parent=self._release, after_in_child=self._leave
        )

    def listen(self) -> None:
        """On each call, since a trainer may put in a handler of its own at any time."""
        number = signal.Signals[f"SIG{os.environ.get('GUARD_STOP_SIGNAL', 'TERM')}"]
        if signal.getsignal(number) == self._handle or number in (signal.SIGKILL, signal.SIGSTOP):
            return
        if threading.current_thread() is threading.main_thread():
            self._number, self._theirs = number, signal.signal(number, self._handle)
        elif self._number is None:
            message = "guard.should_stop() hears nothing until the main thread has called it once."
            context.warn_once("thread", message)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.heard = True
        theirs = self._theirs
        if callable(theirs) and theirs is not signal.default_int_handler and not self._handling:
            self._handling = True  # theirs may pass it on to this one in turn
            try:
                theirs(number, frame)
            finally:
                self._handling = False

    def _hold(self) -> None:
        held = [self._number] if self._number else []
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)

    def _release(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _leave(self) -> None:
        if self._number and signal.getsignal(self._number) == self._handle:
            signal.signal(self._number, self._theirs or signal.SIG_DFL)
        self._release()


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

    def answer(self, store: Any, heard: bool) -> bool:
        self._calls += 1
        while not self._state.startswith("stop "):
            refused = int(self._state or 0)
            if refused >= self._calls and not heard:
                return False
            wanted = f"stop {refused + 1}" if heard else str(self._calls)
            state = store.compare_set(self._key, self._state, wanted).decode()
            # A store with no such key, as a new group's is, answers with what was expected.
            self._state = "" if state == self._state else state
        return self._calls >= int(self._state.removeprefix("stop "))


_listener = _Listener()
_agreement = _Agreement()


def should_stop() -> bool:
    """Whether guard has asked the run to end, so that it is time to save and exit.

    From the first call on, the stop signal no longer kills the process. Ranks that call it equally
    often get True at the same call. Outside guard it is always False, and changes nothing.
    """
    if not os.environ.get("GUARD_RUN_DIR"):
        return False
    _listener.listen()
    group = context.distributed()
    if group is None or group.get_world_size() == 1:
        return _listener.heard
    try:
        stopping = _agreement.answer(group.distributed_c10d._get_default_store(), _listener.heard)
    except RuntimeError:  # the store has gone with rank 0, and so has any collective to hang in
        return _listener.heard
    _listener.heard |= stopping  # so that the answer outlives the process group
    return stopping
