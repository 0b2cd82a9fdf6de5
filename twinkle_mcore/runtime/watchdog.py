"""End a job in which one rank has failed or is stuck, and say which."""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from twinkle_mcore.runtime import launcher
from twinkle_mcore.runtime.session import default_timeout

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 2.0  # for the other ranks to learn the cause before their connections break
_ANSWER_SECONDS = 5.0
_ALARM, _FAILURE = "twinkle_mcore/watchdog/alarm", "twinkle_mcore/watchdog/failure"
_WAITING_PLACES = ("torch/distributed/", "pipeline_parallel/p2p_communication", "distributed/param_and_grad_buffer")


@dataclass
class _Progress:
    calls: int = 0
    depth: int = 0
    last_seen: float = 0.0
    thread_id: int | None = threading.main_thread().ident


@dataclass
class RankStatus:
    calls: int
    in_call: bool
    waiting: bool
    place: str


_progress = _Progress()
_stopping = threading.Event()
_thread: threading.Thread | None = None
_store: Any = None
_stream: Any = None


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Mark a call that all ranks make together. The clock runs only inside one."""
    _progress.calls += _progress.depth == 0
    _progress.thread_id = threading.get_ident()
    note_progress()
    _progress.depth += 1
    try:
        yield
    finally:
        _progress.depth -= 1


def note_progress() -> None:
    _progress.last_seen = time.monotonic()


def start(store: Any, stream: Any) -> None:
    """`stream` is the device's default one, or None on a CPU."""
    global _thread, _store, _stream
    if _thread is None:
        _store, _stream = store, stream
        # A connection of its own: the main thread may be blocked on the shared one.
        _thread = threading.Thread(target=_watch, args=(store.clone(),), name="twinkle-mcore-watchdog", daemon=True)
        _thread.start()


def stop() -> None:
    _stopping.set()
    if _thread is not None:
        _thread.join(_POLL_SECONDS)


def announce_failure(error: BaseException) -> None:
    """Make the other ranks exit with this rank's error, where they would wait or report a broken connection."""
    stop()
    if _store is not None:
        with contextlib.suppress(RuntimeError):
            _store.compare_set(_FAILURE, "", f"rank {launcher.rank()} failed with {type(error).__name__}: {error}")
            _store.compare_set(_ALARM, "", str(launcher.rank()))
            time.sleep(_GRACE_SECONDS)


def _watch(store: Any) -> None:
    # The store goes away when its host rank exits, which the main thread finds out for itself.
    with contextlib.suppress(RuntimeError):
        while not _stopping.wait(_POLL_SECONDS):
            if _progress.depth and time.monotonic() - _progress.last_seen > default_timeout():
                store.compare_set(_ALARM, "", str(launcher.rank()))
            if store.check([_ALARM]):
                _exit_with(_cause(store))


def _cause(store: Any) -> str:
    """Only the rank that raised the alarm reads every status, or the store's load would be the square of the ranks."""
    if not store.check([_FAILURE]):
        store.set(f"{_ALARM}/{launcher.rank()}", json.dumps(asdict(_own_status())))
        judge = int(store.get(_ALARM))
        if judge == launcher.rank():
            verdict = name_stuck_ranks(_statuses(store))
        else:
            _wait_for(store, [_FAILURE], 3 * _ANSWER_SECONDS)
            verdict = f"Rank {judge} said so, and then did not answer."
        store.compare_set(_FAILURE, "", f"no progress for {default_timeout():g} s. {verdict}")
    return " ".join(store.get(_FAILURE).decode().split())


def _statuses(store: Any) -> list[RankStatus | None]:
    keys = [f"{_ALARM}/{rank}" for rank in range(launcher.world_size())]
    _wait_for(store, keys, _ANSWER_SECONDS)
    return [RankStatus(**json.loads(store.get(key))) if store.check([key]) else None for key in keys]


def _wait_for(store: Any, keys: list[str], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not store.check(keys):
        time.sleep(_POLL_SECONDS)


def _exit_with(message: str) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _own_status() -> RankStatus:
    frames = traceback.extract_stack(sys._current_frames().get(_progress.thread_id or 0))
    waiting = any(place in frames[-1].filename for place in _WAITING_PLACES)
    # A device's collectives return at once, so there a rank waits wherever it next needs a result.
    waiting = waiting or (_stream is not None and not _stream.query())
    place = " < ".join(f"{frame.name} ({frame.filename}:{frame.lineno})" for frame in reversed(frames[-2:]))
    return RankStatus(_progress.calls, _progress.depth > 0, waiting, place)


def name_stuck_ranks(statuses: list[RankStatus | None]) -> str:
    silent = [f"rank {rank} does not answer" for rank, status in enumerate(statuses) if status is None]
    if silent:
        return f"Stuck: {'; '.join(silent[:8])} (frozen or dead)."
    answers = {rank: status for rank, status in enumerate(statuses) if status is not None}

    def advance(status: RankStatus) -> tuple[int, bool]:
        return 2 * status.calls - status.in_call, status.waiting

    least = min(map(advance, answers.values()))
    stuck = [f"rank {rank} in {status.place}" for rank, status in answers.items() if advance(status) == least]
    return f"Stuck: {'; '.join(stuck[:8])}."
