"""The store's folder: its layout, its locks, and reading and writing its records."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, get_args

from blake3 import blake3
from msgspec.structs import replace

from guard.core import jsonio, permissions
from guard.core.atomic import make_folder, sync_folder, write_atomic
from guard.core.descriptors import opened
from guard.core.errors import UsageError
from guard.core.hashing import Changed, hash_file
from guard.core.paths import real_path
from guard.core.progress import OnProgress, no_progress
from guard.runs.checkpoints import file_hashes
from guard.runs.drafts import DRAFTS_FOLDER, Drafts
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder, make_runs_dir, store_dir
from guard.store.blocks import is_intact
from guard.store.errors import DamagedError, NotStoredError, StoreError
from guard.store.files import real_parent
from guard.store.records import Commit, Hold, HoldKind, Index, StoredFile, Tracked, Version

T = TypeVar("T")


FORMAT = b"guard store 1\n"
_FOLDERS = ("blocks", "versions", "plain", "commits", "holds", "released", "staging")
_LOCK_POLL_S = 0.05


class Repository:
    """The `.store` folder of a runs folder.

    The `read_*` methods raise DamagedError for a damaged record. The `sound_*` methods skip it, so
    that it does not hide the others from a lookup.
    """

    def __init__(self, runs_dir: Path) -> None:
        self.runs_dir = runs_dir
        self.project = runs_dir.parent
        self.path = real_path(store_dir(runs_dir))  # it may be a link to a larger disk
        self.index_file = self.path / "index"
        self.blocks_dir = self.path / "blocks"
        self.versions_dir = self.path / "versions"
        self.plain_dir = self.path / "plain"
        self.drafts_dir = self.path / DRAFTS_FOLDER
        self.commits_dir = self.path / "commits"
        self.holds_dir = self.path / "holds"
        self.released_dir = self.path / "released"
        self.staging_dir = self.path / "staging"

    def exists(self) -> bool:
        """Whether the store has been created. Raises StoreError if its format is unknown."""
        try:
            found = (self.path / "format").read_bytes()
        except FileNotFoundError:
            return False
        if found != FORMAT:
            raise StoreError(
                f"{self.path} has the format {found[:40].decode(errors='replace').strip()!r}, and "
                f"this guard reads {FORMAT.decode().strip()!r}; upgrade guard to open it"
            )
        return True

    def create(self) -> None:
        """Create whatever is missing. git and some copying tools leave out empty folders."""
        is_new = not self.exists()
        if not is_new and {*os.listdir(self.path)} >= {*_FOLDERS}:
            return
        make_runs_dir(self.runs_dir)
        for name in _FOLDERS:
            (self.path / name).mkdir(parents=True, exist_ok=True)
        if is_new:
            (self.path / ".gitignore").write_text("*\n")  # the runs folder's may be user-written
            write_atomic(self.path / "format", FORMAT)
            sync_folder(self.runs_dir)

    def block_file(self, id: bytes) -> str:
        name = id.hex()
        return f"{self.blocks_dir}/{name[0]}/{name}"

    def has_block(self, id: bytes) -> bool:
        return os.path.exists(self.block_file(id))

    def version_file(self, sha256: str) -> Path:
        return self.versions_dir / sha256

    def has_version(self, sha256: str) -> bool:
        return os.path.exists(f"{self.versions_dir}/{sha256}")

    def plain_file(self, sha256: str) -> Path:
        return self.plain_dir / sha256

    def has_file(self, sha256: str) -> bool:
        """As a plain copy or a version: in that order, since it may be being compressed."""
        return self.plain_file(sha256).exists() or self.has_version(sha256)

    def hashes(self) -> list[str]:
        """The SHA-256 of every stored file."""
        return sorted(
            {path.name for f in (self.plain_dir, self.versions_dir) for path in listing(f)}
        )

    def with_plain_copies(self, read_holds: Callable[[], list[Hold]]) -> list[Hold]:
        """Those of some holds that have a plain copy. They are read only if the store has one."""
        plain = {path.name for path in listing(self.plain_dir)}
        holds = read_holds() if plain else []
        return [hold for hold in holds if any(file.sha256 in plain for file in hold.files)]

    def has_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Whether it has all the files. A run's record may not know, after `guard store add`."""
        hashes = file_hashes(checkpoint).values()
        return bool(hashes) and all(map(self.has_file, hashes))

    def recorded(self, path: Path) -> str:
        """`path` as commits record it: relative to the project if inside it, else absolute."""
        path = real_parent(Path(os.path.abspath(path)))
        return str(path.relative_to(self.project) if path.is_relative_to(self.project) else path)

    @contextmanager
    def write_lock(self, on_progress: OnProgress = no_progress) -> Iterator[None]:
        """A lock that all writers share. Nothing is deleted while it is held."""
        with self._use_lock(fcntl.LOCK_SH, on_progress):
            yield

    @contextmanager
    def delete_lock(self, on_progress: OnProgress = no_progress) -> Iterator[None]:
        """An exclusive lock for gc. Waits for current writers and blocks new ones."""
        with self._use_lock(fcntl.LOCK_EX, on_progress):
            yield

    @contextmanager
    def update_lock(self) -> Iterator[None]:
        """A brief exclusive lock among writers, to publish blocks or change the index."""
        with self._open_lock("update") as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    @contextmanager
    def _use_lock(self, mode: int, on_progress: OnProgress) -> Iterator[None]:
        self.create()
        with ExitStack() as stack:
            # flock is not fair: without the gate lock, overlapping adds could starve a gc.
            with self._open_lock("gate") as gate:
                _poll_for_lock(gate, fcntl.LOCK_EX, on_progress)
                _poll_for_lock(stack.enter_context(self._open_lock("use")), mode, on_progress)
            yield

    def _open_lock(self, name: str) -> AbstractContextManager[int]:
        return opened(f"{self.path}/{name}.lock", os.O_RDWR | os.O_CREAT)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def read_version(self, sha256: str) -> Version:
        try:
            return read_record(self.version_file(sha256), Version)
        except FileNotFoundError:
            raise NotStoredError(f"the store has no file with SHA-256 {sha256}") from None

    def find_version(self, sha256: str | None) -> Version | None:
        """The version, unless its record is missing or damaged."""
        try:
            return self.read_version(sha256) if sha256 and self.has_version(sha256) else None
        except StoreError:
            return None

    def size_of(self, sha256: str) -> int | None:
        """That of a stored file, as it was. None if it is missing or damaged."""
        with suppress(FileNotFoundError):
            return self.plain_file(sha256).stat().st_size
        version = self.find_version(sha256)
        return version.size_bytes if version else None

    def is_under(self, recorded: str, path: Path) -> bool:
        """Whether a recorded path is `path`, or is in that folder."""
        absolute = self.project / recorded
        is_same = absolute == self.project / self.recorded(path)
        return is_same or absolute.is_relative_to(real_path(path))

    def has_intact(self, sha256: str) -> bool:
        """Whether the file is stored in either form, and is not damaged. This reads all of it."""
        with suppress(OSError, Changed):
            if hash_file(self.plain_file(sha256)) == sha256:
                return True
        return self.has_intact_version(sha256)

    def has_intact_version(self, sha256: str) -> bool:
        """Whether the version and every block that it needs are present, with valid checksums."""
        version = self.find_version(sha256)
        return bool(version and all(is_intact(self.block_file, id) for id in set(version.blocks())))

    def read_index(self) -> Index:
        self.exists()
        return read_record(self.index_file, Index) if self.index_file.exists() else Index()

    @contextmanager
    def editing_index(self) -> Iterator[dict[str, Tracked]]:
        """Yield the index's entries by path, and write them back unless the caller raises."""
        with self.update_lock():
            tracked = {entry.file.path: entry for entry in self.read_index().files}
            yield tracked
            write_atomic(self.index_file, seal(Index(list(tracked.values()))))

    def read_commits(self) -> list[Commit]:
        """All commits, oldest first."""
        self.exists()
        return [read_record(path, Commit) for path in listing(self.commits_dir)]

    def next_commit_number(self) -> int:
        names = (path.name for path in listing(self.commits_dir))
        return 1 + max((int(name) for name in names if name.isdecimal()), default=0)

    def hold_files(self, run_id: str | None = None) -> list[Path]:
        self.exists()
        folders = [self.holds_dir / run_id] if run_id else listing(self.holds_dir)
        return [path for folder in folders for path in listing(folder)]

    def read_holds(self, run_id: str | None = None) -> list[Hold]:
        """The holds of one run or of all, in order of checkpoint number."""
        holds = []
        for path in self.hold_files(run_id):
            try:
                holds.append(read_record(path, Hold))
            except FileNotFoundError:
                continue  # released since it was listed
        return sorted(holds, key=lambda hold: hold.checkpoint.number)

    def write_hold(self, hold: Hold) -> None:
        """Record a hold on stored files. The caller holds `write_lock()`."""
        if not all(
            self.plain_file(f.sha256).exists() or self.find_version(f.sha256) for f in hold.files
        ):
            raise NotStoredError(f"{hold.checkpoint.path} is not in the store")
        path = self.hold_file(hold)
        make_folder(path.parent)
        write_atomic(path, seal(hold))

    def release(self, hold: Hold) -> None:
        self._release_file(self.hold_file(hold))

    def release_run(self, run_id: str) -> None:
        for path in self.hold_files(run_id):
            self._release_file(path)
        with suppress(OSError):
            (self.holds_dir / run_id).rmdir()
        Drafts(RunFolder(self.runs_dir / run_id)).discard_all()

    def _release_file(self, path: Path) -> None:
        """Move a hold's record to released/, for `reclaim`. This needs no lock or free space."""
        if path.exists():
            self.released_dir.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                path.rename(self.released_dir / os.urandom(16).hex())
                sync_folder(path.parent)  # or a power loss could bring it back without its blocks

    def hold_file(self, hold: Hold) -> Path:
        name = f"{hold.kind}-{hold.checkpoint.number}-{hold.source_run_id}"
        return self.holds_dir / hold.run_id / name

    def files_with_modes(self, run: RunFolder, checkpoint: Checkpoint) -> list[StoredFile]:
        """The checkpoint's files, each as private as it was when stored, or is now on disk."""
        names = [f"{kind}-{checkpoint.number}-{run.id}" for kind in get_args(HoldKind)]
        paths = (f"{folder}/{name}" for folder in listing(self.holds_dir) for name in names)
        holds = sound_records(map(Path, filter(os.path.exists, paths)), Hold)
        stored = {(f.path, f.sha256): f.mode for h in holds for f in h.files if f.mode is not None}
        files = []
        for file in files_of(checkpoint):
            now = permissions.for_copy(run.resolve(checkpoint.path) / file.path, self.runs_dir)
            mode = stored.get((file.path, file.sha256), now)
            files.append(replace(file, mode=mode & now if mode and now else mode))
        return files

    def original_path(self, hold: Hold, file: StoredFile) -> Path:
        """Where the run wrote one of the files of a held checkpoint."""
        run = RunFolder(self.runs_dir / hold.source_run_id)
        return run.resolve(run.located([hold.checkpoint])[0].path) / file.path

    def roots(self, *, skip_damaged: bool = False, without: Container[Path] = ()) -> set[str]:
        """The SHA-256 of each version that a commit, the index or a hold refers to.

        `without` has the files of holds that are not to count.
        """
        owners: list[Commit | Hold]
        if skip_damaged:
            owners, added = [*self.sound_commits(), *self.sound_holds()], self.sound_index()
        else:
            owners, added = [*self.read_commits(), *self.read_holds()], self.read_index().files
        counted = (o for o in owners if isinstance(o, Commit) or self.hold_file(o) not in without)
        hashes = {file.sha256 for owner in counted for file in owner.files}
        return hashes | {entry.file.sha256 for entry in added}

    def sound_holds(self, run_id: str | None = None) -> list[Hold]:
        """As `read_holds`, without those that are damaged."""
        holds = sound_records(self.hold_files(run_id), Hold)
        return sorted(holds, key=lambda hold: hold.checkpoint.number)

    def sound_commits(self) -> list[Commit]:
        return sound_records(listing(self.commits_dir), Commit)

    def sound_index(self) -> list[Tracked]:
        return [entry for index in sound_records([self.index_file], Index) for entry in index.files]


