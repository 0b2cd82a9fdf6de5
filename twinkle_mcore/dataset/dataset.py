"""`Dataset`: load, transform, encode and mix rows."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from twinkle_mcore.dataset.files import write_file
from twinkle_mcore.dataset.row_formats import to_trajectory
from twinkle_mcore.dataset.sources import DatasetMeta, load_table
from twinkle_mcore.dataset.table import Record, RowTable
from twinkle_mcore.preprocessor import PREPROCESSORS, Row, RowError, to_columns, to_rows
from twinkle_mcore.runtime.components import build_component
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.template import TEMPLATES, Template
from twinkle_mcore.template.template import Encoded


@dataclass
class _Part:
    """The rows of one source, or of several after they are mixed."""

    name: str
    meta: DatasetMeta | None
    table: RowTable


class Dataset:
    """A sequence of dict rows. Every method changes it in place."""

    def __init__(self, dataset_meta: DatasetMeta | None = None) -> None:
        self.template: Template | None = None
        self._parts: list[_Part] = []
        if dataset_meta is not None:
            self.add_dataset(dataset_meta)

    def __len__(self) -> int:
        return len(self._table) if self._parts else 0

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self._table[position] for position in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Row {index} is out of range for a dataset of {len(self)} rows.")
        return self._table[operator.index(index)]

    def __iter__(self) -> Iterator[Row]:
        return (record.row for record in (self._table if self._parts else ()))

    def add_dataset(self, dataset_meta: DatasetMeta) -> None:
        """Load another source. It stays apart, for `map` and `filter`, until `mix_dataset`."""
        if not isinstance(dataset_meta, DatasetMeta):
            raise TypeError(f"Expected a DatasetMeta, not {type(dataset_meta).__name__}.")
        self._parts.append(_Part(dataset_meta.name, dataset_meta, load_table(dataset_meta)))

    def rename_columns(self, names: Mapping[str, str]) -> None:
        """Give columns the names by which `encode` knows them."""
        if names:
            self._rewrite(
                None,
                "rename_columns",
                lambda table: (Record(at, {names.get(k, k): v for k, v in row.items()}) for at, row in table),
            )

    def hold_out(self, size: float, seed: int = 42) -> "Dataset":
        """Move a random share (below 1) or number of the rows into a new dataset."""
        total = sum(len(part.table) for part in self._select(None))
        chosen = np.random.RandomState(seed).permutation(total) < (max(1, round(size * total)) if size < 1 else size)
        held = Dataset()
        held.template = self.template
        for part in self._parts:
            mine, chosen = chosen[: len(part.table)], chosen[len(part.table) :]
            held._parts.append(_Part(part.name, part.meta, part.table.select(np.flatnonzero(mine).tolist())))
            part.table = part.table.select(np.flatnonzero(~mine).tolist())
        return held

    def mix_dataset(self, interleave: bool = True, weights: list[float] | None = None, seed: int = 42) -> None:
        """Join the sources, taking a row from each in turn or one source after another."""
        parts = self._select(None)
        for part, weight in zip(parts, weights or [1] * len(parts), strict=True):
            if weight != 1:
                order = np.random.RandomState(seed).permutation(len(part.table))
                part.table = part.table.select(np.resize(order, max(1, round(weight * len(order)))).tolist())
        if len(parts) == 1:
            return
        table = RowTable.concatenate([part.table for part in parts])
        if interleave:
            ends = accumulate(len(part.table) for part in parts)
            ranges = [range(end - len(part.table), end) for part, end in zip(parts, ends, strict=True)]
            table = table.select([index for turn in zip_longest(*ranges) for index in turn if index is not None])
        self._parts = [_Part(" + ".join(part.name for part in parts), None, table)]

    def set_template(self, template_func: str | type[Template] | Template, **options: Any) -> None:
        """Choose the template for `encode` and `check`. `options` go to its constructor."""
        self.template = build_component(template_func, TEMPLATES, "template", **options)

    def map(
        self, preprocess_func: Any, dataset_meta: DatasetMeta | None = None, init_args: Mapping[str, Any] | None = None
    ) -> None:
        """Apply a function from a dict of columns to a dict of columns, to one source or to all."""
        function = build_component(preprocess_func, PREPROCESSORS, "preprocessor", **(init_args or {}))
        self._rewrite(
            dataset_meta,
            "map",
            lambda table: (record for batch in table.batches() for record in _map_batch(function, batch)),
        )

    def filter(
        self, filter_func: Any, dataset_meta: DatasetMeta | None = None, init_args: Mapping[str, Any] | None = None
    ) -> None:
        """Keep the rows for which the function is true, in one source or in all."""
        keep = build_component(filter_func, {}, "filter", **(init_args or {}))
        self._rewrite(dataset_meta, "filter", lambda table: (record for record in table if keep(record.row)))

    def encode(self, add_generation_prompt: bool = False) -> None:
        """Add the token fields to every row. With `add_generation_prompt` the last answer is withheld."""
        template = self._require_template()
        chats = too_long = unlabelled = 0

        def encoded(table: RowTable) -> Iterator[Record]:
            nonlocal chats, too_long, unlabelled
            for record, outcome in _try_encode(template, table, add_generation_prompt):
                if outcome.error:
                    raise ValueError(f"{record.origin}: {outcome.error}")
                chats += 1
                too_long += outcome.too_long
                for feature in outcome.features:
                    unlabelled += not any(feature["completion_mask"])
                    yield Record(record.origin, dict(feature))

        parts = self._select(None)
        tables = [RowTable.from_records(encoded(part.table)) for part in parts]
        rows = sum(map(len, tables))
        name = " + ".join(part.name for part in parts)
        if not rows:
            cause = f"all {chats} chats are over max_length={template.max_length}" if chats else "it is empty"
            raise ValueError(f"No row of {name} is left to encode: {cause}.")
        if unlabelled == rows and not add_generation_prompt:
            cause = f"max_length={template.max_length} cuts off" if too_long else "no chat has"
            raise ValueError(f"{name} has no labelled token: {cause} the assistant's answer.")
        template.log_truncation(too_long, chats)
        if unlabelled and not add_generation_prompt:
            get_logger().warning(f"{unlabelled} of {rows} rows have no labelled token and will teach nothing.")
        for part, table in zip(parts, tables, strict=True):
            part.table = table

    def check(self) -> None:
        """Drop the rows that cannot be encoded, and log how many and the first cause."""
        template = self._require_template()

        def encodable(table: RowTable) -> Iterator[Record]:
            is_first_fault = True
            for record, outcome in _try_encode(template, table, add_generation_prompt=False):
                if outcome.features:
                    yield record
                elif is_first_fault:
                    is_first_fault = False
                    get_logger().warning(f"Dropping {record.origin}: {outcome.error or 'over max_length.'}")

        self._rewrite(None, "check", encodable)

    def save_as(self, output_path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write the rows as jsonl, json, csv or parquet; by default as the extension says."""
        path = Path(output_path).expanduser()
        write_file(self, path, (format or path.suffix.removeprefix(".")).lower())

    @property
    def _table(self) -> RowTable:
        if len(self._parts) > 1:
            raise ValueError(f"The dataset has {len(self._parts)} sources: call mix_dataset() before reading it.")
        return self._select(None)[0].table

    def _select(self, meta: DatasetMeta | None) -> list[_Part]:
        if not self._parts:
            raise ValueError("The dataset has no source: pass a DatasetMeta or call add_dataset().")
        if meta is None:
            return self._parts
        parts = [part for part in self._parts if part.meta is meta] or [p for p in self._parts if p.meta == meta]
        if not parts:
            raise ValueError(f"{meta.name} is not a source of this dataset, or has already been mixed.")
        return parts

    def _require_template(self) -> Template:
        if self.template is None:
            raise ValueError("The dataset has no template: call set_template('Template', model_id=...) first.")
        return self.template

    def _rewrite(self, meta: DatasetMeta | None, step: str, rewrite: Callable[[RowTable], Iterable[Record]]) -> None:
        """Replace the rows of the chosen sources; if one fails, none changes."""
        parts = self._select(meta)
        tables = [RowTable.from_records(rewrite(part.table)) for part in parts]
        for part, table in zip(parts, tables, strict=True):
            if len(table) < len(part.table):
                dropped = len(part.table) - len(table)
                get_logger().info(f"{step}() dropped {dropped} of the {len(part.table)} rows of {part.name}.")
            part.table = table


