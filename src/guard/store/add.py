"""`add`: storing files, and marking them for the next commit.

Storing a checkpoint that a run recorded.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from msgspec import structs

from guard.core.errors import UsageError
from guard.core.progress import Meter, OnProgress
from guard.formats.inspect import inspect_file
from guard.store.codec import Compression
from guard.store.errors import ChangedError, StoreError
from guard.store.files import DRAFTS, DeltaBases, open_regular, settled_signature, signature
from guard.store.ingest import Ingest
from guard.store.lossy import Sparsify, selects
from guard.store.pieces import find_extents
from guard.store.records import Added, Hold, StoredFile, Tracked, Version
from guard.store.repository import Repository, place_of, real
from guard.store.transaction import Transaction, staging


@dataclass
class Adder:
    repository: Repository
    threads: int
    min_free_bytes: int
    whole: bool
    compression: Compression
    sparsify: float | None
    only: tuple[str, ...]

    def __post_init__(self) -> None:
        if self.compression not in ("none", "fast", "max"):
            raise UsageError(f"compression is none, fast or max, not {self.compression!r}")
        if self.sparsify is None and self.only:
            raise UsageError("--only picks the tensors to sparsify, so it needs --sparsify")
        if self.sparsify is not None and not 0 < self.sparsify < 1:
            raise UsageError("--sparsify takes the fraction to keep, between 0 and 1, such as 0.1")
        if self.sparsify is not None and (self.whole or self.compression == "none"):
            raise UsageError("--sparsify cannot go with --whole or --no-compress")

    def add(self, paths: Iterable[Path], on_progress: OnProgress) -> list[Added]:
        found = {
            self.repository.recorded(file): file for path in paths for file in self._expand(path)
        }
        if self.sparsify is not None:
            self._require_floats(found.values())
        meter = Meter(on_progress, sum(file.stat().st_size for file in found.values()))
        with self.repository.write_lock(on_progress):
            known = {entry.file.path: entry for entry in self.repository.read_index().files}
            forerunners = DeltaBases[Tracked]()
            for name, entry in known.items():
                forerunners.note(name, entry)
            done = []
            for name, file in found.items():
                advance = meter.counter(f"adding {file.name}")
                entry, added = self._unchanged(known.get(name), file, advance) or self._store(
                    name, file, forerunners.of(name), advance
                )
                forerunners.note(name, entry)
                done.append((entry, added))
            with self.repository.editing_index() as tracked:
                number = self.repository.next_commit_number()
                for entry, _ in done:
                    tracked.pop(entry.file.path, None)  # so that it moves to the end
                    tracked[entry.file.path] = structs.replace(entry, for_commit=number)
        return [added for _, added in done]

    def _unchanged(
        self, entry: Tracked | None, path: Path, advance: Callable[[int], None]
    ) -> tuple[Tracked, Added] | None:
        if entry is None or entry.seen != signature(path):
            return None
        version = self.repository.find_version(entry.file.sha256)
        if version is None or entry.seen_sha256 != (entry.file.lossy_of or entry.file.sha256):
            return None
        lossy = version.lossy if entry.file.lossy_of else None
        if lossy and (lossy.fraction, lossy.only) != (self.sparsify, self.only):
            return None
        advance(version.size_bytes)
        return entry, Added(file=entry.file, written_bytes=0, losses=lossy.tensors if lossy else [])

    def _store(
        self, name: str, path: Path, forerunner: Tracked | None, advance: Callable[[int], None]
    ) -> tuple[Tracked, Added]:
        before = settled_signature(path)
        inspection = inspect_file(path)
        with (
            staging(self.repository, self.min_free_bytes) as stage,
            open_regular(path) as file,
            self._open_unchanged(forerunner) as base_file,
        ):
            extents = [] if self.whole else find_extents(file)
            base = self.repository.find_version(forerunner.file.sha256 if forerunner else None)
            size_bytes = os.fstat(file.fileno()).st_size
            version = self._ingest(stage, base_file).read(file, size_bytes, extents, base, advance)
            if signature(path) != before:
                raise ChangedError(f"{path} changed while it was read; add it once it is written")
            if base and self.sparsify is None and self._is_damaged(version.sha256):
                # Others may be chained to its lost blocks, so those must come back with no base.
                return self._store(name, path, None, lambda _: None)
            written_bytes = stage.publish([version])
        stored = _stored_file(name, version)
        entry = Tracked(
            file=stored,
            for_commit=0,
            step=inspection.step,
            seen=before,
            seen_sha256=stored.lossy_of or stored.sha256,
        )
        return entry, Added(
            file=stored,
            written_bytes=written_bytes,
            torn=inspection.problem if inspection.state == "torn" else None,
            losses=version.lossy.tensors if version.lossy else [],
        )

    def _is_damaged(self, sha256: str) -> bool:
        return self.repository.version_file(sha256).exists() and not self.repository.has_intact(
            sha256
        )

    def _open_unchanged(self, entry: Tracked | None) -> AbstractContextManager[BinaryIO | None]:
        if entry and entry.seen_sha256 == entry.file.sha256:
            path = self.repository.project / entry.file.path
            with suppress(OSError):
                if signature(path) == entry.seen:
                    return open_regular(path)
        return nullcontext()

    def _ingest(self, stage: Transaction, base_file: BinaryIO | None) -> Ingest:
        if self.sparsify is None:
            return Ingest(stage, self.threads, self.compression, base_file=base_file)
        return Sparsify(
            stage, self.threads, self.compression, fraction=self.sparsify, only=self.only
        )

    def _require_floats(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with open_regular(path) as file:
                if any(selects(extent, self.only) for extent in find_extents(file)):
                    return
        matching = f" matches {' or '.join(self.only)}" if self.only else " is in these files"
        raise UsageError(f"nothing to sparsify: no float tensor of 4 KiB or more{matching}")

    def _expand(self, path: Path) -> list[Path]:
        if real(path).is_relative_to(self.repository.path):
            raise UsageError(f"{path} is part of the store")
        if not path.is_dir():
            if not path.is_file():
                why = "is not a regular file" if path.exists() else "does not exist"
                raise StoreError(f"{path} {why}")
            return [path]
        if files := sorted(self._walk(path), key=_in_number_order):
            return files
        raise StoreError(f"{path} has no files in it")

    def _walk(self, folder: Path) -> Iterator[Path]:
        for path in folder.iterdir():
            if path.is_file() and not path.match(DRAFTS):
                yield path
            elif path.is_dir() and not path.is_symlink() and path.name not in (".git", ".store"):
                yield from self._walk(path)


def _stored_file(name: str, version: Version) -> StoredFile:
    lossy_of = version.lossy.original_sha256 if version.lossy else None
    return StoredFile(
        path=name, sha256=version.sha256, size_bytes=version.size_bytes, lossy_of=lossy_of
    )


def _in_number_order(path: Path) -> str:
    """step900 before step1000, so that each is the base of the next."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))


