"""An ordered, bounded parallel map, for encoding and decoding blocks on several threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# A thread takes up to 18 MB with --max: six came to 145 MB in all.
_MAX_DEFAULT_THREADS = 5
_ITEMS_AHEAD = 10


def default_threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_THREADS)


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Like `map`, but on `threads` threads and only a few items ahead of the consumer.

    The caller's thread is one of them, since more threads than cores lose time in passing the GIL
    round. Close the generator to be sure that no thread is still running.
    """
    if threads <= 1:
        yield from map(work, items)
        return
    pending: deque[tuple[T, Future[R]]] = deque()
    pool = ThreadPoolExecutor(threads - 1)
    try:
        for item in items:
            pending.append((item, pool.submit(work, item)))
            if len(pending) > threads + _ITEMS_AHEAD:
                yield _take_first(work, pending)
        while pending:
            yield _take_first(work, pending)
    finally:
        pool.shutdown(cancel_futures=True)


def _take_first(work: Callable[[T], R], pending: deque[tuple[T, Future[R]]]) -> R:
    """The first item's result. Until it has one, this thread does items that none has begun."""
    for place in range(len(pending)):
        if pending[0][1].done():
            break
        item, future = pending[place]
        if future.cancel():
            done: Future[R] = Future()
            done.set_result(work(item))
            pending[place] = item, done
    return pending.popleft()[1].result()
