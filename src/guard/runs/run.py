"""A run's folder: the names of its files, reading its records, creating it, and its lock."""

import fcntl
import os
import re
import time
from contextlib import ExitStack, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import Struct

from guard.core import jsonio, procfs
from guard.core.errors import GuardError, StartError, UsageError
from guard.runs.records import (
    SCHEMA_VERSION,
    Attempt,
    Checkpoint,
    Manifest,
    Move,
    Process,
    Status,
    Supervisor,
)

RUNS_DIR_NAME = "guard-runs"
METRICS_FILE, METRIC_RANGES_FILE = "metrics.jsonl", "metric-ranges.json"
_MANIFEST_FILE = "manifest.json"
_MAX_ID_LENGTH = 100

T = TypeVar("T")

Liveness = Literal["alive", "dead", "elsewhere"]


class RecordError(GuardError):
    """A manifest is missing, damaged, or from a newer guard."""


class RunsDirError(StartError):
    """The runs folder cannot be written to."""

    def __init__(self, runs_dir: Path, error: OSError) -> None:
        super().__init__(f"cannot write to {runs_dir}: {error.strerror}; see --runs-dir")


class _Head(Struct):
    """What is read of a manifest before the rest, in whatever version it is."""

    schema_version: int
    runs_dir: Any = None
    cwd: Any = None

    def may_have_moved(self, runs_dir: Path) -> bool:
        if self.runs_dir is None:
            return not f"{self.cwd}/".startswith(f"{runs_dir.parent}/")
        return bool(self.runs_dir != str(runs_dir))


class _Moves(Struct):
    moves: list[Move] = []


