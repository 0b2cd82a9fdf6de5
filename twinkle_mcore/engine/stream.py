"""A micro-batch's tokens as a forest of segments, in which sequences that begin alike share that beginning."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from twinkle_kernels import SegmentTree
from twinkle_kernels.prefixes import prefix_tree
from twinkle_mcore.engine.samples import Sample

# Less than these saves too little to pay for the extra attention runs and the copies of keys.
LEAST_SHARED_TOKENS = 16
LEAST_SHARED_PART = 0.05

# From a sequence's last position plus one. Sequences of different classes have different rotary frequencies.
type RopeClass = Callable[[int], int]


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype=np.int64), *arrays])


def ranges(starts: Sequence[int] | np.ndarray, lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each, end to end."""
    starts, lengths = np.asarray(starts, dtype=np.int64), np.asarray(lengths, dtype=np.int64)
    return np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(lengths.sum())


class Sequences:
    """Samples end to end. Each is one sequence, or if it is a packed row several."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.lengths = [length for sample in samples for length in sample.segment_lengths]
        self.input_ids = joined([sample.input_ids for sample in samples])
        self.positions = joined([sample.positions for sample in samples])
        self.ends = np.cumsum(self.lengths, dtype=np.int64)
        self.extents = self.positions[self.ends - 1] + 1

    def keys(self, rope_class: RopeClass) -> np.ndarray:
        """All that a token's result depends on, apart from the tokens before it."""
        classes = np.array([rope_class(extent) for extent in self.extents.tolist()], dtype=np.int64)
        return np.stack([self.input_ids, self.positions, classes.repeat(self.lengths)], axis=1)


@dataclass(frozen=True)
class Stream:
    tree: SegmentTree
    sources: np.ndarray  # by segment: its first token among the sequences
    paths: np.ndarray  # [2, pairs]: each sequence in turn with each of its segments, from the root on

    @classmethod
    def of(cls, sequences: Sequences, rope_class: RopeClass | None) -> "Stream":
        """Nothing is shared without `rope_class`."""
        lengths = sequences.lengths
        if rope_class is not None and len(lengths) > 1:
            sources, sizes, parents, leaves = prefix_tree(sequences.keys(rope_class), lengths, LEAST_SHARED_TOKENS)
            if sum(sizes) <= (1 - LEAST_SHARED_PART) * sum(lengths):
                tree = SegmentTree(sizes, [None if parent < 0 else parent for parent in parents])
                pairs = [(index, segment) for index, leaf in enumerate(leaves) for segment in lineage(tree, leaf)]
                return cls(tree, np.array(sources), np.array(pairs).T)
        return cls(
            SegmentTree(lengths), sequences.ends - np.array(lengths, int), np.tile(np.arange(len(lengths)), (2, 1))
        )

    def token_sources(self) -> np.ndarray:
        """For each token of the stream, one that it stands for among the sequences."""
        return ranges(self.sources, self.tree.lengths)

    def token_places(self) -> np.ndarray:
        """For each token of the sequences, the one in the stream that stands for it."""
        starts, lengths = (np.array(own, int)[self.paths[1]] for own in (self.tree.starts, self.tree.lengths))
        return ranges(starts, lengths)

    def spans(self) -> Iterator[tuple[int, int]]:
        """For each segment, how many tokens come before it in its sequences, and its length."""
        ends: list[int] = []
        for parent, length in zip(self.tree.parents, self.tree.lengths, strict=True):
            ends.append(length + (0 if parent is None else ends[parent]))
            yield ends[-1] - length, length


def lineage(tree: SegmentTree, segment: int) -> list[int]:
    """From the root to this segment."""
    line = [segment]
    while (parent := tree.parents[line[-1]]) is not None:
        line.append(parent)
    return line[::-1]
