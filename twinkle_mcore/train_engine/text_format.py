"""A format string that turns a row into a prompt and an answer."""

import re
from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

from twinkle_mcore.template.chat import as_text


class TextFormat:
    """The marker is found in the template and not in the filled text, so a row that quotes it changes nothing."""

    def __init__(self, template: str, marker: str | None, keys: Sequence[str] | None) -> None:
        try:
            parts = list(Formatter().parse(template))
        except ValueError as error:
            raise ValueError(f"template is not a format string: {error}. Write a literal brace twice.") from None
        self._fields = [(name, spec or "", conversion) for _, name, spec, conversion in parts if name is not None]
        self.columns = list(dict.fromkeys(re.split(r"[.\[]", name)[0] for name, _, _ in self._fields))
        if not self.columns or any(not column or column.isdigit() for column in self.columns):
            raise ValueError("template must name its columns, as in 'Q: {question} A: {answer}'.")
        if unlisted := [column for column in self.columns if keys and column not in keys]:
            raise ValueError(f"template uses {{{unlisted[0]}}}, which is not in keys={list(keys or ())}.")
        self._literals = [""]  # the text before each field, and after the last
        for literal, name, _, _ in parts:
            self._literals[-1] += literal
            self._literals += [""] * (name is not None)
        self._answer_start = self._find(marker) if marker else (0, 0)

    def _find(self, marker: str) -> tuple[int, int]:
        """The literal that holds the marker's last occurrence, and where in it the marker ends."""
        holders = [index for index, literal in enumerate(self._literals) if marker in literal]
        if not holders:
            raise ValueError(f"response_template {marker!r} is not in the template. Spaces and line breaks count.")
        if holders[-1] == len(self._fields):
            raise ValueError(f"No column follows response_template {marker!r}, so there is no answer to train on.")
        return holders[-1], self._literals[holders[-1]].rindex(marker) + len(marker)

    def fill(self, row: Mapping[str, Any]) -> tuple[str, int]:
        """The row's text, and the character at which its answer starts."""
        values = [_filled(row, *field) for field in self._fields]
        pieces = [literal + value for literal, value in zip(self._literals, [*values, ""], strict=True)]
        index, offset = self._answer_start
        return "".join(pieces), sum(map(len, pieces[:index])) + offset


def _filled(row: Mapping[str, Any], name: str, spec: str, conversion: str | None) -> str:
    formatter = Formatter()
    try:
        value, _ = formatter.get_field(name, (), row)
        if value is not None and (spec or conversion or isinstance(value, list | dict)):
            return format(formatter.convert_field(value, conversion), spec)
    except (LookupError, AttributeError, TypeError):
        raise ValueError(f"The template's {{{name}}} cannot be filled from the columns {list(row)}.") from None
    return as_text(value, f"The column {name!r}")
