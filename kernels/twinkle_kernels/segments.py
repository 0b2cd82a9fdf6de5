"""Where each token of a packed stream takes its history from, for the ops that carry a state along it."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any


class SegmentTree:
    """Segments that tile a stream in order. One with a parent continues from the end of that earlier segment.

    Build it once per micro-batch and give it to every layer.
    """

    def __init__(self, lengths: Iterable[int], parents: Iterable[int | None] | None = None) -> None:
        self.lengths = tuple(lengths)
        self.parents = (None,) * len(self.lengths) if parents is None else tuple(parents)
        if len(self.parents) != len(self.lengths):
            raise ValueError(f"there are {len(self.lengths)} segments but {len(self.parents)} parents")
        for segment, (length, parent) in enumerate(zip(self.lengths, self.parents, strict=True)):
            if length < 1:
                raise ValueError(f"segment {segment} must have at least one token, got {length}")
            if parent is not None and not 0 <= parent < segment:
                raise ValueError(f"the parent of segment {segment} must be an earlier segment or None, got {parent}")
        *self.starts, self.token_count = itertools.accumulate(self.lengths, initial=0)
        self._built: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.lengths)

    def derived[T](self, build: Callable[..., T], *args: Hashable) -> T:
        """`build(self, *args)`, computed once for all layers."""
        if (build, args) not in self._built:
            self._built[build, args] = build(self, *args)
        return self._built[build, args]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.lengths, self.parents)

    def __repr__(self) -> str:
        return f"SegmentTree({list(self.lengths)}, {list(self.parents)})"
