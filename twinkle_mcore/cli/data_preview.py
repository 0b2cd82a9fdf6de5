"""`twinkle-mcore data preview`: what training would see of a dataset."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from twinkle_mcore.cli.data_source import DataSettings, load_encoded
from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.dataset import Dataset
from twinkle_mcore.dataset.bins import fill_bins
from twinkle_mcore.template import Template

_LABELLED = "bold green"
_BARS, _BAR_WIDTH = 10, 40
_PADDED_BATCH = 8
_MOST_SAMPLES_READ = 2000


def run_preview(sources: Sequence[str], model_id: str, rows: int, settings: DataSettings) -> None:
    if not sources:
        raise ValueError("Name the data, as in: twinkle-mcore data preview chats.jsonl --model ID")
    if rows < 0:
        raise ValueError(f"--rows must be at least 0, not {rows}.")
    settings.check()
    # The lengths are needed most when some are over the limit, so that is reported and does not stop us.
    would_stop = settings.truncation == "raise" and not settings.skip_bad_rows
    lenient = replace(settings, max_length=sys.maxsize) if would_stop else settings
    dataset = load_encoded(sources, lenient, model_id)
    assert dataset.template is not None
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    marks = ("", "") if console.color_system and not console.no_color else ("⟦", "⟧")
    if rows:
        console.print(Text.assemble("The model is trained to write ", ("this text".join(marks), _LABELLED), ".\n"))
    for index, row in enumerate(dataset[:rows]):
        counts = f"{row['length']} tokens, {sum(row['completion_mask'])} labelled"
        console.print(f"{_visible(dataset.origin(index))}: {counts}", style="underline")
        for text, is_labelled in _runs(row, dataset.template):
            shown = _visible(text)
            console.print(Text(shown.join(marks), _LABELLED) if is_labelled else Text(shown), end="")
        console.print("\n")
    lengths = dataset.lengths()
    lines = [_totals(dataset, lengths), "", *_histogram(lengths), "", *_packing(dataset, lengths, settings.max_length)]
    console.print(_visible("\n".join(lines)))


def _runs(row: Mapping[str, Any], template: Template) -> Iterator[tuple[str, bool]]:
    """The sample's text in pieces, and whether each is labelled."""
    ids, targets = row["input_ids"], [IGNORE_INDEX, *row["labels"]]
    is_labelled = [*(token == target for token, target in zip(ids, targets, strict=False)), False]
    start = 0
    for labelled, run in groupby(is_labelled):
        end = start + len(list(run))
        if not labelled and targets[start] != IGNORE_INDEX:  # Such as a stop token that the template does not write.
            yield f"(then {template.decode([targets[start]])})", True
        # Decoded after the token before it, as SentencePiece drops the space that opens a text.
        before = ids[max(start - 1, 0) : start]
        yield template.decode(before + ids[start:end])[len(template.decode(before)) :], labelled
        start = end


def _visible(text: str) -> str:
    """Control characters are spelled out, so that no data can steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def _totals(dataset: Dataset, lengths: np.ndarray) -> str:
    step = -(-len(dataset) // _MOST_SAMPLES_READ)
    read = dataset.__getitems__(np.random.RandomState(0).permutation(len(dataset))[::step].tolist())
    share = sum(sum(row["completion_mask"]) for row in read) / sum(row["length"] for row in read)
    median, high = np.percentile(lengths, [50, 99], method="higher")
    return (
        f"{len(lengths):,} samples, {lengths.sum():,} tokens, {'about ' * (step > 1)}{share:.0%} of them labelled.\n"
        f"Lengths: shortest {lengths.min():,}, median {median:,}, 99th percentile {high:,}, longest {lengths.max():,}."
    )


def _histogram(lengths: np.ndarray) -> Iterator[str]:
    """The ranges grow geometrically, so that one very long sample does not squeeze the rest into one bar."""
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BARS + 1).round().astype(np.int64))
    counts, _ = np.histogram(lengths, edges)
    for (low, high), count in zip(pairwise(edges), counts, strict=True):
        bar = "█" * -(-_BAR_WIDTH * count // counts.max())
        yield f"{low:>7,} to {high - 1:<7,} {bar:<{_BAR_WIDTH}} {count:,}"


def _packing(dataset: Dataset, lengths: np.ndarray, capacity: int) -> Iterator[str]:
    if len(fitting := lengths[lengths <= capacity]):
        rows = len(fill_bins(fitting.tolist(), capacity))
        yield f"Packed: {rows:,} rows of {capacity:,} tokens, {fitting.sum() / (rows * capacity):.1%} full."
        starts = np.arange(0, len(fitting), _PADDED_BATCH)
        longest = np.maximum.reduceat(np.random.RandomState(0).permutation(fitting), starts)
        padded = (longest * np.diff(starts, append=len(fitting))).sum()
        yield f"Padded in random batches of {_PADDED_BATCH}, they would be {fitting.sum() / padded:.1%} full."
    if len(too_long := np.flatnonzero(lengths > capacity)):
        yield (
            f"Training would stop: {len(too_long):,} samples are over --max-length {capacity}, and are not packed "
            f"here. The first is {dataset.origin(int(too_long[0]))}. Raise --max-length, or set --truncation."
        )
