"""Calls functions in another process, so that a crash, a hang or a lack of memory costs one result."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

type Outcome = dict[str, Any]


class Worker:
    """`call` returns the function's dict, or one that holds only `skipped` or `failed` and the reason."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._process: Any = None

    def call(self, function: Callable[..., Outcome], *arguments: Any) -> Outcome:
        if self._process is None:
            self._start()
        try:
            self._connection.send((function, arguments))
            answered = self._connection.poll(self._time_limit)
            outcome = self._connection.recv() if answered else {"failed": f"took over {self._time_limit:g} s"}
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode
            outcome = {"failed": "killed, probably for memory" if status == -signal.SIGKILL else f"crashed ({status})"}
        if "failed" in outcome:
            self.close()  # After an error a device may refuse all further work from that process.
        return outcome

    def close(self) -> None:
        if self._process is not None:
            self._connection.close()
            self._process.kill()
            self._process.join()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(far_end, torch.get_num_threads()))
        process.start()
        self._process = process
        far_end.close()


def _serve(connection: Connection, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    torch.set_num_threads(threads)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        connection.send(_outcome(function, arguments))


def _outcome(function: Callable[..., Outcome], arguments: tuple[Any, ...]) -> Outcome:
    try:
        return function(*arguments)
    except ModuleNotFoundError as error:
        return {"skipped": f"needs {str(error.name).partition('.')[0]}"}
    except Exception as error:
        message = str(error).strip().partition("\n")[0]
        if isinstance(error, CannotRunHere):
            return {"skipped": message}
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in message:
            return {"failed": "out of memory"}
        return {"failed": f"{type(error).__name__}: {message}"}


class CannotRunHere(Exception):
    """A peer does not support this device."""
