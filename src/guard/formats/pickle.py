"""Pickle files, parsed without running them: each import and call becomes an inert record.

`pickletools.genops` is not used because it holds each embedded array in memory, and trusts any
length in the file.
"""

import hashlib
import struct
from typing import Any

from msgspec import Struct

from guard.formats.base import (
    MAX_PICKLE_OPCODES,
    ByteRange,
    Contents,
    SavedObject,
    Torn,
    Unchecked,
    find_epoch,
    find_step,
)

_MAX_TEXT_BYTES = 4096  # longer strings are data, not names, and are skipped
_BUFFER_BYTES = 65536

_NUMBERS = {
    ord(code): struct.Struct(layout)
    for code, layout in {"K": "<B", "M": "<H", "J": "<i", "G": ">d"}.items()
}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False}
# Opcode → bytes in the length or index that follows it.
_TEXTS = {ord("X"): 4, 0x8C: 1, 0x8D: 8, ord("U"): 1, ord("T"): 4}
_BLOBS = {ord("B"): 4, ord("C"): 1, 0x8E: 8, 0x96: 8, 0x8B: 4}
_PUTS = {ord("q"): 1, ord("r"): 4}
_GETS = {ord("h"): 1, ord("j"): 4}
_IGNORED = {0x80: 1, 0x95: 8}  # PROTO, FRAME
_TUPLE_SIZES = {ord(")"): 0, 0x85: 1, 0x86: 2, 0x87: 3}
_STOP = ord(".")


class Global(Struct, eq=False):
    """A name that the pickle would import."""

    module: str
    name: str


class Instance(Struct, eq=False):
    """A call of `maker` with `args`, and the state and items that would be set on its result."""

    maker: object
    args: object
    state: object = None
    items: dict[object, object] = {}


class Persistent(Struct, eq=False):
    """A reference to something outside the pickle: for torch, a storage."""

    id: object


class Pickle(Struct):
    """A parsed pickle, with all of its persistent references and its length in the file."""

    root: object
    references: list[Persistent]
    size_bytes: int


def has_magic(head: bytes) -> bool:
    """Whether `head` opens a pickle of protocol 2 to 5."""
    return b"\x80\x02" <= head[:2] <= b"\x80\x05"


def check(source: ByteRange) -> Contents:
    try:
        pickle = _read_whole_file(source, digests=False)
    except Torn:
        if b"joblib.numpy_pickle" in source.head(65536):
            raise Unchecked("joblib puts raw arrays inside its pickles") from None
        raise
    top = as_mapping(pickle.root)
    return Contents("pickle", step=find_step(top), epoch=find_epoch(top))


def load(source: ByteRange) -> list[SavedObject]:
    return [SavedObject([], _read_whole_file(source, digests=True).root)]


def read_pickle(source: ByteRange, *, digests: bool = False) -> Pickle:
    """Parse the pickle at the start of `source`. Raises Torn or Unchecked.

    Bytes and long strings come back empty or, with `digests`, as their SHA-256 and size.
    """
    try:
        return _Interpreter(source, digests).run()
    except (IndexError, KeyError, TypeError, ValueError):
        raise Torn("its pickle is damaged") from None


def as_mapping(value: object) -> dict[object, object]:
    """The entries of a dict, an OrderedDict or an object's attributes; none for anything else."""
    if isinstance(value, Instance):
        state = value.state
        if isinstance(state, tuple) and state:  # (attributes, slots)
            state = state[0] or state[-1]
        return value.items or (state if isinstance(state, dict) else {})
    return value if isinstance(value, dict) else {}


def _read_whole_file(source: ByteRange, *, digests: bool) -> Pickle:
    pickle = read_pickle(source, digests=digests)
    if pickle.size_bytes < source.size_bytes:
        raise Unchecked("more follows its first pickle")
    return pickle