def keep(
    repository: Repository,
    hold: Hold,
    root: Path,
    *,
    delta: bool,
    threads: int,
    min_free_bytes: int,
    on_progress: OnProgress,
) -> None:
    """Store the checkpoint at `root` and take the hold, all or nothing."""
    with repository.write_lock(on_progress), staging(repository, min_free_bytes) as stage:
        forerunners = DeltaBases[str]()
        for earlier in repository.read_holds(hold.run_id) if delta else ():
            for file in earlier.files:
                forerunners.note(str(place_of(repository, earlier, file)), file.sha256)
        wanted = {
            file.sha256: file for file in hold.files if not repository.has_intact(file.sha256)
        }
        meter = Meter(on_progress, sum(file.size_bytes for file in wanted.values()))
        ingest = Ingest(stage, threads, verify=True)
        versions = []
        for file in wanted.values():
            path = root / file.path
            base = repository.find_version(forerunners.of(str(place_of(repository, hold, file))))
            if repository.version_file(file.sha256).exists():
                base = None  # it is being mended, and others may be chained to its lost blocks
            versions.append(_read(ingest, path, file, base, meter.counter(f"storing {path.name}")))
        stage.publish(versions)
        repository.write_hold(hold)


def _read(
    ingest: Ingest,
    path: Path,
    recorded: StoredFile,
    base: Version | None,
    advance: Callable[[int], None],
) -> Version:
    if not path.is_file():
        raise ChangedError(f"{path} is gone")
    with open_regular(path) as file:
        if os.fstat(file.fileno()).st_size == recorded.size_bytes:
            extents = [
                e for e in find_extents(file) if e.offset + e.size_bytes <= recorded.size_bytes
            ]
            version = ingest.read(file, recorded.size_bytes, extents, base, advance)
            if version.sha256 == recorded.sha256:
                return version
    raise ChangedError(f"{path} has changed since it was recorded")
