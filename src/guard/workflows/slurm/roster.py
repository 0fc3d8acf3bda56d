"""Which run each `guard exec` of a batch job has, so that a requeued job finds them again.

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

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.provenance.redaction import redact_command
from guard.runs.creation import make_runs_dir, slug
from guard.runs.folder import RecordError, RunFolder
from guard.runs.layout import layout_of
from guard.runs.records import Manifest
from guard.supervisor.job import Job
from guard.workflows.slurm.controller import Standing


class Line(Struct, kw_only=True):
    key: str
    run_id: str
    first_round: int
    round: int = 0  # the last in which it was reached
    step: str | None = None  # the srun whose nodes share it in that round
    nodes: list[str] = []
    first_attempt: int = 1  # of that round


class Book(Struct, kw_only=True):
    round: int
    start_s: int | None  # of that round
    lines: list[Line] = []
    idle_rounds: int = 0  # in a row
    requeued_round: int | None = None  # the last that guard itself ended


def slurm_dir(runs_dir: Path) -> Path:
    folder = runs_dir / ".slurm"
    make_runs_dir(runs_dir)
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    return folder


class Roster:
    def __init__(self, job: Job, standing: Standing | None) -> None:
        self._job, self._runs_dir = job, job.settings.runs_dir
        self._job_id = job.environment["SLURM_JOB_ID"]
        self._start_s = standing.start_s if standing else None
        # The variable can be inherited from the job that submitted this one.
        told = job.environment.get("SLURM_RESTART_COUNT", 0)
        self.round = standing.restarts if standing else int(told)

    @contextmanager
    def opened(self) -> Iterator[Book]:
        """Raises OSError."""
        cluster = slug(self._job.environment.get("SLURM_CLUSTER_NAME", "slurm"))
        file = slurm_dir(self._runs_dir) / f"{cluster}-{self._job_id}.json"
        with file.with_suffix(".lock").open("a") as lock:
            with suppress(OSError):  # Lustre can be without locks; nodes still derive one id
                fcntl.flock(lock, fcntl.LOCK_EX)
            book = self._read(file)
            yield book
            write_atomic(file, jsonio.encode(book))

    def claim(self, book: Book, run_id: str | None) -> Line:
        """This command's line, which is marked as reached in this round."""
        environment = self._job.environment
        layout = layout_of(self._job.command, environment)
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
            book.lines.append(line := Line(key=key, run_id=run_id, first_round=self.round))
        manifest = self.manifest(line)
        line.round, line.step, line.nodes = self.round, step, [node]
        line.first_attempt = len(manifest.attempts) + 1 if manifest else 1
        return line

    def run(self, line: Line) -> RunFolder:
        return RunFolder(self._runs_dir / line.run_id)

    def manifest(self, line: Line) -> Manifest | None:
        with suppress(RecordError):
            return self.run(line).read_manifest()
        return None

    def _read(self, file: Path) -> Book:
        with suppress(FileNotFoundError, ValueError):
            book = jsonio.decode(file.read_bytes(), Book)
            # Otherwise it is another job's: a cluster that is set up again counts from 1 again.
            if book.round < self.round or (book.round, book.start_s) == (self.round, self._start_s):
                book.round, book.start_s = self.round, self._start_s
                return book
        return Book(round=self.round, start_s=self._start_s)

    def _key(self, shared: bool, run_id: str | None) -> str:
        job = self._job
        # The nodes of one srun may differ in their commands, by --node-rank for one.
        command = [] if shared or run_id else [os.fspath(job.cwd), *redact_command(job.command)[0]]
        task = job.environment.get("SLURM_LOCALID" if shared else "SLURM_PROCID", "0")
        facts = [run_id, job.settings["name"], task, command]
        return hashlib.sha256(jsonio.encode(facts)).hexdigest()[:16]

    def _new_id(self, number: int) -> str:
        start = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self._start_s))
        run_id = f"{start}__{slug(self._job.name)}__slurm-{self._job_id}"
        return run_id if number == 1 else f"{run_id}-{number}"
