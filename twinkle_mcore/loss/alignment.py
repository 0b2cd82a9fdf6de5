"""Bring the forms in which callers give values for each sample into line with the samples' labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.runtime.arrays import as_array, is_sequence


class Layout(NamedTuple):
    """Where a sample's labels are, in the caller's row and in the row that the loss sees."""

    width: int  # of the caller's row
    token_places: np.ndarray  # in that row; the rest is padding
    label_places: np.ndarray
    length: int  # of the row that the loss sees
    label_rows: np.ndarray
    is_packed: bool = False
    vocab_size: int | None = None

    @property
    def labels(self) -> int:
        return len(self.label_places)


@dataclass(frozen=True)
class PerSample:
    """A keyword as one array for each sample, and how those of a micro-batch become the tensor that the loss gets."""

    arrays: Sequence[np.ndarray]
    join: Callable[[Sequence[np.ndarray]], np.ndarray]

    @classmethod
    def padded(cls, by_label: Sequence[np.ndarray], layouts: Sequence[Layout]) -> "PerSample":
        """To become [samples, longest], with 0 where there is no label."""
        rows = [np.zeros(layout.length, np.float32) for layout in layouts]
        for row, values, layout in zip(rows, by_label, layouts, strict=True):
            row[layout.label_rows] = values
        return cls(rows, _padded)

    @classmethod
    def end_to_end(cls, by_label: Sequence[np.ndarray]) -> "PerSample":
        """To become [labels, ...]."""
        return cls(by_label, np.concatenate)

    def whole(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.join(self.arrays)).to(device)


def _padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    grid = np.zeros((len(rows), max(map(len, rows))), np.float32)
    for line, row in zip(grid, rows, strict=True):
        line[: len(row)] = row
    return grid


def labelled_positions(labels: Tensor, ignore_index: int) -> Tensor:
    return (labels != ignore_index) & (labels != IGNORE_INDEX)


def layouts_of(inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]], ignore_index: int) -> list[Layout]:
    """For a loss or metric that is called without a model: from padded fields or from rows, with shifted labels."""
    if isinstance(inputs, Mapping):
        masks = inputs.get("attention_mask")
        rows = [(labels, None if masks is None else masks[index]) for index, labels in enumerate(inputs["labels"])]
    else:
        rows = [(row["labels"], row.get("attention_mask")) for row in inputs]
    layouts = []
    for labels, mask in rows:
        places = np.flatnonzero(as_array(labelled_positions(torch.as_tensor(labels), ignore_index)))
        tokens = np.arange(len(labels)) if mask is None else np.flatnonzero(as_array(mask))
        layouts.append(Layout(len(labels), tokens, places, len(labels), places))
    return layouts


def numbers_by_label(
    name: str, values: Any, layouts: Sequence[Layout], *, totals: bool = False, finite: bool = True
) -> list[np.ndarray]:
    """A sample's single number holds for each of its labels; with `totals` it is their sum."""
    by_label = []
    for index, (entry, layout, by_position) in enumerate(_entries(name, values, layouts)):
        if entry.ndim > 1:
            raise ValueError(f"`{name}` of sample {index} must be a number or a flat list, not of shape {entry.shape}.")
        if entry.ndim == 0:
            entry = np.full(layout.labels, entry / max(layout.labels, 1) if totals else entry)
        by_label.append(_at_labels(name, index, entry, layout, by_position).astype(np.float32))
    return _checked_finite(name, by_label) if finite else by_label


def vectors_by_label(name: str, values: Any, layouts: Sequence[Layout]) -> list[np.ndarray]:
    """A [labels, size] array for each sample."""
    entries = _entries(name, values, layouts)
    shapes = {entry.shape[1:] for entry, _, _ in entries if entry.shape != (0,)} or {(1,)}
    if len(shapes) > 1 or len(shape := shapes.pop()) != 1 or not shape[0]:
        raise ValueError(f"`{name}` must hold a matrix for each sample, with rows of one size that is not 0.")
    by_label = [
        _at_labels(name, index, entry.reshape(-1, shape[0]), layout, by_position)
        for index, (entry, layout, by_position) in enumerate(entries)
    ]
    return _checked_finite(name, by_label)


def _entries(name: str, values: Any, layouts: Sequence[Layout]) -> list[tuple[np.ndarray, Layout, bool]]:
    """Each sample's entry, its layout, and whether the entry may be by position."""
    if not is_sequence(values) or len(values) != len(layouts):
        found = f"{len(values)} entries" if is_sequence(values) else f"the type {type(values).__name__}"
        raise ValueError(f"`{name}` needs an entry for each of this rank's {len(layouts)} samples, but has {found}.")
    by_position = True
    if isinstance(values, Tensor | np.ndarray) and values.ndim > 1:
        # A matrix is read in one way throughout: a padded row of completions can be as long as another whole row.
        by_position = values.shape[1] == max((layout.width for layout in layouts), default=0)
        if by_position:
            values = [row[: layout.width] for row, layout in zip(values, layouts, strict=True)]
    return [(_numbers(name, index, entry), layouts[index], by_position) for index, entry in enumerate(values)]


def _numbers(name: str, index: int, entry: Any) -> np.ndarray:
    try:
        array = as_array(entry)
    except ValueError:  # rows of unequal length
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"`{name}` of sample {index} must hold only numbers, in rows of one length.")
    return array


def _at_labels(name: str, index: int, entry: np.ndarray, layout: Layout, by_position: bool) -> np.ndarray:
    if len(entry) == layout.labels:
        return entry
    if by_position and len(entry) == layout.width:
        return entry[layout.label_places]
    if by_position and len(entry) == len(layout.token_places):
        return entry[np.searchsorted(layout.token_places, layout.label_places)]
    raise ValueError(
        f"`{name}` of sample {index} has {len(entry)} values, but the sample has {layout.labels} labels "
        f"and {layout.width} positions. Give a value for each label or for each position."
    )


def _checked_finite(name: str, by_label: list[np.ndarray]) -> list[np.ndarray]:
    for index, values in enumerate(by_label):
        if not np.isfinite(values).all():
            raise ValueError(f"`{name}` of sample {index} holds a value that is not finite.")
    return by_label


def on_grid(name: str, values: Any, inputs: Mapping[str, Any], ignore_index: int, *, totals: bool = False) -> Tensor:
    """`values` as a constant shaped like the labels. A model has done that beforehand, so nothing waits here."""
    labels = inputs["labels"]
    if isinstance(values, Tensor) and values.shape == labels.shape:
        return values.detach().to(labels.device).where(labelled_positions(labels, ignore_index), 0)
    layouts = layouts_of(inputs, ignore_index)
    return PerSample.padded(numbers_by_label(name, values, layouts, totals=totals), layouts).whole(labels.device)
