"""HDF5, as Keras writes it. Only the superblock is checked."""

from guard.formats.base import ByteRange, Contents, Torn, Unchecked

MAGIC = b"\x89HDF\r\n\x1a\n"


def has_magic(head: bytes) -> bool:
    return head.startswith(MAGIC)


def check(source: ByteRange) -> Contents:
    """The superblock holds the address of the file's end, which is updated on closing."""
    head = source.read(0, 16)
    version = head[8]
    if version > 3:
        raise Unchecked(f"its HDF5 superblock has the unknown version {version}")
    start, width = (24 + 4 * version, head[13]) if version < 2 else (12, head[9])
    end = int.from_bytes(source.read(start + 2 * width, width), "little")
    root_at = start + (5 if version < 2 else 3) * width
    root = int.from_bytes(source.read(root_at, width), "little")
    source.require(end)
    if root >= end or (version == 3 and head[11] & 1):
        raise Torn("its writer never closed it")
    if end < source.size_bytes:
        raise Unchecked("it is longer than its superblock says, as if it was never closed")
    return Contents("hdf5", has_tensors=True)
