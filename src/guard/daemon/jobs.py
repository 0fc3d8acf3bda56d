"""Starting a job's process so that it outlives the daemon, and cleaning up after it exits.

The process is told only which job it is. It reads the rest from the queue, so that no command or
variable of a job passes through systemd, which would show it to every user.
"""

import os
import subprocess
import time
from collections.abc import Sequence

from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.daemon import systemd
from guard.daemon.log import log
from guard.daemon.queue import JobStart, Queue, QueueEntry
from guard.daemon.records import record_start_failure
from guard.policy.gpu import gpu_label
from guard.process import sd_notify
from guard.process.worker import worker_command
from guard.runs.records import LIVE_STATES, Gpu, Manifest
from guard.runs.run import RecordError, liveness, this_supervisor

# The reasons for these are in systemd/guard-job@.service.
_UNIT_PROPERTIES = (
    *("Type=exec", "NotifyAccess=all", "KillMode=mixed", "TimeoutStopSec=2min"),
    *("SuccessExitStatus=130 143", "Delegate=memory", "OOMPolicy=continue"),
    *("StandardOutput=null", "StandardError=null"),  # output.log has it, and it may hold secrets
)

_CONFIRM_TIMEOUT_S = 120.0
_MAX_FALSE_STARTS = 3
_FIRST_BACK_OFF_S = 1.0
_MAX_BACK_OFF_S = 60.0


