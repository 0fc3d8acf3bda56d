"""Finishing the record of a lost run: one whose manifest says live, but whose supervisor died."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.core.errors import GuardError
from guard.core.paths import filesystem_id, shown
from guard.runs.checkpoints import artifact_hashes, is_on_disk, named_path, recorded_checkpoints
from guard.runs.lookup import all_runs
from guard.runs.nodes import on_node, other_nodes, record_guard_death
from guard.runs.records import (
    LIVE_STATES,
    Attempt,
    Manifest,
    Metrics,
    Peaks,
    Reason,
    Status,
    Supervisor,
)
from guard.runs.run import (
    RecordError,
    RunFolder,
    attached_pid,
    liveness,
    take_lock,
    this_supervisor,
)
from guard.runs.writer import (
    AttemptResult,
    RunWriter,
    amending,
    ended_manifest,
    final_manifest,
    final_status,
)
from guard.supervisor import agent_folder

STOPPED_BY_KEEPER = Reason("guard_died", "guard was killed, so the run was stopped")
_ALL_KILLED = Reason("guard_died", "guard and its keeper were killed")
_RECORDER_DIED = Reason("guard_died", "the process that was recording it ended without finalize()")
_MACHINE_WENT_DOWN = Reason("guard_died", "the machine went down while the run was live")
# A save can be this much newer than the last status, which is periodic and not synced to disk.
_UNRECORDED_S = 60.0
_LOG_LATE_S = 1.0  # rows can be this much newer than the last status
_UNSEEN_S = 0.1  # from a save to the moment that the tracker sees it


def read_or_recover(run: RunFolder) -> Manifest:
    """The run's manifest. If the run turns out to be lost, its record is finished first."""
    manifest = run.read_manifest()
    supervisor = _live_supervisor(manifest)
    if supervisor is None or liveness(run, supervisor) != "dead":
        return manifest
    try:
        lock = take_lock(run)
    except OSError:  # someone else's run, or a read-only disk: it can only be shown as lost
        return final_manifest(run, manifest, _result(run, manifest, _cause_of_death(supervisor)))
    if lock is None:
        return manifest
    try:
        return finish_lost(run, by_keeper=False)
    except GuardError:
        raise
    except Exception as error:  # damage to this run must not end a command about another
        raise RecordError(f"the record of {run.id} cannot be finished: {error!r}") from None
    finally:
        os.close(lock)


def read_without_recovery(run: RunFolder) -> Manifest:
    """The run's manifest, ended as of its last status if its supervisor died. It only reads."""
    supervisor = _live_supervisor(manifest := run.read_manifest())
    if supervisor is None or liveness(run, supervisor) != "dead":
        return manifest
    if _live_supervisor(manifest := run.read_manifest()) != supervisor:  # it has just ended
        return manifest
    result = _result(run, manifest, _cause_of_death(supervisor))
    status = _last_status(run, manifest)
    return ended_manifest(replace(manifest, metrics=(status or manifest).metrics), result)


def read_with_all_saves(run: RunFolder) -> Manifest:
    """As `read_or_recover`, once any saves that a guard was cut short of recording are recorded.

    That hashes and stores them, which may take long.
    """
    manifest = read_or_recover(run)
    if manifest.has_unscanned_saves:
        with suppress(GuardError, OSError):  # left for a later command
            return record_unscanned_saves(run)
    return manifest


def finish_all_lost(runs_dir: Path) -> None:
    for run in all_runs(runs_dir):
        for folder in (*other_nodes(run).values(), run):
            if os.path.exists(folder.lock_file):
                with suppress(GuardError, OSError):
                    read_with_all_saves(folder)


def record_unscanned_saves(run: RunFolder) -> Manifest:
    """Hash and store the saves that an ended run's guard did not get to record.

    Raises GuardError or OSError if the run is busy or read-only, or the saves' disk is missing.
    """
    with amending(run) as writer:
        manifest = run.read_manifest()
        if folder := missing_save_folder(run, manifest):
            raise GuardError(f"the disk with {shown(folder)} cannot be seen")
        result = _result(run, manifest, _ALL_KILLED)
        alive_until = manifest.attempts[-1].alive_until or result.ended_at
        _scan_for_saves(run, manifest, result, clock.epoch_s(alive_until) + _UNSEEN_S)
        _store_saves(run, manifest, result)
        manifest.checkpoints = recorded_checkpoints(run, manifest)
        manifest.artifact_hashes = artifact_hashes(manifest.checkpoints)
        manifest.attempts[-1].is_unscanned = False
        writer.write_manifest(manifest)
    return manifest


def record_keeper_stop(run: RunFolder, grace_s: float) -> None:
    """Show in the status, and to other nodes, that the keeper is stopping the run."""
    record_guard_death(run, STOPPED_BY_KEEPER, within_s=grace_s)
    if (status := run.read_status()) and status.state in LIVE_STATES:
        now = clock.stamp()
        elapsed_s = round(status.elapsed_s + clock.age_s(status.time), 1)
        RunWriter(run).write_status(
            replace(
                status, state="stopping", reason=STOPPED_BY_KEEPER, time=now, elapsed_s=elapsed_s
            )
        )


