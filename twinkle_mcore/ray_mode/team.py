"""Run a function on every worker of a group, and bring back its results, its error, or the news of a death."""

import os
import pickle
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from twinkle_mcore.ray_mode import worker

GRACE_SECONDS = 30.0  # for the other ranks to return once one has raised
_submitting = threading.Lock()  # every rank must get the calls in one order


class Team:
    """The actors of one DeviceGroup, in rank order."""

    def __init__(self, name: str, actors: list[Any]) -> None:
        self.name, self.actors = name, actors
        self.dropped: deque[str] = deque()  # sent with the next call, so that all ranks drop an object together
        self.why_stopped: str | None = None
        self.saves_in_background = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Team, (self.name, self.actors)

    def __len__(self) -> int:
        return len(self.actors)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """With the same arguments on every rank. Returns the first rank's result."""
        return self.start(function, [arguments] * len(self)).result(0)

    def start(self, function: Callable[..., Any], by_rank: Sequence[tuple[Any, ...]], *parcels: Any) -> "Pending":
        """Each of `parcels` is from `Pending.parcel`, and becomes one more argument."""
        if self.why_stopped:
            raise RuntimeError(f"Group {self.name!r} has stopped: {self.why_stopped}")
        distinct = {id(arguments): arguments for arguments in by_rank}
        tasks = {key: cloudpickle.dumps((function, arguments)) for key, arguments in distinct.items()}
        with _submitting:
            dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
            replies = [
                actor.run.options(num_returns=2).remote(tasks[id(arguments)], os.getcwd(), dropped, *parcels)
                for actor, arguments in zip(self.actors, by_rank, strict=True)
            ]
        return Pending(self, replies)

    def stop(self, reason: str) -> None:
        self.why_stopped = self.why_stopped or reason
        for actor in self.actors:
            ray.kill(actor)


class Pending:
    def __init__(self, team: Team, replies: Sequence[Sequence[Any]]) -> None:
        self._team, self._results = team, [result for _, result in replies]
        self._running = {error: rank for rank, (error, _) in enumerate(replies)}

    def result(self, rank: int) -> Any:
        return pickle.loads(self._fetch(self.parcel(rank), rank))

    def parcel(self, rank: int) -> Any:
        """A reference to a rank's result, once all ranks have succeeded."""
        self.wait()
        return self._results[rank]

    def wait(self) -> None:
        errors: dict[int, Exception] = {}
        deadline = None
        while self._running:
            left = None if deadline is None else max(0.0, deadline - time.monotonic())
            ready, _ = ray.wait(list(self._running), timeout=left)
            if not ready:  # they are in a collective that the failed rank has left
                rank, error = next(iter(errors.items()))
                self._team.stop(f"rank {rank} raised {type(error).__name__} while the others waited for it.")
                error.add_note(f"The other ranks were left waiting, so group {self._team.name!r} has been stopped.")
                raise error
            rank = self._running.pop(ready[0])
            if (report := self._fetch(ready[0], rank)) is not None:
                errors[rank], trace = pickle.loads(report)
                errors[rank].add_note(f"Raised on rank {rank} of group {self._team.name!r}:\n{trace.rstrip()}")
                deadline = deadline or time.monotonic() + GRACE_SECONDS
        if errors:
            # The ranks that only heard of an error repeat it with this beginning.
            raise errors[min(errors, key=lambda rank: ("On rank " in str(errors[rank])[:9], rank))]

    def _fetch(self, reference: Any, rank: int) -> Any:
        try:
            return ray.get(reference)
        except RayError as error:
            self._team.stop(f"its rank {rank} died.")
            raise RuntimeError(
                f"Rank {rank} of group {self._team.name!r} died, so the group has been stopped. Running out of memory "
                f"is a common cause. Ray says: {error}"
            ) from None


class Placed:
    """An object on every worker of a team, for as long as this lives. As an argument, it arrives as that object."""

    def __init__(self, team: Team, factory: Callable[..., Any], *arguments: Any) -> None:
        self.team, self.key = team, uuid.uuid4().hex
        weakref.finalize(self, team.dropped.append, self.key)
        team.run(worker.create, self.key, factory, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return worker.find, (self.key,)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.team.run(function, self, *arguments)

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self.run(worker.call, method, arguments, keywords)
