"""Zip archives that torch did not write, such as .npz and .keras. No tensors are located."""

import math
import re
import zlib

from guard.formats.base import Contents, Torn, Unchecked
from guard.formats.zip import ZipMember

_NPY_HEAD_BYTES = 1024
_NPY_HEADER = re.compile(  # of an array of numbers, as numpy writes it
    rb"\x93NUMPY\x01\x00(?s:..)\{'descr': '.[biufc](\d+)', 'fortran_order': \w+, "
    rb"'shape': \(([\d, ]*)\), \} *\n"
)


def check_members(members: list[ZipMember]) -> Contents:
    for member in members:
        if member.name.endswith(".npy"):
            _check_npy(member)
    return Contents("zip", has_tensors=any(m.name.endswith((".npy", ".h5")) for m in members))


def _check_npy(member: ZipMember) -> None:
    """An interrupted `numpy.savez` still closes its zip, around the part of an array it wrote."""
    head = member.data.head(_NPY_HEAD_BYTES)
    if member.compressed:
        try:
            head = zlib.decompressobj(-zlib.MAX_WBITS).decompress(head, _NPY_HEAD_BYTES)
        except zlib.error:
            raise Unchecked("one of its arrays cannot be decompressed") from None
    if not head and not member.size_bytes:
        raise Torn(f"{member.name[:40]} is empty")
    if header := _NPY_HEADER.match(head):
        count = math.prod(map(int, re.findall(rb"\d+", header[2])))
        if header.end() + count * int(header[1]) > member.size_bytes:
            raise Torn(f"{member.name[:40]} is cut short")