class RunFolder:
    """The folder of one run. Two are equal if their paths are."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunFolder) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"RunFolder({self.path!r})"

    @property
    def runs_dir(self) -> Path:
        return self.path.parent

    @property
    def manifest_file(self) -> Path:
        return self.path / _MANIFEST_FILE

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    @property
    def history_file(self) -> Path:
        return self.path / "status.jsonl"

    @property
    def events_file(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def checkpoints_file(self) -> Path:
        return self.path / "checkpoints.jsonl"

    @property
    def finite_tensors_file(self) -> Path:
        """Which weights have been finite in a save, so that a later one shows if they turn NaN."""
        return self.path / "finite.jsonl"

    @property
    def metrics_file(self) -> Path:
        return self.path / METRICS_FILE

    @property
    def latest_metrics_file(self) -> Path:
        return self.path / "metrics.json"

    @property
    def metric_ranges_file(self) -> Path:
        return self.path / METRIC_RANGES_FILE

    @property
    def metrics_bookmarks_file(self) -> Path:
        """How far each source of metrics has been read."""
        return self.path / ".metrics-read.json"

    def logged_metrics_file(self, attempt: int) -> Path:
        """GUARD_METRICS_FILE, to which only the script adds lines."""
        return self.path / f"logged-{attempt}.jsonl"

    @property
    def log_file(self) -> Path:
        return self.path / "output.log"

    @property
    def older_log_file(self) -> Path:
        """What `log_file` was renamed to when it last reached half of `--max-log`."""
        return self.path / "output.log.1"

    @property
    def errors_file(self) -> Path:
        """The tracebacks of guard's own errors. It exists only if there were any."""
        return self.path / "guard-errors.log"

    @property
    def sums_file(self) -> Path:
        return self.path / "SHA256SUMS"

    @property
    def lock_file(self) -> Path:
        """Exists from the start of an attempt until its record is finished."""
        return self.path / ".lock"

    @property
    def inputs_dir(self) -> Path:
        return self.path / "inputs"

    @property
    def output_dir(self) -> Path:
        return self.path / "output"

    @property
    def snapshots_dir(self) -> Path:
        return self.path / "snapshots"

    def agent_dir(self, attempt: int) -> Path:
        """Where guard and the agent talk, while that attempt lasts."""
        return self.path / ".agent" / str(attempt)

    def kept_dir(self, attempt: int) -> Path:
        """Where the agent keeps the files that a resumed set-up would empty or delete."""
        return self.path / "kept" / str(attempt)

    def recorded(self, path: Path | str) -> str:
        """An absolute path as records store it: relative to this folder if it is inside."""
        return os.fspath(path).removeprefix(f"{self.path}/")

    def resolve(self, recorded: str) -> Path:
        """The absolute path of one that a record gives."""
        return self.path / recorded

    def absolute(self, recorded: str) -> str:
        """As `resolve`, but as text and not normalised. Unlike pathlib, it interns no names."""
        return os.path.join(self.path, recorded)

    def read_manifest(self) -> Manifest:
        return self.read_manifest_as(Manifest)

    def read_manifest_bytes(self) -> bytes:
        try:
            # pathlib and a buffer would double the time, which a listing spends on every run.
            with open(f"{self.path}/{_MANIFEST_FILE}", "rb", buffering=0) as file:
                return file.read()
        except OSError as error:
            raise RecordError(f"cannot read {self.manifest_file}: {error.strerror}") from None

    def read_manifest_as(self, view: type[T], data: bytes | None = None) -> T:
        """The manifest as any struct with some of its fields, which is quicker than all of it.

        If the project has been copied or moved, the paths are those of where it is now.
        `data` is the file's bytes, if the caller has read them.
        """
        data = self.read_manifest_bytes() if data is None else data
        try:
            head = jsonio.decode(data, _Head)
            if (version := head.schema_version) > SCHEMA_VERSION:
                raise RecordError(
                    f"{self.id} was written by a newer guard (schema {version}, and this one "
                    f"reads up to {SCHEMA_VERSION}); upgrade guard to open it"
                )
            if head.may_have_moved(self.runs_dir):
                from guard.runs.moves import followed

                with suppress(ValueError):  # damage matters only in the fields that are asked for
                    manifest = jsonio.decode(data, Manifest)
                    if (moved := followed(self.path, manifest)) is not manifest:
                        data = jsonio.encode(moved)
            return jsonio.decode(data, view)
        except OSError as error:
            raise RecordError(f"cannot read {self.manifest_file}: {error.strerror}") from None
        except ValueError as error:
            raise RecordError(f"{self.manifest_file} is damaged: {error}") from None

    def read_moves(self) -> list[Move]:
        """Each time that the project was copied or moved. None, if the manifest is damaged."""
        try:
            return self.read_manifest_as(_Moves).moves
        except RecordError:
            return []

    def located(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Records of the run's checkpoints from outside its manifest, with their present paths."""
        if not any(os.path.isabs(c.path) for c in checkpoints) or not (moves := self.read_moves()):
            return checkpoints

        from guard.runs.moves import moved_checkpoint

        return [moved_checkpoint(checkpoint, moves) for checkpoint in checkpoints]

    def read_status(self) -> Status | None:
        """The newest status. It is not synced to disk, so a power loss can leave none."""
        try:
            return jsonio.decode(self.status_file.read_bytes(), Status)
        except (OSError, ValueError):
            return None


class IdTakenError(GuardError):
    """The folder that --run-id names exists: another guard just made it, or it is no run."""


def is_agents_file(path: str) -> bool:
    """Whether it is in a snapshot of any run's, or in another folder of the agent's."""
    match = re.match(r"(.*)/(?:snapshots|kept|\.agent)/\d+(?:\.deleted)?/", path)
    return match is not None and os.path.isdir(f"{match[1]}/.agent")


def create_run(runs_dir: Path, name: str, commit: str | None, undo: ExitStack) -> RunFolder:
    """Make the folder of a new run. `mkdir` decides its id, so runs started together differ.

    Unwinding `undo` removes the run again, and the runs folder if nothing else is in it.
    """
    start = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    run_id = f"{start}__{slug(name)}__{commit[:7] if commit else 'nogit'}"
    make_runs_dir(runs_dir)
    for number in count(1):
        run = RunFolder(runs_dir / (run_id if number == 1 else f"{run_id}-{number}"))
        with suppress(FileExistsError):
            run.path.mkdir()
            break
    undo.callback(_discard, run)
    make_subfolders(run)
    return run


def slug(name: str) -> str:
    """A name as it appears in a run's id."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "run"


def checked_id(run_id: str) -> str:
    """The value of --run-id. Raises UsageError if it cannot name a run's folder."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", run_id) or len(run_id) > _MAX_ID_LENGTH:
        raise UsageError(
            f"--run-id: {run_id[: _MAX_ID_LENGTH + 1]!r} is not an id. It takes up to "
            f"{_MAX_ID_LENGTH} letters, digits, dots, dashes and underscores, and starts with a "
            "letter or a digit"
        )
    if run_id == "latest":
        raise UsageError("--run-id: 'latest' is the link to the newest run; choose another id")
    return run_id


def create_named_run(runs_dir: Path, run_id: str, undo: ExitStack) -> RunFolder:
    """As `create_run`, under an id that the user chose."""
    run = RunFolder(runs_dir / run_id)
    make_runs_dir(runs_dir)
    try:
        run.path.mkdir()
    except FileExistsError:
        raise IdTakenError(f"{run.path} is there already; choose another --run-id") from None
    undo.callback(_discard, run)
    make_subfolders(run)
    return run


def _discard(run: RunFolder) -> None:
    import shutil

    shutil.rmtree(run.path, ignore_errors=True)
    with suppress(OSError):
        if run.runs_dir.name == RUNS_DIR_NAME and os.listdir(run.runs_dir) == [".gitignore"]:
            (run.runs_dir / ".gitignore").unlink()
            run.runs_dir.rmdir()


def make_subfolders(run: RunFolder) -> None:
    """Make whichever of the run's folders are missing, and hide them from git."""
    run.output_dir.mkdir(parents=True, exist_ok=True)
    run.inputs_dir.mkdir(exist_ok=True)
    # --runs-dir may name a folder with the user's own files, which git must go on seeing.
    (run.path / ".gitignore").write_text("*\n")
    make_runs_dir(run.runs_dir)


def store_dir(runs_dir: Path) -> Path:
    """The checkpoint store's folder. store/repository.py has its layout."""
    return runs_dir / ".store"


def make_runs_dir(runs_dir: Path) -> None:
    runs_dir.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), open(runs_dir / ".gitignore", "x") as ignore:
        ignore.write("/.gitignore\n/.store/\n/latest\n")


