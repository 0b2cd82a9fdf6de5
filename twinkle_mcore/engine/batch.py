"""PackedBatch: samples laid end to end as one run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from twinkle_kernels import AttentionLayout, QueryRun, SegmentTree
from twinkle_mcore.engine.samples import Sample
from twinkle_mcore.runtime.mesh import DeviceMesh


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch as one CP rank sees it. The stream may end in filler, which has no labels."""

    samples: Sequence[Sample]
    stream_length: int  # over all CP ranks, filler included
    segment_lengths: list[int]  # filler, if there is any, is the last segment
    segment_labels: np.ndarray
    segment_extents: list[int]
    layout: AttentionLayout
    tree: SegmentTree
    # One entry per token of this rank:
    input_ids: Tensor
    positions: Tensor
    segments: Tensor
    stream_places: Tensor
    # One entry per label of this rank:
    label_rows: Tensor
    targets: Tensor
    label_slots: Tensor  # its place in the flattened [samples, longest] grid that a loss sees
    # One entry per token of the stream:
    gathered_places: Tensor  # the `stream_places` of each CP rank in turn

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.samples), max(map(len, self.samples), default=0)


def pack(samples: Sequence[Sample], mesh: DeviceMesh, device: torch.device) -> PackedBatch:
    cp = mesh.cp_world_size
    multiple = (2 * cp if cp > 1 else 1) * (mesh.tp_world_size if mesh.sequence_parallel else 1)
    tokens = sum(map(len, samples))
    filler = np.zeros(-tokens % multiple if tokens else multiple, dtype=np.int64)
    lengths = [length for sample in samples for length in sample.segment_lengths] + [len(filler)] * bool(len(filler))
    input_ids = np.concatenate([*(sample.input_ids for sample in samples), filler])
    positions = np.concatenate([*(sample.positions for sample in samples), filler])
    segments = np.repeat(np.arange(len(lengths)), lengths)
    extents = (positions[np.cumsum(lengths) - 1] + 1).tolist()

    starts, longest = [0, *accumulate(map(len, samples))], max(map(len, samples), default=0)
    rows = _joined([sample.label_rows + starts[index] for index, sample in enumerate(samples)])
    slots = _joined([sample.label_rows + index * longest for index, sample in enumerate(samples)])
    targets = _joined([sample.targets for sample in samples])

    split = ContextSplit(len(input_ids), cp)
    own = split.places(mesh.cp_rank)
    own_labels = np.isin(rows, own)
    arrays = [input_ids[own], positions[own], segments[own], own]
    arrays += [np.searchsorted(own, rows[own_labels]), targets[own_labels], slots[own_labels]]
    arrays.append(_joined([split.places(rank) for rank in range(cp)]))
    layout, tree = split.layout(lengths, mesh.cp_rank), SegmentTree(lengths)
    labels = np.bincount(segments[rows], minlength=len(lengths))
    return PackedBatch(
        samples, len(input_ids), lengths, labels, extents, layout, tree, *_in_one_transfer(arrays, device)
    )


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype=np.int64), *arrays])


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without waiting for the device."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _in_one_transfer(arrays: list[np.ndarray], device: torch.device) -> tuple[Tensor, ...]:
    return to_device(_joined(arrays), device).split([len(array) for array in arrays])


class ContextSplit:
    """Cuts a stream into 2 x cp chunks. Each rank takes an early and a late one, so attention costs it the same."""

    def __init__(self, length: int, ranks: int) -> None:
        self._chunk = length // (2 * ranks) if ranks > 1 else length
        self._held = [(rank, 2 * ranks - 1 - rank) for rank in range(ranks)] if ranks > 1 else [(0,)]
        gathered = [chunk for chunks in self._held for chunk in chunks]
        self._key_start = {chunk: index * self._chunk for index, chunk in enumerate(gathered)}

    def places(self, rank: int) -> np.ndarray:
        return _joined([np.arange(self._chunk) + chunk * self._chunk for chunk in self._held[rank]])

    def layout(self, segment_lengths: Sequence[int], rank: int) -> AttentionLayout:
        """This rank's queries, against the keys of all ranks in the order that gathering gives."""
        runs, row = [], 0
        for chunk in self._held[rank]:
            for first, end in pairwise([0, *accumulate(segment_lengths)]):
                start, stop = max(first, chunk * self._chunk), min(end, (chunk + 1) * self._chunk)
                if start < stop:
                    runs.append(QueryRun(row, stop - start, self._key_ranges(first, stop)))
                    row += stop - start
        return AttentionLayout(runs)

    def _key_ranges(self, start: int, stop: int) -> tuple[tuple[int, int], ...]:
        ranges = []
        while start < stop:
            chunk, offset = divmod(start, self._chunk)
            length = min(stop - start, self._chunk - offset)
            ranges.append((self._key_start[chunk] + offset, length))
            start += length
        return tuple(ranges)
