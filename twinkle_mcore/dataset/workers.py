"""Run a function over many items in forked processes, which inherit the function and whatever it reads."""

import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

_MOST_WORKERS = 32
_ITEMS_WORTH_A_WORKER = 4
_inherited: list[Callable[[Any], Any]] = []


def worker_count(items: int) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    return max(1, min(cores, _MOST_WORKERS, items // _ITEMS_WORTH_A_WORKER))


def map_in_order[T, R](function: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    if workers == 1 or multiprocessing.current_process().daemon:  # A daemon may not have children.
        yield from map(function, items)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (function,)) as pool:
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(pool.submit(_call, item))
            if len(running) > 2 * workers:  # Bounds the memory, and the wait after an error.
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _start(function: Callable[[Any], Any]) -> None:
    _inherited[:] = [function]
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads did not survive the fork.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would keep its parent's lock on the cache for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _inherited[0](item)
