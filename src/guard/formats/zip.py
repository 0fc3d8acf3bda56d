"""A strict parser of the zip container, which torch.save and numpy.savez both use.

`zipfile` is not used because it ignores stray bytes before and after an archive.
"""

import struct

from msgspec import Struct

from guard.core.paths import without_waiting
from guard.formats.base import MAX_TENSORS, ByteRange, Torn, Unchecked

MAGIC = b"PK\x03\x04"

_END = struct.Struct("<4s6xHIIH")
_END64 = struct.Struct("<4s28xQQQ")
_LOCATOR_BYTES = 20
_CENTRAL = struct.Struct("<4s4xHH8xIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_LOCAL_CRC_AT = 14
_IN_ZIP64 = 0xFFFFFFFF  # the real value is in the entry's zip64 extra field


class ZipMember(Struct):
    name: str
    data: ByteRange
    compressed: bool
    size_bytes: int  # once it is decompressed
    # The file offsets of its CRC-32: in the directory, and in the local header or data descriptor.
    crc_offsets: tuple[int, int]


def has_magic(head: bytes) -> bool:
    return head.startswith(MAGIC)


def read_archives(source: ByteRange) -> list[list[ZipMember]]:
    """The members of each archive in `source`. A .distcp file is several archives end to end."""
    archives: list[list[ZipMember]] = []
    while source.size_bytes:
        if len(archives) == MAX_TENSORS:
            raise Unchecked(f"it is over the limit of {MAX_TENSORS:,} archives")
        try:
            start, members = _read_last_archive(source)
        except (struct.error, StopIteration):
            raise Torn("its zip directory is damaged") from None
        archives.append(members)
        source = source.part(0, start)
    return archives[::-1]


def rewritten_bytes(path: str) -> int:
    """How much of a file its writer wrote twice. 0 if it is no zip, or cannot be read.

    A local header that has its member's CRC-32 is written again after the data, as by `zipfile`.
    """
    try:
        with open(path, "rb", opener=without_waiting) as file:
            members = [member for archive in read_archives(ByteRange(file)) for member in archive]
    except (OSError, Torn, Unchecked):
        return 0
    starts = ((member.data.start, member.crc_offsets[1]) for member in members)
    return sum(data_at - crc_at + _LOCAL_CRC_AT for data_at, crc_at in starts if crc_at < data_at)


def _read_last_archive(source: ByteRange) -> tuple[int, list[ZipMember]]:
    """The start offset and the members of the archive that ends `source`."""
    end = _find_end(source)
    _, count, size_bytes, offset, _ = _END.unpack(source.read(end, _END.size))
    if end >= _LOCATOR_BYTES and source.read(end - _LOCATOR_BYTES, 4) == b"PK\x06\x07":
        end -= _LOCATOR_BYTES + _END64.size
        magic, count, size_bytes, offset = _END64.unpack(source.read(end, _END64.size))
        if magic != b"PK\x06\x06":
            raise Torn("its zip64 end record is damaged")
    start = end - size_bytes - offset
    body = source.part(start, offset)
    directory = source.read(start + offset, size_bytes)
    members, at = [], 0
    while at < len(directory):
        member, at = _read_member(body, directory, at)
        members.append(member)
    if len(members) != count:
        raise Torn(f"its zip directory lists {len(members):,} of {count:,} entries")
    return start, members


def _find_end(source: ByteRange) -> int:
    """The offset of the end record. Only a comment of the length that it states may follow it."""
    for reach in (_END.size, _END.size + 0xFFFF):
        start = max(0, source.size_bytes - reach)
        tail = source.read(start, source.size_bytes - start)
        at = tail.rfind(b"PK\x05\x06")
        comment_bytes = len(tail) - at - _END.size
        if at >= 0 and comment_bytes >= 0 and _END.unpack_from(tail, at)[-1] == comment_bytes:
            return start + at
    raise Torn("it does not end with a zip end record")


def _read_member(body: ByteRange, directory: bytes, at: int) -> tuple[ZipMember, int]:
    """The member whose directory entry is at `at`, and the offset of the next entry."""
    magic, flags, method, stored, size, *lengths, offset = _CENTRAL.unpack_from(directory, at)
    name_at = at + _CENTRAL.size
    name = directory[name_at : name_at + lengths[0]]
    if _IN_ZIP64 in (size, stored, offset):
        wide = iter(_zip64_numbers(directory[name_at + lengths[0] : name_at + sum(lengths[:2])]))
        size, stored, offset = [next(wide) if n == _IN_ZIP64 else n for n in (size, stored, offset)]
    local_magic, *local_lengths = _LOCAL.unpack(body.read(offset, _LOCAL.size))
    if (magic, local_magic) != (b"PK\x01\x02", MAGIC) or (method == 0 and stored != size):
        raise Torn("one of its zip entries is damaged")
    data = body.part(offset + _LOCAL.size + sum(local_lengths), stored)
    second_crc = data.end + 4 if flags & 8 else body.start + offset + _LOCAL_CRC_AT
    member = ZipMember(
        name.decode(errors="replace"), data, method != 0, size, (body.end + at + 16, second_crc)
    )
    return member, name_at + sum(lengths)


def _zip64_numbers(extra: bytes) -> tuple[int, ...]:
    at = 0
    while True:
        tag, size_bytes = struct.unpack_from("<HH", extra, at)
        if tag == 1:
            return struct.unpack_from(f"<{size_bytes // 8}Q", extra, at + 4)
        at += 4 + size_bytes
