"""What a loss is called with: padded fields, and keywords split by sample."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.engine.batch import to_device
from twinkle_mcore.engine.samples import Sample
from twinkle_mcore.loss.alignment import Layout, PerSample


class PaddedInputs(Mapping[str, Any]):
    """A micro-batch's fields as [samples, longest] tensors, each made when first read. Labels are shifted."""

    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        self._samples, self._device = samples, device
        self._made: dict[str, Any] = {}
        others = {name for sample in samples for name in sample.other_fields}
        self._names = ["input_ids", "labels", "attention_mask", "position_ids", *sorted(others)]

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._made:
            self._made[name] = self._pad(name)
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @property
    def label_slots(self) -> Tensor:
        return label_slots(self._samples, self._device)

    def _pad(self, name: str) -> Any:
        values = [_field(sample, name) for sample in self._samples]
        lengths = [len(sample) for sample in self._samples]
        if [value.shape if isinstance(value, np.ndarray) else None for value in values] != [(n,) for n in lengths]:
            return values
        dtype = np.result_type(*{value.dtype for value in values})
        fill = IGNORE_INDEX if name == "labels" else 0
        grid = np.full((len(values), max(lengths)), fill, dtype=np.float32 if dtype.kind == "f" else dtype)
        for row, value in zip(grid, values, strict=True):
            row[: len(value)] = value
        return to_device(grid, self._device)


def label_slots(samples: Sequence[Sample], device: torch.device) -> Tensor:
    """The labels' places in the flattened [samples, longest] grid, found without waiting for the device."""
    longest = max(map(len, samples))
    return to_device(np.concatenate([own.label_rows + row * longest for row, own in enumerate(samples)]), device)


def token_fields(sample: Sample) -> dict[str, Any]:
    """A row that gives the same tokens and labels again."""
    return {name: _field(sample, name) for name in ("input_ids", "labels", "position_ids")}


def layout_of(sample: Sample, vocab_size: int) -> Layout:
    places, is_packed = (sample.token_places, sample.label_places), len(sample.segment_lengths) > 1
    return Layout(sample.width, *places, len(sample), sample.label_rows, is_packed, vocab_size)


def _field(sample: Sample, name: str) -> Any:
    match name:
        case "input_ids":
            return sample.input_ids
        case "position_ids":
            return sample.positions
        case "attention_mask":
            return np.ones_like(sample.input_ids)
        case "labels":
            labels = np.full_like(sample.input_ids, IGNORE_INDEX)
            labels[sample.label_rows] = sample.targets
            return labels
    return sample.other_fields.get(name)


@dataclass(frozen=True)
class _AsGiven:
    stacked: bool


class LossKeywords:
    """A list, array or tensor has one entry per sample and is split with the samples; so are such values in a dict."""

    def __init__(self, loss: Callable[..., Any], keywords: Mapping[str, Any], layouts: Sequence[Layout]) -> None:
        try:
            inspect.signature(loss).bind(None, None, **keywords)
        except TypeError as error:
            raise TypeError(f"{getattr(loss, '__name__', type(loss).__name__)}: {error}.") from None
        self.by_sample: list[dict[tuple[str, ...], Any]] = [{} for _ in layouts]
        read = getattr(loss, "read_keywords", None)
        self._outline = self._split(read(keywords, layouts) if read else keywords, ())

    def _split(self, value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, Mapping):
            return {name: self._split(inner, (*path, name)) for name, inner in value.items()}
        if isinstance(value, PerSample):
            self._split(value.arrays, path)
            return PerSample([], value.join)
        stacked = isinstance(value, Tensor | np.ndarray) and value.ndim > 0
        if not (stacked or isinstance(value, list | tuple)):
            return value
        if len(value) != len(self.by_sample):
            raise ValueError(
                f"The loss keyword {'.'.join(map(str, path))} has {len(value)} entries, but this rank passed "
                f"{len(self.by_sample)} samples. Give a list that is not per sample to the loss's constructor."
            )
        for own, entry in zip(self.by_sample, value, strict=True):
            # A copy, or pickling one row would send the whole tensor.
            own[path] = entry.detach().to("cpu", copy=True) if isinstance(entry, Tensor) else entry
        return _AsGiven(stacked)

    def joined(self, entries: Sequence[dict[tuple[str, ...], Any]], device: torch.device) -> dict[str, Any]:
        """The keywords for a micro-batch whose samples have these entries of `by_sample`."""

        def join(outline: Any, path: tuple[str, ...]) -> Any:
            if isinstance(outline, dict):
                return {name: join(inner, (*path, name)) for name, inner in outline.items()}
            if not isinstance(outline, _AsGiven | PerSample):
                return outline
            values = [entry[path] for entry in entries]
            if isinstance(outline, PerSample):
                return to_device(outline.join(values), device)
            if not outline.stacked:
                return [value.to(device) if isinstance(value, Tensor) else value for value in values]
            rows = [torch.as_tensor(value) for value in values]
            stack = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) if rows[0].ndim else torch.stack(rows)
            return stack.to(device)

        return join(self._outline, ())
