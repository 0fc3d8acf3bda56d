"""The worker's program: a `NotifyRequest` on stdin, and one line on stdout if it fails."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from guard.core import jsonio
from guard.core.errors import GuardError
from guard.runs.run import RunFolder
from guard.supervisor.notify import NotifyRequest


def main() -> NoReturn:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a supervisor blocks those that end a process
    problem, answer = "", os.dup(1)
    os.dup2(2, 1)  # what a library prints must not reach the user
    try:
        _serve(jsonio.decode(sys.stdin.buffer.read(), NotifyRequest))
    except GuardError as error:
        problem = str(error)
    except Exception as error:  # its text may quote a URL
        problem = f"--notify met an error ({type(error).__name__}), and sent no message"
    with suppress(OSError):
        os.write(answer, problem.encode(errors="replace"))
    os._exit(0)  # a thread may be waiting for a server


def _serve(request: NotifyRequest) -> None:
    """Most of a sweep's jobs have nothing to send, so the slow imports come last."""
    run = RunFolder(Path(request.run)) if request.run else None
    if (due := _claimed(request, run) if run and request.is_queued else request) is None:
        return

    from guard.notifications import delivery

    services = delivery.services_for(due.urls)
    if run:
        from guard.notifications.messages import message_for

        if message := message_for(due, run):
            delivery.send(services, message)


def _claimed(request: NotifyRequest, run: RunFolder) -> NotifyRequest | None:
    """What a queued job is to send. If it has left the queue, the daemon sends what is due."""
    from guard.daemon.queue import Queue
    from guard.daemon.subscriptions import Subscriptions, subscription_key

    queue = Queue()
    entry, subscriptions = queue.entry(run.id), Subscriptions(queue)
    if entry is None or entry.start is None:
        return None
    if request.trouble:
        found = subscriptions.claim_trouble(subscription_key(entry), request.trouble.kind)
    else:
        with suppress(OSError):  # a full disk, of which the message may tell
            queue.amend_start(run.id, entry.start.token, has_ended=True)
        found = subscriptions.claim_end(subscription_key(entry), run.id)
    return replace(request, urls=found.urls, sweep=found.sweep) if found else None
