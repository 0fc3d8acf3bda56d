"""Pausing, resuming and stopping a run from another terminal.

The line is an abstract Unix socket, so it needs no file: it works on NFS, on a full disk and under
a long path. Such a socket has no permissions, so each end checks who the other is.
"""

import os
import signal
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Literal, NamedTuple

from msgspec import Struct

from guard.core import jsonio, procfs
from guard.core.errors import GuardError
from guard.runs.records import Supervisor

Action = Literal[
    "pause",
    "release-gpu",
    "resume",
    "stop",
    "stop-after-checkpoint",
    "kill",
    "park",  # the queue's own release-gpu, which only "unpark" undoes
    "unpark",
]

_TIMEOUT_S = 30.0
_MOVING_VRAM_S = 1300.0  # a move that is under way, and then the one asked for
_LONGEST_LINE_BYTES = 1 << 16


class Reply(Struct):
    message: str
    ok: bool = True


class _Order(Struct):
    action: Action


class ControlRequest(NamedTuple):
    action: Action
    answer: Callable[[Reply], None]


class ControlServer:
    def __init__(self, descriptor: int, post: Callable[[ControlRequest], None]) -> None:
        self._listener, self._post = socket.socket(fileno=descriptor), post
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with suppress(OSError):
            while True:
                line, _ = self._listener.accept()
                threading.Thread(target=self._converse, args=(line,), daemon=True).start()

    def _converse(self, line: socket.socket) -> None:
        with line, suppress(OSError, ValueError, Empty):
            line.sendall(jsonio.encode(self._reply(line)))

    def _reply(self, line: socket.socket) -> Reply:
        if _peer(line).uid not in (os.geteuid(), 0):
            return Reply("only the run's owner can control it", ok=False)
        line.settimeout(_TIMEOUT_S)
        order = jsonio.decode(_read_line(line), _Order)
        replies: SimpleQueue[Reply] = SimpleQueue()
        self._post(ControlRequest(order.action, replies.put))
        return replies.get(timeout=_patience_s(order.action))


def ask(supervisor: Supervisor, action: Action) -> str:
    """Have a live run's guard do this, and return what it says. Raises GuardError if it won't."""
    process = supervisor.process
    try:
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(_patience_s(action))
            line.connect(f"\0{supervisor.control}")
            if _peer(line).pid != process.pid:
                raise ConnectionError
            if (stat := procfs.stat(process.pid)) and stat.state == "T":
                if action == "pause":
                    raise GuardError("the run is suspended by Ctrl-Z, until fg or bg there")
                os.kill(process.pid, signal.SIGCONT)
            with suppress(BrokenPipeError):  # refused unheard; the reply says why
                line.sendall(jsonio.encode(_Order(action)))
            reply = jsonio.decode(_read_line(line), Reply)
    except (OSError, ValueError):
        message = f"the run's guard (pid {process.pid}) does not answer; see guard status"
        raise GuardError(message) from None
    if not reply.ok:
        raise GuardError(reply.message)
    return reply.message


def _patience_s(action: Action) -> float:
    return _MOVING_VRAM_S if action in ("release-gpu", "park", "resume") else _TIMEOUT_S


class _Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def _peer(line: socket.socket) -> _Peer:
    return _Peer(*struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)))


def _read_line(line: socket.socket) -> bytes:
    with line.makefile("rb") as file:
        return file.readline(_LONGEST_LINE_BYTES)
