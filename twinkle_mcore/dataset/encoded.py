"""Encode a whole table, in parallel and through the cache. Only tokens are stored; the rows stay where they are."""

import hashlib
import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from twinkle_mcore import template
from twinkle_mcore.dataset.cache import Chunk, cached_chunks
from twinkle_mcore.dataset.encoder import RowEncoder, Tally
from twinkle_mcore.dataset.table import BATCH_ROWS, Record, RowTable, Table
from twinkle_mcore.dataset.workers import map_in_order, worker_count
from twinkle_mcore.template.tokens import Tokens

_TOKENS = pa.large_list(pa.int32())
# A pair's rejected side is the entry after its chosen one.
_SCHEMA = pa.schema({"row": pa.int64(), "side": pa.int8(), "turn": pa.int32(), "ids": _TOKENS, "labels": _TOKENS})


class EncodedTable(Table):
    def __init__(self, source: Table, encoder: RowEncoder, entries: pa.Table) -> None:
        self._source, self._encoder = source, encoder
        self._ids = entries["ids"]
        # Indexing a whole column would walk through its chunks for every entry.
        self._chunks = list(zip(entries["ids"].chunks, entries["labels"].chunks, strict=True))
        self._chunk_starts = [0, *accumulate(len(ids) for ids, _ in self._chunks)]
        self._turns = entries["turn"].to_numpy()
        firsts = np.flatnonzero(entries["side"].to_numpy() == 0)
        self._bounds = np.append(firsts, len(entries))
        self.source_rows: np.ndarray = entries["row"].to_numpy()[firsts]

    def __len__(self) -> int:
        return len(self.source_rows)

    def take(self, indices: Sequence[int]) -> list[Record]:
        records = self._source.take(self.source_rows[indices].tolist())
        samples = (tuple(map(self._tokens, range(*self._bounds[index : index + 2]))) for index in indices)
        return list(map(self._encoder.with_tokens, records, samples))

    def lengths(self) -> np.ndarray:
        if len(self._ids) > len(self):
            return super().lengths()
        return pc.list_value_length(self._ids).to_numpy()

    def _tokens(self, entry: int) -> Tokens:
        chunk = bisect_right(self._chunk_starts, entry) - 1
        ids, labels = (lists[entry - self._chunk_starts[chunk]].values.to_numpy() for lists in self._chunks[chunk])
        return Tokens(ids, labels, int(self._turns[entry]))


def encode_table(table: Table, encoder: RowEncoder, workers: int | None = None) -> tuple[Table, Tally]:
    if encoder.is_overridden:
        tally = Tally()
        return RowTable(record for batch in table.batches() for record in encoder.records(batch, tally)), tally
    return tokenize_table(table, encoder, workers)


def tokenize_table(table: Table, encoder: RowEncoder, workers: int | None = None) -> tuple[EncodedTable, Tally]:
    def compute() -> Iterator[Chunk]:
        ranges = table.ranges()
        return map_in_order(partial(_encode_range, table, encoder), ranges, workers or worker_count(len(ranges)))

    # A subclass may depend on anything, and a few rows are encoded faster than a tokenizer is hashed.
    is_built_in = type(encoder.template) in template.TEMPLATES.values()
    if is_built_in and len(table) > BATCH_ROWS and datasets.is_caching_enabled():
        chunks = cached_chunks(_key(table, encoder), _SCHEMA, compute)
    else:
        chunks = list(compute())
    tally = Tally()
    for _, text in chunks:
        counts, first_fault = json.loads(text)
        tally += Tally(Counter(counts), first_fault)
    return EncodedTable(table, encoder, pa.Table.from_batches([batch for batch, _ in chunks], _SCHEMA)), tally


def _encode_range(table: Table, encoder: RowEncoder, rows: range) -> Chunk:
    tally = Tally()
    samples = encoder.samples(table.take(rows), tally)
    entries = [(rows[place], side, tokens) for place, sample in samples for side, tokens in enumerate(sample)]
    offsets = np.cumsum([0, *(len(tokens.ids) for _, _, tokens in entries)])

    def lists(arrays: list[np.ndarray]) -> pa.Array:
        return pa.LargeListArray.from_arrays(offsets, np.concatenate([np.empty(0, np.int32), *arrays]))

    columns = [
        [row for row, _, _ in entries],
        [side for _, side, _ in entries],
        [tokens.turn for _, _, tokens in entries],
        lists([tokens.ids for _, _, tokens in entries]),
        lists([tokens.labels for _, _, tokens in entries]),
    ]
    return pa.record_batch(columns, schema=_SCHEMA), json.dumps([tally.counts, tally.first_fault])


def _key(table: Table, encoder: RowEncoder) -> str:
    """Names the result by everything that decides it, so that no entry can go stale."""
    options = (encoder.add_generation_prompt, encoder.keep_rejected, encoder.skip_bad_rows)
    # The log names the first bad row by its file and line.
    origin = table.take([len(table) - 1])[0].origin if encoder.skip_bad_rows else ""
    parts = (table.digest(), origin, options, encoder.template.fingerprint(), _code_version())
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


@cache
def _code_version() -> tuple[str, ...]:
    here = Path(__file__).parent
    files = [*here.glob("*.py"), *here.parent.glob("template/*.py"), here.parent / "preprocessor.py"]
    code = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
    return code, version("transformers"), version("tokenizers"), version("jinja2")
