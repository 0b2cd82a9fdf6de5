"""Keep Python's cycle collector out of the way."""

import contextlib
import gc
from collections.abc import Iterator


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
        if not gc.get_freeze_count():
            gc.freeze()
