"""Datasets whose rows hold several whole samples, for loops that want rows of nearly one length."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched, chain, islice
from numbers import Number

import numpy as np

from twinkle_mcore.dataset.bins import fill_bins
from twinkle_mcore.dataset.dataset import Dataset
from twinkle_mcore.dataset.sources import DatasetMeta
from twinkle_mcore.dataset.stream import IterableDataset, Stream
from twinkle_mcore.dataset.table import Record, Table, token_count
from twinkle_mcore.preprocessor import to_columns
from twinkle_mcore.runtime.checks import positive_int
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.template import Template

DEFAULT_CAPACITY = 2048
_TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", "position_ids", "completion_mask")
_MEDIA_FIELDS = ("images", "videos", "audios")


class PackingDataset(Dataset):
    """After `encode()`, `pack_dataset()` bins the samples into rows of at most the template's `max_length`."""

    def __init__(self, dataset_meta: DatasetMeta | None = None, packing_num_proc: int = 1) -> None:
        # Packing takes a moment in one process, so the processes go to encoding, which by default has every core.
        if positive_int("packing_num_proc", packing_num_proc) > 1:
            self._encoding_processes = packing_num_proc
        super().__init__(dataset_meta)

    def pack_dataset(self) -> None:
        table, capacity = self._rows, _capacity(self.template)
        if isinstance(table, _PackedTable):
            raise ValueError("The dataset is already packed.")
        lengths = table.lengths()
        if not len(lengths):
            raise ValueError(f"{self._name} has no rows to pack.")
        _fitting_length(table.take([int(lengths.argmax())])[0], capacity)
        bins = fill_bins(lengths.tolist(), capacity)
        fill = lengths.sum() / (len(bins) * capacity)
        get_logger().info(f"Packed {len(lengths)} samples into {len(bins)} rows of {capacity} tokens, {fill:.1%} full.")
        self._parts[0].rows = _PackedTable(table, bins, lengths)


class IterablePackingDataset(IterableDataset):
    """Packs a stream, choosing among `packing_interval` new samples at a time. With `cyclic` it never ends."""

    def __init__(
        self, dataset_meta: DatasetMeta | None = None, packing_interval: int = 1000, cyclic: bool = False
    ) -> None:
        self._interval = positive_int("packing_interval", packing_interval)
        self._cyclic = cyclic
        self._is_packed = False
        super().__init__(dataset_meta)

    def pack_dataset(self) -> None:
        if self._is_packed:
            raise ValueError("The dataset is already packed.")
        stream = partial(_repeated, self._rows) if self._cyclic else self._rows
        self._parts[0].rows = partial(_packed_stream, stream, _capacity(self.template), self._interval)
        self._is_packed = True


class _PackedTable(Table):
    """Holds only which samples share a row, and joins them when it is read."""

    def __init__(self, samples: Table, bins: list[list[int]], lengths: np.ndarray) -> None:
        self._samples = samples
        self._members = np.fromiter(chain.from_iterable(bins), np.int64, len(samples))
        self._bounds = np.cumsum([0, *map(len, bins)])
        self._lengths = np.add.reduceat(lengths[self._members], self._bounds[:-1])

    def __len__(self) -> int:
        return len(self._lengths)

    def take(self, indices: Sequence[int]) -> list[Record]:
        bins = [self._members[self._bounds[index] : self._bounds[index + 1]].tolist() for index in indices]
        samples = iter(self._samples.take(list(chain.from_iterable(bins))))
        return [_joined(list(islice(samples, len(members)))) for members in bins]

    def lengths(self) -> np.ndarray:
        return self._lengths


def _capacity(template: Template | None) -> int:
    return (template.max_length if template else None) or DEFAULT_CAPACITY


def _fitting_length(record: Record, capacity: int) -> int:
    if (length := token_count(record)) > capacity:
        raise ValueError(f"{record.origin}: {length} tokens do not fit in a row of {capacity}. Set max_length.")
    return length


def _joined(samples: list[Record]) -> Record:
    """Fields with a number for each token are concatenated; any other becomes a list with a value for each sample."""
    lengths = [token_count(sample) for sample in samples]
    row = {}
    for name, values in to_columns([sample.row for sample in samples]).items():
        is_per_token = all(
            isinstance(value, list | tuple | np.ndarray) and len(value) == length and isinstance(value[0], Number)
            for value, length in zip(values, lengths, strict=True)
            if length
        )
        if is_per_token and (name in _TOKEN_FIELDS or max(lengths) > 1):
            row[name] = list(chain.from_iterable(values))
        elif name in _TOKEN_FIELDS and name != "position_ids":
            raise ValueError(f"{samples[0].origin}, or a row packed with it, lacks one {name!r} for each token.")
        elif name not in _MEDIA_FIELDS or any(values):
            row[name] = values
    row["position_ids"] = [position for length in lengths for position in range(length)]
    row["length"] = lengths
    return Record(f"the packed row that begins with {samples[0].origin}", row)


def _repeated(stream: Stream) -> Iterator[Record]:
    while first := next(records := stream(), None):
        yield first
        yield from records


def _packed_stream(stream: Stream, capacity: int, interval: int) -> Iterator[Record]:
    waiting: list[Record] = []
    for batch in batched(stream(), interval):
        samples = [*waiting, *batch]
        lengths = [_fitting_length(sample, capacity) for sample in samples]
        bins = fill_bins(lengths, capacity)
        emptiest = min(bins, key=lambda members: sum(lengths[member] for member in members))
        yield from (_joined([samples[member] for member in members]) for members in bins if members is not emptiest)
        waiting = [samples[member] for member in emptiest]
    if waiting:
        yield _joined(waiting)
