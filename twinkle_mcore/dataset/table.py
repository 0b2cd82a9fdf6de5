"""Rows of any shape in a `datasets` table."""

import pickle
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple, Self

import datasets
import pyarrow as pa

_BATCH_ROWS = 1000
_SCHEMA = pa.schema({"origin": pa.large_string(), "row": pa.large_binary()})


class Record(NamedTuple):
    """A row and where it came from, such as 'train.jsonl, line 7'."""

    origin: str
    row: dict[str, Any]


class RowTable:
    """An immutable sequence of records.

    Each row is one opaque cell. With a column per field, Arrow would give all rows one type: it would read '2024-01-02'
    as a time, turn 1 into 1.0, and give every tool call the arguments of all the others. The cells are pickles that
    this process made and that never reach a disk.
    """

    def __init__(self, cells: datasets.Dataset) -> None:
        self._cells = cells

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> Self:
        chunks = [
            pa.record_batch([[r.origin for r in chunk], [pickle.dumps(r.row) for r in chunk]], schema=_SCHEMA)
            for chunk in batched(records, _BATCH_ROWS)
        ]
        # Without a fingerprint, datasets would hash the whole table for a cache that is not used.
        return cls(datasets.Dataset(pa.Table.from_batches(chunks, _SCHEMA), fingerprint=uuid.uuid4().hex))

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        return cls(datasets.concatenate_datasets([table._cells for table in tables]))

    def select(self, indices: Sequence[int]) -> Self:
        return type(self)(self._cells.select(indices, keep_in_memory=True, new_fingerprint=uuid.uuid4().hex))

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return pickle.loads(self._cells[index]["row"])

    def __iter__(self) -> Iterator[Record]:
        for batch in self.batches():
            yield from batch

    def batches(self) -> Iterator[list[Record]]:
        for cells in self._cells.iter(_BATCH_ROWS):
            yield list(map(Record, cells["origin"], map(pickle.loads, cells["row"])))
