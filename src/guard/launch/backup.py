"""Backing up a run's checkpoints while another run may write over them, and putting them back.

A file in the original's folder lists what was stored, and the runs that write there. That file and
the store's holds go only when every checkpoint is back, so a guard that is killed loses nothing,
and any later `restore_backup` finishes the work.
"""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.core.progress import OnProgress
from guard.core.text import plural
from guard.launch import restore
from guard.launch.lock import locked_run
from guard.launch.overwrite_check import REDIRECTION_ADVICE, Risk, describe_backup, describe_places
from guard.launch.selection import is_stored
from guard.policy.limits import least_free_bytes, limits_from
from guard.runs.checkpoints import differing_files, is_on_disk, recorded_checkpoints
from guard.runs.command_line import line_in
from guard.runs.good import is_own
from guard.runs.markers import PENDING_BACKUP
from guard.runs.moves import moved_path
from guard.runs.records import LIVE_STATES, Checkpoint
from guard.runs.run import RunFolder
from guard.runs.writer import amend_checkpoints
from guard.sensors.disk import read_disks
from guard.sensors.memory import SystemMemory
from guard.store import ChangedError, Store, StoreError
from guard.supervisor.job import Job
from guard.supervisor.recovery import read_with_all_saves
from guard.supervisor.session import Session


class _Backup(Struct):
    checkpoints: list[Checkpoint]
    # The folders of the runs that write in the checkpoints' place.
    writers: list[str] = field(default=[], name="guests")


@contextmanager
def backed_up(session: Session, job: Job, at_risk: Sequence[Risk]) -> Iterator[None]:
    """Store these checkpoints before the block, and put them back after it.

    What the runs started in the block have saved in their place is moved to their own `output/`.
    Ctrl-C ends the storing, but not the putting back.
    """

    def add_writer(writer: RunFolder) -> None:
        for risk in at_risk:
            backup = _read_backup(risk.run)
            _write_backup(
                risk.run, replace(backup, writers=sorted({*backup.writers, str(writer.path)}))
            )

    with ExitStack() as stack:
        for risk in at_risk:
            stack.enter_context(locked_run(risk.run, "protect"))
            restore_backup(session, risk.run)
        if at_risk:
            commands = (restore_backup_command(risk.run) for risk in at_risk)
            session.console.warn(
                f"this may write to {describe_places(at_risk)}, so {describe_backup(at_risk)}.",
                *(f"If guard is killed, run: {command}" for command in commands),
            )
        for risk in at_risk:
            stack.callback(restore_backup, session, risk.run)
            _store(session, risk, job)
        stack.enter_context(session.before_each_child(add_writer))
        yield


def has_pending_backup(run: RunFolder) -> bool:
    """Whether some of the run's checkpoints may be only in the store, waiting to be put back."""
    return os.path.exists(run.path / PENDING_BACKUP)


def restore_backup_command(run: RunFolder) -> str:
    return f"guard branch --put-back {shlex.quote(shown(run.path))}"


def restore_backup(session: Session, run: RunFolder) -> None:
    """Put back the run's backed-up checkpoints, if any. Call it inside `locked_run`.

    Raises GuardError.
    """
    if not has_pending_backup(run):
        return
    backup = _read_backup(run)
    try:
        with session.show_progress() as on_progress:
            for writer in backup.writers:
                _move_out(session, RunFolder(Path(writer)), run, backup, on_progress)
            for checkpoint in backup.checkpoints if backup.writers else ():
                for message in restore.restore(run, checkpoint, on_progress):
                    session.console.warn(message)
            _release_holds(run, on_progress)
    except (GuardError, OSError) as error:
        raise GuardError(
            f"cannot put back the checkpoints of {run.id}: {error}\n"
            f"They are kept in the store. To try again: {restore_backup_command(run)}"
        ) from None
    if backup.writers:
        session.console.info(f"the checkpoints of {run.id} are back as they were.")


def _store(session: Session, risk: Risk, job: Job) -> None:
    """Copy the checkpoints to the store, and list them in the backup file."""
    run, stored = risk.run, []
    store = Store(run.runs_dir, min_free_bytes=least_free_disk_bytes(job))
    _write_backup(run, _Backup([]))  # so that the holds are released, even if this is cut short
    with session.progress() as on_progress:
        for checkpoint in risk.checkpoints:
            if is_stored(run, checkpoint) and differing_files(run, checkpoint, on_progress):
                continue  # overwritten before now, and not by this job
            try:
                store.store_checkpoint(run, checkpoint, "branch", on_progress=on_progress)
            except ChangedError:
                continue  # likewise
            except (StoreError, OSError) as error:
                message = f"cannot store the checkpoints of {run.id}: {error}"
                raise GuardError(f"{message}\n{REDIRECTION_ADVICE}") from None
            stored.append(checkpoint)
    _write_backup(run, _Backup(stored))


def least_free_disk_bytes(job: Job) -> int:
    """The job's --min-disk, on the disk of its runs folder."""
    limits = limits_from(job.settings, SystemMemory().read().total_bytes)
    disks = read_disks([str(job.settings.runs_dir)])
    return least_free_bytes(limits, sum(disk.total_bytes for disk in disks))


def _move_out(
    session: Session, writer: RunFolder, run: RunFolder, backup: _Backup, on_progress: OnProgress
) -> None:
    """Move the writer's checkpoints away, or a script that finds its own would resume from them."""
    if not os.path.exists(writer.manifest_file):
        return
    if read_with_all_saves(writer).state in LIVE_STATES:
        raise GuardError(f"{writer.id} is still writing there")
    places = {restore.place_of(run, checkpoint) for checkpoint in backup.checkpoints}
    moved = []
    for checkpoint in recorded_checkpoints(writer):
        if not (is_on_disk(writer, checkpoint) and restore.place_of(writer, checkpoint) in places):
            continue
        if is_own(checkpoint) and not differing_files(writer, checkpoint, on_progress):
            moved.append(restore.move(writer, checkpoint, writer.output_dir))
            amend_checkpoints(writer, [replace(checkpoint, path=writer.recorded(moved[-1]))])
    if moved:
        count = plural(len(moved), "checkpoint")
        session.console.warn(f"moved the new run's {count} to {shown(moved[-1].parent)}.")


def _release_holds(run: RunFolder, on_progress: OnProgress) -> None:
    (run.path / PENDING_BACKUP).unlink()
    store = Store(run.runs_dir)
    with suppress(StoreError, OSError):  # the files are back; guard store gc can free the rest
        for hold in store.holds(run):
            if hold.kind == "branch" and hold.source_run_id == run.id:
                store.release(hold)
        store.reclaim(on_progress=on_progress)


def _read_backup(run: RunFolder) -> _Backup:
    try:
        backup = jsonio.decode((run.path / PENDING_BACKUP).read_bytes(), _Backup)
    except ValueError as error:
        checkout = line_in(run.runs_dir, "store checkout", f"{run.id}@STEP")
        raise GuardError(
            f"{run.path / PENDING_BACKUP} is damaged: {error}. Delete it, once you have brought "
            f"each checkpoint back with: {checkout}"
        ) from None
    writers = [moved_path(writer, run.read_moves()) for writer in backup.writers]
    return _Backup(run.located(backup.checkpoints), writers)


def _write_backup(run: RunFolder, backup: _Backup) -> None:
    write_atomic(run.path / PENDING_BACKUP, jsonio.encode(backup))
