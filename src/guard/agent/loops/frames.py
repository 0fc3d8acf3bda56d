"""Reading and setting the variables of a running function, and finding its loops' iterators.

Python has no way to ask a frame for the iterator of a `for` loop, which lies on its value stack.
So this reads the frame's memory. It assumes no layout: it learns one by looking at a function of
its own, and refuses a Python in which that fails.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from types import CellType, CodeType, FrameType
from typing import Any, NamedTuple

from ..trainer import Unsavable

UNSET: Any = object()

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TAG_BITS = 3  # since 3.14, the low bits of a slot say what kind of reference it is
_OPTIMIZED = 1  # of a code's flags: its variables are in slots
_WORDS_SEARCHED = 64


class _Layout(NamedTuple):
    pointer_offset: int | None  # in a frame, of the pointer to its data; None if that is inline
    slots_offset: int
    slots_per_for: int
    slots_per_with: int


def variables(frame: FrameType) -> dict[str, Any]:
    """A function's bound variables. One that a closure shares is given as its cell.

    `f_locals` would hide the cells, and would keep each tensor alive until it was next asked for.
    """
    slots = enumerate(_slot_names(frame.f_code) if is_function(frame) else ())
    found = {name: _slot(frame, number, _layout()) for number, name in slots}
    return {name: _object_at(address) for name, address in found.items() if address and name}


def contents(value: Any) -> Any:
    """What one of `variables` holds: a cell's value, or UNSET if it has none."""
    try:
        return value.cell_contents if type(value) is CellType else value
    except ValueError:
        return UNSET


def values(frame: FrameType) -> dict[str, Any]:
    """A function's variables, as its own code sees them."""
    found = {name: contents(value) for name, value in variables(frame).items()}
    return {name: value for name, value in found.items() if value is not UNSET}


def set_variables(frame: FrameType, new: dict[str, Any]) -> None:
    """Set a function's variables. Not for use in a trace function."""
    local = frame.f_locals
    local.update({name: value for name, value in new.items() if value is not UNSET})
    if sys.hexversion < 0x030D0000:  # since 3.13, f_locals writes through
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        local.clear()


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _OPTIMIZED)


def stack_values(frame: FrameType, blocks: str) -> list[Any]:
    """The iterator of each loop that the frame is in.

    `blocks` has a letter for each thing around its statement, outermost first: `f` for a `for`,
    `w` for an item of a `with`, and last `y` for the iterator of a `yield from`.
    """
    layout, found = _layout(), []
    for block, slot in _first_slots(frame, blocks):
        if block != "w":
            value = _object_at(_slot(frame, slot, layout))
            if not hasattr(type(value), "__next__"):  # since 3.15: a sequence, and then its index
                value = iter(value)
                value.__setstate__(_raw_slot(frame, slot + 1, layout) >> 2)
            found.append(value)
    return found


def managers(frame: FrameType, blocks: str) -> list[Any]:
    """The context manager of each `with` that the frame is in."""
    layout, found = _layout(), []
    for block, slot in _first_slots(frame, blocks):
        if block == "w":  # its `__exit__` as a bound method or, since 3.14, that and the manager
            apart = layout.slots_per_with > 1 and _slot(frame, slot + 1, layout)
            method = _object_at(_slot(frame, slot, layout))
            found.append(_object_at(apart) if apart else getattr(method, "__self__", None))
    return found


def _first_slots(frame: FrameType, blocks: str) -> Iterator[tuple[str, int]]:
    layout, slot = _layout(), len(_slot_names(frame.f_code))
    for block in blocks:
        yield block, slot
        slot += layout.slots_per_with if block == "w" else layout.slots_per_for


def _slot_names(code: CodeType) -> list[str]:
    """Before 3.11, an argument that is shared has a second slot, and its first is empty."""
    cells = [
        n for n in code.co_cellvars if sys.hexversion < 0x030B0000 or n not in code.co_varnames
    ]
    return [*code.co_varnames, *cells, *code.co_freevars]


def _raw_slot(frame: FrameType, number: int, layout: _Layout) -> int:
    data = id(frame)
    if layout.pointer_offset is not None:
        data = ctypes.c_size_t.from_address(data + layout.pointer_offset).value
    return ctypes.c_size_t.from_address(data + layout.slots_offset + number * _WORD).value


def _slot(frame: FrameType, number: int, layout: _Layout) -> int:
    return _raw_slot(frame, number, layout) & ~_TAG_BITS


def _object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


@cache
def _layout() -> _Layout:
    marks: list[Any] = [object(), _once(), _once(), _once()]
    layout = _probe(*marks) if sys.implementation.name == "cpython" else None
    if layout is None:
        raise Unsavable(f"guard cannot read the frames of Python {sys.version.split()[0]}")
    return layout


def _once() -> Iterator[None]:
    yield


def _probe(first: object, outer: Any, middle: Any, inner: Any) -> _Layout | None:
    for _ in outer:
        for _ in middle:
            with nullcontext():
                for _ in inner:
                    return _search(sys._getframe(), list(map(id, (first, outer, middle, inner))))
    return None


def _search(frame: FrameType, marks: list[int]) -> _Layout | None:
    """Find `_probe`'s arguments in memory, and then its three iterators on the stack after them."""
    memory = os.open("/proc/self/mem", os.O_RDONLY)  # a bad address is an error here, not a crash

    def words(address: int) -> list[int]:
        try:
            data = os.pread(memory, _WORDS_SEARCHED * _WORD, address)
        except (OSError, OverflowError):
            return []
        return [word & ~_TAG_BITS for word in memoryview(data).cast("P")]

    try:
        inline = words(id(frame))
        places = [(n * _WORD, words(address)) for n, address in enumerate(inline[:8])]
    finally:
        os.close(memory)
    pointer_offset: int | None
    for pointer_offset, found in places if sys.hexversion >= 0x030B0000 else [(None, inline)]:
        start = next((n for n in range(len(found)) if found[n : n + 4] == marks), None)
        # Since 3.11, a frame's data begins with its code. A caller's data may lie just before.
        if start is None or id(frame.f_code) not in found[: start if found is inline else 5]:
            continue
        stack = found[start + len(_slot_names(frame.f_code)) :]
        if stack[0] == marks[1] and marks[2] in stack[:3] and marks[3] in stack[:8]:
            per_for = stack.index(marks[2])
            per_with = stack.index(marks[3]) - 2 * per_for
            return _Layout(pointer_offset, start * _WORD, per_for, per_with)
    return None
