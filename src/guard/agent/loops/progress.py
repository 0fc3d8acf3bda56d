"""How much of its loops a script has done, from the iterators of the `for` loops under way."""

from __future__ import annotations

from operator import length_hint
from types import GeneratorType
from typing import Any

from . import frames
from .memory import torch
from .position import Level


def done_fraction(levels: list[Level], totals: dict[str, int]) -> float | None:
    """None unless the outermost loop has a length. `totals` remembers each loop's."""
    fraction, share = None, 1.0
    for level in levels:
        iterators = iter(level.iterators())
        for loop in level.loops:
            left = _left(next(iterators)) if hasattr(loop, "iter") else None
            if left is None:
                return fraction
            key = f"{level.code.co_name}:{loop.lineno}"
            total = totals[key] = max(totals.get(key, 0), left + 1)
            share /= total
            fraction = (fraction or 0.0) + (total - left - 1) * share
    return fraction


def _left(iterator: Any) -> int | None:
    """How many items it has yet to give."""
    if type(iterator) in (enumerate, zip):
        return _left(iterator.__reduce__()[1][0])
    frame = iterator.gi_frame if type(iterator) is GeneratorType else None
    if frame and "/tqdm/" in frame.f_code.co_filename:
        variables = frames.values(frame)
        total = variables["self"].total
        return total - variables["n"] - 1 if type(total) is int and "n" in variables else None
    if issubclass(type(iterator), torch.utils.data.dataloader._BaseDataLoaderIter):
        is_sized = hasattr(iterator._index_sampler, "__len__") and not iterator._dataset_kind
        return len(iterator) - iterator._num_yielded if is_sized else None
    left = length_hint(iterator, -1) if type(iterator).__module__ == "builtins" else -1
    return left if left >= 0 else None
