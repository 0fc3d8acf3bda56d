"""Locate the float datasets of an HDF5 file, in the layout that h5py, and so Keras, writes.

That is the oldest one: superblock 0, object headers of version 1, groups as B-trees, and contiguous
data. Datasets in any other layout are not found.
"""

import struct
from collections.abc import Iterator

from guard.formats.base import MAX_TENSORS, Array, ByteRange, Torn, Unchecked

_DATASPACE, _DATATYPE, _LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 1, 3, 8, 16, 17  # message types
_FLOATS = {2: "float16", 4: "float32", 8: "float64"}
_ROOT_ADDRESS_AT = 64
_NO_ADDRESS = 2**64 - 1
_MAX_NAME_BYTES = 300


def find_arrays(source: ByteRange) -> Iterator[Array]:
    """Each dataset of little-endian floats, named by its path. Raises Torn or Unchecked."""
    head = source.read(0, 16)
    if (head[8], head[13], head[14]) != (0, 8, 8):  # the version, and the widths of its numbers
        return
    try:
        yield from _Reader(source).arrays()
    except (struct.error, IndexError):
        raise Torn("one of its HDF5 objects is damaged") from None


class _Reader:
    def __init__(self, source: ByteRange) -> None:
        self._source = source
        self._visited: set[int] = set()
        self._reads_left = 10 * MAX_TENSORS

    def arrays(self) -> Iterator[Array]:
        objects = [("", self._unpack("<Q", _ROOT_ADDRESS_AT)[0])]
        while objects:
            path, address = objects.pop()
            messages = dict(self._messages(address))
            if _SYMBOL_TABLE in messages:
                for name, child in self._children(*struct.unpack("<QQ", messages[_SYMBOL_TABLE])):
                    objects.append((f"{path}.{name}".lstrip(".")[-_MAX_NAME_BYTES:], child))
            elif {_DATASPACE, _DATATYPE, _LAYOUT} <= messages.keys():
                yield from filter(None, [self._dataset(path, messages)])

    def _dataset(self, name: str, messages: dict[int, bytes]) -> Array | None:
        space, kind, layout = messages[_DATASPACE], messages[_DATATYPE], messages[_LAYOUT]
        is_little_endian_float = kind[0] & 0x0F == 1 and not kind[1] & 1
        is_contiguous = layout[:2] == b"\x03\x01"
        if not (is_little_endian_float and is_contiguous and kind[4] in _FLOATS):
            return None
        address, size_bytes = struct.unpack_from("<QQ", layout, 2)
        if address == _NO_ADDRESS:  # nothing was written to it
            return None
        shape = struct.unpack_from(f"<{space[1]}Q", space, 8 if space[0] == 1 else 4)
        return Array(name, _FLOATS[kind[4]], shape, self._source.part(address, size_bytes))

    def _messages(self, address: int) -> Iterator[tuple[int, bytes]]:
        """The type and body of each message in an object's header."""
        version, size_bytes = self._unpack("<B7xI", address)
        blocks = [(address + 16, size_bytes)] if version == 1 else []
        for start, size_bytes in blocks:
            block, at = self._source.read(start, size_bytes) if self._is_new(start) else b"", 0
            while at + 8 <= len(block):
                kind, length = struct.unpack_from("<HH", block, at)
                body = block[at + 8 : at + 8 + length]
                if kind == _CONTINUATION:
                    blocks.append(struct.unpack_from("<QQ", body))
                yield kind, body
                at += 8 + length

    def _children(self, tree: int, heap: int) -> Iterator[tuple[str, int]]:
        """The name and address of each object in a group."""
        names_bytes, names_at = self._unpack("<8xQ8xQ", heap)
        names = self._source.part(names_at, names_bytes)
        nodes = [tree]
        for node in filter(self._is_new, nodes):
            is_leaf, count = self._source.read(node, 4) == b"SNOD", self._unpack("<6xH", node)[0]
            for index in range(count):
                if is_leaf:
                    name_at, address = self._unpack("<QQ", node + 8 + 40 * index)
                    text = names.part(name_at, names_bytes - name_at).head(_MAX_NAME_BYTES)
                    if address != _NO_ADDRESS:  # a soft link has none
                        yield text.partition(b"\0")[0].decode(errors="replace"), address
                else:
                    nodes += self._unpack("<Q", node + 32 + 16 * index)

    def _is_new(self, address: int) -> bool:
        """Whether this is the first visit to an address. Links may form a cycle."""
        is_new = address not in self._visited
        self._visited.add(address)
        return is_new

    def _unpack(self, layout: str, address: int) -> tuple[int, ...]:
        self._reads_left -= 1
        if self._reads_left < 0:
            raise Unchecked(f"it is over the limit of {MAX_TENSORS:,} tensors")
        return struct.unpack(layout, self._source.read(address, struct.calcsize(layout)))
