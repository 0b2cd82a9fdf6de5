"""Shuffling and reading ahead, for rows that come one after another."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

_END: Any = object()


def shuffled[T](rows: Iterable[T], buffer_size: int, state: np.random.RandomState) -> Iterator[T]:
    """Each row that arrives takes the place of a random one in the buffer, which leaves."""
    buffer: list[T] = []
    for row in rows:
        if len(buffer) < buffer_size:
            buffer.append(row)
        else:
            place = state.randint(buffer_size)
            yield buffer[place]
            buffer[place] = row
    yield from (buffer[place] for place in state.permutation(len(buffer)))


def read_ahead[T](items: Iterator[T], count: int) -> Iterator[T]:
    """Keep `count` items ready, made by one thread. An error is raised when its item is due."""
    if not count:
        yield from items
        return
    pool = ThreadPoolExecutor(1, "twinkle-prefetch")
    try:
        ready = deque(pool.submit(next, items, _END) for _ in range(count))
        while (item := ready.popleft().result()) is not _END:
            ready.append(pool.submit(next, items, _END))
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
