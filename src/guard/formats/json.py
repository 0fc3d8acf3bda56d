"""JSON files in a checkpoint, such as trainer_state.json."""

import codecs
import json

import msgspec

from guard.formats.base import (
    EPOCH_KEYS,
    STEP_KEYS,
    UNREADABLE,
    ByteRange,
    Contents,
    SavedObject,
    Torn,
    Unchecked,
    find_epoch,
    find_step,
)

_KEYS = (*STEP_KEYS, *EPOCH_KEYS)
_Counters = msgspec.defstruct("_Counters", [(key, object, None) for key in _KEYS])


def check(source: ByteRange) -> Contents:
    text = source.read(0, source.size_bytes).removeprefix(codecs.BOM_UTF8)
    # msgspec rejects these two, but Python's json writes them and trainers often log them.
    text = text.replace(b"NaN", b"0.5").replace(b"Infinity", b"0.5").lstrip()
    try:
        # Values that are not asked for are checked but never built, so memory stays flat.
        top = msgspec.json.decode(text, type=_Counters if text.startswith(b"{") else msgspec.Raw)
    except RecursionError:
        raise Unchecked("it is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cut_in_a_number = text.endswith((b".", b"e", b"E", b"+", b"-"))
        if "truncated" in str(error) or cut_in_a_number:
            raise Torn("its JSON is cut short") from None
        raise Unchecked("it is not one JSON document") from None
    counters: dict[object, object] = {key: getattr(top, key, None) for key in _KEYS}
    return Contents("json", step=find_step(counters), epoch=find_epoch(counters))


def load(source: ByteRange) -> list[SavedObject]:
    try:
        return [SavedObject([], json.loads(source.read(0, source.size_bytes)))]
    except (ValueError, RecursionError, Unchecked):
        raise Unchecked(UNREADABLE) from None
