"""Read data files without guessing at types."""

import csv
import gzip
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from twinkle_mcore.dataset.arrow_nulls import null_remover
from twinkle_mcore.dataset.table import Record
from twinkle_mcore.preprocessor import Row
from twinkle_mcore.runtime.hub import first_line

MAX_LINE_CHARACTERS = 64 * 2**20
MAX_NESTING = 64


class WrittenFloat(float):
    """A number that prints as its file spelled it, so that the answer 2.50 is not trained as 2.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number

    def __str__(self) -> str:
        return self.spelling


def _parse_float(spelling: str) -> float:
    number = float(spelling)
    return number if repr(number) == spelling else WrittenFloat(spelling)


def _unique_keys(pairs: list[tuple[str, Any]]) -> Row:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {repeated!r} appears twice in one object")
    return fields


_DECODER = json.JSONDecoder(parse_float=_parse_float, object_pairs_hook=_unique_keys)
_ARRAY_ADVICE = " A file that is one array needs the extension .json."
_TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"


def format_of(path: Path) -> str:
    """The extension in lower case, without a `.gz` after it."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path) -> Iterator[Record]:
    """Yield the file's rows. Its extension, in either case, names the format."""
    reader = READERS.get(format_of(path))
    if reader is None:
        raise ValueError(f"{path} is not in a format that can be read: use {', '.join(READERS)}.")
    try:
        yield from reader(path)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror or first_line(error)}.") from None
    except (EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {first_line(error)}.") from None


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each line's origin and text."""
    limit, name = MAX_LINE_CHARACTERS, str(path)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    # Undecodable bytes pass as surrogates, so that the error can name their line.
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
            origin = f"{name}, line {number}"
            if len(line) > limit and len(line.removesuffix("\n")) > limit:
                raise ValueError(f"{origin}: the line is longer than {limit:,} characters.")
            if "\0" in line:
                raise ValueError(f"{origin}: the text is not UTF-8, or holds a NUL character. Save it as plain UTF-8.")
            if not line.isascii() and not _is_encodable(line):
                raise ValueError(f"{origin}: the text is not UTF-8. Save the file with that encoding.")
            yield origin, line


def _opening_line(path: Path) -> str:
    return next((line.strip() for _, line in _lines(path) if line.strip()), "")


def _is_encodable(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _read_jsonl(path: Path) -> Iterator[Record]:
    for origin, line in _lines(path):
        # Joining files with `cat` leaves their byte order marks at the starts of lines.
        if text := line.removeprefix("\ufeff").rstrip():
            try:
                value = _parse_json(text, origin)
            except json.JSONDecodeError as error:
                advice = _ARRAY_ADVICE if text.startswith("[") else " Each line must be one whole object."
                raise ValueError(f"{origin}: not valid JSON ({error.msg}: column {error.colno}).{advice}") from None
            yield _json_record(origin, value, text.count("{") + text.count("[") > MAX_NESTING)


def _read_json(path: Path) -> Iterator[Record]:
    """An array of rows, or the JSON Lines that `datasets` and others write under this extension."""
    if not _opening_line(path).startswith("["):
        yield from _read_jsonl(path)
        return
    text = "".join(line for _, line in _lines(path))
    try:
        rows = _parse_json(text, str(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}: column {error.colno}).") from None
    for number, row in enumerate(rows, 1):
        yield _json_record(f"{path}, row {number}", row)


def _parse_json(text: str, origin: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise ValueError(f"{origin}: {_TOO_DEEP}.") from None
    except ValueError as error:
        raise ValueError(f"{origin}: {error}.") from None


def _json_record(origin: str, value: Any, may_be_too_deep: bool = True) -> Record:
    if not isinstance(value, dict):
        advice = _ARRAY_ADVICE if isinstance(value, list) else ""
        raise ValueError(f"{origin}: a row must be a JSON object, not {json.dumps(value)[:30]}.{advice}")
    if not may_be_too_deep:
        return Record(origin, value)
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return Record(origin, value)
    raise ValueError(f"{origin}: {_TOO_DEEP}.")


def _read_csv(path: Path) -> Iterator[Record]:
    """Cells under a header, which also shows what separates them. Every cell stays a string."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    heading = _opening_line(path)
    if heading.strip('"').lower().startswith("sep="):
        raise ValueError(f"{path} opens with Excel's {heading[:8]!r} line. Delete it: the header must come first.")
    marks = "\t,;|" if format_of(path) == ".tsv" else ",\t;|"
    unquoted = "".join(heading.split('"')[::2])
    separator = next((mark for mark in marks if mark in unquoted), marks[0])
    # A space after a separator belongs to the cell, unless the header has such spaces too.
    lines = (line for _, line in _lines(path))
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=f"{separator} " in unquoted)
    header: list[str] = []
    origin = f"{path}, line 1"
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not header:
                header = [cell.strip() for cell in cells]
                if any(count > 1 for name, count in Counter(header).items() if name):
                    raise csv.Error("the header repeats a name")
            elif len(cells) == len(header):
                yield Record(origin, dict(zip(header, cells, strict=True)))
            else:
                raise csv.Error(f"{len(cells)} cells under a header of {len(header)}; the header must come first")
            origin = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(f"{origin}: not a valid table with {separator!r} between its cells ({error}).") from None


def _read_text(path: Path) -> Iterator[Record]:
    return (Record(origin, {"text": line.removesuffix("\n")}) for origin, line in _lines(path) if line.strip())


def _read_parquet(path: Path) -> Iterator[Record]:
    try:
        file = pq.ParquetFile(path)
        clean = null_remover(pa.struct(file.schema_arrow))
        rows = (clean(row) for batch in file.iter_batches(1000) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(f"{path}, row {number}", row)
    except pa.ArrowException as error:
        raise ValueError(f"{path} is not valid Parquet: {first_line(error)}") from None


READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
