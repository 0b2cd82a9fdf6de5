"""Write rows to a data file."""

import csv
import json
import os
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from twinkle_mcore.preprocessor import Row, to_columns
from twinkle_mcore.runtime.hub import first_line


def write_file(rows: Iterable[Row], path: Path, format: str) -> None:
    """Write the rows so that the file appears whole or not at all, even if several ranks write it at once."""
    if format not in _WRITERS:
        raise ValueError(f"Cannot write the format {format!r}. Choose one of {', '.join(_WRITERS)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        _WRITERS[format](rows, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_jsonl(rows: Iterable[Row], path: Path) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(_to_json(row) + "\n" for row in rows)


def _write_json(rows: Iterable[Row], path: Path) -> None:
    path.write_text("[\n" + ",\n".join(map(_to_json, rows)) + "\n]\n", encoding="utf-8")


def _write_csv(rows: Iterable[Row], path: Path, separator: str = ",") -> None:
    columns = to_columns(list(rows))
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(columns)
        for cells in zip(*columns.values(), strict=True):
            writer.writerow(_to_json(cell) if isinstance(cell, dict | list | tuple) else cell for cell in cells)


def _write_parquet(rows: Iterable[Row], path: Path) -> None:
    try:
        pq.write_table(pa.table(to_columns(list(rows))), path)
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(
            f"Parquet needs one type per column; use jsonl for these rows ({first_line(error)})."
        ) from None


_WRITERS: dict[str, Callable[[Iterable[Row], Path], None]] = {
    "jsonl": _write_jsonl,
    "json": _write_json,
    "csv": _write_csv,
    "tsv": partial(_write_csv, separator="\t"),
    "parquet": _write_parquet,
}
