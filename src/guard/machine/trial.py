"""Runs one trial of `guard calibrate`: the script under guard, killed once it has trained enough.

It is killed, not asked to stop, because many trainers save a checkpoint when asked.
"""

import os
import re
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from guard.core import procfs
from guard.core.errors import GuardError
from guard.core.text import printable
from guard.core.units import MIB, format_duration, format_size
from guard.launch.preflight import cards_now
from guard.launch.run_job import Steps, run_job
from guard.policy.limits import vram_limit_bytes
from guard.process.tree import Tree
from guard.runs.records import Gpu, Limits, Reason, Status, highest
from guard.runs.run import RunFolder
from guard.runs.tails import last_output
from guard.supervisor.attempt import Outcome
from guard.supervisor.diagnosis import diagnose
from guard.supervisor.job import Job
from guard.supervisor.session import Session

_OUT_OF_MEMORY = ("cuda_oom", "kernel_oom", "vram", "ram", "system_ram")
_ALLOCATION_REFUSED = (
    r"exited with status \d+: (?:[\w.]*MemoryError\b|.*(?:DefaultCPUAllocator: |std::bad_alloc"
    r"|Cannot allocate memory))"
)

PLACEHOLDER = re.compile(r"(?<!\$)\{batch_size\}")  # ${...} is Hydra's

_POLL_S = 0.1
_BUSY_PERCENT = 30  # copying weights to a card stays under this
_BUSY_FOR_S = 3.0
_RELEASE_TIMEOUT_S = 30.0
_RELEASE_TOLERANCE_BYTES = 256 * MIB  # a desktop's use of the card varies this much
_LINES_SHOWN = 30

_KillCause = Literal["trained", "never began", "asked"] | Reason


def ran_out_of_memory(reason: Reason) -> bool:
    """Whether a run ended for lack of RAM or VRAM, and so its batch was too large."""
    return reason.kind in _OUT_OF_MEMORY or bool(re.match(_ALLOCATION_REFUSED, reason.message))


class TrialTiming(NamedTuple):
    trial_s: float
    warmup_s: float | None  # --warmup; if None, training is detected from metrics or GPU load
    start_timeout_s: float


class Trial(Struct, kw_only=True):
    """The result of one trial. Its fields are part of the JSON of `guard calibrate`."""

    batch_size: int
    fits: bool
    reason: Reason | None
    ram_bytes: int | None
    vram_bytes: int | None
    duration_s: float


class TrialError(GuardError):
    """A trial failed for a reason other than memory. `output` is the end of its log."""

    def __init__(self, message: str, exit_code: int, output: list[str]) -> None:
        super().__init__(message)
        self.exit_code, self.output = exit_code, output


def run_trial(session: Session, job: Job, size: int, timing: TrialTiming) -> Trial:
    """Run one trial and delete its run folder. Raises TrialError, or Interrupted."""
    job = replace(job, command=[PLACEHOLDER.sub(str(size), word) for word in job.command])
    before = cards_now(job.environment)
    with _streams_hidden(session) as stderr:
        watcher = _TrialWatcher(session, size, timing, stderr)
        try:
            with session.before_each_child(watcher.start):
                outcome = run_job(session, job, Steps(restart=False, requeue=False))
        finally:
            watcher.close()
    output = last_output(outcome.run, 200)
    shutil.rmtree(outcome.run.path, ignore_errors=True)
    session.raise_if_asked_to_end()
    reason = _failure_reason(outcome, watcher, output)
    if reason and not ran_out_of_memory(reason):
        message = f"the trial of batch size {size} failed: {reason.message.rstrip('.')}."
        code = 1 if watcher.kill_cause else outcome.result.exit_code or 1
        raise TrialError(
            "\n".join(filter(None, [message, reason.advice])), code, output[-_LINES_SHOWN:]
        )
    _wait_for_vram_release(session, job, before)
    return Trial(
        batch_size=size,
        fits=reason is None,
        reason=reason and Reason(reason.kind, reason.message),
        ram_bytes=outcome.manifest.peaks.ram_bytes or None,  # 0 if it ended before any reading
        vram_bytes=highest(outcome.manifest.peaks.vram_bytes, watcher.card_bytes),
        duration_s=round(outcome.result.duration_s, 1),
    )


