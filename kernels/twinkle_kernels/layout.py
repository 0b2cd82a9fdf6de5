"""Which keys each query of a packed token stream may see."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from functools import partial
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

    def __init__(self, runs: Iterable[QueryRun], *, replayable: bool = False) -> None:
        self.runs, self.replayable = tuple(runs), replayable
        self.query_count = 0
        self.min_key_count = 0
        self._derived: dict[tuple[Callable[..., Any], tuple[Hashable, ...]], Any] = {}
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

    @property
    def size_class(self) -> tuple[int, int]:
        """Round upper bounds of the numbers of runs and of key ranges."""
        runs, ranges = len(self.runs), sum(len(run.key_ranges) for run in self.runs)
        return 1 << max(runs - 1, 15).bit_length(), 1 << max(ranges - 1, 1023).bit_length()

    def refill(self, other: "AttentionLayout") -> None:
        """Writes `other` into this layout's device tables, so that a CUDA graph captured with this one computes it.

        It needs `replayable`, `attention_replays`, the same query count and size class, and key ranges that are
        whole runs.
        """
        for (build, args), tables in self._derived.items():
            for own, new in zip(tables, other.derived(build, *args), strict=True):
                own.copy_(new)
        self.runs = other.runs

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # What back ends have derived belongs to this process and its devices.
        return partial(type(self), replayable=self.replayable), (self.runs,)

    def __repr__(self) -> str:
        return f"AttentionLayout({list(self.runs)})"
