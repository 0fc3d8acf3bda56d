"""Running the user's --on commands. An event reaches one as JSON on stdin, and in no other way."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, Queue
from typing import BinaryIO

from guard.core import jsonio
from guard.runs.messages import WarningMessage
from guard.runs.records import Event, Manifest, state_word
from guard.runs.run import RunFolder
from guard.supervisor.job import Job
from guard.supervisor.messages import Post, Recheck

TIMEOUT_S = 30.0
_MAX_WAITING = 100  # then the oldest is dropped
_TOO_SLOW = "cannot keep up, and misses events"

OnEvent = Callable[[Event, Manifest], None]


class Hooks:
    """Runs each command on its own thread, so that it gets its events in order and delays nothing.

    `hooks` are pairs of an event's name and a command. `on_started` gets each new process's pid.
    """

    def __init__(
        self,
        hooks: Sequence[Sequence[str]],
        run: RunFolder,
        environment: Mapping[str, str],
        post: Post,
        on_started: Callable[[int], None] = lambda pid: None,
    ) -> None:
        self._hooks, self._run, self._post, self._on_started = hooks, run, post, on_started
        self._environment = {**environment, "GUARD_RUN_ID": run.id, "GUARD_RUN_DIR": str(run.path)}
        self._queues: dict[str, Queue[tuple[str, str, bytes]]] = {}
        self._drop_backlog_at_s = float("inf")

    @property
    def busy(self) -> bool:
        return any(queue.unfinished_tasks for queue in self._queues.values())

    def fire(self, event: Event, manifest: Manifest) -> None:
        """Queue the event for each command that wants it."""
        names = {event.event, "all"}
        if event.event == "ended":
            names.add(state_word(manifest.state, manifest.reason))
            # A backlog must not hold up guard's exit, or the next job.
            self._drop_backlog_at_s = time.monotonic() + TIMEOUT_S
        for command in dict.fromkeys(command for name, command in self._hooks if name in names):
            details = jsonio.to_plain(event) | {
                "run_id": manifest.run_id,
                "name": manifest.name,
                "run_dir": str(self._run.path),
                "state": manifest.state,
                "exit_code": manifest.exit_code,
                "metrics": manifest.metrics,
            }
            if command not in self._queues:
                self._queues[command] = Queue()
                threading.Thread(target=self._run_queued, args=(command,), daemon=True).start()
            queue = self._queues[command]
            if queue.qsize() >= _MAX_WAITING:
                with suppress(Empty):
                    self._warn(queue.get_nowait()[0], _TOO_SLOW)
                    queue.task_done()
            queue.put((event.event, manifest.cwd, jsonio.encode(details)))

    def wait(self) -> None:
        for queue in self._queues.values():
            queue.join()

    def _run_queued(self, command: str) -> None:
        queue = self._queues[command]
        while True:
            name, cwd, details = queue.get()
            try:
                is_late = name != "ended" and time.monotonic() > self._drop_backlog_at_s
                if problem := _TOO_SLOW if is_late else self._call(command, cwd, details):
                    self._warn(name, problem)
            except OSError as error:
                self._warn(name, f"could not be run ({error.strerror})")
            except Exception as error:  # if this thread ended, guard would wait for it for ever
                self._warn(name, f"could not be run ({type(error).__name__})")
            queue.task_done()
            self._post(Recheck())  # someone may be waiting for `busy` to end

    def _call(self, command: str, cwd: str, details: bytes) -> str | None:
        """Run a command, and return what went wrong, if anything did."""
        with self._group_that_dies_with_us() as group:
            pid = self._spawn(command, cwd, details, group)
            deadline_s = time.monotonic() + TIMEOUT_S
            with suppress(ChildProcessError):  # with the keeper dead, guard's reaper may be first
                while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    if time.monotonic() > deadline_s:
                        for leader in (group, pid):  # timeout(1), for one, makes its own group
                            with suppress(ProcessLookupError):
                                os.killpg(leader, signal.SIGKILL)
                        os.waitpid(pid, 0)
                        return f"was killed after {TIMEOUT_S:g} s"
                    time.sleep(0.01)
                if code := os.waitstatus_to_exitcode(ended[1]):
                    return f"exited with status {code}"
        return None

    @contextmanager
    def _group_that_dies_with_us(self) -> Iterator[int]:
        """A process group, whose leader kills it when the pipe from this process closes."""
        command = ["/bin/sh", "-c", "read -r nothing; kill -s KILL 0"]
        leader = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self._on_started(leader.pid)
        try:
            yield leader.pid
        finally:
            leader.kill()
            leader.communicate()

    def _spawn(self, command: str, cwd: str, details: bytes, group: int) -> int:
        with _pipe_of(details) as event:
            pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", 'cd -- "$0"; exec /bin/sh -c "$1"', cwd, command],
                self._environment,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, event.fileno(), 0),
                    (os.POSIX_SPAWN_DUP2, 2, 1),  # stdout is the script's alone
                ],
                setpgroup=group,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        self._on_started(pid)
        return pid

    def _warn(self, name: str, problem: str) -> None:
        # Not the command itself, which may hold a token.
        self._post(
            WarningMessage(f"hook:{name}", f"a hook for {name} {problem}. The run carries on.")
        )


def with_alerts(
    fire: OnEvent, job: Job, run: RunFolder, post: Post, on_started: Callable[[int], None]
) -> OnEvent:
    """`fire`, which under --notify also looks in each event for trouble that needs a person."""
    if not job.notify_urls:
        return fire

    from guard.supervisor.notify import WARNING_KIND, Alerts

    def warn(text: str) -> None:
        post(WarningMessage(WARNING_KIND, text))

    def on_event(event: Event, manifest: Manifest) -> None:
        fire(event, manifest)
        alerts.on_event(event, manifest)

    alerts = Alerts(job.notify_urls, run, warn, is_queued=job.is_queued, on_started=on_started)
    return on_event


def _pipe_of(data: bytes) -> BinaryIO:
    """A pipe from which `data` can be read. A temporary file would fail when the disk is full."""
    reading, writing = os.pipe()

    def write() -> None:
        with suppress(BrokenPipeError), open(writing, "wb") as pipe:
            pipe.write(data)

    threading.Thread(target=write, daemon=True).start()
    return open(reading, "rb")
