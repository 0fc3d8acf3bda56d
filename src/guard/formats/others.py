"""Cheap checks of formats whose tensors guard does not look for: HDF5, npz, JSON and pickles."""

import codecs
import math
import re
import zlib

import msgspec

from guard.formats.layout import STEP_KEYS, Contents, Torn, Unchecked, Window, find_step
from guard.formats.pickles import as_mapping, read_pickle
from guard.formats.zips import Member

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"

_NPY_HEAD_BYTES = 1024
_NPY_HEADER = re.compile(  # of an array of numbers, as numpy writes it
    rb"\x93NUMPY\x01\x00(?s:..)\{'descr': '.[biufc](\d+)', 'fortran_order': \w+, "
    rb"'shape': \(([\d, ]*)\), \} *\n"
)
_Steps = msgspec.defstruct("_Steps", [(key, object, None) for key in STEP_KEYS])


def read_hdf5(window: Window) -> Contents:
    """The superblock holds the address of the file's end, which is updated on closing."""
    head = window.read(0, 16)
    version = head[8]
    if version > 3:
        raise Unchecked(f"its HDF5 superblock has the unknown version {version}")
    start, width = (24 + 4 * version, head[13]) if version < 2 else (12, head[9])
    end = int.from_bytes(window.read(start + 2 * width, width), "little")
    root_at = start + (5 if version < 2 else 3) * width
    root = int.from_bytes(window.read(root_at, width), "little")
    window.part(0, end)
    if root >= end or (version == 3 and head[11] & 1):
        raise Torn("its writer never closed it")
    if end < window.size_bytes:
        raise Unchecked("it is longer than its superblock says, as if it was never closed")
    return Contents("hdf5", has_tensors=True)


def check_npy(member: Member) -> None:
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


def read_json(window: Window) -> Contents:
    text = window.read(0, window.size_bytes).removeprefix(codecs.BOM_UTF8)
    # Python writes these two, and trainers' logs are full of them.
    text = text.replace(b"NaN", b"0.5").replace(b"Infinity", b"0.5").lstrip()
    try:
        # Values that are not asked for are checked but never built, so memory stays flat.
        top = msgspec.json.decode(text, type=_Steps if text.startswith(b"{") else msgspec.Raw)
    except RecursionError:
        raise Unchecked("it is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cut_in_a_number = text.endswith((b".", b"e", b"E", b"+", b"-"))
        if "truncated" in str(error) or cut_in_a_number:
            raise Torn("its JSON is cut short") from None
        raise Unchecked("it is not one JSON document") from None
    return Contents("json", step=find_step({key: getattr(top, key, None) for key in STEP_KEYS}))


def read_plain_pickle(window: Window) -> Contents:
    try:
        pickle = read_pickle(window)
    except Torn:
        if b"joblib.numpy_pickle" in window.head(65536):
            raise Unchecked("joblib puts raw arrays inside its pickles") from None
        raise
    if pickle.size_bytes < window.size_bytes:
        raise Unchecked("more follows its first pickle")
    return Contents("pickle", step=find_step(as_mapping(pickle.root)))
