"""The W&B SDK's worker. It reads a line of JSON for each call, and writes a line in reply."""

import json
import os
import re
import shutil
import sys
import threading
from queue import SimpleQueue
from typing import Any

from guard.core import procfs
from guard.core.text import printable
from guard.process.tree import Tree
from guard.provenance.redaction import Redactor
from guard.remotes.transport import RemoteError, UnreachableError

_MAX_DETAIL_LENGTH = 200
_LOG_IN = "run `wandb login`, or set WANDB_API_KEY"
_OUTAGE = (
    r"(?i)timed? ?out|deadline|giving up|connection|no such host|dial tcp|\bEOF\b"
    r"|(error|HTTP|status) (429|5\d\d)"
)


def _to_remote_error(error: Exception) -> RemoteError:
    """Classify an error by its text, which is all that the SDK's service reports."""
    text = str(error)
    if isinstance(error, RemoteError):
        return error
    if isinstance(error, ModuleNotFoundError):
        how = 'in a clone of guard, run: pip install ".[wandb]"'
        return RemoteError(f"W&B needs {error.name}, which is not installed; {how}")
    if re.search(r"No (API key|authentication) configured", text):
        return RemoteError(f"there is no W&B API key; {_LOG_IN}")
    if re.search(r"(error|HTTP|status) 401|API key|not logged in", text):
        return RemoteError(f"W&B does not accept the API key; {_LOG_IN}")
    if re.search(r"(error|HTTP|status) 403|permission denied", text):
        return RemoteError("W&B denies access; check the entity, and that the key may write to it")
    if isinstance(error, TimeoutError) or re.search(_OUTAGE, text):
        return UnreachableError("W&B cannot be reached")
    text = re.sub(r"\b\w+://\S+", "its address", text)  # a URL may carry a signature
    detail = printable(" ".join(Redactor().text(text)[0].split()))
    return RemoteError(f"W&B failed: {detail[:_MAX_DETAIL_LENGTH] or type(error).__name__}")


def _answer(function: str, arguments: dict[str, Any]) -> dict[str, object]:
    try:
        from guard.remotes.wandb import calls  # here, so that a missing SDK is reported

        return {"result": getattr(calls, function)(**arguments)}
    except Exception as error:
        failure = _to_remote_error(error)
        return {"failure": type(failure).__name__, "message": str(failure)}


def _serve(requests: SimpleQueue[bytes], descriptor: int) -> None:
    with open(descriptor, "w") as replies:
        while True:
            print(json.dumps(_answer(*json.loads(requests.get()))), file=replies, flush=True)


def main() -> None:
    scratch = os.environ["WANDB_DATA_DIR"]
    requests: SimpleQueue[bytes] = SimpleQueue()
    replies = os.dup(1)
    os.dup2(2, 1)  # libraries print to stdout
    threading.Thread(target=_serve, args=(requests, replies), daemon=True).start()
    for line in sys.stdin.buffer:
        requests.put(line)
    # The caller was killed, and cannot clean up.
    Tree(lambda: list(procfs.children(os.getpid()))).kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)
