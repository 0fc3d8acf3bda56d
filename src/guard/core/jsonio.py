"""guard's JSON: strict, typed, and able to carry file names that are not UTF-8.

Python gives such a name lone surrogates, which JSON spells `\\udcff` and msgspec refuses. So the
standard library writes, and reads whatever has them; msgspec reads the rest, several times faster.
"""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_ENCODERS = {
    pretty: json.JSONEncoder(indent=2 if pretty else None, ensure_ascii=False, allow_nan=False)
    for pretty in (False, True)
}


def encode(value: object, *, pretty: bool = False) -> bytes:
    """`value` as JSON that ends in a newline. NaN and the infinities become strings."""
    if pretty:  # the standard library indents in Python, with much time and memory
        with suppress(UnicodeEncodeError):
            return msgspec.json.format(msgspec.json.encode(to_plain(value)), indent=2) + b"\n"
    plain = _builtins(value)
    try:
        text = _ENCODERS[pretty].encode(plain)
    except ValueError:
        text = _ENCODERS[pretty].encode(_strict(plain))
    return text.encode(errors="backslashreplace") + b"\n"


def encode_quickly(record: dict[str, object], numbers: Iterable[float]) -> bytes:
    """As `encode`, without its spaces and several times faster. `numbers` are all its floats."""
    try:
        if math.isfinite(sum(numbers)):  # msgspec would write null
            return msgspec.json.encode(record) + b"\n"
    except UnicodeEncodeError:
        pass
    return encode(record)


def to_plain(value: object) -> Any:
    """`value` as the dicts, lists and scalars that its JSON would parse to."""
    return _strict(_builtins(value))


def decode(data: bytes, kind: type[T]) -> T:
    """Parse and check `data`. Raises ValueError if it is not JSON of that shape."""
    try:
        if b"\\udc" in data:
            return from_plain(json.loads(data), kind)
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        # A pattern starts with a comment that says what is wrong with a value that fails it.
        message = re.sub(r"Expected `str` matching .*?\(\?#(.*?)\).*'", r"a value \1", str(error))
        raise ValueError(message) from None


def decode_leniently(text: str) -> object:
    """Parse another program's JSON, which may have a bare NaN. None if it is not JSON."""
    for parse in (msgspec.json.decode, json.loads):  # the first is several times faster
        try:
            return parse(text)
        except (msgspec.DecodeError, ValueError, RecursionError):
            continue
    return None


def from_plain(value: object, kind: type[T]) -> T:
    """The reverse of `to_plain`."""
    return msgspec.convert(value, kind)


def append_line(path: Path, *values: object) -> None:
    """Add records to a JSON Lines file."""
    append_encoded(path, b"".join(map(encode, values)))


def append_encoded(path: Path, lines: bytes) -> None:
    """Add whole lines, after closing any line that a crash left unfinished."""
    with path.open("a+b") as file:
        end = file.tell()
        unfinished = end > 0 and os.pread(file.fileno(), 1, end - 1) != b"\n"
        file.write((b"\n" if unfinished else b"") + lines)


def read_lines(path: Path, kind: type[T]) -> Iterator[T]:
    """The whole records of a JSON Lines file, which has none if it is missing or unreadable."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return
    with path.open("rb") as file:
        for line in file:
            try:
                if line.endswith(b"\n"):
                    yield decode(line, kind)
            except ValueError:
                continue  # cut short by a crash or a full disk


def decode_lines(data: bytes, kind: type[T]) -> list[T]:
    """The records among some JSON Lines, at several times the speed of one `decode` for each."""
    try:
        return msgspec.json.Decoder(kind).decode_lines(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        records = []
        for line in data.split(b"\n"):
            with suppress(ValueError):
                records.append(decode(line, kind))
        return records


def _builtins(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=str, str_keys=True)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
