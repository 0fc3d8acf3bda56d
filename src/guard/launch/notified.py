"""--notify for a run that the queue did not start: one message, after its last attempt."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from guard.core import jsonio
from guard.runs.records import Event, Manifest
from guard.runs.run import RecordError, RunFolder
from guard.supervisor.inbox import Interrupted
from guard.supervisor.notify import check_urls, notify_end
from guard.supervisor.session import Session

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

_POLL_S = 0.05


def run_and_notify(session: Session, urls: list[str], run: Callable[[], "Outcome"]) -> "Outcome":
    """Call `run`. If guard fails or is killed in an attempt, the keeper sends the message."""
    check_urls(urls)
    started: list[RunFolder] = []
    try:
        with session.before_each_child(started.append):
            outcome = run()
    except Interrupted:  # as while it waits to restart
        with suppress(RecordError, IndexError):
            _notify(session, urls, started[-1], started[-1].read_manifest())
        raise
    _notify(session, urls, outcome.run, outcome.manifest)
    return outcome


def _notify(session: Session, urls: list[str], run: RunFolder, manifest: Manifest) -> None:
    """Ctrl-C or SIGTERM ends the wait, and the worker goes on alone."""

    def send() -> None:
        if warning := notify_end(urls, run, manifest, is_queued=False):
            session.console.warn(f"warning: {warning}")

    if manifest.node or _is_requeued(run, manifest):  # node 0, or the next Slurm job, reports it
        return
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    with suppress(Interrupted):
        while sender.is_alive():
            session.wait(_POLL_S)


def _is_requeued(run: RunFolder, manifest: Manifest) -> bool:
    last = (manifest.attempts[-1].number, "requeued")
    return any((e.attempt, e.event) == last for e in jsonio.read_lines(run.events_file, Event))
