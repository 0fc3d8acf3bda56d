"""Zip archives that torch did not write, such as .npz and .keras."""

import math
import re
import struct
import zlib

from guard.formats.base import (
    EPOCH_KEYS,
    STEP_KEYS,
    Array,
    Contents,
    Torn,
    Unchecked,
    find_epoch,
    find_step,
    names_optimizer,
)
from guard.formats.zip import ZipMember

_NPY_HEAD_BYTES = 1024
_NPY_HEADER = re.compile(  # of an array of numbers, as numpy writes it
    rb"\x93NUMPY\x01\x00(?s:..)\{'descr': '(?P<kind>.[biufc])(?P<bytes>\d+)', "
    rb"'fortran_order': \w+, 'shape': \((?P<shape>[\d, ]*)\), \} *\n"
)
_NPY_OF_TEXT = re.compile(rb"\x93NUMPY\x01\x00(?s:..)\{'descr': '.[US]")
_FLOAT_CODES = {2: "e", 4: "f", 8: "d"}  # struct's, by size


def check_members(members: list[ZipMember]) -> Contents:
    arrays = [(m.name.removesuffix(".npy"), m) for m in members if m.name.endswith(".npy")]
    counts: dict[object, object] = {}
    for name, member in arrays:
        _check_npy(member)
        if name in (*STEP_KEYS, *EPOCH_KEYS):
            counts[name] = _read_scalar(member)
    return Contents(
        "zip",
        step=find_step(counts),
        epoch=find_epoch(counts),
        has_optimizer=any(names_optimizer(name) and not _is_text(m) for name, m in arrays),
        has_tensors=any(m.name.endswith((".npy", ".h5")) for m in members),
    )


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


def _read_scalar(member: ZipMember) -> float | None:
    """The number in an .npy member, if that is one integer or float."""
    header = _read_header(member)
    if header is None or _shape(header):
        return None
    order, kind = map(chr, header["kind"])
    size_bytes = int(header["bytes"])
    data = header.string[header.end() :][:size_bytes]
    if len(data) < size_bytes:
        return None
    if kind in "iu":
        return int.from_bytes(data, "big" if order == ">" else "little", signed=kind == "i")
    if kind == "f" and order in "<>" and size_bytes in _FLOAT_CODES:
        return float(struct.unpack(order + _FLOAT_CODES[size_bytes], data)[0])
    return None


def _is_text(member: ZipMember) -> bool:
    """As is a setting such as optimizer="adam", which is no state."""
    return _NPY_OF_TEXT.match(_head(member)) is not None


def _read_header(member: ZipMember) -> re.Match[bytes] | None:
    return _NPY_HEADER.match(_head(member))


def _head(member: ZipMember) -> bytes:
    head = member.data.head(_NPY_HEAD_BYTES)
    if member.compressed:
        try:
            head = zlib.decompressobj(-zlib.MAX_WBITS).decompress(head, _NPY_HEAD_BYTES)
        except zlib.error:
            raise Unchecked("one of its arrays cannot be decompressed") from None
    return head


def _shape(header: re.Match[bytes]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(rb"\d+", header["shape"])))
