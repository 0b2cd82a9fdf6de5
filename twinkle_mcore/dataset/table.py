"""Immutable sequences of rows: those that hold them, and views of others that copy nothing."""

import hashlib
import pickle
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa

from twinkle_mcore.dataset.arrow_nulls import null_remover

BATCH_ROWS = 1000
_SCHEMA = pa.schema({"origin": pa.large_string(), "row": pa.large_binary()})


class Record(NamedTuple):
    """A row and where it came from, such as 'train.jsonl, line 7'."""

    origin: str
    row: dict[str, Any]


class Table(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: Sequence[int]) -> list[Record]:
        """Fresh copies of those rows."""

    def __iter__(self) -> Iterator[Record]:
        for batch in self.batches():
            yield from batch

    def ranges(self) -> list[range]:
        return [range(len(self))[start : start + BATCH_ROWS] for start in range(0, len(self), BATCH_ROWS)]

    def batches(self) -> Iterator[list[Record]]:
        return map(self.take, self.ranges())

    def select(self, indices: Sequence[int] | np.ndarray) -> "Table":
        return Selection(self, np.asarray(indices, np.int64))

    def lengths(self) -> np.ndarray:
        """The tokens in each row."""
        return np.fromiter(map(token_count, self), np.int64, len(self))

    def digest(self) -> bytes:
        """A hash of the rows, wherever they came from."""
        digest = hashlib.sha256()
        for record in self:
            digest.update(pickle.dumps(record.row))
        return digest.digest()


def token_count(record: Record) -> int:
    if record.row.get("input_ids") is not None:
        return len(record.row["input_ids"])
    raise ValueError(f"{record.origin} has no 'input_ids': call encode() first. Preference pairs cannot be packed.")


class RowTable(Table):
    """Rows of any shape in a `datasets` table.

    Each row is one opaque cell. With a column per field, Arrow would give all rows one type: it would read '2024-01-02'
    as a time, turn 1 into 1.0, and give every tool call the arguments of all the others. The cells are pickles that
    this process made and that never reach a disk.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        chunks = [
            pa.record_batch([[r.origin for r in chunk], [pickle.dumps(r.row) for r in chunk]], schema=_SCHEMA)
            for chunk in batched(records, BATCH_ROWS)
        ]
        # Without a fingerprint, datasets would hash the whole table for a cache that is not used.
        self._cells = datasets.Dataset(pa.Table.from_batches(chunks, _SCHEMA), fingerprint=uuid.uuid4().hex)

    def __len__(self) -> int:
        return len(self._cells)

    def take(self, indices: Sequence[int]) -> list[Record]:
        cells = self._cells[indices]
        return list(map(Record, cells["origin"], map(pickle.loads, cells["row"])))

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for chunk in self._cells.data.column("row").chunks:
            digest.update(chunk.buffers()[2])
        return digest.digest()


class TypedTable(Table):
    """A Hugging Face dataset, left where it is, which is usually a memory-mapped file."""

    def __init__(self, rows: datasets.Dataset, name: str) -> None:
        self._rows, self._name = rows.with_format(None), name

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, indices: Sequence[int]) -> list[Record]:
        columns, clean = self._rows[indices], null_remover(pa.struct(self._rows.data.schema))
        return [
            Record(f"{self._name}, row {index + 1}", clean({name: values[place] for name, values in columns.items()}))
            for place, index in enumerate(indices)
        ]


class Selection(Table):
    def __init__(self, source: Table, indices: np.ndarray) -> None:
        self._source, self._indices = source, indices

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, indices: Sequence[int]) -> list[Record]:
        return self._source.take(self._indices[indices].tolist())

    def lengths(self) -> np.ndarray:
        if isinstance(self._source, Computed):  # The rows that were left out may be the ones that fail.
            return super().lengths()
        return self._source.lengths()[self._indices]


class Concatenation(Table):
    def __init__(self, sources: Sequence[Table]) -> None:
        self._sources = sources
        self._starts = np.cumsum([0, *map(len, sources)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Sequence[int]) -> list[Record]:
        wanted = np.asarray(indices, np.int64)
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        taken = {
            owner: iter(self._sources[owner].take((wanted[owners == owner] - self._starts[owner]).tolist()))
            for owner in set(owners.tolist())
        }
        return [next(taken[owner]) for owner in owners.tolist()]

    def lengths(self) -> np.ndarray:
        return np.concatenate([source.lengths() for source in self._sources])


class Computed(Table):
    """Runs a step, which gives one row for each row, whenever rows are read."""

    def __init__(self, source: Table, step: Callable[[list[Record]], list[Record]]) -> None:
        self._source, self._step = source, step

    def __len__(self) -> int:
        return len(self._source)

    def take(self, indices: Sequence[int]) -> list[Record]:
        records = self._step(self._source.take(indices))
        if len(records) != len(indices):
            raise ValueError("A step of a LazyDataset changed the number of rows: use Dataset or IterableDataset.")
        return records
