"""Writing a run's manifest, status and events, and closing its record when an attempt ends."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.runs.checkpoints import artifact_hashes, recorded_checkpoints, write_sums
from guard.runs.markers import recorded_seed
from guard.runs.pick import rank
from guard.runs.records import (
    Attempt,
    Checkpoint,
    Event,
    Manifest,
    Reason,
    State,
    Status,
    state_word,
)
from guard.runs.run import RunFolder, take_lock

LIMIT_EXIT_CODE = 124


class RunWriter:
    """The only code that writes manifest.json, status.json, status.jsonl and events.jsonl.

    Each method raises OSError if it cannot write.
    """

    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def write_manifest(self, manifest: Manifest, *, sync: bool = True) -> None:
        data = jsonio.encode(manifest, pretty=True)
        write_atomic(self.run.manifest_file, data, sync=sync, mode=manifest.file_mode)

    def write_status(self, status: Status) -> None:
        write_atomic(self.run.status_file, jsonio.encode(status), sync=False)

    def append_history(self, status: Status) -> None:
        jsonio.append_line(self.run.history_file, status)

    def append_event(self, event: Event) -> None:
        jsonio.append_line(self.run.events_file, event)

    def append_traceback(self, traceback: str) -> None:
        with self.run.errors_file.open("a", errors="backslashreplace") as file:
            file.write(f"{clock.stamp()} {traceback}\n")

    def finish(
        self,
        manifest: Manifest,
        status: Status,
        unwritten_events: Iterable[Event] = (),
        unwritten_history: Iterable[Status] = (),
    ) -> None:
        """Close the record of an attempt, with its "ended" event. The caller holds the run's lock.

        The manifest goes first, in case the disk is full. Only a failure to write it raises, and
        the run then counts as lost.
        """
        with suppress(OSError):
            os.truncate(self.run.lock_file, 0)  # frees the disk space that was reserved for this
        self.write_manifest(manifest)
        with suppress(OSError):
            jsonio.append_line(self.run.events_file, *unwritten_events, ended_event(manifest))
        with suppress(OSError):
            jsonio.append_line(self.run.history_file, *unwritten_history, status)
        with suppress(OSError):
            self.write_status(status)
        self.run.lock_file.unlink(missing_ok=True)


@contextmanager
def amending(run: RunFolder) -> Iterator[RunWriter]:
    """A writer for a run that has ended, under the run's lock. Raises GuardError if it is live."""
    if (lock := take_lock(run)) is None:
        raise GuardError(f"{run.id} is live")
    try:
        yield RunWriter(run)
    finally:
        run.lock_file.unlink(missing_ok=True)
        os.close(lock)


def amend_checkpoints(run: RunFolder, changed: list[Checkpoint]) -> None:
    """Record new facts about an ended run's checkpoints. Raises GuardError if it is live."""
    with amending(run) as writer:
        manifest = run.read_manifest()
        by_number = {c.number: c for c in (*recorded_checkpoints(run, manifest), *changed)}
        jsonio.append_line(run.checkpoints_file, *changed)
        checkpoints = list(by_number.values())
        hashes = artifact_hashes(checkpoints)
        writer.write_manifest(replace(manifest, checkpoints=checkpoints, artifact_hashes=hashes))
        write_sums(run, hashes)


def new_event(attempt: int, name: str, message: str, kind: str | None = None) -> Event:
    return Event(time=clock.stamp(), attempt=attempt, event=name, kind=kind, message=message)


def ended_event(manifest: Manifest) -> Event:
    attempt, reason = manifest.attempts[-1].number if manifest.attempts else 0, manifest.reason
    if reason is None:
        return new_event(attempt, "ended", manifest.state)
    message = f"{state_word(manifest.state, reason)}: {reason.message}"
    return new_event(attempt, "ended", message, reason.kind)


class AttemptResult(NamedTuple):
    """How an attempt ended, and the exit status that guard gives for it."""

    state: State
    reason: Reason | None
    returncode: int | None  # the child's, negative for a signal
    ended_at: str
    duration_s: float
    paused_s: float
    other_nodes_code: int | None = None  # if it was another node that failed

    @property
    def child_exit_code(self) -> int | None:
        code = self.returncode
        return code if code is None or code >= 0 else 128 - code

    @property
    def exit_code(self) -> int | None:
        if self.state == "stopped":
            return LIMIT_EXIT_CODE
        return self.other_nodes_code or self.child_exit_code

    @property
    def by_sigint(self) -> bool:
        return self.returncode == -signal.SIGINT and self.state != "stopped"


def closed_attempts(live: Manifest, result: AttemptResult) -> list[Attempt]:
    attempt = replace(
        live.attempts[-1],
        state=result.state,
        reason=result.reason,
        exit_code=result.exit_code,
        child_exit_code=result.child_exit_code,
        ended_at=result.ended_at,
        duration_s=round(result.duration_s, 3),
        paused_s=round(result.paused_s, 3),
    )
    return [*live.attempts[:-1], attempt]


def ended_manifest(live: Manifest, result: AttemptResult) -> Manifest:
    """`live`, with the attempt closed."""
    attempts = closed_attempts(live, result)
    return replace(
        live,
        state=result.state,
        reason=result.reason,
        exit_code=result.exit_code,
        ended_at=result.ended_at,
        duration_s=round(sum(a.duration_s or 0 for a in attempts), 3),
        attempts=attempts,
    )


def final_manifest(run: RunFolder, live: Manifest, result: AttemptResult) -> Manifest:
    """As `ended_manifest`, with every checkpoint and result file listed."""
    from guard.runs.results import result_hashes  # not before the child starts

    checkpoints = recorded_checkpoints(run, live)
    return replace(
        ended_manifest(live, result),
        seed=recorded_seed(run.path) if live.seed is None else live.seed,
        checkpoints=checkpoints,
        artifact_hashes=artifact_hashes(checkpoints),
        result_hashes=result_hashes(run, checkpoints),
    )


def final_status(manifest: Manifest, result: AttemptResult) -> Status:
    """The status of an attempt that has ended, with no readings."""
    return Status(
        run_id=manifest.run_id,
        attempt=manifest.attempts[-1].number,
        state=result.state,
        reason=result.reason,
        time=result.ended_at,
        elapsed_s=round(result.duration_s, 1),
        paused_s=result.paused_s,
        checkpoint=newest_checkpoint(manifest),
        protected_checkpoint=protected_checkpoint(manifest),
        snapshot=without_files(manifest.snapshot),
        step=manifest.attempts[-1].last_step,
        metrics=manifest.metrics,
    )


def without_files(checkpoint: Checkpoint | None) -> Checkpoint | None:
    return replace(checkpoint, files=None) if checkpoint else None


def newest_checkpoint(manifest: Manifest) -> Checkpoint | None:
    """The status's `checkpoint`, which need not be good."""
    return without_files(manifest.checkpoints[-1]) if manifest.checkpoints else None


def protected_checkpoint(manifest: Manifest) -> Checkpoint | None:
    """The status's `protected_checkpoint`: what RUN@last would be if only the store were left."""
    ranked = rank(manifest.checkpoints, manifest.attempts, "last", lambda c: c.stored)
    return without_files(ranked[0]) if ranked else None
