"""What `map`, `filter` and `rename_columns` do to a batch of records."""

from collections.abc import Callable, Mapping
from typing import Any

from twinkle_mcore.dataset.row_formats import preferring
from twinkle_mcore.dataset.table import Record
from twinkle_mcore.preprocessor import Row, RowError, to_columns, to_rows

type Step = Callable[[list[Record]], list[Record]]


def map_batch(function: Callable[..., Any], batch: list[Record]) -> list[Record]:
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


def filter_batch(keep: Callable[[Row], Any], batch: list[Record]) -> list[Record]:
    return [record for record in batch if keep(record.row)]


def rename_batch(names: Mapping[str, str], batch: list[Record]) -> list[Record]:
    """Names match in any case. A renamed column takes the place of one that already has its new name."""
    lowered = {old.lower(): new for old, new in names.items()}
    renamed = []
    for origin, row in batch:
        kept = {name: value for name, value in row.items() if str(name).lower() not in lowered}
        moved = {lowered[str(name).lower()]: value for name, value in row.items() if name not in kept}
        merged = kept | {n: v for n, v in moved.items() if v is not None or n not in kept}
        renamed.append(Record(origin, preferring(merged, [n for n, v in moved.items() if v is not None])))
    return renamed
