"""Zip archives that torch did not write, such as .npz and .keras."""

import math
import re
import zlib

from guard.formats.base import Array, Contents, Torn, Unchecked
from guard.formats.zip import ZipMember

_NPY_HEAD_BYTES = 1024
_NPY_HEADER = re.compile(  # of an array of numbers, as numpy writes it
    rb"\x93NUMPY\x01\x00(?s:..)\{'descr': '(?P<kind>.[biufc])(?P<bytes>\d+)', "
    rb"'fortran_order': \w+, 'shape': \((?P<shape>[\d, ]*)\), \} *\n"
)


def check_members(members: list[ZipMember]) -> Contents:
    for member in members:
        if member.name.endswith(".npy"):
            _check_npy(member)
    return Contents("zip", has_tensors=any(m.name.endswith((".npy", ".h5")) for m in members))


def find_array(member: ZipMember) -> Array | None:
    """The array in an .npy member, if it is of little-endian floats."""
    header = _read_header(member)
    if header is None or header["kind"] != b"<f":
        return None
    name, dtype = member.name.removesuffix(".npy"), f"float{8 * int(header['bytes'])}"
    if member.compressed:
        return Array(name, dtype, _shape(header), member.data, deflated_at=header.end())
    data = member.data.part(header.end(), member.size_bytes - header.end())
    return Array(name, dtype, _shape(header), data)


def _check_npy(member: ZipMember) -> None:
    """An interrupted `numpy.savez` still closes its zip, around the part of an array it wrote."""
    header = _read_header(member)
    if not member.size_bytes:
        raise Torn(f"{member.name[:40]} is empty")
    if header:
        size_bytes = header.end() + math.prod(_shape(header)) * int(header["bytes"])
        if size_bytes > member.size_bytes:
            raise Torn(f"{member.name[:40]} is cut short")


def _read_header(member: ZipMember) -> re.Match[bytes] | None:
    head = member.data.head(_NPY_HEAD_BYTES)
    if member.compressed:
        try:
            head = zlib.decompressobj(-zlib.MAX_WBITS).decompress(head, _NPY_HEAD_BYTES)
        except zlib.error:
            raise Unchecked("one of its arrays cannot be decompressed") from None
    return _NPY_HEADER.match(head)


def _shape(header: re.Match[bytes]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(rb"\d+", header["shape"])))