def finish_lost(run: RunFolder, *, by_keeper: bool) -> Manifest:
    """Stop what is left of the run, record what it saved, and mark it lost.

    An attached process is woken instead, and never stopped.

    The caller holds the run's lock. `by_keeper` means that the keeper has just stopped the tree.
    """
    from guard.runs.drafts import Drafts

    manifest = run.read_manifest()
    if (supervisor := _live_supervisor(manifest)) is None:
        run.lock_file.unlink(missing_ok=True)
        return manifest
    if manifest.attempts[-1].attached:
        reason, ran_until_now = _leave_attached(manifest.attempts[-1], supervisor), by_keeper
    else:
        reason = STOPPED_BY_KEEPER if by_keeper else _cause_of_death(supervisor)
        ran_until_now = by_keeper or _stop_survivors(run, manifest, supervisor)
    if manifest.node is not None:
        record_guard_death(run, reason, within_s=None)
        reason = on_node(reason, manifest.node, supervisor.host)
    if manifest.node == 0 and by_keeper:
        manifest = _with_other_nodes_ended(run, manifest)
    result = _result(run, manifest, reason, ran_until_now=ran_until_now)
    if manifest.node:
        pass  # the checkpoints and the metrics are node 0's to record
    elif supervisor.control:  # a notebook's run has only the files that it recorded itself
        alive_until_s = _alive_until_s(run, supervisor, result)
        if missing_save_folder(run, manifest):
            attempt = manifest.attempts[-1]
            attempt.is_unscanned, attempt.alive_until = True, clock.stamp(alive_until_s)
        else:
            _scan_for_saves(run, manifest, result, alive_until_s)
        _store_saves(run, manifest, result)
        manifest = replace(manifest, metrics=_last_metrics(run, manifest, alive_until_s))
        manifest = _with_agents_last_work(run, manifest, result, supervisor)
    elif status := _last_status(run, manifest):
        manifest = replace(manifest, metrics=status.metrics or manifest.metrics)
    manifest = final_manifest(run, replace(manifest, peaks=_peaks(run, manifest)), result)
    agent_folder.remove(run, manifest)
    Drafts(run).discard_all()
    RunWriter(run).finish(manifest, final_status(manifest, result))
    return manifest


def _leave_attached(attempt: Attempt, supervisor: Supervisor) -> Reason:
    """Wake the attached process, in case guard and its keeper both died in a pause."""
    from guard.process.tree import Tree

    if pid := attached_pid(attempt):
        Tree(lambda: [pid]).unpause()
        return Reason("guard_died", f"guard was killed, and process {pid} was left running")
    went_down = _cause_of_death(supervisor) is _MACHINE_WENT_DOWN
    return _MACHINE_WENT_DOWN if went_down else Reason("guard_died", "guard was killed")


def _with_other_nodes_ended(run: RunFolder, manifest: Manifest) -> Manifest:
    """Wait for the other nodes, which stop when this one dies: their last saves count too."""
    from guard.supervisor.peers import node_record, wait_for_peers

    peers = wait_for_peers(run)
    own = replace(manifest.nodes[0], state="lost", reason=STOPPED_BY_KEEPER)
    others = (node_record(node.number, peers.get(node.number)) for node in manifest.nodes[1:])
    return replace(manifest, nodes=[own, *others])


def _live_supervisor(manifest: Manifest) -> Supervisor | None:
    """The supervisor of the last attempt, if the manifest says that the run is live."""
    live = manifest.state in LIVE_STATES and manifest.attempts
    return manifest.attempts[-1].supervisor if live else None


def _cause_of_death(supervisor: Supervisor) -> Reason:
    if supervisor.boot_id != this_supervisor().boot_id:
        return _MACHINE_WENT_DOWN
    return _ALL_KILLED if supervisor.control else _RECORDER_DIED


def _result(
    run: RunFolder, manifest: Manifest, reason: Reason, ran_until_now: bool = False
) -> AttemptResult:
    """How the lost attempt ended. Unless it `ran_until_now`, its last status gives the time."""
    attempt, status = manifest.attempts[-1], _last_status(run, manifest)
    if attempt.ended_at:  # the script had ended, and guard died while it hashed the last files
        times = attempt.ended_at, attempt.duration_s or 0.0, attempt.paused_s
        return AttemptResult(attempt.state, attempt.reason, attempt.child_exit_code, *times)
    seen_at, elapsed_s = (status.time, status.elapsed_s) if status else (attempt.started_at, 0.0)
    if ran_until_now:
        seen_at, elapsed_s = clock.stamp(), elapsed_s + clock.age_s(seen_at)
    return AttemptResult(
        "lost", reason, None, seen_at, elapsed_s, status.paused_s if status else 0.0
    )


def _last_status(run: RunFolder, manifest: Manifest) -> Status | None:
    status = run.read_status()
    if status is None:
        for status in jsonio.read_lines(run.history_file, Status):  # noqa: B007
            pass
    return status if status and status.attempt == manifest.attempts[-1].number else None


