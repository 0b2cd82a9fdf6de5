"""A progress bar on a terminal, and an occasional line in a log file."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from twinkle_mcore.runtime.launcher import is_master

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress(first_step: int, total: int) -> Iterator[Callable[[int, str, float, float], None]]:
    """Yields a function to call with the step, the name and value of its main metric, and its tokens per second."""
    console = Console(stderr=True, quiet=not is_master())
    columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
    started, last_line = time.monotonic(), -float("inf")
    with Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=first_step)

        def show(step: int, name: str, value: float, speed: float) -> None:
            nonlocal last_line
            now = time.monotonic()
            left = timedelta(seconds=round((now - started) / (step - first_step) * (total - step)))
            text = f"{name} {value:.4f}  {speed:,.0f} tokens/s  {left} left"
            bar.update(task, completed=step, description=text, refresh=True)
            if not console.is_terminal and (now - last_line >= _SECONDS_BETWEEN_LINES or step == total):
                console.out(f"step {step}/{total}  {text}", highlight=False)
                last_line = now

        yield show
