"""Read the next piece while the last one is written."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


def read_ahead[T](pieces: Iterator[T]) -> Iterator[T]:
    """The same pieces, none of which may be None. An error is raised where its piece would have come."""
    with ThreadPoolExecutor(1) as reader:
        pending = reader.submit(next, pieces, None)
        while (piece := pending.result()) is not None:
            pending = reader.submit(next, pieces, None)
            yield piece