def _peaks(run: RunFolder, manifest: Manifest) -> Peaks:
    peaks = manifest.peaks
    for status in jsonio.read_lines(run.history_file, Status):
        peaks = peaks.merged(status.peaks)
    return peaks


def _stop_survivors(run: RunFolder, manifest: Manifest, supervisor: Supervisor) -> bool:
    """Stop any processes that outlived both supervisor and keeper. Returns whether there were any.

    They are recognised by an environment variable that they inherited.
    """
    import psutil

    from guard.process.shutdown import stop_tree
    from guard.process.tree import Tree
    from guard.supervisor.job import MARK_VARIABLE

    def marked() -> list[int]:
        processes = psutil.process_iter(["environ"], ad_value={})
        return [p.pid for p in processes if p.info["environ"].get(MARK_VARIABLE) == mark]

    mark = supervisor.control
    if mark is None or os.environ.get(MARK_VARIABLE) == mark or not marked():
        return False
    stop_tree(
        Tree(marked),
        run.path,
        child=None,
        signal_name=manifest.limits.stop_signal,
        grace_s=manifest.limits.grace_s,
        patterns=manifest.search.globs,
        ignore=manifest.search.ignore,
    )
    return True


def _alive_until_s(run: RunFolder, supervisor: Supervisor, result: AttemptResult) -> float:
    """The latest time at which a file can be taken for the run's, in epoch seconds."""
    import psutil

    from guard.watch.changes import file_version

    ended_s = clock.epoch_s(result.ended_at)
    if result.state != "lost":
        return ended_s + _UNSEEN_S
    if _cause_of_death(supervisor) is _MACHINE_WENT_DOWN:
        return max(ended_s, psutil.boot_time())  # its last signs of life never reached the disk
    # The tracker touches the lock whenever it sees a save.
    touched_ns = (file_version(str(path))[0] for path in (run.lock_file, run.log_file))
    return max(ended_s, max(touched_ns) / 1e9) + _UNSEEN_S


def missing_save_folder(run: RunFolder, manifest: Manifest) -> Path | None:
    """A folder that the run saved in, if this host sees neither its disk nor any of the saves.

    A scan would then record every checkpoint as deleted, and miss the last ones.
    """
    saves = [c for c in recorded_checkpoints(run, manifest) if c.present]
    if not saves:
        return None if os.path.isdir(manifest.cwd) else Path(manifest.cwd)
    if any(is_on_disk(run, c) for c in saves):
        return None
    away = (c for c in saves if c.filesystem not in (None, filesystem_id(run.absolute(c.path))))
    return next((run.resolve(named_path(c)).parent for c in away), None)


def _scan_for_saves(
    run: RunFolder, manifest: Manifest, result: AttemptResult, alive_until_s: float
) -> None:
    from guard.checkpoints.tracker import Tracker

    tracker = Tracker(
        run,
        manifest,
        pids=list,
        notify=lambda _: None,
        until=clock.stamp(clock.epoch_s(result.ended_at) + _UNRECORDED_S),
        alive_until=clock.stamp(alive_until_s),
    )
    tracker.finish()
    tracker.run()


def _store_saves(run: RunFolder, manifest: Manifest, result: AttemptResult) -> None:
    from guard.checkpoints.retention import Retention
    from guard.checkpoints.retention_rules import keep_setting

    if keep_setting(manifest) != "none":
        with suppress(GuardError, OSError):
            retention = Retention(run, manifest, notify=lambda _: None)
            retention.attempt_ended(completed=result.state == "completed")
            retention.catch_up()
            retention.mark_ledger()


def _with_agents_last_work(
    run: RunFolder, manifest: Manifest, result: AttemptResult, supervisor: Supervisor
) -> Manifest:
    """With the last step that was seen, and a snapshot that was whole but not yet recorded."""
    from guard.checkpoints import snapshots
    from guard.runs.agent_reports import ReportReader

    *earlier, attempt = manifest.attempts
    if (status := _last_status(run, manifest)) and status.step is not None:
        manifest = replace(manifest, attempts=[*earlier, replace(attempt, last_step=status.step)])
    reports = ReportReader(run, attempt.number)
    reports.read()
    is_done = result.state == "completed" and not reports.has_trainer_crashed(None)
    if is_done and attempt.exact is not False:
        snapshots.delete_all(run)
        return replace(manifest, snapshot=None)
    went_down = _cause_of_death(supervisor) is _MACHINE_WENT_DOWN
    kept = snapshots.keep_newest_good(run, manifest, after_power_loss=went_down)
    return replace(manifest, snapshot=kept)


def _last_metrics(run: RunFolder, manifest: Manifest, alive_until_s: float) -> Metrics:
    from guard.metrics.collector import Collector

    updates = [manifest.metrics]
    collector = Collector(
        run,
        manifest,
        folders=list,
        on_metrics=updates.append,
        on_diverged=lambda _: None,
        on_warning=lambda *_: None,
        until_s=alive_until_s + _LOG_LATE_S,
    )
    collector.finish()
    collector.run()
    return updates[-1]