def mark_latest(run: RunFolder) -> None:
    """Point the runs folder's `latest` link at this run."""
    temporary = run.path / ".latest"
    with suppress(OSError):  # some filesystems have no links, and lookup does without
        os.symlink(run.id, temporary)
        os.replace(temporary, run.runs_dir / "latest")


@cache
def boot_id() -> str:
    """It changes each time that the machine starts."""
    return procfs.read("/proc/sys/kernel/random/boot_id").decode().strip()


def this_supervisor(control: str | None = None) -> Supervisor:
    """This process, as a record identifies its writer. `control` is the name of its socket."""
    own = procfs.stat(os.getpid())
    return Supervisor(
        host=os.uname().nodename,
        machine_id=procfs.read("/etc/machine-id").decode().strip() or None,
        boot_id=boot_id(),
        process=Process(pid=os.getpid(), start_ticks=own.start_ticks if own else 0),
        control=control,
    )


def liveness(run: RunFolder, supervisor: Supervisor) -> Liveness:
    """Whether the supervisor of a run that its manifest calls live is still there.

    Only the run's own host can tell; to the others it is `elsewhere`. A held lock also counts as
    alive: the keeper holds it while it stops the tree, and it can be seen from a container, in
    which the pid means nothing.
    """
    here = this_supervisor()
    if (supervisor.host, supervisor.machine_id) != (here.host, here.machine_id):
        return "elsewhere"
    process = supervisor.process
    if supervisor.boot_id == here.boot_id and procfs.running(process.pid, process.start_ticks):
        return "alive"
    return "alive" if _locked(run) else "dead"


def attached_pid(attempt: Attempt) -> int | None:
    """The pid of the process that `guard attach` was given, while that runs on this machine."""
    process, supervisor = attempt.attached, attempt.supervisor
    if process is None or supervisor is None or supervisor.boot_id != boot_id():
        return None
    return process.pid if procfs.running(process.pid, process.start_ticks) else None


def take_lock(run: RunFolder) -> int | None:
    """Become the one writer of the run's records until the returned descriptor is closed."""
    descriptor = os.open(run.lock_file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # a filesystem without locks, as Lustre can be: only the pid shows liveness
    if os.fstat(descriptor).st_nlink == 0:  # its last holder finished, and removed it, just now
        os.close(descriptor)
        return take_lock(run)
    return descriptor


def _locked(run: RunFolder) -> bool:
    try:
        with run.lock_file.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
