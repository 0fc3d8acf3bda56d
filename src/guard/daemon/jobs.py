"""The jobs that the daemon has started: giving a start, and clearing up when its process ends.

Starting a job's process where the daemon's end cannot reach it.

The process is told only which job it is. It reads the rest from the queue, so that no command or
variable of a job passes through systemd, which would show it to every user.
"""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.daemon import systemd
from guard.daemon.admission import label
from guard.daemon.log import log
from guard.daemon.queue import JobStart, Queue, QueueEntry
from guard.daemon.waiting import mark_ended, mark_unstarted
from guard.process import sd_notify
from guard.process.worker import worker_command
from guard.runs.records import LIVE_STATES, Gpu, Manifest, Reason
from guard.runs.run import RecordError, liveness, this_supervisor

# The reasons for these are in systemd/guard-job@.service.
_PROPERTIES = (
    *("Type=exec", "NotifyAccess=all", "KillMode=mixed", "TimeoutStopSec=2min"),
    *("SuccessExitStatus=130 143", "Delegate=memory", "OOMPolicy=continue"),
    *("StandardOutput=null", "StandardError=null"),  # output.log has it, and it may hold secrets
)

_SIGNED_WITHIN_S = 120.0
_MAX_FALSE_STARTS = 3
_FIRST_BACK_OFF_S = 1.0
_LONGEST_BACK_OFF_S = 60.0


def start_job_process(queue: Queue, run_id: str, token: str) -> "subprocess.Popen[bytes] | None":
    """Returns the process if it is the daemon's child. Raises GuardError."""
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
    """A service, not a scope: at shutdown systemd signals a scope's loader workers too."""
    options = ["--user", "--quiet", "--collect", f"--unit=guard-run-{run_id}-{token[:6]}"]
    options += [f"--description=guard run {run_id}", *(f"--property={p}" for p in _PROPERTIES)]
    if path := os.environ.get("PYTHONPATH"):
        options.append(f"--setenv=PYTHONPATH={path}")
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    try:
        systemd.run("systemd-run", *options, "--property=ExitType=cgroup", "--", *words)
    except GuardError as error:
        if "ExitType" not in str(error):  # which is unknown before systemd 250
            raise
        systemd.run("systemd-run", *options, "--", *words)


