"""How far a stream of bytes has come: a bar on a terminal, and an occasional line in a log file."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from twinkle_mcore.convert.source import Selection

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def reading(tensors: Selection, title: str, shown: bool) -> Iterator[None]:
    """Show how much of `tensors` is read inside the block."""
    console, total, done, last_line = Console(stderr=True, quiet=not shown), tensors.size, 0, time.monotonic()
    columns = title, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not (shown and console.is_terminal)) as bar:
        task = bar.add_task(title, total=total)

        def advance(size: int) -> None:
            nonlocal done, last_line
            done = min(total, done + size)
            bar.update(task, completed=done)
            if not console.is_terminal and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                console.out(f"{title} {done / 1e9:.1f}/{total / 1e9:.1f} GB", highlight=False)
                last_line = time.monotonic()

        before, tensors.on_read = tensors.on_read, advance
        try:
            yield
            bar.update(task, completed=total)
        finally:
            tensors.on_read = before
