"""Storing a run's checkpoints while a guest run writes among them, and putting them back.

A note in the original's folder lists what was stored and who the guests are. The note and the
store's holds go only when every file is back, so a guard that is killed loses nothing, and any
later `put_back` finishes the work.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.core.text import plural
from guard.launch import restore
from guard.launch.lock import locked_run
from guard.launch.overwrite_check import WAYS_OUT, OutputPlan, Risk, places_of, put_back_promise
from guard.launch.restore import OnProgress, differing_files, is_stored, recorded_checkpoints
from guard.policy.limits import least_free_bytes, limits_from
from guard.runs.markers import PENDING_BACKUP
from guard.runs.records import LIVE_STATES, Checkpoint
from guard.runs.run import RunFolder
from guard.sensors.system import SystemMemory, read_disks
from guard.store import ChangedError, Store, StoreError
from guard.supervisor.job import Job
from guard.supervisor.recovery import read_or_recover
from guard.supervisor.session import Session


class _Note(Struct):
    checkpoints: list[Checkpoint]
    guests: list[str] = []  # their folders


@contextmanager
def protected(session: Session, plan: OutputPlan) -> Iterator[None]:
    """Carry out the plan around the block. Each run that the session starts in it is a guest.

    A guest's checkpoints in the original's folders are moved to its own `output/` at the end.
    Ctrl-C ends the storing, but not the putting back.
    """

    def note_guest(guest: RunFolder) -> None:
        for risk in plan.to_store:
            note = _read_note(risk.run)
            _write_note(risk.run, replace(note, guests=sorted({*note.guests, str(guest.path)})))

    with ExitStack() as stack:
        for risk in plan.to_store:
            stack.enter_context(locked_run(risk.run, "protect"))
            restore_backup(session, risk.run)
        if plan.to_store:
            places = ", ".join(map(shown, places_of(plan.to_store)))
            commands = (restore_backup_command(risk.run) for risk in plan.to_store)
            session.console.warn(
                f"this may write to {places}, so {put_back_promise(plan.to_store)}.",
                *(f"If guard is killed, run: {command}" for command in commands),
            )
        for risk in plan.to_store:
            stack.callback(restore_backup, session, risk.run)
            _store(session, risk, plan.job)
        stack.enter_context(session.before_each_child(note_guest))
        yield


def has_pending_backup(run: RunFolder) -> bool:
    """Whether some of the run's checkpoints may be only in the store, waiting to be put back."""
    return os.path.exists(run.path / PENDING_BACKUP)


def restore_backup_command(run: RunFolder) -> str:
    return f"guard branch --put-back {shlex.quote(shown(run.path))}"


def restore_backup(session: Session, run: RunFolder) -> None:
    """With the run claimed: finish any putting back that is due. Raises GuardError."""
    if not has_pending_backup(run):
        return
    note = _read_note(run)
    try:
        with session.show_progress() as on_progress:
            for guest in note.guests:
                _move_out(session, RunFolder(Path(guest)), run, note, on_progress)
            for checkpoint in note.checkpoints if note.guests else ():
                for message in restore.restore(run, checkpoint, on_progress):
                    session.console.warn(message)
            _let_go(run, on_progress)
    except (GuardError, OSError) as error:
        raise GuardError(
            f"cannot put back the checkpoints of {run.id}: {error}\n"
            f"They are kept in the store. To try again: {restore_backup_command(run)}"
        ) from None
    if note.guests:
        session.console.info(f"the checkpoints of {run.id} are back as they were.")


def _store(session: Session, risk: Risk, job: Job) -> None:
    run, stored = risk.run, []
    store = Store(run.runs_dir, min_free_bytes=least_free_disk_bytes(job))
    _write_note(run, _Note([]))  # so that the holds are let go, even if this is cut short
    with session.progress() as on_progress:
        for checkpoint in risk.checkpoints:
            if is_stored(run, checkpoint) and differing_files(run, checkpoint, on_progress):
                continue  # displaced before now, and not by this
            try:
                store.store_checkpoint(run, checkpoint, "branch", on_progress=on_progress)
            except ChangedError:
                continue  # likewise
            except (StoreError, OSError) as error:
                message = f"cannot store the checkpoints of {run.id}: {error}"
                raise GuardError(f"{message}\n{WAYS_OUT}") from None
            stored.append(checkpoint)
    _write_note(run, _Note(stored))


def least_free_disk_bytes(job: Job) -> int:
    """The job's --min-disk, on the disk of its runs folder."""
    limits = limits_from(job.settings, SystemMemory().read().total_bytes)
    disks = read_disks([str(job.settings.runs_dir)])
    return least_free_bytes(limits, sum(disk.total_bytes for disk in disks))


def _move_out(
    session: Session, guest: RunFolder, run: RunFolder, note: _Note, on_progress: OnProgress
) -> None:
    """All of them go, or a script that finds its own checkpoint would resume from the guest's."""
    if not os.path.exists(guest.manifest_file):
        return
    if read_or_recover(guest).state in LIVE_STATES:
        raise GuardError(f"{guest.id} is still writing there")
    places = {restore.place_of(run, checkpoint) for checkpoint in note.checkpoints}
    moved = []
    for checkpoint in recorded_checkpoints(guest):
        is_there = checkpoint.present and os.path.exists(guest.resolve(checkpoint.path))
        if not (is_there and restore.place_of(guest, checkpoint) in places):
            continue
        if checkpoint.owner == "run" and not differing_files(guest, checkpoint, on_progress):
            moved.append(restore.move(guest, checkpoint, guest.output_dir))
            restore.amend(guest, [replace(checkpoint, path=guest.recorded(moved[-1]))])
    if moved:
        count = plural(len(moved), "checkpoint")
        session.console.warn(f"moved the new run's {count} to {shown(moved[-1].parent)}.")


def _let_go(run: RunFolder, on_progress: OnProgress) -> None:
    (run.path / PENDING_BACKUP).unlink()
    store = Store(run.runs_dir)
    with suppress(StoreError, OSError):  # the files are back; guard store gc can free the rest
        for hold in store.holds(run):
            if hold.kind == "branch" and hold.source_run_id == run.id:
                store.release(hold)
        store.reclaim(on_progress=on_progress)


def _read_note(run: RunFolder) -> _Note:
    try:
        return jsonio.decode((run.path / PENDING_BACKUP).read_bytes(), _Note)
    except ValueError as error:
        raise GuardError(
            f"{run.path / PENDING_BACKUP} is damaged: {error}. Bring each checkpoint back with "
            f"guard store checkout {run.id}@STEP, and then delete that file"
        ) from None


def _write_note(run: RunFolder, note: _Note) -> None:
    write_atomic(run.path / PENDING_BACKUP, jsonio.encode(note))