class _TrialWatcher:
    """Polls a trial's status from a thread, shows its progress, and kills it when it is time."""

    def __init__(self, session: Session, size: int, timing: TrialTiming, stderr: int) -> None:
        self._session, self._size, self._timing, self._stderr = session, size, timing, stderr
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._active_s = self._busy_s = 0.0
        self._began_at_s: float | None = None
        self._shown = ""
        self.kill_cause: _KillCause | None = None
        self.card_bytes: int | None = None  # the whole card's peak, if the run's own is unknown

    def start(self, run: RunFolder) -> None:
        self._thread = threading.Thread(target=self._watch, args=(run,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
        self._show("")

    def _watch(self, run: RunFolder) -> None:
        then_s, limits = time.monotonic(), None
        while not self._closed.wait(_POLL_S):
            passed_s, then_s = time.monotonic() - then_s, time.monotonic()
            status = run.read_status()
            if status is None or status.pid is None:
                continue
            with suppress(GuardError):
                limits = limits or run.read_manifest().limits
            if status.state == "running":
                self._update_clocks(status, passed_s)
            self._show(f"batch size {self._size}: {self._progress_text(status)}")
            if (cause := self._reason_to_kill(status, limits or Limits())) and _is_live_descendant(
                status.pid
            ):
                self.kill_cause = cause
                Tree([status.pid].copy).kill()
                return

    def _update_clocks(self, status: Status, passed_s: float) -> None:
        self._active_s += passed_s
        self._busy_s = self._busy_s + passed_s if any(map(_is_busy, status.gpus)) else 0.0
        if self._timing.warmup_s is None:
            has_begun = bool(status.metrics) or self._busy_s >= _BUSY_FOR_S
        else:
            has_begun = self._active_s >= self._timing.warmup_s
        if has_begun and self._began_at_s is None:
            self._began_at_s = self._active_s

    def _reason_to_kill(self, status: Status, limits: Limits) -> _KillCause | None:
        if self._session.asked_to_end:
            return "asked"
        if reason := self._card_too_full(status.gpus, limits):
            return reason
        if self._began_at_s is not None:
            return "trained" if self._active_s - self._began_at_s >= self._timing.trial_s else None
        is_late = self._timing.warmup_s is None and self._active_s >= self._timing.start_timeout_s
        return "never began" if is_late else None

    def _card_too_full(self, gpus: list[Gpu], limits: Limits) -> Reason | None:
        """Apply the VRAM limit to the whole card where the run's own share is unknown."""
        for gpu in gpus:
            if gpu.vram_bytes is not None or not (gpu.vram_used_bytes and gpu.vram_total_bytes):
                continue
            self.card_bytes = highest(self.card_bytes, gpu.vram_used_bytes)
            limit = vram_limit_bytes(limits, gpu.vram_total_bytes)
            if limit and gpu.vram_used_bytes >= limit:
                held = f"GPU {gpu.index} holds {format_size(gpu.vram_used_bytes)} in all"
                return Reason("vram", f"{held} (limit {format_size(limit)})")
        return None

    def _progress_text(self, status: Status) -> str:
        if status.state != "running":
            return status.state + (f": {status.reason.message}" if status.reason else "")
        if self._began_at_s is None:
            return f"waiting for it to train, {self._active_s:.0f} s"
        trained_s = self._active_s - self._began_at_s
        return f"training, {trained_s:.0f} s of {format_duration(self._timing.trial_s)}"

    def _show(self, line: str) -> None:
        """Replace the progress line on the terminal."""
        if line != self._shown and os.isatty(self._stderr):
            self._shown = line
            with suppress(OSError):
                room = (os.get_terminal_size(self._stderr).columns or 80) - 1
                os.write(self._stderr, f"\r\x1b[K{printable(line)[:room]}".encode())


def _is_busy(gpu: Gpu) -> bool:
    return gpu.vram_bytes != 0 and (gpu.utilization_percent or 0) >= _BUSY_PERCENT


def _is_live_descendant(pid: int) -> bool:
    """Guards against killing a reused pid. It uses procfs, as this process is a supervisor."""
    return procfs.running(pid) and pid in procfs.descendants(os.getpid())


def _failure_reason(outcome: Outcome, watcher: _TrialWatcher, output: list[str]) -> Reason | None:
    """Why the trial failed, or None if it trained until it was killed or completed."""
    cause, result = watcher.kill_cause, outcome.result
    if isinstance(cause, Reason):
        return cause
    if cause is None or result.state == "stopped" or result.returncode != -signal.SIGKILL:
        return result.reason
    # A rank that ran out of memory can leave the others waiting for it, alive.
    last = diagnose(1, "\n".join(output), oom_killed=False, shm_free_bytes=None, gpu_lost=False)
    if ran_out_of_memory(last):
        return last
    if cause == "never began":
        return Reason(
            "stall",
            f"it was not seen to train in {format_duration(result.duration_s)}",
            "Have it print its loss, or say how long it takes to begin with --warmup.",
        )
    return None


def _wait_for_vram_release(session: Session, job: Job, before: list[Gpu]) -> None:
    """Wait for the driver to free the dead trial's VRAM, which the next trial needs."""
    ceilings = {gpu.uuid: (gpu.vram_used_bytes or 0) + _RELEASE_TOLERANCE_BYTES for gpu in before}
    deadline_s = time.monotonic() + _RELEASE_TIMEOUT_S
    while ceilings:
        cards = (gpu for gpu in cards_now(job.environment) if gpu.uuid in ceilings)
        full = next((g for g in cards if (g.vram_used_bytes or 0) > ceilings[g.uuid]), None)
        if full is None:
            return
        if time.monotonic() > deadline_s:
            held = format_size(full.vram_used_bytes or 0)
            session.console.warn(f"warning: GPU {full.index} still holds {held}; less may fit now.")
            return
        session.wait(0.25)


@contextmanager
def _streams_hidden(session: Session) -> Iterator[int]:
    """Point stdin, stdout and stderr at /dev/null for a trial. Yields the real stderr."""
    session.console.flush()
    real = [os.dup(descriptor) for descriptor in range(3)]
    devnull = os.open(os.devnull, os.O_RDWR)
    try:
        for descriptor in range(3):
            os.dup2(devnull, descriptor)
        yield real[2]
    finally:
        session.console.flush()
        for descriptor, saved in enumerate(real):
            os.dup2(saved, descriptor)
            os.close(saved)
        os.close(devnull)
