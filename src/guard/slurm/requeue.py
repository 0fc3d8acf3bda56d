"""Whether a batch job is worth another round, and asking Slurm for it.

Which run each `guard exec` of a batch job has, so that a requeued job finds them again.

Slurm runs a requeued job's script from the top. A line is known by its command, and lines that
are alike by their order. Each pass through the script is a "round", counted from 0.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from guard.command.launchers import node_layout
from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.launch.restart import MAX_IDLE_ATTEMPTS, idle_attempts
from guard.provenance.redaction import redact_command
from guard.runs.records import LIVE_STATES, Manifest
from guard.runs.run import RecordError, RunFolder, make_runs_dir, slug
from guard.slurm import client
from guard.slurm.client import TIME_LIMIT, JobInfo, cause_of_stop
from guard.supervisor.job import Job

_TO_REQUEUE_S = 10.0
_POLL_S = 0.2


class JobRun(Struct, kw_only=True):
    key: str
    run_id: str
    first_round: int
    round: int = 0  # the last in which it was reached
    step: str | None = None  # the srun whose nodes share it in that round
    nodes: list[str] = []
    first_attempt: int = 1  # of that round


class JobRecord(Struct, kw_only=True):
    round: int
    start_s: int | None  # of that round
    lines: list[JobRun] = []
    idle_rounds: int = 0  # in a row
    requeued_round: int | None = None  # the last that guard itself ended


def slurm_dir(runs_dir: Path) -> Path:
    folder = runs_dir / ".slurm"
    make_runs_dir(runs_dir)
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    return folder


class JobRuns:
    def __init__(self, job: Job, standing: JobInfo | None) -> None:
        self._job, self._runs_dir = job, job.settings.runs_dir
        self._job_id = job.environment["SLURM_JOB_ID"]
        self._start_s = standing.start_s if standing else None
        # The variable can be inherited from the job that submitted this one.
        told = job.environment.get("SLURM_RESTART_COUNT", 0)
        self.round = standing.restarts if standing else int(told)

    @contextmanager
    def opened(self) -> Iterator[JobRecord]:
        """Raises OSError."""
        cluster = slug(self._job.environment.get("SLURM_CLUSTER_NAME", "slurm"))
        file = slurm_dir(self._runs_dir) / f"{cluster}-{self._job_id}.json"
        with file.with_suffix(".lock").open("a") as lock:
            with suppress(OSError):  # Lustre can be without locks; nodes still derive one id
                fcntl.flock(lock, fcntl.LOCK_EX)
            book = self._read(file)
            yield book
            write_atomic(file, jsonio.encode(book))

    def claim(self, book: JobRecord, run_id: str | None) -> JobRun:
        """This command's line, which is marked as reached in this round."""
        environment = self._job.environment
        layout = node_layout(self._job.command, environment)
        shared, key = layout.has_other_guards, self._key(layout.has_other_guards, run_id)
        in_one_step = environment.get("SLURM_STEP_NUM_NODES") == str(layout.nodes)
        step = environment.get("SLURM_STEP_ID") if in_one_step else None
        node = os.uname().nodename if layout.number is None else str(layout.number)
        alike = [line for line in book.lines if line.key == key]
        for line in alike:
            if shared and (line.round, line.step) == (self.round, step) and node not in line.nodes:
                line.nodes.append(node)
                return line
        if earlier := [line for line in alike if line.round < self.round]:
            line = earlier[0]
        else:
            run_id = run_id or self._new_id(len(book.lines) + 1)
            book.lines.append(line := JobRun(key=key, run_id=run_id, first_round=self.round))
        manifest = self.manifest(line)
        line.round, line.step, line.nodes = self.round, step, [node]
        line.first_attempt = len(manifest.attempts) + 1 if manifest else 1
        return line

    def run(self, line: JobRun) -> RunFolder:
        return RunFolder(self._runs_dir / line.run_id)

    def manifest(self, line: JobRun) -> Manifest | None:
        with suppress(RecordError):
            return self.run(line).read_manifest()
        return None

    def _read(self, file: Path) -> JobRecord:
        with suppress(FileNotFoundError, ValueError):
            book = jsonio.decode(file.read_bytes(), JobRecord)
            # Otherwise it is another job's: a cluster that is set up again counts from 1 again.
            if book.round < self.round or (book.round, book.start_s) == (self.round, self._start_s):
                book.round, book.start_s = self.round, self._start_s
                return book
        return JobRecord(round=self.round, start_s=self._start_s)

    def _key(self, shared: bool, run_id: str | None) -> str:
        job = self._job
        # The nodes of one srun may differ in their commands, by --node-rank for one.
        command = [] if shared or run_id else [os.fspath(job.cwd), *redact_command(job.command)[0]]
        task = job.environment.get("SLURM_LOCALID" if shared else "SLURM_PROCID", "0")
        facts = [run_id, job.settings.name, task, command]
        return hashlib.sha256(jsonio.encode(facts)).hexdigest()[:16]

    def _new_id(self, number: int) -> str:
        start = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self._start_s))
        run_id = f"{start}__{slug(self._job.name)}__slurm-{self._job_id}"
        return run_id if number == 1 else f"{run_id}-{number}"


