"""Writing stored files out again, over nothing that would be lost."""

import hashlib
import os
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from guard.core.atomic import replacing
from guard.core.errors import UsageError
from guard.formats.inspection import inspect_file
from guard.runs.folder import RunFolder
from guard.runs.liveness import liveness
from guard.runs.records import LIVE_STATES
from guard.store.disk import Disk, OnProgress
from guard.store.errors import ChangedError, StoreError, UnsavedError
from guard.store.files import Meter, read_chunks, sha256_of, signature
from guard.store.reading import verified_chunks
from guard.store.records import StoredFile
from guard.store.references import Selection
from guard.store.results import Restored


@dataclass
class _Target:
    file: StoredFile
    path: Path
    signature: list[int]  # of what was there when it was found safe to replace
    is_done: bool


@dataclass
class Checkout:
    disk: Disk
    selection: Selection
    threads: int
    force: bool
    on_progress: OnProgress

    def write(self, to: Path | None) -> list[Restored]:
        """Every file is cleared for writing before the first is written."""
        targets = [self._clear(file, self._place(file, to)) for file in self.selection.files]
        pending = [target for target in targets if not target.is_done]
        meter = Meter(self.on_progress, sum(target.file.size_bytes for target in pending))
        for target in pending:
            self._write(target, meter.counter(f"restoring {target.path.name}"))
        return [
            Restored(
                path=str(target.path),
                sha256=target.file.sha256,
                size_bytes=target.file.size_bytes,
                step=self.selection.step,
                lossy=target.file.lossy_of is not None,
                written=not target.is_done,
            )
            for target in targets
        ]

    def _place(self, file: StoredFile, to: Path | None) -> Path:
        """Records can be edited and folders can be links, so see where a path really leads."""
        home, run = self.selection.home, self.selection.run
        if "\0" in f"{home}{file.path}":
            raise StoreError("a recorded path is not a valid one")
        if to is None and home is None:
            raise UsageError("the store has no path for that file; say where to put it with --to")
        if to is None:
            assert home is not None
            path, allowed = _real(home / file.path), [self.disk.project, Path.cwd()]
            allowed += [run.path] if run else []
        elif file.path or to.is_dir():
            name = file.path or (home.name if home else file.sha256)
            path, allowed = _real(to / name), [to.resolve()]
        else:
            path = _real(to)
            allowed = [path]
        if path.is_relative_to(self.disk.path):
            raise StoreError(f"{path} is part of the store; choose another place with --to")
        if not any(path.is_relative_to(folder) for folder in allowed):
            raise StoreError(f"{path} is outside {allowed[0]}; say where to put it with --to")
        return path

    def _clear(self, file: StoredFile, path: Path) -> _Target:
        found = signature(path)
        if found and not path.is_file():
            raise StoreError(f"{path} is in the way, and is not a regular file")
        if not found or (self.force and found[0] != file.size_bytes):
            return _Target(file, path, found, is_done=False)
        sha256 = sha256_of(path, self.on_progress)
        if not (sha256 == file.sha256 or self.force or self._is_expendable(path, sha256)):
            raise UnsavedError(
                f"{path} has contents that are not in the store. Keep them with guard store add, "
                "write elsewhere with --to, or overwrite them with --force"
            )
        return _Target(file, path, found, is_done=sha256 == file.sha256)

    def _is_expendable(self, path: Path, sha256: str) -> bool:
        run, home = self.selection.run, self.selection.home
        is_the_runs = run and home and path.is_relative_to(_real(home))
        if run and is_the_runs and _is_live(run):
            raise StoreError(
                f"{run.id} is still running and may write {path}; write elsewhere with --to"
            )
        if is_the_runs and inspect_file(path).state == "torn":
            return True  # what a killed trainer left of its save
        return sha256 in self.disk.roots() and self.disk.has_sound(sha256)

    def _write(self, target: _Target, advance: Callable[[int], None]) -> None:
        target.path.parent.mkdir(parents=True, exist_ok=True)
        mode = target.path.stat().st_mode & 0o777 if target.signature else 0o666
        with replacing(target.path, mode=mode) as out, closing(self._chunks(target.file)) as chunks:
            for chunk in chunks:
                out.write(chunk)
                advance(len(chunk))
            out.flush()
            os.fsync(out.fileno())  # so that the look below comes just before the rename
            if not self.force and signature(target.path) != target.signature:
                raise UnsavedError(f"{target.path} changed during the checkout, and was left alone")

    def _chunks(self, file: StoredFile) -> Generator[bytes, None, None]:
        if self.selection.in_store or self.selection.home is None:
            yield from verified_chunks(self.disk, file.sha256, self.threads)
            return
        digest, source = hashlib.sha256(), self.selection.home / file.path
        for chunk in read_chunks(source):
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != file.sha256:
            raise ChangedError(f"{source} changed while it was copied")


def _real(path: Path) -> Path:
    """With links followed, but for the last part: that is replaced, never written through."""
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def _is_live(run: RunFolder) -> bool:
    manifest = run.read_manifest()
    supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
    return manifest.state in LIVE_STATES and (not supervisor or liveness(run, supervisor) != "dead")