def _start_process(queue: Queue, run_id: str, token: str) -> "subprocess.Popen[bytes] | None":
    """Start `job_entry`. Returns None if it runs as a systemd unit. Raises GuardError."""
    command = worker_command("job-entry", queue.state, run_id, token)
    if systemd.runs_this_process():
        _start_unit(command, run_id, token)
        return None
    try:
        return subprocess.Popen(
            command,
            cwd="/",
            env={k: v for k, v in os.environ.items() if k not in sd_notify.VARIABLES},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        raise GuardError(f"cannot run {command[0]}: {error.strerror}") from None


def _start_unit(command: list[str], run_id: str, token: str) -> None:
    """Start a transient service. In a scope, a shutdown would signal the loader workers too."""
    options = ["--user", "--quiet", "--collect", f"--unit=guard-run-{run_id}-{token[:6]}"]
    options += [f"--description=guard run {run_id}", *(f"--property={p}" for p in _UNIT_PROPERTIES)]
    if path := os.environ.get("PYTHONPATH"):
        options.append(f"--setenv=PYTHONPATH={path}")
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    try:
        systemd.run("systemd-run", *options, "--property=ExitType=cgroup", "--", *words)
    except GuardError as error:
        if "ExitType" not in str(error):  # systemd before 250 does not know that property
            raise
        systemd.run("systemd-run", *options, "--", *words)


class RunningJobs:
    """Tracks started jobs. The queue's files hold all that must survive if the daemon is killed."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._boot_id = queue, this_supervisor().boot_id
        # All keyed by the token of the job's start.
        self._started_at_s: dict[str, float] = {}
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._recoveries: dict[str, subprocess.Popen[bytes]] = {}
        self._seen_alive: set[str] = set()  # by this daemon, so no reboot has ended them
        self._back_off_s, self._retry_at_s, self._start_failure = _FIRST_BACK_OFF_S, 0.0, ""

    @property
    def start_failure(self) -> str | None:
        """Why the last start failed, while the daemon is backing off from starting more."""
        return self._start_failure if time.monotonic() < self._retry_at_s else None

    def start(self, entry: QueueEntry, gpus: Sequence[Gpu], variables: dict[str, str]) -> bool:
        """Start the job. Returns False if that failed, or it has changed since `entry` was read."""
        token, cards = os.urandom(8).hex(), [gpu.uuid for gpu in gpus]
        start = JobStart(token=token, boot_id=self._boot_id, cards=cards, variables=variables)
        if not self._queue.swap(entry, started := replace(entry, start=start)):
            return False
        where = f" on {', '.join(map(gpu_label, gpus))}" if gpus else ""
        log(f"{'resuming' if entry.resume_after else 'starting'} {entry.run_id}{where}.")
        self._started_at_s[token] = time.monotonic()
        self._seen_alive.add(token)
        try:
            if child := _start_process(self._queue, entry.run_id, token):
                self._children[token] = child
        except GuardError as error:
            self._requeue(started, str(error))
            return False
        return True

    def refresh(self, entry: QueueEntry, start: JobStart) -> bool:
        """Clean up after the job if it has ended, and return whether it still holds its slot."""
        if start.process is None:
            self._check_pending(entry, start)
            return True
        if start.is_running(self._boot_id):
            self._seen_alive.add(start.token)
            return True
        # The process may have changed its entry between our reading it and its exit.
        return self._queue.entry(entry.run_id) != entry or self._handle_exit(entry, start)

    def forget_all_but(self, tokens: set[str]) -> None:
        self._seen_alive &= tokens
        self._started_at_s = {t: at_s for t, at_s in self._started_at_s.items() if t in tokens}
        for processes in (self._children, self._recoveries):
            for token in [t for t, p in processes.items() if t not in tokens and _has_ended(p)]:
                del processes[token]

    def _check_pending(self, entry: QueueEntry, start: JobStart) -> None:
        """Withdraw a start that no process is going to confirm."""
        started_at_s, child = self._started_at_s.get(start.token), self._children.get(start.token)
        if started_at_s is None:  # an earlier daemon's, which may have started no process
            self._queue.swap(entry, replace(entry, start=None))
        elif (child and _has_ended(child)) or time.monotonic() - started_at_s > _CONFIRM_TIMEOUT_S:
            self._requeue(entry, "guard's own process did not come up")

    def _handle_exit(self, entry: QueueEntry, start: JobStart) -> bool:
        """Remove, requeue or recover a job whose process is gone. Returns as `refresh` does."""
        try:
            manifest = entry.run.read_manifest()
        except RecordError as error:
            # A job from before a reboot stays, since its disk may not be mounted yet.
            if start.token in self._seen_alive and self._queue.swap(entry, None):
                log(f"{entry.run_id} has ended, but {error}.")
            return False
        if len(manifest.attempts) == entry.earlier_attempts:
            self._handle_false_start(entry, start)
            return True
        supervisor = manifest.attempts[-1].supervisor
        if manifest.state in LIVE_STATES and supervisor:
            return liveness(entry.run, supervisor) != "dead" or self._recover(entry, start)
        if manifest.state == "lost" or start.ended_at_shutdown:
            return self._recover(entry, start)
        if self._queue.swap(entry, None):
            self._back_off_s = _FIRST_BACK_OFF_S
            log(_end_message(manifest))
        if manifest.state == "completed":
            self._queue.forget(entry.run)
        return False

    def _handle_false_start(self, entry: QueueEntry, start: JobStart) -> None:
        """The run has no new attempt. One is recorded before the script starts, so it never did."""
        died = "guard's own process died"
        if start.problem:
            self._give_up(entry, start.problem)
        elif start.token not in self._seen_alive or start.ended_at_shutdown:
            self._queue.swap(entry, replace(entry, start=None))
        elif entry.false_starts + 1 < _MAX_FALSE_STARTS:
            self._requeue(entry, died, false_starts=1)
        else:
            self._give_up(entry, died)

    def _recover(self, entry: QueueEntry, start: JobStart) -> bool:
        """Run `job_recovery`. The job keeps its slot, so that none overtakes it after a reboot."""
        process = self._recoveries.get(start.token)
        if process and process.poll() and self._queue.swap(entry, None):
            log(f"{entry.run_id} is not resumed: its record could not be finished.")
        elif process is None or (process.poll() == 0 and self._queue.entry(entry.run_id) == entry):
            command = worker_command("job-recovery", self._queue.state, entry.run_id, start.token)
            seen_alive = "yes" if start.token in self._seen_alive else "no"
            self._recoveries[start.token] = subprocess.Popen([*command, seen_alive], cwd="/")
        return True

    def _requeue(self, entry: QueueEntry, why: str, *, false_starts: int = 0) -> None:
        """Withdraw the start and back off. An upgrade can fail every job, and must lose none."""
        again = replace(entry, start=None, false_starts=entry.false_starts + false_starts)
        if self._queue.swap(entry, again):
            self._start_failure, self._retry_at_s = why, time.monotonic() + self._back_off_s
            self._back_off_s = min(2 * self._back_off_s, _MAX_BACK_OFF_S)
            log(f"{entry.run_id} did not start, and goes back in the queue: {why}.")

    def _give_up(self, entry: QueueEntry, why: str) -> None:
        with self._queue.locked():
            if self._queue.entry(entry.run_id) != entry:
                return
            record_start_failure(entry, why)
            self._queue.remove([entry.run_id])
        log(f"{entry.run_id} could not be started: {why.rstrip('.')}.")


def _has_ended(process: "subprocess.Popen[bytes]") -> bool:
    return process.poll() is not None


def _end_message(manifest: Manifest) -> str:
    because = f": {manifest.reason.message.rstrip('.')}" if manifest.reason else ""
    return f"{manifest.run_id} {manifest.state}{because}."
