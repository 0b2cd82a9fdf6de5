"""What the planner knows of samples, and the families in which they stay together to share their beginnings."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from twinkle_kernels.prefixes import sorted_prefixes
from twinkle_mcore.engine.samples import Sample
from twinkle_mcore.engine.stream import LEAST_SHARED_PART, LEAST_SHARED_TOKENS, RopeClass, Sequences

_BLOCK = LEAST_SHARED_TOKENS
_MULTIPLIERS = np.random.RandomState(0).randint(2**62, size=3 * _BLOCK, dtype=np.int64) * 2 + 1


class Sharing(NamedTuple):
    rope_class: RopeClass
    saving: float  # the part of a token's memory that sharing it saves


class Unit(NamedTuple):
    """Consecutive samples that are never split: one, or a preference pair."""

    tokens: int
    # A hash of each whole block of its first sequence. A collision could only make a plan worse, never wrong.
    blocks: bytes = b""


def units_of(samples: Sequence[Sample], size: int, sharing: Sharing | None) -> list[Unit]:
    if len(samples) % size:
        raise ValueError(f"The loss takes samples {size} at a time, but this rank passed {len(samples)}.")
    if sharing is None:
        return [Unit(sum(map(len, own))) for own in batched(samples, size)]
    keys, start, singles = Sequences(samples).keys(sharing.rope_class), 0, []
    for sample in samples:
        whole = keys[start : start + sample.segment_lengths[0] // _BLOCK * _BLOCK]
        singles.append(Unit(len(sample), (whole.reshape(-1, len(_MULTIPLIERS)) @ _MULTIPLIERS).tobytes()))
        start += len(sample)
    if size == 1:
        return singles
    return [Unit(Kinship(own, sharing.saving).tokens, own[0].blocks) for own in batched(singles, size)]


class Family(NamedTuple):
    tokens: int
    members: list[int]


class Kinship:
    """Units in the order of their beginnings. Sizes are in tokens' worth of memory, and err on the high side."""

    def __init__(self, units: Sequence[Unit], saving: float) -> None:
        hashes = np.frombuffer(b"".join(unit.blocks for unit in units), dtype=np.int64)
        self._order, blocks = sorted_prefixes(hashes[:, None], [len(unit.blocks) // hashes.itemsize for unit in units])
        self._sizes = [units[index].tokens for index in self._order]
        # The tree may repeat the last few tokens of what two sequences have in common.
        self._saved = [int(saving * max(count * _BLOCK - _BLOCK + 1, 0)) for count in blocks]
        self.tokens = sum(self._sizes) - sum(self._saved)

    def families(self, wanted: float = math.inf, limit: float = math.inf, most: float = math.inf) -> list[Family]:
        """Of at most `most` units, the closest kin first. They pass `wanted` only while a split would nearly double."""
        count, sizes = len(self._order), list(self._sizes)
        other_end = list(range(count))  # of the run that begins or ends at a place; its size is kept at its beginning
        for place in sorted((place for place in range(count) if self._saved[place]), key=lambda p: -self._saved[p]):
            first, last, saved = other_end[place - 1], other_end[place], self._saved[place]
            smaller, larger = sorted((sizes[first], sizes[place]))
            size = smaller + larger - saved
            fits = size <= limit and last - first < most and (size <= wanted or larger < 2 * saved)
            if fits and saved >= LEAST_SHARED_PART * smaller:
                other_end[first], other_end[last], sizes[first] = last, first, size
        families, first = [], 0
        while first < count:
            families.append(Family(sizes[first], sorted(self._order[first : other_end[first] + 1])))
            first = other_end[first] + 1
        return sorted(families, key=lambda family: family.members)
