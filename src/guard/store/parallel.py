"""An ordered, bounded parallel map, for encoding and decoding blocks on several threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# A thread takes up to 18 MB with --max: six came to 145 MB in all.
_MAX_DEFAULT_THREADS = 4


def default_threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_THREADS)


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Like `map`, but on `threads` threads and only a few items ahead of the consumer.

    Close the generator to be sure that no thread is still running.
    """
    if threads <= 1:
        yield from map(work, items)
        return
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads + 10:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
