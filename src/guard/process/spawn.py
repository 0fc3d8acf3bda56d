"""Starting the keeper and the child, and guard's end of the line to the keeper."""

import ctypes
import errno
import marshal
import os
import signal
import sys
import threading
from _socket import socketpair  # `socket` would add 4 ms to the start
from collections.abc import Callable, Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from guard.core import procfs
from guard.core.errors import StartError
from guard.process.terminal import Streams

_PR_SET_CHILD_SUBREAPER = 36
_OOM_SCORE_ADJ = 500  # the kernel should take the trainer before the desktop, or guard
_KEEPER = (
    "import sys; sys.path.append(sys.argv[1]); from guard.process.keeper import main; "
    "main(*map(int, sys.argv[2:]))"
)


class Child(NamedTuple):
    executable: str
    argv: list[str]
    cwd: str
    environment: dict[str, str]
    signal_mask: Set[int]
    cgroup_procs: str | None


class Keeper:
    """The keeper, as guard sees it. Making one starts the child.

    The keeper is forked, starts the child at once, and only then replaces itself with a bare
    interpreter: the start waits for no second Python, and `pkill -f train.py` misses the keeper.
    """

    def __init__(self, child: Child, streams: Streams, lock: int, orders: dict[str, Any]) -> None:
        _become_subreaper()
        self._orders = orders | {"streams": streams.relayed, "path": sys.path}
        self._channel, theirs = (end.detach() for end in socketpair())
        self._duties: Any = None
        self._told: list[str] = []
        self._telling = threading.Lock()
        self.not_ours = set(procfs.children(os.getpid()))  # a shell's `>(tee log)`; helpers
        os.write(self._channel, marshal.dumps(self._orders))
        self.pid = os.fork()
        if self.pid == 0:
            _become_keeper(child, streams, theirs, lock)
        os.close(theirs)
        streams.close_child_ends()
        self._received = open(self._channel, "rb", closefd=False)  # noqa: SIM115
        self.child_pid = self._await_start(child)

    def roots(self) -> list[int]:
        """The tops of the run's tree, which pass to guard if the keeper dies."""
        if (below_keeper := procfs.children(self.pid)) and self._duties is None:
            return below_keeper
        if self._duties is None and procfs.running(self.pid):
            return []
        adopted = procfs.children(os.getpid())
        return [pid for pid in adopted if pid != self.pid and pid not in self.not_ours]

    def listen(self, post: Callable[[tuple[Any, ...]], None]) -> None:
        threading.Thread(target=self._listen, args=(post,), daemon=True).start()

    def tell(self, order: str) -> None:
        with self._telling:
            self._told.append(order)
            if self._duties:
                self._duties.obey(order)
                return
            with suppress(OSError):
                os.write(self._channel, marshal.dumps(order))

    def dismiss(self) -> None:
        self.tell("bye")
        if procfs.running(self.pid) and self._duties is None:
            os.kill(self.pid, signal.SIGCONT)
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)

    def _await_start(self, child: Child) -> int:
        try:
            pid, number = marshal.load(self._received)
        except (EOFError, OSError):
            pid, number = 0, errno.EAGAIN
        if not number:
            return int(pid)
        os.waitpid(self.pid, 0)
        cause, exit_code = {
            errno.ENOENT: ("the interpreter on its #! line is missing", 127),
            errno.ENOEXEC: ("it is not a program, and has no #! line", 126),
            errno.EACCES: ("permission denied", 126),
        }.get(number, (os.strerror(number), 125))
        raise StartError(f"cannot run {child.argv[0]}: {cause}", exit_code)

    def _listen(self, post: Callable[[tuple[Any, ...]], None]) -> None:
        with suppress(EOFError, OSError, ValueError), self._received:
            while True:
                post(marshal.load(self._received))
        from guard.process.keeper import Reaper

        with self._telling:
            os.close(self._channel)
            if "bye" in self._told:
                return
            with suppress(ChildProcessError):
                os.waitpid(self.pid, 0)  # by then its children are ours
            orders = self._orders | {"child": self.child_pid}
            self._duties = Reaper(orders, lambda *message: post(message))
            for order in self._told:
                self._duties.obey(order)
        post(
            (
                "trouble",
                "keeper",
                "guard's keeper process was killed. The run and its limits carry on, but if guard "
                "is killed too, nothing will stop the run until the next guard command.",
            )
        )


def _become_subreaper() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def _become_keeper(child: Child, streams: Streams, channel: int, lock: int) -> NoReturn:
    try:
        # In a group of its own, within guard's session: what is aimed at guard's group misses
        # it, and the kernel never sees a paused child as orphaned, which would mean SIGHUP.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.setpgid(0, 0)
        _become_subreaper()
        failure, failing = os.pipe()
        pid = os.fork()
        if pid == 0:
            _become_child(child, streams, failing)
        os.close(failing)
        number = int(os.read(failure, 16) or 0)
        with suppress(OSError):  # guard may be dead already
            os.write(channel, marshal.dumps((pid, number)))
        if not number:
            for descriptor in (channel, lock, *(source for source, _ in streams.relayed)):
                os.set_inheritable(descriptor, True)
            package = str(Path(__file__).parents[2])
            arguments = ["-I", "-S", "-c", _KEEPER, package, str(channel), str(pid)]
            os.execv(sys.executable, [sys.executable, *arguments])
    finally:
        os._exit(1)


def _become_child(child: Child, streams: Streams, failing: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        adjustment = max(_OOM_SCORE_ADJ, int(procfs.read("/proc/self/oom_score_adj") or 0))
        for path, value in (("/proc/self/oom_score_adj", adjustment), (child.cgroup_procs, 0)):
            if path:
                with suppress(OSError), open(path, "wb", buffering=0) as file:
                    file.write(b"%d" % value)
        streams.install()
        os.chdir(child.cwd)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores for itself
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, child.signal_mask)
        os.execve(child.executable, child.argv, child.environment)
    except OSError as error:
        os.write(failing, b"%d" % (error.errno or errno.EIO))
    finally:
        os._exit(125)
