"""The socket through which other processes pause, resume and stop a live run: both its ends.

It is an abstract Unix socket, so it needs no file: it works on NFS, on a full disk and under a long
path. Such a socket has no permissions, so each end checks who the other is.
"""

import os
import signal
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from msgspec import Struct

from guard.core import jsonio, procfs
from guard.core.errors import GuardError
from guard.runs.records import Supervisor
from guard.supervisor.messages import Action, ControlRequest, Reply

_TIMEOUT_S = 30.0
_LONG_TIMEOUT_S = 1300.0  # for two moves of VRAM, or for a step and then a snapshot
_MAX_LINE_BYTES = 1 << 16


class _RequestLine(Struct):
    action: Action


class ControlServer:
    """The supervisor's end. It gives each request to `post`, and sends back the loop's reply."""

    def __init__(self, descriptor: int, post: Callable[[ControlRequest], None]) -> None:
        self._listener, self._post = socket.socket(fileno=descriptor), post
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, ValueError, Empty):
            connection.sendall(jsonio.encode(self._reply(connection)))

    def _reply(self, connection: socket.socket) -> Reply:
        if _peer_credentials(connection).uid not in (os.geteuid(), 0):
            return Reply("only the run's owner can control it", ok=False)
        connection.settimeout(_TIMEOUT_S)
        request = jsonio.decode(_read_line(connection), _RequestLine)
        replies: SimpleQueue[Reply] = SimpleQueue()
        self._post(ControlRequest(request.action, replies.put))
        return replies.get(timeout=_timeout_s(request.action))


def ask(supervisor: Supervisor, action: Action) -> str:
    """Send a request to a live run's supervisor, and return its reply.

    Raises GuardError if it refuses, or does not answer.
    """
    process = supervisor.process
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_timeout_s(action))
            connection.connect(f"\0{supervisor.control}")
            if _peer_credentials(connection).pid != process.pid:
                raise ConnectionError
            if (stat := procfs.stat(process.pid)) and stat.state == "T":
                if action == "pause":
                    raise GuardError("the run is suspended by Ctrl-Z, until fg or bg there")
                os.kill(process.pid, signal.SIGCONT)
            with suppress(BrokenPipeError):  # it refused without reading; the reply says why
                connection.sendall(jsonio.encode(_RequestLine(action)))
            reply = jsonio.decode(_read_line(connection), Reply)
    except (OSError, ValueError):
        message = f"the run's guard (pid {process.pid}) does not answer; see guard status"
        raise GuardError(message) from None
    if not reply.ok:
        raise GuardError(reply.message)
    return reply.message


def _timeout_s(action: Action) -> float:
    is_slow = action in ("release-gpu", "park", "resume", "snapshot")
    return _LONG_TIMEOUT_S if is_slow else _TIMEOUT_S


class _Credentials(NamedTuple):
    pid: int
    uid: int
    gid: int


def _peer_credentials(connection: socket.socket) -> _Credentials:
    return _Credentials(
        *struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    )


def _read_line(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as file:
        return file.readline(_MAX_LINE_BYTES)
