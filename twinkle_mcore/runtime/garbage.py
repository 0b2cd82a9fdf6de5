"""Keep Python's cycle collector out of the way."""

import atexit
import contextlib
import functools
import gc
from collections.abc import Iterator


@functools.cache
def _freeze_once() -> None:
    """A second time, it would keep an earlier command's garbage for good."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or native libraries would report the frozen objects as leaks


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """For a command's heavy imports, whose objects would otherwise be searched again by every full collection."""
    with collection_paused():
        yield
        _freeze_once()
