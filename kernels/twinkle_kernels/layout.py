"""Which keys each query of a packed token stream may see."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Self


class QueryRun(NamedTuple):
    """Consecutive query rows. They are the last `length` positions of the concatenated (start, length) key ranges."""

    start: int
    length: int
    key_ranges: tuple[tuple[int, int], ...]

    @property
    def context_length(self) -> int:
        return sum(length for _, length in self.key_ranges)


class AttentionLayout:
    """Runs that tile the query rows in order. Build it once per micro-batch and give it to every layer."""

    def __init__(self, runs: Iterable[QueryRun]) -> None:
        self.runs = tuple(runs)
        self.query_count = 0
        self.min_key_count = 0
        self._derived: dict[Hashable, Any] = {}
        for run in self.runs:
            if run.start != self.query_count:
                raise ValueError(f"runs must tile the query rows in order: {run} should start at {self.query_count}")
            if run.length < 0 or any(start < 0 or length < 0 for start, length in run.key_ranges):
                raise ValueError(f"{run} has a negative start or length")
            if run.length > run.context_length:
                raise ValueError(f"{run} has more queries than keys")
            self.query_count += run.length
            self.min_key_count = max([self.min_key_count, *(start + length for start, length in run.key_ranges)])

    @classmethod
    def from_lengths(cls, lengths: Iterable[int]) -> Self:
        """Independent causal samples, one after another."""
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return cls(QueryRun(start, end - start, ((start, end - start),)) for start, end in bounds)

    def derived[T](self, build: Callable[..., T], *args: Hashable) -> T:
        """Returns `build(self, *args)`, computed once. Back ends keep their index tensors here."""
        key = (build, args)
        if key not in self._derived:
            self._derived[key] = build(self, *args)
        return self._derived[key]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # What back ends have derived belongs to this process and its devices.
        return type(self), (self.runs,)

    def __repr__(self) -> str:
        return f"AttentionLayout({list(self.runs)})"
