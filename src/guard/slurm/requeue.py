"""Requeueing a Slurm batch job, and finding its runs again when its script starts over.

Slurm runs a requeued job's script from the top; each pass is a "round", counted from 0. A file in
the runs folder gives the run of each line that calls guard. Lines are told apart by their commands,
and identical lines by their order.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from guard.command.nodes import node_layout
from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.provenance.redaction import redact_command
from guard.runs.checkpoints import MAX_IDLE_ATTEMPTS, idle_attempts
from guard.runs.records import LIVE_STATES, Manifest
from guard.runs.run import RecordError, RunFolder, make_runs_dir, slug
from guard.slurm import client
from guard.slurm.client import TIME_LIMIT, JobInfo, cause_of_stop
from guard.supervisor.job import Job

_REQUEUE_S = 10.0  # kept back from the job's time for the requeue itself
_POLL_S = 0.2


class ScriptLine(Struct, kw_only=True):
    """One line of the batch script, and its run."""

    key: str
    run_id: str
    first_round: int
    round: int = 0  # the last round that reached this line
    step: str | None = None  # the srun step whose nodes share the run in that round
    nodes: list[str] = []
    first_attempt: int = 1  # the run's first attempt in that round
    earlier_attempts: int = 0  # how many the run had before this job


class SlurmJobRecord(Struct, kw_only=True):
    """What is stored of one Slurm job, in `.slurm/` in the runs folder."""

    round: int
    start_s: int | None  # when that round started
    lines: list[ScriptLine] = []
    idle_rounds: int = 0  # consecutive rounds without progress
    requeued_round: int | None = None  # the last round that guard ended with a requeue


def slurm_dir(runs_dir: Path) -> Path:
    """Create and return `.slurm/` in the runs folder."""
    folder = runs_dir / ".slurm"
    make_runs_dir(runs_dir)
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    return folder


class JobRuns:
    """The runs of the Slurm job that `job` is part of."""

    def __init__(self, job: Job, info: JobInfo | None) -> None:
        self._job, self._runs_dir = job, job.settings.runs_dir
        self._job_id = job.environment["SLURM_JOB_ID"]
        self._start_s = info.start_s if info else None
        # The variable can be inherited from the job that submitted this one.
        from_environment = job.environment.get("SLURM_RESTART_COUNT", 0)
        self.round = info.restarts if info else int(from_environment)

    @contextmanager
    def opened(self) -> Iterator[SlurmJobRecord]:
        """Yield the job's record under a lock, and then save it. Raises OSError."""
        cluster = slug(self._job.environment.get("SLURM_CLUSTER_NAME", "slurm"))
        file = slurm_dir(self._runs_dir) / f"{cluster}-{self._job_id}.json"
        with file.with_suffix(".lock").open("a") as lock:
            with suppress(OSError):  # Lustre may lack locks; the nodes still derive the same id
                fcntl.flock(lock, fcntl.LOCK_EX)
            record = self._read(file)
            yield record
            write_atomic(file, jsonio.encode(record))

    def find_line(self, record: SlurmJobRecord, run_id: str | None) -> ScriptLine:
        """Find or add this command's line, and mark it as reached in this round."""
        environment = self._job.environment
        layout = node_layout(self._job.command, environment)
        shared, key = layout.has_other_guards, self._key(layout.has_other_guards, run_id)
        in_one_step = environment.get("SLURM_STEP_NUM_NODES") == str(layout.nodes)
        step = environment.get("SLURM_STEP_ID") if in_one_step else None
        node = os.uname().nodename if layout.number is None else str(layout.number)
        same_command = [line for line in record.lines if line.key == key]
        for line in same_command:
            if shared and (line.round, line.step) == (self.round, step) and node not in line.nodes:
                line.nodes.append(node)
                return line
        if earlier := [line for line in same_command if line.round < self.round]:
            line = earlier[0]
        else:
            run_id = run_id or self._new_id(len(record.lines) + 1)
            record.lines.append(line := ScriptLine(key=key, run_id=run_id, first_round=self.round))
        manifest = self.manifest(line)
        if manifest and not earlier:
            line.earlier_attempts = len(manifest.attempts)
        line.round, line.step, line.nodes = self.round, step, [node]
        line.first_attempt = len(manifest.attempts) + 1 if manifest else 1
        return line

    def run(self, line: ScriptLine) -> RunFolder:
        return RunFolder(self._runs_dir / line.run_id)

    def manifest(self, line: ScriptLine) -> Manifest | None:
        with suppress(RecordError):
            return self.run(line).read_manifest()
        return None

    def _read(self, file: Path) -> SlurmJobRecord:
        with suppress(FileNotFoundError, ValueError):
            record = jsonio.decode(file.read_bytes(), SlurmJobRecord)
            is_this_round = (record.round, record.start_s) == (self.round, self._start_s)
            # Otherwise it is an old job's with the same id: a reinstalled cluster counts from 1.
            if record.round < self.round or is_this_round:
                record.round, record.start_s = self.round, self._start_s
                return record
        return SlurmJobRecord(round=self.round, start_s=self._start_s)

    def _key(self, shared: bool, run_id: str | None) -> str:
        """What identifies this command's line from one round to the next."""
        job = self._job
        # The nodes of one srun may differ in their commands, for example in --node-rank.
        command = [] if shared or run_id else [os.fspath(job.cwd), *redact_command(job.command)[0]]
        task = job.environment.get("SLURM_LOCALID" if shared else "SLURM_PROCID", "0")
        facts = [run_id, job.settings.name, task, command]
        return hashlib.sha256(jsonio.encode(facts)).hexdigest()[:16]

    def _new_id(self, number: int) -> str:
        start = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self._start_s))
        run_id = f"{start}__{slug(self._job.name)}__slurm-{self._job_id}"
        return run_id if number == 1 else f"{run_id}-{number}"


