"""Scalars in TensorBoard event files, which are TFRecords of `Event` protocol buffers.

The field numbers are those of event.proto, summary.proto and tensor.proto.
"""

import os
import struct
import time
from collections.abc import Iterator
from functools import lru_cache
from io import BufferedReader

from guard.core.units import KIB
from guard.metrics import names
from guard.metrics.history import Point, make_point
from guard.metrics.tail import Bookmark, Source, modified_s, size_bytes

_HEADER = struct.Struct("<QI")  # a length and its checksum
_FOOTER_BYTES = 4
_MAX_EVENT_BYTES = 64 * KIB  # a larger event is an image or a graph, and is never read
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_TENSORS = {1: ("<f", 5), 2: ("<d", 6), 3: ("<i", 7), 9: ("<q", 10)}  # by dtype: layout, field

_Fields = dict[int, bytes]  # a protocol buffer message, by field number


class EventFile(Source):
    def __init__(self, path: str, bookmark: Bookmark, since_s: float) -> None:
        super().__init__(path, bookmark)
        self._since_s = since_s
        self._folder = os.path.basename(os.path.dirname(path))

    def _read(self, file: BufferedReader, final: bool) -> Iterator[Point]:
        """Each scalar is an event of its own, so those of one step are joined."""
        joined: Point | None = None
        written_s = modified_s(file)
        for record in self._records(file):
            try:
                point = self._point(record, written_s)
            except (IndexError, ValueError, struct.error):
                self.problem = "it has a damaged event, which is skipped"
                continue
            if not point.values or point.time_s < self._since_s:
                continue
            if joined and joined.step == point.step and not joined.values.keys() & point.values:
                joined.values |= point.values
                continue
            if joined:
                yield joined
            joined = point
        if joined:
            yield joined

    def _records(self, file: BufferedReader) -> Iterator[bytes]:
        bookmark, end = self.bookmark, size_bytes(file)
        if not bookmark.is_valid_for(file):
            bookmark.offset = 0
        while bookmark.offset + _HEADER.size <= end:
            file.seek(bookmark.offset)
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            length, checksum = _HEADER.unpack(header)
            if checksum != _masked_crc32c(header[:8]):
                self.problem = f"it is damaged at byte {bookmark.offset}, and read no further"
                return
            following = bookmark.offset + _HEADER.size + length + _FOOTER_BYTES
            if following > end:
                return
            bookmark.offset = following
            if length <= _MAX_EVENT_BYTES:
                yield file.read(length)

    def _point(self, record: bytes, written_s: float) -> Point:
        event = dict(_fields(record))
        values = (dict(_fields(value)) for _, value in _fields(event.get(5, b"")))
        scalars = [(self._name(value.get(1, b"")), _scalar(value)) for value in values]
        # Lightning logs a placeholder, so that TensorBoard shows the hyperparameters.
        fields = [field for field in scalars if field != ("hp_metric", -1)]
        # Megatron logs each value again, with a count of samples in place of the step.
        fields = [field for field in fields if not field[0].endswith((" vs samples", " vs tokens"))]
        (time_s,) = struct.unpack("<d", event.get(1, bytes(8)))
        time_s = time_s if 0 < time_s < time.time() + 1 else written_s
        return make_point([("step", _integer(event.get(2, b"\0"))), *fields], "tensorboard", time_s)

    def _name(self, raw_tag: bytes) -> str:
        """The tag, with the folder's name where Keras or `add_scalars` tells series apart by it."""
        tag, folder = raw_tag.decode(errors="replace"), self._folder
        if folder.startswith(tag.replace("/", "_") + "_"):
            return f"{tag}/{folder[len(tag) + 1 :]}"
        by_split = folder in ("val", "valid", "validation", "eval") and not names.is_held_out(tag)
        return f"{folder}/{tag}" if by_split else tag


def _scalar(value: _Fields) -> float | None:
    if 2 in value:
        return _unpacked("<f", value[2])
    tensor = dict(_fields(value.get(8, b"")))
    kind = _TENSORS.get(_integer(tensor.get(1, b"\0")))
    if kind is None or tensor.get(2):  # it has dimensions
        return None
    layout, field = kind
    if 4 in tensor or layout in ("<f", "<d"):
        return _unpacked(layout, tensor.get(4) or tensor.get(field, bytes(struct.calcsize(layout))))
    return _integer(tensor.get(field, b"\0"))


def _unpacked(layout: str, data: bytes) -> float:
    """A float32 comes back as the shortest decimal that is it: 0.1, not 0.10000000149."""
    value: float = struct.unpack(layout, data)[0]
    if layout == "<f" and abs(value) < 1e38:
        shorter = (float(f"{value:.{digits}g}") for digits in (6, 7, 8))
        return next((short for short in shorter if struct.pack(layout, short) == data), value)
    return value


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and raw value, in an encoded protocol buffer message."""
    at = 0
    while at < len(data):
        key, start = _varint(data, at)
        if key & 7 == 0:
            at = _varint(data, start)[1]
        elif key & 7 == 2:
            length, start = _varint(data, start)
            at = start + length
        elif key & 7 in _FIXED_BYTES:
            at = start + _FIXED_BYTES[key & 7]
        else:
            raise ValueError("unknown wire type")
        yield key >> 3, data[start:at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("endless number")


def _integer(data: bytes) -> int:
    value = _varint(data, 0)[0]
    return value - (1 << 64) if value >> 63 else value


@lru_cache(maxsize=64)  # a file's events have few different lengths
def _masked_crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
