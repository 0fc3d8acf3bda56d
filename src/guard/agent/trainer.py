"""This process as a trainer: counting its steps, and answering guard's requests for a snapshot.

A framework's module, or loops/ for a plain loop, calls `begin` before or at the first step, and
`count_step` after each. When `is_snapshot_due`, it calls `save` at the end of that step.
"""

from __future__ import annotations

import atexit
import fcntl
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

from . import faults, identity, project, protocol, reports, resume, seeds

_PROGRESS_EVERY_S = 0.9  # guard reads it each second
_HOLD_POLL_S = 0.02
_FILE_CLOCK_LAG_NS = 10**7

_is_forked = False  # it then ends without running `atexit`
_has_failed = False  # `sys.exit` was last called with an error


class Unsavable(Exception):
    """No snapshot can be taken. The text completes "…, because"."""


class Unrestorable(Exception):
    """A snapshot cannot be resumed from. The text completes "…, because"."""


class Trainer:
    def __init__(self) -> None:
        self.step = 0
        self.substep = 0  # the chances to save since that step, as in an evaluation
        self.wait_s = 0.0  # spent waiting for data
        self.framework: str | None = None  # set while one of them trains
        self.done_fraction: Callable[[], float | None] = lambda: None
        self.on_request: Callable[[], None] = lambda: None  # at each of a request's signals
        self.request: dict[str, Any] | None = None
        self.requested_s = self.stepped_s = self.usual_gap_s = self.longest_gap_s = 0.0
        self._answered: set[str] = set()
        self._reported_s = 0.0
        self._is_agreeing = self._is_saving = False
        self._has_begun = False
        self._began_ns = 0
        self._has_snapshot = False  # and has trained on from it

    def begin(self, framework: str | None, problem: str | None = None) -> None:
        """Tell guard that this process trains. `problem` is why it cannot save a snapshot."""
        self.framework = framework
        rank, world_size = project.rank_and_world_size()
        if world_size > int(os.environ.get("LOCAL_WORLD_SIZE", world_size)):
            problem = "its ranks are on several machines"
        if threading.current_thread() is not threading.main_thread():
            problem = "it trains outside its main thread"
        elif not self._has_begun and signal.getsignal(protocol.REQUEST_SIGNAL) == signal.SIG_DFL:
            signal.signal(protocol.REQUEST_SIGNAL, faults.guarded(self._on_signal))
            signal.siginterrupt(protocol.REQUEST_SIGNAL, False)
        if not self._has_begun:
            self._began_ns = time.time_ns() - _FILE_CLOCK_LAG_NS
            self._has_snapshot = bool(resume.parts)
            atexit.register(self._on_exit)
        identity.own()
        if not self._has_begun and resume.is_awaited() and not resume.is_pending():
            resume.note_other_trainer()
        self._has_begun = True
        reports.send(
            "trainer",
            rank=rank,
            world_size=world_size,
            framework=framework,
            problem=problem,
            handles_stop=_handles_stop_signal(),
            reports_exit=not (_is_forked or _is_pool_worker()),
        )

    def _on_exit(self) -> None:
        if self.stepped_s:
            self.send_progress()  # so that the record has the very last step
        has_failed = _has_failed or hasattr(sys, "last_value")  # an uncaught exception
        if self._has_begun and not has_failed:
            reports.send("exited")
            if self._has_snapshot:
                identity.note_end()

    def count_step(self, step: int | None = None) -> None:
        """`step` is the framework's own count, if it has one."""
        self.step = self.step + 1 if step is None else step
        self.substep = 0
        now_s = time.monotonic()
        if self.stepped_s:
            gap_s = now_s - self.stepped_s
            self.usual_gap_s += (gap_s - self.usual_gap_s) / (8 if self.usual_gap_s else 1)
            if gap_s > self.longest_gap_s:
                self.longest_gap_s = gap_s
        self.stepped_s = now_s
        if now_s - self._reported_s >= _PROGRESS_EVERY_S:
            self._reported_s = now_s
            self.send_progress(self.done_fraction())

    def send_progress(self, done_fraction: float | None = None) -> None:
        reports.send_progress(
            step=self.step,
            at_s=self.stepped_s,
            wait_s=self.wait_s,
            longest_gap_s=self.longest_gap_s,
            done_fraction=done_fraction,
        )

    def report_save(self, path: str | os.PathLike[str]) -> None:
        """Tell guard that the script has just saved this file or folder."""
        if self._has_begun and not self._is_saving:
            facts = {"path": os.path.realpath(path), "step": self.step, "at_ns": time.time_ns()}
            with suppress(OSError):
                facts["inode"] = os.stat(path).st_ino
            reports.send("saved", **facts)

    def is_snapshot_due(self) -> bool:
        """Whether to save at the end of this step. Every rank gets True at the same one."""
        if self.request is None or not self.is_request_open():
            return False
        world_size = project.rank_and_world_size()[1]
        if world_size == 1:
            return True
        with self._agreement() as state:
            passed, here = state["passed"], [self.step, self.substep]
            if state["step"] is None and len(passed) == world_size:
                step, substep = max(passed.values())
                state["step"] = max(here, [step, substep + 1])
            passed[str(os.getpid())] = here
            return state["step"] is not None and here >= state["step"]

    def is_request_open(self) -> bool:
        """Whether guard still waits for the snapshot. If not, the request is forgotten."""
        if self.request != _read_request():
            self.request = None
        return self.request is not None

    def save(
        self,
        write: Callable[[str], dict[str, Any]],
        is_signalled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Save this trainer's part. If the run is being stopped, then wait for that.

        `write` is given an empty folder, and returns what its resume must know, with `entry`, the
        path in there that a person would load, and `inexact_because`, a list. It may raise
        Unsavable. A framework that handles the stop signal says when it `is_signalled`.
        """
        request, self.request = self.request, None
        if request is None:
            return
        reports.send("saving", request=request["id"])
        self._is_saving = True
        try:
            self._save_part(request, write)
        except (Unsavable, OSError) as error:
            self._answer(request, getattr(error, "strerror", None) or str(error))
        except Exception as error:  # torch.save raises RuntimeError on a full disk
            self._answer(request, f"of an error ({error!r})", traceback.format_exc())
        else:
            self.send_progress(self.done_fraction())
            self._answer(request, None)
            self._has_snapshot = not request["hold"]
            while request["hold"] and _read_request() == request and not is_signalled():
                time.sleep(_HOLD_POLL_S)
        finally:
            self._is_saving = False
        self.stepped_s = time.monotonic()
        self._reported_s = 0.0  # so that the record shows at once that it has trained on

    def _save_part(self, request: dict[str, Any], write: Callable[[str], dict[str, Any]]) -> None:
        rank, world_size = project.rank_and_world_size()
        number = rank if world_size == len(request["pids"]) else request["pids"].index(os.getpid())
        folder = f"{request['folder']}/rank{number}"
        os.makedirs(folder, mode=0o700, exist_ok=True)
        for stream in (sys.stdout, sys.stderr):  # a signal would discard what they hold
            with suppress(Exception):
                stream.flush()
        part = write(folder) | {
            "format": protocol.SNAPSHOT_FORMAT,
            "parts": len(request["pids"]),
            "step": self.step,
            "framework": self.framework,
            "identity": identity.own(),
            "other_trainers": list(identity.others().values()),
            "first_states": seeds.first_states,
            "others_first_states": identity.others_first_states(),
            "first_step_ns": min([self._began_ns, *(one["first_step_ns"] for one in resume.parts)]),
        }
        with open(f"{folder}.tmp", "w") as file:
            json.dump(part, file)
        os.rename(f"{folder}.tmp", f"{folder}.json")

    def _answer(self, request: dict[str, Any], problem: str | None, trace: Any = None) -> None:
        self._answered.add(request["id"])
        reports.send("answer", request=request["id"], problem=problem, traceback=trace)

    def _on_signal(self, *_: object) -> None:
        request = _read_request()
        is_mine = request is not None and os.getpid() in request["pids"]
        if request is None or not is_mine or self._is_agreeing:
            return
        if request["id"] not in self._answered:
            self._answered.add(request["id"])
            self._take(request)
        if self.request:
            self.on_request()

    def _take(self, request: dict[str, Any]) -> None:
        if request["hold"] and _handles_stop_signal(request["signal"]):
            reports.send("answer", request=request["id"], declined=True)
        elif resume.is_awaited() or resume.is_pending():
            self._answer(request, "the last one is still to be used, by a later process")
        else:
            self.request, self.requested_s = request, time.monotonic()
            if project.rank_and_world_size()[1] > 1:
                with self._agreement() as state:
                    state["passed"][str(os.getpid())] = [self.step, self.substep]

    @contextmanager
    def _agreement(self) -> Iterator[dict[str, Any]]:
        """The last step that each rank has passed, and the one that all will save at.

        That is chosen once all have the request. No rank waits for another, which may need it.
        """
        assert self.request is not None
        self._is_agreeing = True
        try:
            with open(protocol.path(f"{self.request['id']}.ranks"), "a+") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(0)
                state = json.loads(file.read() or '{"step": null, "passed": {}}')
                yield state
                file.truncate(0)
                json.dump(state, file)
        finally:
            self._is_agreeing = False


def _read_request() -> dict[str, Any] | None:
    try:
        with open(protocol.path(protocol.REQUEST)) as file:
            return dict(json.load(file))
    except (OSError, ValueError):
        return None


def _handles_stop_signal(name: str | None = None) -> bool:
    """Whether the script has a handler of its own, or has asked for one. A framework's is none."""
    number = signal.Signals[f"SIG{name or os.environ.get('GUARD_STOP_SIGNAL', 'TERM')}"]
    handlers: list[Any] = [signal.getsignal(number)]
    for handler in handlers:
        handlers += getattr(handler, "signal_handlers", ())  # Lightning's calls the script's too
        function = getattr(handler, "func", handler)
        code = getattr(function, "__code__", None)
        file = code.co_filename if code else ""
        if project.is_project_file(file) or file.endswith(("/stopping.py", "_jit_checkpoint.py")):
            return True
    return False


def _is_pool_worker() -> bool:
    """Its parent terminates it, even when all has gone well."""
    process = sys.modules.get("multiprocessing.process")
    return bool(process and process.current_process().daemon)


@wraps(sys.exit)
def _exit(status: Any = None, real: Any = sys.exit) -> Any:
    """Nothing else tells `atexit` of the status. Hydra, for one, ends a crash this way."""
    global _has_failed
    _has_failed = status not in (None, 0)
    return real(status)


this = Trainer()
sys.exit = _exit


def _forget_in_child() -> None:
    """A forked process has taken no step, though it may go on to train."""
    global _is_forked
    _is_forked = True
    if this._has_begun:
        with suppress(ValueError):  # it was forked from another thread
            signal.signal(protocol.REQUEST_SIGNAL, signal.SIG_DFL)
    vars(this).update(vars(Trainer()))


os.register_at_fork(after_in_child=_forget_in_child)
