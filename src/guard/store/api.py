"""The store's Python API. numpy is imported only by methods that encode or decode blocks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal

from guard.core.errors import UsageError
from guard.core.paths import real_path
from guard.core.progress import OnProgress, no_progress
from guard.runs.lookup import default_runs_dir
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.store import commits, gc, refs
from guard.store.errors import DamagedError, NoRoomError, NotStoredError
from guard.store.parallel import default_threads
from guard.store.plain import store_plain
from guard.store.records import (
    Added,
    Checked,
    Commit,
    FileStatus,
    Freed,
    Hold,
    HoldKind,
    Restored,
    Sizes,
)
from guard.store.repository import Repository, new_hold

if TYPE_CHECKING:
    from guard.store.compress import HoldCompressor

PathLike = str | os.PathLike[str]


class Store:
    """The checkpoint store of a runs folder. It is created when something is first stored.

    Any number of threads and processes may use it at once. A write that would leave less than
    `min_free_bytes` free raises NoRoomError instead. Long methods call `on_progress(label,
    done_bytes, total_bytes)` on the caller's thread, at least once per MiB and while they wait for
    a lock. It can cancel them by raising, which loses nothing.
    """

    def __init__(
        self,
        runs_dir: PathLike | None = None,
        *,
        threads: int | None = None,
        min_free_bytes: int = 0,
    ) -> None:
        if threads is not None and threads < 1:
            raise UsageError(f"the store needs at least one thread, not {threads}")
        folder = default_runs_dir(Path.cwd()) if runs_dir is None else real_path(runs_dir)
        self._repository = Repository(folder)
        self._threads = threads or default_threads()
        self._min_free_bytes = min_free_bytes

    @property
    def path(self) -> Path:
        return self._repository.path

    def add(
        self,
        *paths: PathLike,
        whole: bool = False,
        compression: Literal["none", "fast", "max"] = "fast",
        sparsify: float | None = None,
        only: str | Iterable[str] = (),
        on_progress: OnProgress = no_progress,
    ) -> list[Added]:
        """Store files and folders, and mark them for the next commit.

        `whole` skips finding tensors. `sparsify` is lossy: it keeps that fraction of the values of
        each float tensor, or of those whose names match a glob in `only`.
        """
        from guard.store.add import Adder

        globs = (only,) if isinstance(only, str) else tuple(only)
        adder = Adder(
            self._repository,
            self._threads,
            self._min_free_bytes,
            whole,
            compression,
            sparsify,
            globs,
        )
        return adder.add(map(Path, paths), on_progress)

    def commit(
        self, message: str, *, step: int | None = None, metrics: Mapping[str, float] | None = None
    ) -> Commit:
        """Commit what was added since the last commit. `step` defaults to the files' own."""
        numbers = {name: float(value) for name, value in (metrics or {}).items()}
        return commits.commit(self._repository, message, step, {**numbers})

    def status(self, *, on_progress: OnProgress = no_progress) -> list[FileStatus]:
        """Compare each path that was ever added with what is on disk now."""
        return commits.status(self._repository, on_progress)

    def log(self, path: PathLike | None = None) -> list[Commit]:
        """The commits, newest first; with `path`, those with that file or a file in that folder."""
        return commits.log(self._repository, _path(path))

    def checkout(
        self,
        reference: str | None = None,
        *,
        to: PathLike | None = None,
        step: int | None = None,
        force: bool = False,
        on_progress: OnProgress = no_progress,
    ) -> list[Restored]:
        """Write out a commit, a SHA-256, a stored path, RUN, RUN@STEP or RUN@last.

        Files go where they came from, or to `to`. Each is verified before it is renamed into
        place. Unless `force`, UnsavedError is raised rather than overwrite what is not stored.
        """
        selection = refs.resolve(self._repository, reference, step, on_progress)
        selections = [selection, *(selection.companions if to is None else ())]
        return [file for each in selections for file in self._write(each, to, force, on_progress)]

    def open(self, sha256: str) -> BinaryIO:
        """A stored file as a seekable, read-only stream. No gc deletes it while it is open."""
        from guard.store.read import open_stored

        return open_stored(self._repository, sha256)

    def size(self, path: PathLike | None = None) -> Sizes:
        """The space used by the whole store, or by the versions of one file or folder."""
        return commits.measure(self._repository, _path(path))

    def fsck(self, *, on_progress: OnProgress = no_progress) -> Checked:
        """Decode every version, and check it against its SHA-256."""
        from guard.store.fsck import fsck

        return fsck(self._repository, self._threads, on_progress)

    def gc(self, *, on_progress: OnProgress = no_progress) -> Freed:
        """Delete all that no commit, added path or hold needs. Waits for adds under way.

        It then compresses the plain copies of runs that have ended, as far as there is room. A
        damaged one is left, for `fsck` to report.
        """
        freed = gc.gc(self._repository, on_progress)
        for hold in gc.holds_to_compress(self._repository):
            with suppress(NoRoomError, DamagedError):
                saved_bytes = self._compression(hold, True).replace_plain_copies(hold, on_progress)
                freed.size_bytes += max(0, saved_bytes)
        return freed

    def store_checkpoint(
        self,
        run: RunFolder,
        checkpoint: Checkpoint,
        kind: HoldKind,
        *,
        delta: bool | Sequence[Hold] = True,
        compress: bool = True,
        on_progress: OnProgress = no_progress,
    ) -> Hold:
        """Store a recorded checkpoint (a file, a folder or a group) and hold it for the run.

        Raises ChangedError, having stored nothing, unless every file still has its recorded
        SHA-256. A file that the store has already is not read. Every new block is decoded again,
        and is on the disk when this returns, so an older copy may then be released.

        The bases are the run's newest held files with similar names, so release the older copy
        after this call. A difference keeps its bases alive, up to four of them. If the older
        copy is about to be released, `delta=False` is quicker, and leaves one version on the disk
        where there could be five. `delta` may also list the holds to take bases from, best last.

        With `compress=False` its files are stored as plain copies, which is quicker still.
        """
        hold, root = new_hold(run, checkpoint, kind, run), run.resolve(checkpoint.path)
        if not compress:
            store_plain(self._repository, hold, root, self._min_free_bytes, on_progress)
            return hold
        self._compression(hold, delta).store_and_hold(hold, root, on_progress)
        return hold

    def compress(
        self,
        hold: Hold,
        *,
        delta: bool | Sequence[Hold] = True,
        on_progress: OnProgress = no_progress,
    ) -> None:
        """Compress the plain copies among a hold's files, as `store_checkpoint` would have."""
        self._compression(hold, delta).replace_plain_copies(hold, on_progress)

    def _compression(self, hold: Hold, delta: bool | Sequence[Hold]) -> "HoldCompressor":
        from guard.store.compress import HoldCompressor

        bases = self._repository.sound_holds(hold.run_id) if delta is True else delta or ()
        return HoldCompressor(self._repository, self._threads, self._min_free_bytes, bases)

    def hold(
        self,
        run: RunFolder,
        checkpoint: Checkpoint,
        kind: HoldKind,
        *,
        source: RunFolder | None = None,
    ) -> Hold:
        """Hold for `run` a checkpoint that is stored already, or raise NotStoredError.

        `source` is the run that wrote it, if that is another: a branch holds its parent's. A
        checkpoint can have a hold of each kind, and taking the same one twice changes nothing.
        """
        hold = new_hold(run, checkpoint, kind, source or run)
        with self._repository.write_lock():
            self._repository.write_hold(hold)
        return hold

    def holds(self, run: RunFolder) -> list[Hold]:
        """The run's holds, in order of checkpoint number. A damaged one holds nothing."""
        return self._repository.sound_holds(run.id)

    def release(self, hold: Hold) -> None:
        """Release a hold without waiting for a lock. `reclaim` or `gc` then frees the space."""
        self._repository.release(hold)

    def release_run(self, run: RunFolder) -> None:
        """Release all of a run's holds."""
        self._repository.release_run(run.id)

    def reclaim(self, *, on_progress: OnProgress = no_progress) -> Freed:
        """Delete what only released holds needed, and what killed writers left behind.

        Cheap enough to call after every release. It waits for adds under way, and unlike `gc`
        never touches a version that was added by hand and then replaced.
        """
        return gc.reclaim(self._repository, on_progress)

    def restore(
        self,
        run: RunFolder,
        checkpoint: Checkpoint,
        to: PathLike | None = None,
        *,
        force: bool = False,
        on_progress: OnProgress = no_progress,
    ) -> list[Restored]:
        """Check out a checkpoint of `run`, to where the run wrote it or to `to`.

        `to` becomes the file, or the folder with the checkpoint's files; one file is put inside
        `to` if that is an existing folder. Otherwise as `checkout`.
        """
        selection = refs.locate(self._repository, run, checkpoint, on_progress)
        if selection is None:
            raise NotStoredError(f"{checkpoint.path} is neither in the store nor as it was on disk")
        return self._write(selection, to, force, on_progress)

    def _write(
        self,
        selection: refs.Selection,
        to: PathLike | None,
        force: bool,
        on_progress: OnProgress,
    ) -> list[Restored]:
        from guard.store.checkout import Checkout

        return Checkout(
            self._repository, selection, self._threads, self._min_free_bytes, force, on_progress
        ).write(_path(to))


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
