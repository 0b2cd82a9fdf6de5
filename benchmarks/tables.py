"""Markdown tables that also read well in a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any


def markdown(formats: Mapping[str, str], rows: Sequence[Mapping[str, Any]]) -> str:
    """`formats` has each column's title and format. Text, with the format "s", is set to the left."""

    def cell(value: Any, spec: str) -> str:
        return "" if value is None else value if isinstance(value, str) else format(value, spec)

    columns = []
    for title, spec in formats.items():
        cells = [cell(row.get(title), spec) for row in rows]
        width = max(4, *map(len, [title, *cells]))
        align, rule = (str.ljust, "-" * width) if spec == "s" else (str.rjust, "-" * (width - 1) + ":")
        columns.append([align(text, width) for text in (title, rule, *cells)])
    return "\n".join("| " + " | ".join(line) + " |" for line in zip(*columns, strict=True))