class RunningJobs:
    """All that matters is in the queue's files, so the daemon may be killed between any lines."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._boot_id = queue, this_supervisor().boot_id
        # Each of these is by token.
        self._given_at_s: dict[str, float] = {}
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._aftermaths: dict[str, subprocess.Popen[bytes]] = {}
        self._witnessed: set[str] = set()
        self._back_off_s, self._retry_at_s, self._trouble = _FIRST_BACK_OFF_S, 0.0, ""

    @property
    def trouble(self) -> str | None:
        """Why no job is to be started just now."""
        return self._trouble if time.monotonic() < self._retry_at_s else None

    def start(self, entry: QueueEntry, gpus: Sequence[Gpu], variables: dict[str, str]) -> bool:
        """False if that failed, or the job has been changed since `entry` was read."""
        token, cards = os.urandom(8).hex(), [gpu.uuid for gpu in gpus]
        start = JobStart(token=token, boot_id=self._boot_id, cards=cards, variables=variables)
        if not self._queue.swap(entry, started := replace(entry, start=start)):
            return False
        where = f" on {', '.join(map(label, gpus))}" * bool(gpus)
        log(f"{'resuming' if entry.resume_after else 'starting'} {entry.run_id}{where}.")
        self._given_at_s[token] = time.monotonic()
        self._witnessed.add(token)
        try:
            if child := start_job_process(self._queue, entry.run_id, token):
                self._children[token] = child
        except GuardError as error:
            self._put_back(started, str(error))
            return False
        return True

    def is_occupant(self, entry: QueueEntry, start: JobStart) -> bool:
        """Whether the job still needs its place. One that has ended is cleared up."""
        if start.process is None:
            return self._may_yet_sign(entry, start)
        if start.is_running(self._boot_id):
            self._witnessed.add(start.token)
            return True
        # What the process wrote with its last breath may be newer than `entry`.
        return self._queue.entry(entry.run_id) != entry or self._settle(entry, start)

    def forget_all_but(self, tokens: set[str]) -> None:
        self._witnessed &= tokens
        self._given_at_s = {t: at_s for t, at_s in self._given_at_s.items() if t in tokens}
        for processes in (self._children, self._aftermaths):
            for token in [t for t, p in processes.items() if t not in tokens and _has_ended(p)]:
                del processes[token]

    def _may_yet_sign(self, entry: QueueEntry, start: JobStart) -> bool:
        given_at_s, child = self._given_at_s.get(start.token), self._children.get(start.token)
        if given_at_s is None:  # by a daemon that may have died before it started anything
            self._queue.swap(entry, replace(entry, start=None))
        elif (child and _has_ended(child)) or time.monotonic() - given_at_s > _SIGNED_WITHIN_S:
            self._put_back(entry, "guard's own process did not come up")
        return True

    def _settle(self, entry: QueueEntry, start: JobStart) -> bool:
        try:
            manifest = entry.run.read_manifest()
        except RecordError as error:
            # After a boot, its disk may have yet to be mounted.
            if start.token in self._witnessed and self._queue.swap(entry, None):
                log(f"{entry.run_id} has ended, but {error}.")
            return False
        if len(manifest.attempts) == entry.earlier_attempts:
            self._settle_unstarted(entry, start)
            return True
        supervisor = manifest.attempts[-1].supervisor
        if manifest.state in LIVE_STATES and supervisor:
            return liveness(entry.run, supervisor) != "dead" or self._look_into(entry, start)
        if manifest.state == "lost" or start.ended_at_shutdown:
            return self._look_into(entry, start)
        if self._queue.swap(entry, None):
            self._back_off_s = _FIRST_BACK_OFF_S
            log(_ending(manifest))
        return False

    def _settle_unstarted(self, entry: QueueEntry, start: JobStart) -> None:
        """An attempt is on the disk before its script starts, so this one's never did."""
        died = "guard's own process died"
        if start.problem:
            self._give_up(entry, start.problem)
        elif start.token not in self._witnessed or start.ended_at_shutdown:
            self._queue.swap(entry, replace(entry, start=None))
        elif entry.false_starts + 1 < _MAX_FALSE_STARTS:
            self._put_back(entry, died, blame=1)
        else:
            self._give_up(entry, died)

    def _look_into(self, entry: QueueEntry, start: JobStart) -> bool:
        """The job keeps its place meanwhile, so that it is not overtaken after a reboot."""
        process = self._aftermaths.get(start.token)
        if process and process.poll() and self._queue.swap(entry, None):
            log(f"{entry.run_id} is not resumed: its record could not be finished.")
        elif process is None or (process.poll() == 0 and self._queue.entry(entry.run_id) == entry):
            command = worker_command("job-recovery", self._queue.state, entry.run_id, start.token)
            witnessed = "yes" if start.token in self._witnessed else "no"
            self._aftermaths[start.token] = subprocess.Popen([*command, witnessed], cwd="/")
        return True

    def _put_back(self, entry: QueueEntry, why: str, *, blame: int = 0) -> None:
        """What fails for one job may for all, as in an upgrade, and must not empty the queue."""
        again = replace(entry, start=None, false_starts=entry.false_starts + blame)
        if self._queue.swap(entry, again):
            self._trouble, self._retry_at_s = why, time.monotonic() + self._back_off_s
            self._back_off_s = min(2 * self._back_off_s, _LONGEST_BACK_OFF_S)
            log(f"{entry.run_id} did not start, and goes back in the queue: {why}.")

    def _give_up(self, entry: QueueEntry, why: str) -> None:
        with self._queue.locked():
            if self._queue.entry(entry.run_id) != entry:
                return
            if entry.resume_after is not None:
                mark_ended(entry.run, "gave_up", f"Not resumed: {why.rstrip('.')}.")
            else:
                with suppress(OSError):
                    mark_unstarted(entry.run, "failed", Reason("not_started", why))
            self._queue.remove([entry.run_id])
        log(f"{entry.run_id} could not be started: {why.rstrip('.')}.")


def _has_ended(process: "subprocess.Popen[bytes]") -> bool:
    return process.poll() is not None


def _ending(manifest: Manifest) -> str:
    because = f": {manifest.reason.message.rstrip('.')}" if manifest.reason else ""
    return f"{manifest.run_id} {manifest.state}{because}."
