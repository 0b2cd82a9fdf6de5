"""PackedBatch: samples laid end to end as one run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from twinkle_kernels import AttentionLayout, QueryRun, SegmentTree
from twinkle_mcore.engine.samples import Sample
from twinkle_mcore.engine.stream import RopeClass, Sequences, Stream, joined, lineage
from twinkle_mcore.runtime.mesh import DeviceMesh


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch as one CP rank sees it. The stream may end in filler, which has no labels."""

    samples: Sequence[Sample]
    stream: Stream  # without filler
    sequence_lengths: list[int]
    sequence_labels: np.ndarray
    segment_extents: list[int]
    layout: AttentionLayout
    tree: SegmentTree  # over all CP ranks; filler, if there is any, is the last segment
    # One entry per token of this rank:
    input_ids: Tensor
    positions: Tensor
    segments: Tensor
    stream_places: Tensor
    # One entry per label of this rank:
    label_rows: Tensor  # a shared token may have several
    targets: Tensor
    label_slots: Tensor  # its place in the flattened [samples, longest] grid that a loss sees
    # One entry per token of the stream:
    gathered_places: Tensor  # the `stream_places` of each CP rank in turn
    # One entry per token of the samples:
    token_places: Tensor  # of the token in the stream that stands for it

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.samples), max(map(len, self.samples), default=0)


def pack(
    samples: Sequence[Sample],
    mesh: DeviceMesh,
    device: torch.device,
    rope_class: RopeClass | None = None,
    replayable: bool = False,
) -> PackedBatch:
    """With `rope_class`, sequences that begin alike share that beginning. A replayable one has one of few lengths."""
    sequences, cp = Sequences(samples), mesh.cp_world_size
    stream = Stream.of(sequences, rope_class)
    multiple = (2 * cp if cp > 1 else 1) * (mesh.tp_world_size if mesh.sequence_parallel else 1)
    tree, tokens = stream.tree, stream.tree.token_count
    if replayable:
        multiple = length_step(tokens)
    filler = np.zeros(-tokens % multiple if tokens else multiple, dtype=np.int64)
    extents = sequences.extents[np.searchsorted(sequences.ends, stream.sources, side="right")].tolist()
    if len(filler):
        tree, extents = SegmentTree([*tree.lengths, len(filler)], [*tree.parents, None]), [*extents, 1]
    sources, places = stream.token_sources(), stream.token_places()
    input_ids, positions = (joined([values[sources], filler]) for values in (sequences.input_ids, sequences.positions))
    segments = np.repeat(np.arange(len(tree)), tree.lengths)

    starts, longest = [0, *accumulate(map(len, samples))], max(map(len, samples), default=0)
    labelled = joined([sample.label_rows + starts[index] for index, sample in enumerate(samples)])
    slots = joined([sample.label_rows + index * longest for index, sample in enumerate(samples)])
    rows, targets = places[labelled], joined([sample.targets for sample in samples])
    labels = np.diff(np.searchsorted(labelled, sequences.ends), prepend=0)

    split = ContextSplit(len(input_ids), cp)
    own = split.places(mesh.cp_rank)
    own_labels = np.isin(rows, own)
    arrays = [input_ids[own], positions[own], segments[own], own]
    arrays += [np.searchsorted(own, rows[own_labels]), targets[own_labels], slots[own_labels]]
    arrays += [joined([split.places(rank) for rank in range(cp)]), places]
    layout, tensors = split.layout(tree, mesh.cp_rank, replayable), _in_one_transfer(arrays, device)
    return PackedBatch(samples, stream, sequences.lengths, labels, extents, layout, tree, *tensors)


def length_step(tokens: int) -> int:
    """Rounded up to this, lengths take four values in each doubling."""
    return max(128, (1 << max(tokens - 1, 1).bit_length()) // 8)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without waiting for the device."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _in_one_transfer(arrays: list[np.ndarray], device: torch.device) -> tuple[Tensor, ...]:
    return to_device(joined(arrays), device).split([len(array) for array in arrays])


class ContextSplit:
    """Cuts a stream into 2 x cp chunks. Each rank takes an early and a late one, so attention costs it the same."""

    def __init__(self, length: int, ranks: int) -> None:
        self._chunk = length // (2 * ranks) if ranks > 1 else length
        self._held = [(rank, 2 * ranks - 1 - rank) for rank in range(ranks)] if ranks > 1 else [(0,)]
        gathered = [chunk for chunks in self._held for chunk in chunks]
        self._key_start = {chunk: index * self._chunk for index, chunk in enumerate(gathered)}

    def places(self, rank: int) -> np.ndarray:
        return joined([np.arange(self._chunk) + chunk * self._chunk for chunk in self._held[rank]])

    def layout(self, tree: SegmentTree, rank: int, replayable: bool = False) -> AttentionLayout:
        """This rank's queries, against the keys of all ranks in the order that gathering gives."""
        runs, row = [], 0
        bounds = [(start, start + length) for start, length in zip(tree.starts, tree.lengths, strict=True)]
        for chunk in self._held[rank]:
            for segment, (first, end) in enumerate(bounds):
                start, stop = max(first, chunk * self._chunk), min(end, (chunk + 1) * self._chunk)
                if start < stop:
                    seen = [*(bounds[ancestor] for ancestor in lineage(tree, segment)[:-1]), (first, stop)]
                    keys = tuple(own for span in seen for own in self._key_ranges(*span))
                    runs.append(QueryRun(row, stop - start, keys))
                    row += stop - start
        return AttentionLayout(runs, replayable=replayable)

    def _key_ranges(self, start: int, stop: int) -> tuple[tuple[int, int], ...]:
        ranges = []
        while start < stop:
            chunk, offset = divmod(start, self._chunk)
            length = min(stop - start, self._chunk - offset)
            ranges.append((self._key_start[chunk] + offset, length))
            start += length
        return tuple(ranges)
