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
from guard.store import codec, spectrum
from guard.store.blocks import MAX_DEPTH, Arrangement, Block, block_id, chain, cut
from guard.store.errors import ChangedError, DamagedError
from guard.store.ingest import BlockTask, Ingest
from guard.store.read import chunks
from guard.store.records import Extent, Lossy, TensorLoss, Version, split_ids
from guard.store.spectrum import Array

_Method = Literal["difference", "spectrum"]

_MAX_THREADS = 2  # each works in float64, on some 40 MB
_MAX_MAGNITUDE = 1e100  # the square of a larger value could overflow


@dataclass
class _Candidate:
    """One approximation of a block, and its error."""

    method: _Method
    bits: Array
    block: Block
    squared_error: float
    max_error: float


@dataclass
class _ErrorTotals:
    """The error of one tensor, summed over its blocks."""

    methods: set[_Method] = field(default_factory=set)
    squared_norm: float = 0.0
    squared_error: float = 0.0
    max_error: float = 0.0


@dataclass(kw_only=True)
class LossyIngest(Ingest):
    """An Ingest that keeps `fraction` of the values of the float tensors that match `only`."""

    fraction: float
    only: tuple[str, ...]
    _errors: dict[int, _ErrorTotals] = field(default_factory=lambda: defaultdict(_ErrorTotals))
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
        changed = [extent for extent in extents if self._errors[extent.offset].methods]
        if changed:
            self._update_crcs(file, version, changed)
            digest = hashlib.sha256()
            with closing(chunks(self.transaction.locate, version, self.threads)) as parts:
                for chunk in parts:
                    digest.update(chunk)
            version.sha256 = digest.hexdigest()
        if version.sha256 != original_sha256:
            losses = [_loss(extent.name, self._errors[extent.offset]) for extent in changed]
            version.lossy = Lossy(
                original_sha256=original_sha256,
                fraction=self.fraction,
                only=self.only,
                tensors=losses,
            )
        return version

    def store(self, task: BlockTask) -> bytes:
        if task.extent is None or not can_sparsify(task.extent, self.only):
            return super().store(task)
        dtype = task.extent.dtype
        bits = np.frombuffer(task.data, f"<u{codec.element_width(dtype)}")
        floats = spectrum.to_floats(bits, dtype)
        if not _is_finite(floats):
            return super().store(task)
        repository, best = self.transaction.repository, None
        # A block that is already stored costs nothing to keep exactly.
        if not repository.has_block(block_id(task.data)):
            best = min(self._candidates(task, dtype, bits, floats), key=lambda c: c.squared_error)
        self._add_error(task.extent, best, float(floats @ floats))
        data = best.bits.tobytes() if best else task.data
        if best is None or repository.has_block(id := block_id(data)):
            return super().store(BlockTask(task.extent, data, b""))
        if self.transaction.claim(id):
            self.transaction.put(id, best.block)
        return id

    def _candidates(
        self, task: BlockTask, dtype: str, bits: Array, floats: Array
    ) -> Iterator[_Candidate]:
        keep = math.ceil(self.fraction * len(bits))
        if base := self._base_with_room(task):
            before = np.frombuffer(base.data, bits.dtype)
            if _is_finite(spectrum.to_floats(before, dtype)):
                approximation, *errors = _correct(before, bits, floats, dtype, keep)
                block = codec.encode_difference(approximation, before, base.id, Arrangement.SPARSE)
                yield _Candidate("difference", approximation, block, *errors)
        coefficients = spectrum.analyse(floats, dtype, keep // 2)
        predicted = coefficients.predict()
        approximation, *errors = _correct(predicted, bits, floats, dtype, keep - keep // 2)
        block = codec.encode_spectrum(coefficients, approximation - predicted)
        yield _Candidate("spectrum", approximation, block, *errors)

    def _base_with_room(self, task: BlockTask) -> codec.BaseBlock | None:
        """The task's base or, if its chain is full, the root of that chain.

        A lossless block would start a new chain instead, but a lossy one loses much without a base.
        """
        try:
            links = (
                chain(self.transaction.repository.block_file, task.base_id)
                if task.base_id
                else [b""]
            )
        except DamagedError:
            return None
        base_id = links[-1] if len(links) > MAX_DEPTH else links[0]
        return self.load_base(BlockTask(task.extent, task.data, base_id))

    def _add_error(self, extent: Extent, best: _Candidate | None, squared_norm: float) -> None:
        with self._lock:
            totals = self._errors[extent.offset]
            totals.squared_norm += squared_norm
            if best:
                totals.methods.add(best.method)
                totals.squared_error += best.squared_error
                totals.max_error = max(totals.max_error, best.max_error)

    def _update_crcs(self, file: BinaryIO, version: Version, changed: list[Extent]) -> None:
        """Rewrite a zip's CRC-32s to match the changed tensors. They lie outside every extent."""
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
                crc = zlib.crc32(codec.load(self.transaction.locate, id), crc)
            for offset in offsets:
                patches.update(enumerate(crc.to_bytes(4, "little"), offset))
        edits: dict[int, dict[int, int]] = defaultdict(dict)  # block number → offset → byte
        gaps = [piece for piece in cut(version.extents, version.size_bytes) if not piece.extent]
        for offset, byte in patches.items():
            gap = gaps[bisect_right(gaps, offset, key=lambda piece: piece.offset) - 1]
            edits[gap.number][gap.start + offset - gap.offset] = byte
        ids = list(split_ids(version.rest))
        for number, edit in edits.items():
            data = bytearray(codec.load(self.transaction.locate, ids[number]))
            for at, byte in edit.items():
                data[at] = byte
            ids[number] = self.store(BlockTask(None, bytes(data), b""))
        version.rest = b"".join(ids)


def can_sparsify(extent: Extent, only: tuple[str, ...]) -> bool:
    """Whether the tensor holds floats, and matches a glob in `only` if there are any."""
    named = not only or any(fnmatchcase(extent.name, glob) for glob in only)
    return named and extent.dtype in spectrum.FLOATS


def _is_finite(floats: Array) -> bool:
    """Whether all values can be approximated. A block with a NaN or infinity is kept exactly."""
    return bool((np.abs(floats) < _MAX_MAGNITUDE).all())


def _correct(
    predicted: Array, bits: Array, floats: Array, dtype: str, count: int
) -> tuple[Array, float, float]:
    """Make the `count` worst predictions exact. Returns the bits, squared error and max error."""
    error = floats - spectrum.to_floats(predicted, dtype)
    worst = spectrum.largest(error, count)
    approximation = predicted.copy()
    approximation[worst], error[worst] = bits[worst], 0
    return approximation, float(error @ error), float(np.abs(error).max())


def _loss(name: str, totals: _ErrorTotals) -> TensorLoss:
    return TensorLoss(
        name=name,
        method="mixed" if len(totals.methods) > 1 else min(totals.methods),
        relative_error=math.sqrt(totals.squared_error / (totals.squared_norm or 1)),
        max_error=totals.max_error,
    )