class _Interpreter:
    """The pickle stack machine, with records in place of imports and calls."""

    def __init__(self, source: ByteRange, digests: bool) -> None:
        self._window = source
        self._digests = digests
        self._position = 0
        self._buffer = b""
        self._buffer_start = 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, object] = {}
        self._references: list[Persistent] = []

    def run(self) -> Pickle:
        for _ in range(MAX_PICKLE_OPCODES):
            code = self._take(1)[0]
            if code == _STOP:
                return Pickle(self._stack.pop(), self._references, self._position)
            if not self._execute_simple(code):
                self._execute(chr(code))
        raise Unchecked(f"its pickle is over the limit of {MAX_PICKLE_OPCODES:,} opcodes")

    def _execute_simple(self, code: int) -> bool:
        """Execute an opcode from the tables above. Returns False for any other opcode."""
        stack = self._stack
        if code in _PUTS:
            self._memo[self._integer(_PUTS[code])] = stack[-1]
        elif code in _GETS:
            stack.append(self._memo[self._integer(_GETS[code])])
        elif code in _NUMBERS:
            stack.append(_NUMBERS[code].unpack(self._take(_NUMBERS[code].size))[0])
        elif code in _TEXTS:
            stack.append(self._text(self._integer(_TEXTS[code])))
        elif code in _TUPLE_SIZES:
            stack.append(tuple(self._pop(_TUPLE_SIZES[code])))
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in _BLOBS:
            stack.append(self._skip_or_digest(self._integer(_BLOBS[code])) or b"")
        elif code in _IGNORED:
            self._skip(_IGNORED[code])
        else:
            return False
        return True

    def _execute(self, code: str) -> None:
        stack = self._stack
        match code:
            case "(":  # MARK
                self._marks.append(len(stack))
            case "t" | "\x91":  # TUPLE, FROZENSET
                stack.append(tuple(self._pop_marked()))
            case "R" | "\x81":  # REDUCE, NEWOBJ
                stack.append(Instance(*self._pop(2)))
            case "\x92":  # NEWOBJ_EX
                stack.append(Instance(*self._pop(3)[:2]))
            case "Q":  # BINPERSID
                stack[-1] = Persistent(stack[-1])
                self._references.append(stack[-1])
            case "\x94":  # MEMOIZE
                self._memo[len(self._memo)] = stack[-1]
            case "}":
                stack.append({})
            case "]" | "\x8f":  # EMPTY_LIST, EMPTY_SET
                stack.append([])
            case "s" | "u":  # SETITEM, SETITEMS
                self._set_items(self._pop(2) if code == "s" else self._pop_marked())
            case "a" | "e" | "\x90":  # APPEND, APPENDS, ADDITEMS
                self._append(self._pop(1) if code == "a" else self._pop_marked())
            case "b":  # BUILD
                state = stack.pop()
                if isinstance(stack[-1], Instance):
                    stack[-1].state = state
            case "c":
                stack.append(Global(self._line(), self._line()))
            case "\x93":  # STACK_GLOBAL
                stack.append(Global(*(n if isinstance(n, str) else "" for n in self._pop(2))))
            case "\x8a":  # LONG1
                stack.append(int.from_bytes(self._take(self._integer(1)), "little", signed=True))
            case "0" | "1":  # POP, POP_MARK
                self._pop(1) if code == "0" else self._pop_marked()
            case _ if code in "2FILPSVdgilop\x82\x83\x84\x97\x98":
                raise Unchecked("its pickle uses opcodes that guard does not read")
            case _:
                raise ValueError(code)

    def _set_items(self, values: list[Any]) -> None:
        target = self._stack[-1]
        items = target.items if isinstance(target, Instance) else target
        if not isinstance(items, dict):
            raise TypeError
        for key, value in zip(values[::2], values[1::2], strict=True):
            # Hashing a tuple recurses in C with no limit, and huge integers can be made to collide.
            plain = isinstance(key, str | Instance) or (isinstance(key, int) and abs(key) < 2**60)
            items[key if plain else f"#{len(items)}"] = value

    def _append(self, values: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, Instance):
            target.items.update(enumerate(values, len(target.items)))
        else:
            list.extend(target, values)

    def _pop(self, count: int) -> list[Any]:
        start = len(self._stack) - count
        if start < 0 or count < 0:
            raise IndexError
        values = self._stack[start:]
        del self._stack[start:]
        return values

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self._stack) - self._marks.pop())

    def _take(self, count: int) -> bytes:
        at = self._position - self._buffer_start
        if at + count > len(self._buffer):
            ahead = min(_BUFFER_BYTES, self._window.size_bytes - self._position)
            self._buffer = self._window.read(self._position, max(count, ahead))
            self._buffer_start, at = self._position, 0
        self._position += count
        return self._buffer[at : at + count]

    def _skip(self, count: int) -> None:
        self._position += self._window.part(self._position, count).size_bytes

    def _integer(self, size_bytes: int) -> int:
        return int.from_bytes(self._take(size_bytes), "little")

    def _text(self, size_bytes: int) -> str:
        if size_bytes > _MAX_TEXT_BYTES:
            return self._skip_or_digest(size_bytes)
        return self._take(size_bytes).decode(errors="replace")

    def _skip_or_digest(self, size_bytes: int) -> str:
        if not self._digests:
            self._skip(size_bytes)
            return ""
        digest = hashlib.sha256()
        for start in range(0, size_bytes, _BUFFER_BYTES):
            digest.update(self._take(min(_BUFFER_BYTES, size_bytes - start)))
        return f"{digest.hexdigest()} ({size_bytes:,} bytes)"

    def _line(self) -> str:
        start = self._position
        ahead = self._take(max(1, min(_MAX_TEXT_BYTES, self._window.size_bytes - start)))
        line = ahead.partition(b"\n")[0]
        self._position = start
        self._skip(len(line) + 1)
        return line.decode(errors="replace")
