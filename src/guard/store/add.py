"""Putting the paths that a user adds into the store."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from msgspec import structs

from guard.core import permissions
from guard.core.errors import UsageError
from guard.core.paths import real_path
from guard.core.progress import Meter, OnProgress
from guard.formats.inspect import inspect_file
from guard.store.bases import DeltaBases
from guard.store.codec import Compression
from guard.store.errors import ChangedError, StoreError
from guard.store.files import DRAFTS, open_regular, settled_signature, signature
from guard.store.ingest import Ingest, find_extents
from guard.store.lossy import LossyIngest, can_sparsify
from guard.store.records import Added, Tracked
from guard.store.repository import Repository
from guard.store.transaction import Transaction, staging


@dataclass
class Adder:
    """`Store.add` with one set of options: stores files and marks them for the next commit."""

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
            bases = DeltaBases[Tracked]()
            for name, entry in known.items():
                bases.add(name, entry)
            done = []
            for name, file in found.items():
                advance = meter.counter(f"adding {file.name}")
                entry, added = self._reuse_unchanged(known.get(name), file, advance) or self._store(
                    name, file, bases.find(name), advance
                )
                bases.add(name, entry)
                done.append((entry, added))
            with self.repository.editing_index() as tracked:
                number = self.repository.next_commit_number()
                for entry, _ in done:
                    tracked.pop(entry.file.path, None)  # so that it moves to the end
                    tracked[entry.file.path] = structs.replace(entry, for_commit=number)
        return [added for _, added in done]

    def _reuse_unchanged(
        self, entry: Tracked | None, path: Path, advance: Callable[[int], None]
    ) -> tuple[Tracked, Added] | None:
        """The existing entry, if the file has not changed since then and need not be read."""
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
        self, name: str, path: Path, previous: Tracked | None, advance: Callable[[int], None]
    ) -> tuple[Tracked, Added]:
        before = settled_signature(path)
        inspection = inspect_file(path)
        mode = permissions.for_copy(path, self.repository.runs_dir)
        with (
            staging(self.repository, self.min_free_bytes, [mode]) as transaction,
            open_regular(path) as file,
            self._open_unchanged(previous) as base_file,
        ):
            extents = [] if self.whole else find_extents(file)
            base = self.repository.find_version(previous.file.sha256 if previous else None)
            size_bytes = os.fstat(file.fileno()).st_size
            version = self._new_ingest(transaction, base_file).read(
                file, size_bytes, extents, base, advance
            )
            if signature(path) != before:
                raise ChangedError(f"{path} changed while it was read; add it once it is written")
            if base and self.sparsify is None and self._is_damaged(version.sha256):
                # Other blocks may use its lost blocks as bases, so store those again with no base.
                return self._store(name, path, None, lambda _: None)
            written_bytes = transaction.publish([version])
            self.repository.plain_file(version.sha256).unlink(missing_ok=True)
        stored = version.as_file(name, mode)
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
        is_recorded = self.repository.version_file(sha256).exists()
        return is_recorded and not self.repository.has_intact_version(sha256)

    def _open_unchanged(self, entry: Tracked | None) -> AbstractContextManager[BinaryIO | None]:
        """Open the entry's file if it is still on disk as it was stored, to read bases from."""
        if entry and entry.seen_sha256 == entry.file.sha256:
            path = self.repository.project / entry.file.path
            with suppress(OSError):
                if signature(path) == entry.seen:
                    return open_regular(path)
        return nullcontext()

    def _new_ingest(self, transaction: Transaction, base_file: BinaryIO | None) -> Ingest:
        if self.sparsify is None:
            return Ingest(transaction, self.threads, self.compression, base_file=base_file)
        return LossyIngest(
            transaction, self.threads, self.compression, fraction=self.sparsify, only=self.only
        )

    def _require_floats(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with open_regular(path) as file:
                if any(can_sparsify(extent, self.only) for extent in find_extents(file)):
                    return
        matching = f" matches {' or '.join(self.only)}" if self.only else " is in these files"
        raise UsageError(f"nothing to sparsify: no float tensor of 4 KiB or more{matching}")

    def _expand(self, path: Path) -> list[Path]:
        if real_path(path).is_relative_to(self.repository.path):
            raise UsageError(f"{path} is part of the store")
        if not path.is_dir():
            if not path.is_file():
                why = "is not a regular file" if path.exists() else "does not exist"
                raise StoreError(f"{path} {why}")
            return [path]
        if files := sorted(self._walk(path), key=_natural_key):
            return files
        raise StoreError(f"{path} has no files in it")

    def _walk(self, folder: Path) -> Iterator[Path]:
        for path in folder.iterdir():
            if path.is_file() and not path.match(DRAFTS):
                yield path
            elif path.is_dir() and not path.is_symlink() and path.name not in (".git", ".store"):
                yield from self._walk(path)


def _natural_key(path: Path) -> str:
    """Sort step900 before step1000, so that each file is the base of the next."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))
