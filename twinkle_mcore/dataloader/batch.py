"""The list that a loader hands out."""

from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

from twinkle_mcore.data_format import PAIR_SIDES


class Batch(list[Any]):
    """A list of rows."""

    def keys(self) -> list[str]:
        """The rows' field names."""
        return list(dict.fromkeys(name for row in self for name in row))

    def __mul__(self, count: SupportsIndex) -> "Batch":
        """Repeat row by row (a, a, b, b), so that the samples of one prompt form a consecutive group."""
        return Batch(row for row in self for _ in range(count))

    __rmul__ = __mul__

    def __imul__(self, count: SupportsIndex) -> "Batch":
        self[:] = self * count
        return self


def collate(rows: Iterable[Any]) -> Batch:
    """The rows as they are, except that an encoded preference pair becomes its chosen and its rejected sample."""
    batch = Batch()
    for row in rows:
        sides = [row.get(side) for side in PAIR_SIDES] if isinstance(row, Mapping) else [None]
        if all(isinstance(side, Mapping) and "input_ids" in side for side in sides):
            shared = {name: value for name, value in row.items() if name not in PAIR_SIDES}
            batch.extend({**shared, **row[side]} for side in PAIR_SIDES)
        else:
            batch.append(row)
    return batch
