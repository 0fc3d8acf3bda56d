"""The queue on disk. A job has two files there, from its submission until its run has ended.

`<run id>.job` holds a `QueueEntry`, and `<run id>.launch` a `Submission`. They are a stored format,
which docs/formats.md describes: add fields with defaults, and never rename or retype one.
"""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar
from zlib import crc32

from msgspec import Struct, field
from msgspec.structs import replace

from guard.core import jsonio, procfs
from guard.core.atomic import sync_folder, write_atomic
from guard.core.descriptors import opened
from guard.core.errors import GuardError
from guard.runs.records import Limits, Process
from guard.runs.run import RunFolder
from guard.runs.state import state_folder

FORMAT = 1

_UNMOUNTED_S = 30 * 86400  # for so long, a project that is missing may only be on another disk

T = TypeVar("T")


def make_private(folder: Path) -> None:
    """Create the folder or restrict it to its owner: anyone who can write there can run jobs."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if found.st_uid != os.geteuid():
        raise GuardError(f"{folder} belongs to another user; set XDG_STATE_HOME to your own")
    if found.st_mode & 0o077:
        folder.chmod(0o700)


class JobStart(Struct, kw_only=True):
    """The daemon's permission to start a job once, identified by a random token.

    A start is pending until the job's process confirms it, by filling in `process`.
    """

    token: str
    boot_id: str
    cards: list[str] = []  # UUIDs
    variables: dict[str, str] = {}  # that restrict the job to those cards
    process: Process | None = None
    restarts: bool = False  # it has --restart, so it keeps its cards when its script exits
    parked: bool = False  # by the daemon, for a job of higher priority
    ended_at_shutdown: bool = False
    has_ended: bool = False  # for good, though its process may not have. Only set with --notify
    problem: str | None = None  # why its script could not be started

    def is_running(self, boot_id: str) -> bool:
        process = self.process if self.boot_id == boot_id else None
        return process is not None and procfs.running(process.pid, process.start_ticks)


class QueueEntry(Struct, kw_only=True):
    """What is needed to list and schedule a job. It holds no secrets."""

    format: int = FORMAT
    run_id: str
    runs_dir: str
    name: str
    command: list[str]  # redacted
    submitted_at: str
    position: int  # among the jobs of its priority
    priority: int = 0
    gpus: int = 0
    among: list[str] | None = None  # the UUIDs of the cards that it may have; None for any
    preemptible: bool = False
    shares_gpu: bool = False  # with other such jobs, while their --max-vram fit
    sweep: str | None = None
    params: dict[str, str] = {}  # redacted
    after: list[str] = []  # the folders of the runs that must complete first
    limits: Limits = field(default_factory=Limits)
    start: JobStart | None = None
    false_starts: int = 0  # how often its process died before starting the script
    resume_after: int | None = None  # the run's last attempt, if the job is to resume it

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.runs_dir, self.run_id))

    @property
    def earlier_attempts(self) -> int:
        """How many attempts the run had when the job was last queued."""
        return self.resume_after or 0

    @property
    def rank(self) -> tuple[int, int]:
        """The sort key that puts the next job to start first."""
        return -self.priority, self.position


class Submission(Struct, kw_only=True):
    """What is needed to start a job as its submitter's shell would have. It may hold secrets."""

    format: int = FORMAT
    command: list[str]
    cwd: str
    flags: dict[str, str | list[str]]
    environment: dict[str, str]
    umask: int
    open_files: int
    code: dict[str, int] = {}  # unless it is pinned: by path, a checksum of each source file
    after: list[str] = []  # as in its entry, which forgets them once they have completed
    added_arguments: list[str] = []  # by `guard resume --sweep NAME -- ARGS`


class _Versioned(Struct):
    format: int


