"""`Dataset` and `LazyDataset`: rows with a length and indexing."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from twinkle_mcore.dataset.base import BaseDataset, Part
from twinkle_mcore.dataset.encoded import encode_table, tokenize_table
from twinkle_mcore.dataset.encoder import RowEncoder, RunningEncoder, Tally
from twinkle_mcore.dataset.sources import DatasetMeta, load_table
from twinkle_mcore.dataset.steps import Step
from twinkle_mcore.dataset.table import Computed, Concatenation, RowTable, Table
from twinkle_mcore.preprocessor import Row
from twinkle_mcore.runtime.checks import positive_int
from twinkle_mcore.runtime.components import build_component
from twinkle_mcore.runtime.log import get_logger


class Dataset(BaseDataset[Table]):
    """A sequence of dict rows. Every method changes it in place; if one fails, nothing changes."""

    _encoding_processes: int | None = None

    def __len__(self) -> int:
        return len(self._rows) if self._parts else 0

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.__getitems__(range(len(self))[index])
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        """Many rows in one read; torch's loader looks for this."""
        size, places = len(self), [operator.index(index) for index in indices]
        for place in places:
            if not -size <= place < size:
                raise IndexError(f"Row {place} is out of range for a dataset of {size} rows.")
        return [record.row for record in self._rows.take([place % size for place in places])] if places else []

    def __iter__(self) -> Iterator[Row]:
        return (record.row for record in (self._rows if self._parts else ()))

    def lengths(self) -> np.ndarray:
        """The number of tokens in each encoded row."""
        return self._rows.lengths()

    def origin(self, index: int) -> str:
        """Where a row came from, such as 'train.jsonl, line 7'."""
        return self._rows.take([range(len(self))[index]])[0].origin

    def rename_columns(self, names: Mapping[str, str], dataset_meta: DatasetMeta | None = None) -> None:
        seen: dict[str, None] = {}
        for record in (record for part in self._select(dataset_meta) for record in part.rows):
            seen.update(dict.fromkeys(str(name).lower() for name in record.row))
            if all(name.lower() in seen for name in names):
                return super().rename_columns(names, dataset_meta)
        if missing := [name for name in names if name.lower() not in seen]:
            raise ValueError(f"{self._name} has no column {missing[0]!r} to rename, only {list(seen)}.")

    def filter(
        self, filter_func: Any, dataset_meta: DatasetMeta | None = None, init_args: Mapping[str, Any] | None = None
    ) -> None:
        """Keep the rows for which the function is true, in one source or in all."""
        keep = build_component(filter_func, {}, "filter", **(init_args or {}))
        parts = self._select(dataset_meta)
        kept = [part.rows.select([at for at, record in enumerate(part.rows) if keep(record.row)]) for part in parts]
        _replace(parts, kept, "filter")

    def encode(
        self,
        add_generation_prompt: bool = False,
        *,
        keep_rejected: bool = True,
        skip_bad_rows: bool = False,
        num_proc: int | None = None,
    ) -> None:
        """Add the token fields to every row. With `add_generation_prompt` the last answer is withheld."""
        encoder = RowEncoder(self._require_template(), add_generation_prompt, keep_rejected, skip_bad_rows)
        workers = self._encoding_processes if num_proc is None else positive_int("num_proc", num_proc)
        results = [encode_table(part.rows, encoder, workers) for part in self._select(None)]
        total = Tally()
        for _, tally in results:
            total += tally
        encoder.check_usable(total, self._name)
        encoder.log(total)
        for part, (table, _) in zip(self._parts, results, strict=True):
            part.rows = table

    def check(self, add_generation_prompt: bool = False) -> None:
        """Drop the rows that cannot be encoded, and log how many and the first cause."""
        encoder = RowEncoder(self._require_template(), add_generation_prompt, skip_bad_rows=True)
        kept = []
        for part in self._select(None):
            encoded, tally = tokenize_table(part.rows, encoder)
            if tally.first_fault:
                get_logger().warning(f"Dropping {tally.first_fault}")
            kept.append(part.rows.select(np.unique(encoded.source_rows)))
        _replace(self._parts, kept, "check")

    def hold_out(self, size: float, seed: int = 42) -> Self:
        """Move a random share (below 1) or number of the rows into a new dataset with the same template."""
        total = sum(len(part.rows) for part in self._select(None))
        count = max(1, round(size * total)) if 0 < size < 1 else size
        if not 0 < count < total or count != int(count):
            raise ValueError(f"Cannot hold out {size:g} of {total} rows: give a share below 1, or a smaller number.")
        chosen = np.random.RandomState(seed).permutation(total) < count
        held = type(self)()
        held.template = self.template
        for part in self._parts:
            its, chosen = np.split(chosen, [len(part.rows)])
            held._parts.append(Part(part.name, part.meta, part.rows.select(np.flatnonzero(its))))
            part.rows = part.rows.select(np.flatnonzero(~its))
        return held

    def mix_dataset(self, interleave: bool = True, *, weights: Sequence[float] | None = None, seed: int = 42) -> None:
        """Join the sources, spread evenly through each other or one after another.

        Each row appears once, or as often as its source's weight says; `seed` draws the rows for a fraction.
        """
        parts = self._select(None)
        weights = [1] * len(parts) if weights is None else list(weights)
        if len(weights) != len(parts) or not all(0 < weight < math.inf for weight in weights):
            raise ValueError(f"weights must be {len(parts)} numbers above 0, one for each source, not {weights}.")
        tables = [_weighted(part, weight, seed) for part, weight in zip(parts, weights, strict=True)]
        if len(parts) == 1:
            parts[0].rows = tables[0]
            return
        table: Table = Concatenation(tables)
        if interleave:
            progress = np.concatenate([np.arange(len(rows)) / max(len(rows), 1) for rows in tables])
            table = table.select(np.argsort(progress, kind="stable"))
        self._parts = [Part(self._name, None, table)]

    def _open(self, meta: DatasetMeta) -> Table:
        return load_table(meta)

    def _apply(self, meta: DatasetMeta | None, method: str, step: Step) -> None:
        parts = self._select(meta)
        tables = [RowTable(record for batch in part.rows.batches() for record in step(batch)) for part in parts]
        _replace(parts, tables, method)


