"""Holding the checkpoint that an attempt resumes from, in case the script starts over on top of it.

The run's safety copy would not do, since it moves on to each newer save.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from guard.checkpoints.copier import store_quickly
from guard.checkpoints.started_over import examine, mark_unread
from guard.core.errors import GuardError
from guard.launch.backup import least_free_disk_bytes
from guard.runs.checkpoints import describe, recorded_checkpoints
from guard.runs.run import RunFolder
from guard.runs.writer import amend_checkpoints
from guard.store import Hold, Store
from guard.supervisor.job import Job
from guard.supervisor.session import Session


@contextmanager
def held_for_attempt(session: Session, run: RunFolder, job: Job) -> Iterator[None]:
    """Hold it in the store for the block, and for good if the attempt may have started over."""
    start = next(c for c in recorded_checkpoints(run) if c.number == job.resumed_from)
    store, hold = Store(run.runs_dir, min_free_bytes=least_free_disk_bytes(job)), None
    try:
        # A guard that was killed left its hold. Those of a backup are all released by now.
        for left in (h for h in store.holds(run) if h.kind == "branch"):
            if left.source_run_id == run.id and left.checkpoint.number != start.number:
                _release_or_keep(session, store, run, left)
        if job.settings.keep != "none":
            with session.progress() as on_progress:
                hold = store_quickly(store, run, start, "branch", on_progress)
    except (GuardError, OSError) as error:
        session.console.warn(f"warning: cannot keep a copy of {describe(run, start)}: {error}.")
    mark_unread(run, start)
    try:
        yield
    finally:
        if hold:
            with suppress(GuardError, OSError):  # the next resume tries again
                _release_or_keep(session, store, run, hold)


def _release_or_keep(session: Session, store: Store, run: RunFolder, hold: Hold) -> None:
    manifest = run.read_manifest()
    attempt, number = manifest.attempts[-1], hold.checkpoint.number
    start = next(c for c in recorded_checkpoints(run, manifest) if c.number == number)
    is_ignored = attempt.ignored_checkpoint == number
    is_unknown = attempt.resumed_from == number and attempt.resumed_step is None  # to the agent
    signs = examine(run, manifest, start, False).signs if is_unknown else None
    if is_ignored or signs:
        store.hold(run, hold.checkpoint, "kept")
        amend_checkpoints(run, [replace(start, stored=True)])
    if signs:
        session.console.info(
            f"{signs}, so guard cannot tell whether the script used {describe(run, start)}, "
            "and keeps it in the store."
        )
    store.release(hold)
    with session.show_progress() as on_progress:
        store.reclaim(on_progress=on_progress)
