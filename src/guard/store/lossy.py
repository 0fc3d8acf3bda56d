"""Lossy versions: only a fraction of each float tensor's values is kept.

Each block gets whichever of two approximations is closer. One is its base with the largest
changes applied. The other is its largest cosine coefficients, plus its largest residuals.
"""

import hashlib
import math
import threading
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import BinaryIO, Literal

import numpy as np

from guard.formats.base import ByteRange, Torn, Unchecked
from guard.formats.zip import MAGIC, read_archives
from guard.store import codec, planes, spectrum
from guard.store.blocks import MAX_DEPTH, Arrangement, Block, Prediction, block_id, chain
from guard.store.errors import ChangedError, DamagedError
from guard.store.ingest import BlockTask, Ingest
from guard.store.pieces import cut
from guard.store.planes import Array
from guard.store.read import chunks
from guard.store.records import Extent, Lossy, TensorLoss, Version, split_ids

_Method = Literal["difference", "spectrum"]

_MAX_THREADS = 2  # each works in float64, on some 40 MB
_MAX_MAGNITUDE = 1e100  # squares of more could overflow


@dataclass
class _Candidate:
    method: _Method
    bits: Array
    block: Block
    squared_error: float
    max_error: float


@dataclass
class _Tally:
    methods: set[_Method] = field(default_factory=set)
    squared_norm: float = 0.0
    squared_error: float = 0.0
    max_error: float = 0.0