class Queue:
    """The queue's files. Reading needs no lock. To write, hold `locked` and read again first."""

    def __init__(self, state: Path | None = None) -> None:
        self.state = state or state_folder()
        self.folder = self.state / "queue"
        self._sweeps_folder = self.state / "sweeps"
        self.problems: list[str] = []  # one for each file that the last `entries` could not read
        self._cache: dict[str, tuple[tuple[int, int], QueueEntry]] = {}  # by file name

    @contextmanager
    def locked(self, name: Literal["queue", "submit"] = "queue") -> Iterator[None]:
        """The lock called `submit` only makes submissions take turns. It is taken first."""
        make_private(self.state)
        make_private(self.folder)
        with opened(self.state / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def entries(self) -> list[QueueEntry]:
        """All jobs: first those that have started, then the others in the order they will start."""
        known, self._cache, self.problems = self._cache, {}, []
        with suppress(FileNotFoundError), os.scandir(self.folder) as files:
            for file in (file for file in files if file.name.endswith(".job")):
                try:
                    found = file.stat()
                    version = found.st_ino, found.st_mtime_ns
                    if file.name not in known or known[file.name][0] != version:
                        known[file.name] = version, _load(file.path, QueueEntry)
                    self._cache[file.name] = known[file.name]
                except FileNotFoundError:
                    continue
                except GuardError as error:
                    self.problems.append(str(error))
        entries = (entry for _, entry in self._cache.values())
        return sorted(entries, key=lambda entry: (entry.start is None, entry.rank))

    def entry(self, run_id: str) -> QueueEntry | None:
        try:
            return _load(self._file(run_id, "job"), QueueEntry)
        except FileNotFoundError:
            return None

    def submission(self, run_id: str) -> Submission:
        try:
            return _load(self._file(run_id, "launch"), Submission)
        except FileNotFoundError as error:
            raise GuardError(f"{error.filename}, which held its environment, is gone") from None

    def add(self, entry: QueueEntry, submission: Submission) -> None:
        write_atomic(self._file(entry.run_id, "launch"), jsonio.encode(submission), mode=0o600)
        self.save(entry)
        if entry.sweep:
            self._sweeps_folder.mkdir(mode=0o700, exist_ok=True)
            self.forget(entry.run)
            for kind in ("launch", "job"):
                os.link(self._file(entry.run_id, kind), self._kept_file(entry.run, kind))

    def as_submitted(self, run: RunFolder) -> tuple[QueueEntry, Submission] | None:
        """A sweep's job, which is kept until `forget` so that it can be queued again."""
        try:
            entry = _load(self._kept_file(run, "job"), QueueEntry)
            return entry, _load(self._kept_file(run, "launch"), Submission)
        except FileNotFoundError:
            return None

    def forget(self, run: RunFolder) -> None:
        """Call once a run has completed, or has been removed."""
        for kind in ("job", "launch"):
            self._kept_file(run, kind).unlink(missing_ok=True)

    def _kept_file(self, run: RunFolder, kind: str) -> Path:
        """Ids are unique only among the jobs that are in the queue, and within a runs folder."""
        return self._sweeps_folder / f"{run.id}.{crc32(bytes(run.runs_dir)):08x}.{kind}"

    def save(self, entry: QueueEntry) -> None:
        write_atomic(self._file(entry.run_id, "job"), jsonio.encode(entry), mode=0o600)

    def swap(self, old: QueueEntry, new: QueueEntry | None) -> bool:
        """Replace or remove a job under the lock. Returns False if it no longer equals `old`."""
        with self.locked():
            if self.entry(old.run_id) != old:
                return False
            if new:
                self.save(new)
            else:
                self.remove([old.run_id])
            return True

    def amend_start(self, run_id: str, token: str, **changes: object) -> JobStart | None:
        """Change a job's start under the lock. Returns None if that start has been withdrawn."""
        with self.locked():
            entry = self.entry(run_id)
            if entry is None or entry.start is None or entry.start.token != token:
                return None
            start = replace(entry.start, **changes)
            self.save(replace(entry, start=start))
            return start

    def remove(self, run_ids: Iterable[str]) -> None:
        for run_id in run_ids:
            self._file(run_id, "job").unlink(missing_ok=True)
            self._file(run_id, "launch").unlink(missing_ok=True)
        sync_folder(self.folder)

    def remove_leftovers(self) -> None:
        """Delete what a killed writer left: temporary files, and submissions without a job.

        Also forget the jobs of sweeps whose runs are gone.
        """
        for path in self.folder.iterdir():
            orphan = path.suffix == ".launch" and not path.with_suffix(".job").exists()
            if orphan or path.suffix == ".tmp":
                path.unlink()
        for path in self._sweeps_folder.glob("*.job"):
            with suppress(GuardError, OSError):
                run = _load(path, QueueEntry).run
                is_old = time.time() - path.stat().st_ctime > _UNMOUNTED_S
                if not run.path.exists() and (run.runs_dir.parent.exists() or is_old):
                    self.forget(run)

    def _file(self, run_id: str, kind: str) -> Path:
        return self.folder / f"{run_id}.{kind}"


def queued_jobs() -> list[QueueEntry]:
    """The jobs that have not started, in the order they will start."""
    return [entry for entry in Queue().entries() if entry.start is None]


def _load(path: Path | str, kind: type[T]) -> T:
    try:
        with open(path, "rb") as file:
            data = file.read()
        if jsonio.decode(data, _Versioned).format > FORMAT:
            raise GuardError(f"{path} was written by a newer guard; upgrade guard to run that job")
        return jsonio.decode(data, kind)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise GuardError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise GuardError(f"{path} is damaged ({error}); delete it, and submit again") from None
