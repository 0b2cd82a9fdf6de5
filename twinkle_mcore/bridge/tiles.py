"""The geometry that loading, saving and resharding share.

Every tensor is seen as a matrix whose columns are its last axis (a vector is one column). Whatever a rank holds, on
any mesh, is a set of rectangles of Hugging Face tensors, so moving weights anywhere is copying between rectangles.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

type Shapes = Mapping[str, tuple[int, ...]]

# Small enough for malloc to reuse its memory, where a larger block would be faulted in afresh each time.
BAND_BYTES = 8 << 20


class Run(NamedTuple):
    """Consecutive rows of a Hugging Face tensor that are consecutive in the local one too."""

    source_row: int
    local_row: int
    rows: int


@dataclass(frozen=True)
class Part:
    """The share of one Hugging Face tensor that a local tensor holds."""

    name: str
    shape: tuple[int, ...]
    runs: tuple[Run, ...]
    first_column: int = 0

    @classmethod
    def whole(cls, name: str, shape: Sequence[int], first_column: int = 0) -> "Part":
        return cls(name, tuple(shape), (Run(0, 0, whole_box(shape).rows),), first_column)

    @property
    def local_rows(self) -> list[int]:
        return [row for run in self.runs for row in range(run.local_row, run.local_row + run.rows)]

    def compact_runs(self) -> tuple[Run, ...]:
        """The same source rows, in a tensor that holds nothing else."""
        runs, local_row = [], 0
        for run in self.runs:
            runs.append(Run(run.source_row, local_row, run.rows))
            local_row += run.rows
        return tuple(runs)


class Box(NamedTuple):
    row: int
    column: int
    rows: int
    columns: int

    def overlap(self, other: "Box") -> "Box | None":
        row, column = max(self.row, other.row), max(self.column, other.column)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        columns = min(self.column + self.columns, other.column + other.columns) - column
        return Box(row, column, rows, columns) if rows > 0 and columns > 0 else None

    def within(self, outer: "Box") -> tuple[slice, slice]:
        row, column = self.row - outer.row, self.column - outer.column
        return slice(row, row + self.rows), slice(column, column + self.columns)


class Tile(NamedTuple):
    """A rectangle of a named tensor, and the local memory that holds it."""

    name: str
    shape: tuple[int, ...]
    box: Box
    values: Tensor


def whole_box(shape: Sequence[int]) -> Box:
    return Box(0, 0, math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else Box(0, 0, math.prod(shape), 1)


def bands(box: Box, itemsize: int) -> Iterator[Box]:
    """The box in pieces of whole rows."""
    step = max(1, BAND_BYTES // max(1, box.columns * itemsize))
    for row in range(box.row, box.row + box.rows, step):
        yield box._replace(row=row, rows=min(step, box.row + box.rows - row))


def tiles_of(parts: Sequence[Part], local_shape: Sequence[int], values: Tensor, start: int = 0) -> Iterator[Tile]:
    """The tiles in `values`, which holds a local tensor's elements from the flat index `start` on."""
    width = whole_box(local_shape).columns
    flat = values.view(-1)
    for held in _boxes_of_range(start, start + flat.numel(), width):
        offset = held.row * width + held.column - start
        matrix = flat[offset : offset + held.rows * held.columns].view(held.rows, held.columns)
        for part in parts:
            for run in part.runs:
                if box := held.overlap(Box(run.local_row, 0, run.rows, width)):
                    row, column = box.row - run.local_row + run.source_row, box.column + part.first_column
                    yield Tile(part.name, part.shape, Box(row, column, box.rows, box.columns), matrix[box.within(held)])


def _boxes_of_range(start: int, stop: int, width: int) -> Iterator[Box]:
    """A flat range as the end of one row, whole rows, and the beginning of another."""
    while start < stop:
        row, column = divmod(start, width)
        whole_rows = 0 if column else (stop - start) // width
        box = Box(row, 0, whole_rows, width) if whole_rows else Box(row, column, 1, min(width - column, stop - start))
        yield box
        start += box.rows * box.columns
