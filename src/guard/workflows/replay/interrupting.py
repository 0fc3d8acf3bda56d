"""Killing a replay after a checkpoint that is not its last, and judging what came of that."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from guard.checkpoints.window import to_ns
from guard.core.errors import GuardError
from guard.metrics.history import read_all
from guard.runs.folder import RunFolder
from guard.runs.ledger import read_checkpoints
from guard.runs.records import Checkpoint
from guard.supervisor.control import Reply, Request
from guard.supervisor.session import Session
from guard.workflows.compare.findings import Report, Resume
from guard.workflows.moving import files_of
from guard.workflows.selection import describe, recorded_checkpoints

_AS_IT_HAPPENS = ("output", "logged")
_POLL_S = 0.01  # a small model can reach its end a fraction of a second after its first save


def last_step(original: RunFolder) -> int | None:
    """That of its last resume point. Raises GuardError if it has no earlier one to stop at."""
    points = [
        c for c in recorded_checkpoints(original) if c.role == "resume" or c.state == "missed"
    ]
    steps = {c.step for c in points if c.step != 0}
    if (
        not any(c.role == "resume" for c in points)
        or (len(points) if None in steps else len(steps)) < 2
    ):
        raise GuardError(
            f"{original.id} saved no checkpoint to resume from before its last, so there is "
            "nowhere to interrupt it. Run it with more frequent saves that hold the optimizer."
        )
    return max((step for step in steps if step is not None), default=None)


def is_midway(checkpoint: Checkpoint, last: int | None) -> bool:
    c = checkpoint
    is_early = c.step is None or last is None or 0 < c.step < last
    return c.role == "resume" and c.state == "intact" and c.owner == "run" and is_early


@contextmanager
def killed_midway(session: Session, last: int | None) -> Iterator[threading.Event]:
    """Kill the run that the block starts, with no time to save. The event says if it was done."""
    killed, ended = threading.Event(), threading.Event()
    watchers: list[threading.Thread] = []

    def on_reply(reply: Reply) -> None:
        if reply.message == "stopping":
            killed.set()

    def watch(run: RunFolder) -> None:
        size_bytes = 0
        while not ended.wait(_POLL_S):
            file = run.checkpoints_file
            has_grown = file.exists() and size_bytes != (size_bytes := file.stat().st_size)
            if has_grown and any(is_midway(c, last) for c in read_checkpoints(run)):
                session.voice.mention("interrupting the replay, as guard stop --now would.")
                session.inbox.post(Request("kill", on_reply))
                return

    def start(run: RunFolder) -> None:
        watchers.append(threading.Thread(target=watch, args=(run,), daemon=True))
        watchers[-1].start()

    try:
        with session.before_each_child(start):
            yield killed
    finally:
        ended.set()
        for watcher in watchers:
            watcher.join()


def why_unproven(replay: RunFolder, start: Checkpoint) -> str | None:
    """Why the second attempt's agreeing with the original would not show an exact resume."""
    later = [c for c in recorded_checkpoints(replay) if c.attempt > start.attempt]
    if not later:
        return f"it saved nothing after it was resumed from {describe(replay, start)}"
    if start.step is not None and _started_over(replay, start, start.step):
        return f"told to resume from step {start.step}, it seems to have started over"
    return None


def _started_over(replay: RunFolder, start: Checkpoint, step: int) -> bool:
    """A script that ignores its checkpoint ends with the same tensors as one that resumes well."""
    first_steps: dict[bool, int] = {}  # before the kill, and after it
    for point in read_all(replay):
        # A trainer's own files carry its earlier history over.
        if point.step is not None and point.source in _AS_IT_HAPPENS:
            first_steps.setdefault(point.attempt > start.attempt, point.step)
    if len(first_steps) == 2 and first_steps[False] < step - 1:
        return first_steps[True] <= first_steps[False]
    # Failing that, by its saves. One with the same bytes as before is not recorded again.
    resumed_ns = to_ns(replay.read_manifest().attempts[-1].started_at)
    for c in recorded_checkpoints(replay):
        if c.role == "resume" and c.step is not None and c.step <= step:
            files = filter(Path.exists, files_of(replay, c)) if c.present else []
            if c.attempt > start.attempt or any(f.stat().st_mtime_ns > resumed_ns for f in files):
                return True
    return False


def with_resume(report: Report, replay: RunFolder, unproven: str | None) -> Report:
    number = replay.read_manifest().attempts[-1].resumed_from
    step = next((c.step for c in recorded_checkpoints(replay) if c.number == number), None)
    resume = Resume(from_step=step, unproven=unproven)
    return replace(report, ok=report.ok and not unproven, resume=resume)