def sound_records(paths: Iterable[Path], kind: type[T]) -> list[T]:
    """The records at `paths`, skipping any that is missing or damaged."""
    records = []
    for path in paths:
        with suppress(DamagedError, FileNotFoundError):
            records.append(read_record(path, kind))
    return records


def listing(folder: Path) -> list[Path]:
    """A folder's entries, sorted and without hidden temporary files. Empty if it is missing."""
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def seal(record: object) -> bytes:
    """Encode a record as a line of checksum and a line of JSON, so that damage is detected."""
    body = jsonio.encode(record)
    return blake3(body).hexdigest().encode() + b"\n" + body


def read_record(path: Path, kind: type[T]) -> T:
    """Decode a file that `seal` encoded. Raises DamagedError."""
    if not path.is_file() and os.path.lexists(path):
        raise DamagedError(f"{path} is damaged: it is not a file")
    checksum, _, body = path.read_bytes().partition(b"\n")
    try:
        if blake3(body).hexdigest().encode() != checksum:
            raise ValueError("its checksum is wrong")
        return jsonio.decode(body, kind)
    except ValueError as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


def _poll_for_lock(descriptor: int, mode: int, on_progress: OnProgress) -> None:
    """Take a lock by polling, so that `on_progress` can cancel the wait by raising."""
    while True:
        try:
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            on_progress("waiting for another user of the store", 0, 1)
            time.sleep(_LOCK_POLL_S)


def new_hold(run: RunFolder, checkpoint: Checkpoint, kind: HoldKind, source: RunFolder) -> Hold:
    """A hold for `run` on a checkpoint that `source` wrote. It is not yet recorded."""
    if kind not in get_args(HoldKind):
        raise UsageError(f"a hold is safety, kept or branch, not {kind!r}")
    files = Repository(run.runs_dir).files_with_modes(source, checkpoint)
    return Hold(
        run_id=run.id, kind=kind, source_run_id=source.id, checkpoint=checkpoint, files=files
    )


def files_of(checkpoint: Checkpoint) -> list[StoredFile]:
    """A checkpoint's files, with paths relative to the checkpoint's own."""
    if checkpoint.files:
        return [
            StoredFile(path=f.path, sha256=f.sha256, size_bytes=f.size_bytes)
            for f in checkpoint.files
        ]
    if checkpoint.sha256 is None or checkpoint.size_bytes is None:
        raise StoreError(f"{checkpoint.path} has no recorded SHA-256 to check its bytes against")
    return [StoredFile(path="", sha256=checkpoint.sha256, size_bytes=checkpoint.size_bytes)]
