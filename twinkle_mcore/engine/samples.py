"""Check a caller's features and bring them into one form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.runtime.arrays import as_array, is_sequence

_MEDIA = ("images", "videos", "audios", "pixel_values", "pixel_values_videos", "inputs_embeds")
_TOKEN_FIELDS = ("input_ids", "labels", "position_ids", "attention_mask")


@dataclass(frozen=True)
class Sample:
    """One row without its padding. A packed row has several segments, which do not see each other."""

    input_ids: np.ndarray
    positions: np.ndarray
    segment_lengths: list[int]
    label_rows: np.ndarray  # the token that predicts each label
    targets: np.ndarray
    label_places: np.ndarray  # where each label stood in the caller's row
    token_places: np.ndarray
    width: int  # of the caller's row
    other_fields: dict[str, Any]
    teacher_states: np.ndarray | None = None  # [labels, hidden]

    def __len__(self) -> int:
        return len(self.input_ids)

    def looks_unshifted(self) -> bool:
        return bool((self.input_ids[self.label_rows] == self.targets).all())


def split_rows(inputs: Any) -> list[Mapping[str, Any]]:
    """One row, a list of rows, or a dict of padded [batch, length] fields, as a list of rows."""
    if isinstance(inputs, Mapping):
        ids = inputs.get("input_ids")
        if ids is None or not is_sequence(ids) or not len(ids) or not is_sequence(ids[0]):
            return [inputs]
        split = {name for name, values in inputs.items() if is_sequence(values) and len(values) == len(ids)}
        return [
            {key: value[row] if key in split else value for key, value in inputs.items()} for row in range(len(ids))
        ]
    if not isinstance(inputs, list | tuple) or not all(isinstance(row, Mapping) for row in inputs):
        raise TypeError("`inputs` must be an InputFeature or a Trajectory (both are dicts), or a list of them.")
    return list(inputs)


def _integers(row: Mapping[str, Any], name: str, length: int | None = None) -> np.ndarray | None:
    if row.get(name) is None:
        return None
    values = as_array(row[name])
    kinds = "iubf" if name == "attention_mask" else "iu"
    if values.ndim != 1 or (values.size and values.dtype.kind not in kinds):
        raise ValueError(f"`{name}` must be a flat list of integers")
    if length is not None and len(values) != length:
        raise ValueError(f"`{name}` has {len(values)} entries but `input_ids` has {length}")
    return values.astype(np.int64)


def _check_range(name: str, values: np.ndarray, vocab_size: int) -> None:
    if (outside := values[(values < 0) | (values >= vocab_size)]).size:
        raise ValueError(f"`{name}` holds {outside[0]}, outside the model's vocabulary of {vocab_size}")


def read_samples(
    rows: Sequence[Mapping[str, Any]], vocab_size: int, *, shifted: bool, need_labels: bool, ignore_index: int
) -> list[Sample]:
    samples = []
    for index, row in enumerate(rows):
        try:
            if need_labels and row.get("labels") is None:
                raise ValueError("it has no `labels` to train on")
            samples.append(_read_sample(row, vocab_size, shifted, ignore_index))
        except ValueError as error:
            raise ValueError(f"Sample {index} of `inputs`: {error}.") from None
    return samples


def _read_sample(row: Mapping[str, Any], vocab_size: int, shifted: bool, ignore_index: int) -> Sample:
    for name in _MEDIA:
        if row.get(name) is not None and len(row[name]):
            raise ValueError(f"it has `{name}`, but only text is supported")
    ids = _integers(row, "input_ids")
    if ids is None:
        raise ValueError("it has no `input_ids`")
    width = len(ids)
    labels, positions, mask = (_integers(row, name, width) for name in _TOKEN_FIELDS[1:])
    if mask is not None and not np.isin(mask, (0, 1)).all():
        raise ValueError("`attention_mask` must hold only 0 and 1; mark packed samples with `position_ids`")
    places = np.arange(width) if mask is None else np.flatnonzero(mask)
    if not len(places):
        raise ValueError("it has no tokens")
    ids = ids[places]
    _check_range("input_ids", ids, vocab_size)
    positions = places - places[0] if positions is None else positions[places]
    if positions.min() < 0:
        raise ValueError("`position_ids` must not be negative")
    starts = np.flatnonzero(np.diff(positions, prepend=positions[0]) <= 0)
    labels = np.full(len(ids), IGNORE_INDEX) if labels is None else labels[places]
    labelled = (labels != IGNORE_INDEX) & (labels != ignore_index)
    if not shifted:
        labelled[starts] = False  # nothing comes before a segment's first token
    at = np.flatnonzero(labelled)
    _check_range("labels", labels[at], vocab_size)
    others = {name: _unpadded(value, places, width) for name, value in row.items() if name not in _TOKEN_FIELDS}
    lengths = np.diff(starts, append=len(ids)).tolist()
    return Sample(ids, positions, lengths, at if shifted else at - 1, labels[at], places[at], places, width, others)


def _unpadded(value: Any, places: np.ndarray, width: int) -> Any:
    """Fields with a number for each token become arrays; the rest stay as they are."""
    if is_sequence(value) and len(value) == width and isinstance(value[0], int | float | np.number | torch.Tensor):
        return as_array(value)[places]
    return value