def requeue(job_id: str, job: JobInfo, job_runs: JobRuns, grace_s: float) -> None:
    """Ask Slurm to run the job again. Raises GuardError or OSError, which says why not."""
    if not job.may_requeue:
        raise GuardError("it was submitted without --requeue")
    _wait_for_other_runs(job_runs, min(job.left_s - _REQUEUE_S, grace_s))
    with job_runs.opened() as record:
        if record.requeued_round == job_runs.round:
            return  # another guard in the job has requeued it
        job = client.job_info(job_id)
        cause = cause_of_stop(job, grace_s)
        if cause is None:
            raise GuardError("Slurm has ended it meanwhile, or given it more time")
        _check_progress(job_runs, record, job.limit_s if cause == TIME_LIMIT else None)
        record.requeued_round = job_runs.round
    client.request_requeue(job)


def was_cut_short(manifest: Manifest) -> bool:
    """Whether Slurm may have ended the run: by a signal, or without its record being closed."""
    by_signal = manifest.reason is not None and manifest.reason.kind == "signal"
    return by_signal or manifest.state in ("lost", *LIVE_STATES)


def _wait_for_other_runs(job_runs: JobRuns, timeout_s: float) -> None:
    """Let the job's other runs finish saving, since a requeue ends all of its processes."""
    deadline_s = time.monotonic() + timeout_s
    with job_runs.opened() as record:
        lines = [line for line in record.lines if line.round == job_runs.round]
    while time.monotonic() < deadline_s:
        if not any(m and m.state in LIVE_STATES for m in map(job_runs.manifest, lines)):
            return
        time.sleep(_POLL_S)


def _check_progress(job_runs: JobRuns, record: SlurmJobRecord, limit_s: float | None) -> None:
    """Count this round in `idle_rounds`, and raise GuardError if another would get no further.

    `limit_s` is the job's time limit, if that is what ended the round.
    """
    runs = [(line, m) for line in record.lines if (m := job_runs.manifest(line))]
    began_afresh = any(line.first_round == job_runs.round for line in record.lines)
    for line, manifest in runs:
        if began_afresh and line.round < job_runs.round and was_cut_short(manifest):
            raise GuardError(
                f"its script did not come back to {line.run_id}, so it would start afresh each "
                "time. If a command differs from one time to the next, give it a --run-id"
            )
    current = [(line, manifest) for line, manifest in runs if line.round == job_runs.round]
    if any(_progressed(line, manifest) for line, manifest in current):
        record.idle_rounds = 0
        return
    for _, manifest in current:
        had_enough_time = limit_s and (manifest.attempts[-1].duration_s or 0) > limit_s / 2
        if had_enough_time and was_cut_short(manifest):
            raise GuardError("the run saved nothing further on within the time limit")
    record.idle_rounds += 1
    if record.idle_rounds >= MAX_IDLE_ATTEMPTS:
        raise GuardError(f"it made no progress {MAX_IDLE_ATTEMPTS} times in a row")


def _progressed(line: ScriptLine, manifest: Manifest) -> bool:
    attempts = len(manifest.attempts) - line.first_attempt + 1
    idle = 0 if manifest.state == "completed" else idle_attempts(manifest, line.first_attempt)
    return idle < attempts
