"""Running the W&B SDK in a worker process.

The SDK holds global state, starts a service and can block for days. In its own process it cannot
disturb a script that uses it too, and can be killed at any moment.
"""

import fcntl
import json
import os
import select
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from guard.process.tree import Tree
from guard.process.worker import worker_command
from guard.remotes.transport import MissingError, RemoteError, UnreachableError

_SCRATCH_PREFIX = "guard-wandb-"
_ABANDONED_AFTER_S = 60.0  # a younger folder may be about to be locked
_CALL_TIMEOUT_S = 300.0  # 20 MiB at 70 KiB/s; the SDK's own limits end most failures sooner
_FAILURES = {kind.__name__: kind for kind in (RemoteError, UnreachableError, MissingError)}

_TELEMETRY_OFF = {
    "WANDB_ERROR_REPORTING": "false",  # telemetry too, in Python and in the SDK's service
    # The system monitor and its probe, which would ask a cloud's metadata address.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}
# Not passed on: they describe the script's own W&B run, or hide a warning that calls.py looks for.
_SCRIPT_VARIABLES = {
    f"WANDB_{name}"
    for name in (
        *("SERVICE", "MODE", "RUN_ID", "NAME", "RESUME", "RESUME_FROM", "FORK_FROM"),
        *("SWEEP_ID", "SWEEP_PARAM_PATH", "LAUNCH", "CONFIG_PATHS", "SILENT", "QUIET"),
    )
}


def sdk_environment(environment: Mapping[str, str], scratch: Path) -> dict[str, str]:
    places = dict.fromkeys(("TMPDIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(scratch))
    return (
        {k: v for k, v in environment.items() if k not in _SCRIPT_VARIABLES}
        | places
        | _TELEMETRY_OFF
    )


class SdkProcess:
    """Calls the functions of calls.py in a worker, which is started on the first call."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._scratch: tuple[Path, int] | None = None  # and the descriptor that locks it
        self._cancelled = threading.Event()

    @property
    def scratch(self) -> Path:
        """The folder for all that the SDK writes. `close`, or a failed call, deletes it."""
        if self._scratch is None:
            _remove_abandoned()
            path = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
            self._scratch = path, os.open(path, os.O_RDONLY)
            with suppress(OSError):  # where nothing can be locked, nothing counts as abandoned
                fcntl.flock(self._scratch[1], fcntl.LOCK_EX)
        return self._scratch[0]

    def call(self, function: str, **arguments: object) -> Any:
        """Call a function of calls.py by name, with JSON arguments. Raises RemoteError."""
        try:
            reply = self._exchange(json.dumps([function, arguments]).encode() + b"\n")
            if "failure" in reply:
                raise _FAILURES[reply["failure"]](reply["message"])
        except MissingError:
            raise
        except BaseException:
            self.close()  # the SDK's service goes on retrying, and keeps a failed run's id in use
            raise
        return reply["result"]

    def cancel(self) -> None:
        """Make the current call fail, and all later ones. Any thread may call this."""
        self._cancelled.set()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            if process.poll() is None:
                Tree(lambda: [process.pid]).kill()
            process.communicate()
        if self._scratch:
            shutil.rmtree(self._scratch[0], ignore_errors=True)
            os.close(self._scratch[1])
            self._scratch = None

    def _exchange(self, request: bytes) -> Any:
        try:
            self._process = process = self._process or self._start()
            assert process.stdin and process.stdout
            process.stdin.write(request)
            process.stdin.flush()
            deadline_s = time.monotonic() + _CALL_TIMEOUT_S
            replies = select.poll()
            replies.register(process.stdout, select.POLLIN)
            while not replies.poll(500):
                if self._cancelled.is_set() or time.monotonic() > deadline_s:
                    raise UnreachableError("W&B took too long to answer")
            return json.loads(process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise UnreachableError("the W&B SDK's process died") from None
        except OSError as error:
            raise RemoteError(f"cannot start the W&B SDK: {error.strerror}") from None

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            worker_command("wandb-sdk"),
            env=sdk_environment(os.environ, self.scratch),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # With no terminal it cannot prompt, and if this process is killed it can clean up.
            start_new_session=True,
        )


def _remove_abandoned() -> None:
    """Delete the scratch folders left when a caller and its worker were both killed."""
    for path in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                found = os.fstat(descriptor)
                is_old = time.time() - found.st_mtime > _ABANDONED_AFTER_S
                if is_old and found.st_uid == os.getuid():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)
            finally:
                os.close(descriptor)