@dataclass(kw_only=True)
class Sparsify(Ingest):
    fraction: float
    only: tuple[str, ...]
    _tallies: dict[int, _Tally] = field(default_factory=lambda: defaultdict(_Tally))
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def read(
        self,
        file: BinaryIO,
        size_bytes: int,
        extents: list[Extent],
        base: Version | None,
        advance: Callable[[int], None],
    ) -> Version:
        self.threads = min(self.threads, _MAX_THREADS)
        version = super().read(file, size_bytes, extents, base, advance)
        original_sha256 = version.sha256
        changed = [extent for extent in extents if self._tallies[extent.offset].methods]
        if changed:
            self._mend_crcs(file, version, changed)
            digest = hashlib.sha256()
            with closing(chunks(self.staging.locate, version, self.threads)) as parts:
                for chunk in parts:
                    digest.update(chunk)
            version.sha256 = digest.hexdigest()
        if version.sha256 != original_sha256:
            losses = [_loss(extent.name, self._tallies[extent.offset]) for extent in changed]
            version.lossy = Lossy(
                original_sha256=original_sha256,
                fraction=self.fraction,
                only=self.only,
                tensors=losses,
            )
        return version

    def store(self, job: BlockTask) -> bytes:
        if job.extent is None or not selects(job.extent, self.only):
            return super().store(job)
        dtype = job.extent.dtype
        bits = np.frombuffer(job.data, f"<u{codec.element_width(dtype)}")
        floats = spectrum.to_floats(bits, dtype)
        if not _is_ordinary(floats):
            return super().store(job)
        repository, best = self.staging.repository, None
        if not repository.has_block(
            block_id(job.data)
        ):  # what the store has costs nothing to keep exact
            best = min(self._candidates(job, dtype, bits, floats), key=lambda c: c.squared_error)
        self._count(job.extent, best, float(floats @ floats))
        data = best.bits.tobytes() if best else job.data
        if best is None or repository.has_block(id := block_id(data)):
            return super().store(BlockTask(job.extent, data, b""))
        if self.staging.claim(id):
            self.staging.put(id, best.block)
        return id

    def _candidates(
        self, job: BlockTask, dtype: str, bits: Array, floats: Array
    ) -> Iterator[_Candidate]:
        keep = math.ceil(self.fraction * len(bits))
        if base := self._shallow_base(job):
            before = np.frombuffer(base.data, bits.dtype)
            if _is_ordinary(spectrum.to_floats(before, dtype)):
                near, *errors = _correct(before, bits, floats, dtype, keep)
                block = codec.difference(near, before, base.id, Arrangement.SPARSE)
                yield _Candidate("difference", near, block, *errors)
        coefficients = spectrum.analyse(floats, dtype, keep // 2)
        predicted = coefficients.predict()
        near, *errors = _correct(predicted, bits, floats, dtype, keep - keep // 2)
        payload = coefficients.pack() + planes.pack_sparse(near - predicted)
        block = Block(Prediction.SPECTRUM, Arrangement.SPARSE, bits.itemsize, bits.nbytes, payload)
        yield _Candidate("spectrum", near, block, *errors)

    def _shallow_base(self, job: BlockTask) -> codec.Base | None:
        """A full chain cannot start afresh without a great loss, so go back to its root."""
        try:
            links = chain(self.staging.repository.block_file, job.base_id) if job.base_id else [b""]
        except DamagedError:
            return None
        base_id = links[-1] if len(links) > MAX_DEPTH else links[0]
        return self.load_base(BlockTask(job.extent, job.data, base_id))

    def _count(self, extent: Extent, best: _Candidate | None, squared_norm: float) -> None:
        with self._lock:
            tally = self._tallies[extent.offset]
            tally.squared_norm += squared_norm
            if best:
                tally.methods.add(best.method)
                tally.squared_error += best.squared_error
                tally.max_error = max(tally.max_error, best.max_error)

    def _mend_crcs(self, file: BinaryIO, version: Version, changed: list[Extent]) -> None:
        """Give a zip the CRCs of its new contents. They lie in the rest, outside every tensor."""
        window = ByteRange(file)
        if window.head(4) != MAGIC:
            return
        try:
            members = {m.data.start: m for archive in read_archives(window) for m in archive}
            places = [members[extent.offset].crc_offsets for extent in changed]
        except (Torn, Unchecked, KeyError):
            raise ChangedError(f"{file.name} changed while it was read") from None
        patches: dict[int, int] = {}
        for extent, offsets in zip(changed, places, strict=True):
            crc = 0
            for id in split_ids(extent.blocks):
                crc = zlib.crc32(codec.load(self.staging.locate, id), crc)
            for offset in offsets:
                patches.update(enumerate(crc.to_bytes(4, "little"), offset))
        edits: dict[int, dict[int, int]] = defaultdict(dict)  # block of the rest → place → byte
        gaps = [piece for piece in cut(version.extents, version.size_bytes) if not piece.extent]
        for offset, byte in patches.items():
            gap = gaps[bisect_right(gaps, offset, key=lambda piece: piece.offset) - 1]
            edits[gap.number][gap.start + offset - gap.offset] = byte
        ids = list(split_ids(version.rest))
        for number, edit in edits.items():
            data = bytearray(codec.load(self.staging.locate, ids[number]))
            for at, byte in edit.items():
                data[at] = byte
            ids[number] = self.store(BlockTask(None, bytes(data), b""))
        version.rest = b"".join(ids)


def selects(extent: Extent, only: tuple[str, ...]) -> bool:
    named = not only or any(fnmatchcase(extent.name, glob) for glob in only)
    return named and extent.dtype in spectrum.FLOATS


def _is_ordinary(floats: Array) -> bool:
    """NaNs and infinities have no nearest value, so a block with any is kept exactly."""
    return bool((np.abs(floats) < _MAX_MAGNITUDE).all())


def _correct(
    predicted: Array, bits: Array, floats: Array, dtype: str, count: int
) -> tuple[Array, float, float]:
    """Make the `count` worst predictions exact. Also gives the squared and the largest error."""
    error = floats - spectrum.to_floats(predicted, dtype)
    worst = spectrum.largest(error, count)
    near = predicted.copy()
    near[worst], error[worst] = bits[worst], 0
    return near, float(error @ error), float(np.abs(error).max())


def _loss(name: str, tally: _Tally) -> TensorLoss:
    return TensorLoss(
        name=name,
        method="mixed" if len(tally.methods) > 1 else min(tally.methods),
        relative_error=math.sqrt(tally.squared_error / (tally.squared_norm or 1)),
        max_error=tally.max_error,
    )