def _map_batch(function: Callable[..., Any], batch: list[Record]) -> list[Record]:
    columns = to_columns([record.row for record in batch])
    names = list(columns)
    try:
        result = function(columns)
    except RowError as error:
        raise ValueError(f"{batch[error.index].origin}: {error}") from None
    if not isinstance(result, Mapping):
        raise TypeError(f"A map function must return a dict of columns, not {type(result).__name__}.")
    rows = to_rows(result) if result else [{} for _ in batch]
    if len(rows) == len(batch):
        return [Record(origin, _updated(row, new, names)) for (origin, row), new in zip(batch, rows, strict=True)]
    if missing := [name for name in names if name not in result]:
        raise ValueError(f"A map function that changes the number of rows must return every column; {missing} are not.")
    return [Record(f"a row mapped from the batch at {batch[0].origin}", row) for row in rows]


def _updated(row: Row, new: Row, columns: list[str]) -> Row:
    """Merge a map's result into its row, without the None that stood in for the keys that the row lacked."""
    return row | {name: value for name, value in new.items() if value is not None or name in row or name not in columns}


def _try_encode(template: Template, table: RowTable, add_generation_prompt: bool) -> Iterator[tuple[Record, Encoded]]:
    for batch in table.batches():
        trajectories, faults = [], {}
        for index, record in enumerate(batch):
            try:
                trajectories.append(to_trajectory(record.row, withhold_answer=add_generation_prompt))
            except ValueError as error:
                faults[index] = Encoded([], error=error)
        outcomes = iter(template.try_encode(trajectories, add_generation_prompt))
        for index, record in enumerate(batch):
            yield record, faults[index] if index in faults else next(outcomes)