def requeue(job_id: str, job: JobInfo, roster: JobRuns, grace_s: float) -> None:
    """Raises GuardError or OSError, which says why not."""
    if not job.may_requeue:
        raise GuardError("it was submitted without --requeue")
    _await_others(roster, min(job.left_s - _TO_REQUEUE_S, grace_s))
    with roster.opened() as book:
        if book.requeued_round == roster.round:
            return  # by another of its guards
        job = client.job_info(job_id)
        cause = cause_of_stop(job, grace_s)
        if cause is None:
            raise GuardError("Slurm has ended it meanwhile, or given it more time")
        _refuse_if_futile(roster, book, job.limit_s if cause == TIME_LIMIT else None)
        book.requeued_round = roster.round
    client.request_requeue(job)


def was_cut_short(manifest: Manifest) -> bool:
    """As by Slurm, and not by a person, a limit or the script itself."""
    by_signal = manifest.reason is not None and manifest.reason.kind == "signal"
    return by_signal or manifest.state in ("lost", *LIVE_STATES)


def _await_others(roster: JobRuns, patience_s: float) -> None:
    """A requeue ends every process of the job, and another run may still be saving."""
    deadline_s = time.monotonic() + patience_s
    with roster.opened() as book:
        lines = [line for line in book.lines if line.round == roster.round]
    while time.monotonic() < deadline_s:
        if not any(m and m.state in LIVE_STATES for m in map(roster.manifest, lines)):
            return
        time.sleep(_POLL_S)


def _refuse_if_futile(roster: JobRuns, book: JobRecord, limit_s: float | None) -> None:
    runs = [(line, m) for line in book.lines if (m := roster.manifest(line))]
    began_afresh = any(line.first_round == roster.round for line in book.lines)
    for line, manifest in runs:
        if began_afresh and line.round < roster.round and was_cut_short(manifest):
            raise GuardError(
                f"its script did not come back to {line.run_id}, so it would start afresh each "
                "time. If a command differs from one time to the next, give it a --run-id"
            )
    current = [(line, manifest) for line, manifest in runs if line.round == roster.round]
    if any(_progressed(line, manifest) for line, manifest in current):
        book.idle_rounds = 0
        return
    for _, manifest in current:
        had_its_time = limit_s and (manifest.attempts[-1].duration_s or 0) > limit_s / 2
        if had_its_time and was_cut_short(manifest):
            raise GuardError("the run saved nothing further on within the time limit")
    book.idle_rounds += 1
    if book.idle_rounds >= MAX_IDLE_ATTEMPTS:
        raise GuardError(f"it made no progress {MAX_IDLE_ATTEMPTS} times in a row")


def _progressed(line: JobRun, manifest: Manifest) -> bool:
    attempts = len(manifest.attempts) - line.first_attempt + 1
    idle = 0 if manifest.state == "completed" else idle_attempts(manifest, line.first_attempt)
    return idle < attempts
