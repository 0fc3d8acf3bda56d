"""Starting the keeper and the child, and the supervisor's end of the socket to the keeper."""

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
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from guard.core import procfs
from guard.core.errors import StartError
from guard.process import mounts
from guard.process.terminal import Streams

if TYPE_CHECKING:
    from guard.process.attached import ExitWatcher
    from guard.process.keeper_messages import KeeperConfig, KeeperOrder
    from guard.process.reaper import Reaper
    from guard.process.tree import Tree

_PR_SET_CHILD_SUBREAPER = 36
_OOM_SCORE_ADJ = 500  # the kernel should take the trainer before the desktop, or guard
_KEEPER_PROGRAM = str(Path(__file__).parents[1] / "supervisor" / "keeper.py")


class Child(NamedTuple):
    """Everything needed to start the user's command."""

    executable: str
    argv: list[str]
    cwd: str
    environment: dict[str, str]
    signal_mask: Set[int]
    cgroup_procs: str | None


class Keeper:
    """The supervisor's handle on the keeper (supervisor/keeper.py). Making one starts the child.

    The keeper is forked, starts the child at once, and only then replaces itself with a bare
    interpreter: the start waits for no second Python, and `pkill -f train.py` misses the keeper.
    With no `child`, it watches the process that `config` names as attached.
    """

    def __init__(
        self, child: Child | None, streams: Streams, lock: int, config: "KeeperConfig"
    ) -> None:
        _become_subreaper()
        self._config: dict[str, Any] = {**config, "streams": streams.relayed, "path": sys.path}
        self._channel, keeper_end = (end.detach() for end in socketpair())
        self._own_reaper: Reaper | ExitWatcher | None = None  # once the keeper has died
        self._orders_sent: list[KeeperOrder] = []
        self._sending = threading.Lock()
        self.excluded_pids = set(procfs.children(os.getpid()))  # a shell's `>(tee log)`; workers
        os.write(self._channel, marshal.dumps(self._config))
        self.pid = os.fork()
        if self.pid == 0:
            if child is None:  # the daemon finds live runs by this, which an attached process lacks
                os.environ["GUARD_RUN_DIR"] = config["run"]
            _become_keeper(child, streams, keeper_end, lock)
        os.close(keeper_end)
        streams.close_child_ends()
        self._received = open(self._channel, "rb", closefd=False)  # noqa: SIM115
        self.child_pid = self._await_start(child) if child else config["attached"][0]

    @cached_property
    def tree(self) -> "Tree":
        from guard.process.attached import AttachedTree  # not before the child has started
        from guard.process.tree import Tree

        attached = self._config.get("attached")
        return AttachedTree(dict([attached]), self.tell) if attached else Tree(self._roots)

    def _roots(self) -> list[int]:
        """The top processes of the run's tree: the keeper's children, or ours once it has died."""
        if (below_keeper := procfs.children(self.pid)) and self._own_reaper is None:
            return below_keeper
        if self._own_reaper is None and procfs.running(self.pid):
            return []
        adopted = procfs.children(os.getpid())
        return [pid for pid in adopted if pid != self.pid and pid not in self.excluded_pids]

    def listen(self, post: Callable[[tuple[Any, ...]], None]) -> None:
        """Pass each of the keeper's reports (see `Reaper`) to `post`, from a thread."""
        threading.Thread(target=self._listen, args=(post,), daemon=True).start()

    def tell(self, order: "KeeperOrder") -> None:
        with self._sending:
            self._orders_sent.append(order)
            if self._own_reaper:
                self._own_reaper.obey(order)
                return
            with suppress(OSError):
                os.write(self._channel, marshal.dumps(order))

    def dismiss(self) -> None:
        """Let the keeper exit, and wait for it."""
        self.tell("bye")
        if procfs.running(self.pid) and self._own_reaper is None:
            os.kill(self.pid, signal.SIGCONT)
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)

    def _await_start(self, child: Child) -> int:
        """The child's pid. Raises StartError if its `exec` failed."""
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
        """Read reports until the keeper exits. If it was killed, take over its work."""
        with suppress(EOFError, OSError, ValueError), self._received:
            while True:
                post(marshal.load(self._received))
        from guard.process.attached import ExitWatcher
        from guard.process.reaper import Reaper

        def report(*message: Any) -> None:
            post(message)

        attached = self._config.get("attached")
        with self._sending:
            os.close(self._channel)
            if "bye" in self._orders_sent:
                return
            with suppress(ChildProcessError):
                os.waitpid(self.pid, 0)  # by then its children are ours
            config: Any = self._config | {"child": self.child_pid}
            self._own_reaper = ExitWatcher(attached, report) if attached else Reaper(config, report)
            for order in self._orders_sent:
                self._own_reaper.obey(order)
        duty = "end a pause" if attached else "stop the run"
        post(
            (
                "trouble",
                "keeper",
                "guard's keeper process was killed. The run and its limits carry on, but if guard "
                f"is killed too, nothing will {duty} until the next guard command.",
            )
        )


def _become_subreaper() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def _become_keeper(child: Child | None, streams: Streams, channel: int, lock: int) -> NoReturn:
    try:
        # A process group of its own, in the supervisor's session: signals to the supervisor's group
        # miss it, and the kernel never takes a paused child for an orphan and sends it SIGHUP.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.setpgid(0, 0)
        _become_subreaper()
        pid, number = _fork_child(child, streams, channel) if child else (0, 0)
        if not number:
            for descriptor in (channel, lock, *(source for source, _ in streams.relayed)):
                os.set_inheritable(descriptor, True)
            arguments = ["-I", "-S", _KEEPER_PROGRAM, str(channel), str(pid)]
            os.execv(sys.executable, [sys.executable, *arguments])
    finally:
        os._exit(1)


def _fork_child(child: Child, streams: Streams, channel: int) -> tuple[int, int]:
    """Returns its pid and the errno of its `exec`, which the supervisor is told too."""
    errno_reader, errno_writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        _become_child(child, streams, errno_writer)
    os.close(errno_writer)
    number = int(os.read(errno_reader, 16) or 0)
    with suppress(OSError):  # guard may be dead already
        os.write(channel, marshal.dumps((pid, number)))
    return pid, number


def _become_child(child: Child, streams: Streams, errno_writer: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        adjustment = max(_OOM_SCORE_ADJ, int(procfs.read("/proc/self/oom_score_adj") or 0))
        for path, value in (("/proc/self/oom_score_adj", adjustment), (child.cgroup_procs, 0)):
            if path:
                with suppress(OSError), open(path, "wb", buffering=0) as file:
                    file.write(b"%d" % value)
        streams.install()
        mounts.enter_listed(child.cwd)
        os.chdir(child.cwd)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores for itself
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, child.signal_mask)
        os.execve(child.executable, child.argv, child.environment)
    except OSError as error:
        os.write(errno_writer, b"%d" % (error.errno or errno.EIO))
    finally:
        os._exit(125)
