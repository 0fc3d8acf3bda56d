"""Which batch size to try next, and what counts as too large."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence

from guard.runs.records import Reason

_OUT_OF_MEMORY = ("cuda_oom", "kernel_oom", "vram", "ram", "system_ram")
_ALLOCATION_REFUSED = (
    r"exited with status \d+: (?:[\w.]*MemoryError\b|.*(?:DefaultCPUAllocator: |std::bad_alloc"
    r"|Cannot allocate memory))"
)


def largest_fitting(
    sizes: Sequence[int], survives: Callable[[int], bool], *, first: int, repeats: int
) -> int | None:
    """The largest of `sizes`, which ascend, to survive `repeats` trials and fail none.

    Sizes at most double until one fails, since one far too large can take the machine's memory
    faster than any limit acts. Only a size that is about to be the answer is tried again.
    """
    survived: Counter[int] = Counter()  # by index
    too_large = len(sizes)
    while too_large:
        best = max((index for index in survived if index < too_large), default=-1)
        if best + 1 == too_large:
            if survived[best] >= repeats:
                return sizes[best]
            index = best
        elif too_large < len(sizes):
            index = (best + too_large) // 2
        elif best < 0:
            index = min(bisect_left(sizes, first), len(sizes) - 1)
        else:
            index = max(best + 1, bisect_right(sizes, 2 * sizes[best]) - 1)
        if survives(sizes[index]):
            survived[index] += 1
        else:
            too_large = index
    return None


def accumulation(effective_batch: int, fitting: Sequence[int]) -> tuple[int, int]:
    """A batch size and a number of steps that make the effective batch, exactly if they can.

    An exact split is not worth more than half of the largest batch.
    """
    largest = fitting[-1]
    near = fitting[bisect_left(fitting, min(largest, effective_batch) / 2) :]
    size = next((size for size in reversed(near) if effective_batch % size == 0), None)
    if size is None:
        steps = -(-effective_batch // largest)
        size = fitting[bisect_left(fitting, effective_batch / steps)]
    return size, -(-effective_batch // size)


def ran_out_of_memory(reason: Reason) -> bool:
    return reason.kind in _OUT_OF_MEMORY or bool(re.match(_ALLOCATION_REFUSED, reason.message))
