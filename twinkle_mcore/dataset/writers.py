"""Write rows to a data file."""

import csv
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from twinkle_mcore.dataset.files import WrittenFloat
from twinkle_mcore.dataset.row_formats import KNOWN_COLUMNS, TURN_COLUMNS
from twinkle_mcore.preprocessor import Row, to_columns
from twinkle_mcore.runtime.hub import first_line

# A spreadsheet runs a cell that opens with one of these signs, unless it is only a number or the sign alone.
_FORMULA = re.compile(r"\s*(?![+-]\d+(?:\.\d+)?(?:[eE][+-]?\d+)?\Z)[=+\-@]\s*\S")
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_SEPARATORS = {"csv": ",", "tsv": "\t"}


def write_file(rows: Iterable[Row], path: Path, format: str, allow_formulas: bool = False) -> None:
    """Write the rows so that the file appears whole or not at all, even if several ranks write it at once."""
    writers: dict[str, Callable[[Iterable[Row], Path], None]] = {
        "jsonl": _write_jsonl,
        "json": _write_json,
        **{name: partial(_write_table, mark, allow_formulas) for name, mark in _SEPARATORS.items()},
        "parquet": _write_parquet,
    }
    if format not in writers:
        raise ValueError(f"Cannot write the format {format!r}. Choose one of {', '.join(writers)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        writers[format](rows, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _to_json(value: Any) -> str:
    """As `json.dumps`, which cannot be told to keep a number's spelling."""
    if isinstance(value, WrittenFloat):
        return value.spelling
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_to_json(str(key))}: {_to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple) and set(map(type, value)) - {int}:  # Token ids are many.
        return "[" + ", ".join(map(_to_json, value)) + "]"
    return _ENCODER.encode(value)


def _write_jsonl(rows: Iterable[Row], path: Path) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(_to_json(row) + "\n" for row in rows)


def _write_json(rows: Iterable[Row], path: Path) -> None:
    path.write_text("[\n" + ",\n".join(map(_to_json, rows)) + "\n]\n", encoding="utf-8")


def _write_table(separator: str, allow_formulas: bool, rows: Iterable[Row], path: Path) -> None:
    columns = to_columns(list(rows))
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        for number, values in enumerate([list(columns), *zip(*columns.values(), strict=True)]):
            for name, value in zip(columns, values, strict=True):
                if problem := _unfit_for_a_cell(str(name), value, allow_formulas):
                    raise ValueError(f"{f'Row {number}' if number else 'The header'}, column {name!r}: {problem}.")
            writer.writerow(_to_json(cell) if isinstance(cell, dict | list | tuple | bool) else cell for cell in values)


def _unfit_for_a_cell(column: str, value: Any, allow_formulas: bool) -> str | None:
    """Escaping would change the text that is trained on, so such a value is refused."""
    if isinstance(value, dict | list | tuple) and column.lower() in TURN_COLUMNS:
        return "a table would give these messages back as one text. Save as jsonl"
    if not isinstance(value, str):
        return None
    if "\r" in value or "\0" in value:
        return "a table does not keep a carriage return or a NUL character. Save as jsonl"
    if not allow_formulas and _FORMULA.match(value):
        return (
            f"a spreadsheet would run {value[:20]!r} as a formula. "
            "Save as jsonl, or pass allow_formulas=True if only programs will read the file"
        )
    return None


def _write_parquet(rows: Iterable[Row], path: Path) -> None:
    columns = to_columns(list(rows))
    try:
        table = pa.table(columns)
        for name, values in columns.items():
            is_trained = name.lower() in KNOWN_COLUMNS and "double" in str(table[name].type)
            if is_trained and (lost := _numbers(values) - _numbers(table[name].to_pylist())):
                raise pa.ArrowInvalid(f"the number {min(lost)} in {name!r} would be spelled differently")
        pq.write_table(table, path)
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(
            f"Parquet needs one type per column; use jsonl for these rows ({first_line(error)})."
        ) from None


def _numbers(value: Any) -> set[str]:
    """Those inside it, as they would be trained."""
    if isinstance(value, dict | list | tuple):
        return set().union(*map(_numbers, value.values() if isinstance(value, dict) else value))
    return {str(value)} if isinstance(value, int | float) else set()