class LazyDataset(Dataset):
    """Maps and encodes a row each time it is read, so training starts at once. No step may add or drop rows."""

    def encode(
        self,
        add_generation_prompt: bool = False,
        *,
        keep_rejected: bool = True,
        skip_bad_rows: bool = False,
        num_proc: int | None = None,
    ) -> None:
        template = self._require_template()
        refused = {
            f"truncation_strategy={template.truncation_strategy!r}": template.truncation_strategy
            in ("split", "delete"),
            "each_turn": template.each_turn,
            "skip_bad_rows": skip_bad_rows,
            "num_proc": num_proc is not None,
        }
        if option := next((option for option, is_given in refused.items() if is_given), None):
            raise ValueError(
                f"A LazyDataset encodes row by row as it is read, so it cannot take {option}: use Dataset."
            )
        self._apply(None, "encode", RunningEncoder(RowEncoder(template, add_generation_prompt, keep_rejected)))

    def _apply(self, meta: DatasetMeta | None, method: str, step: Step) -> None:
        for part in self._select(meta):
            part.rows = Computed(part.rows, step)


def _replace(parts: list[Part[Table]], tables: Sequence[Table], method: str) -> None:
    for part, table in zip(parts, tables, strict=True):
        if (dropped := len(part.rows) - len(table)) > 0:
            get_logger().info(f"{method}() dropped {dropped} of the {len(part.rows)} rows of {part.name}.")
        part.rows = table


def _weighted(part: Part[Table], weight: float, seed: int) -> Table:
    size = len(part.rows)
    if weight == 1 or not size:
        return part.rows
    passes, rest = divmod(max(1, round(weight * size)), size)
    get_logger().info(f"With the weight {weight:g}, the {size} rows of {part.name} become {passes * size + rest}.")
    drawn = np.sort(np.random.RandomState(seed).permutation(size)[:rest])
    return part.rows.select(np.concatenate([np.tile(np.arange(size), passes), drawn]))
