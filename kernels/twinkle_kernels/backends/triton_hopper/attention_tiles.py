"""Restates an `AttentionLayout` as tables that tell each program which rows meet which.

A tile is (first row, end row, first span, end span). A span is (start, stop, shift): rows of the other side, where key
row k is visible to query row q if k <= q + shift. Tables are padded by the layout's size class, so that one CUDA graph
serves every layout of that class.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from twinkle_kernels.backends.varlen import busy_runs, send_to
from twinkle_kernels.layout import AttentionLayout, QueryRun

type _Span = tuple[int, int, int]


class Tables(NamedTuple):
    tiles: Tensor
    spans: Tensor


class _Segment(NamedTuple):
    first: int
    end: int
    spans: list[_Span]


def query_tables(layout: AttentionLayout, rows: int, device: torch.device) -> Tables:
    segments = [_Segment(run.start, run.start + run.length, list(_key_spans(run))) for run in busy_runs(layout)]
    return _tables(segments, layout, rows, device, of_keys=False)


def key_tables(layout: AttentionLayout, keys: int, rows: int, device: torch.device) -> Tables:
    """A key that many runs read is in one tile, which sums its gradient over them. Unread keys get no spans."""
    readings = [(run, span) for run in busy_runs(layout) for span in _key_spans(run)]
    bounds = sorted({0, keys, *(bound for _, span in readings for bound in span[:2])})
    index_of = {bound: index for index, bound in enumerate(bounds)}
    segments = [_Segment(first, end, []) for first, end in itertools.pairwise(bounds)]
    for run, (start, stop, shift) in readings:
        for segment in segments[index_of[start] : index_of[stop]]:
            segment.spans.append((run.start, run.start + run.length, shift))
    return _tables(segments, layout, rows, device, of_keys=True)


def _key_spans(run: QueryRun) -> Iterator[_Span]:
    lead = run.context_length - run.length - run.start
    for start, length in run.key_ranges:
        if length:
            yield start, start + length, start + lead
        lead -= length


def _tables(
    segments: list[_Segment], layout: AttentionLayout, rows: int, device: torch.device, of_keys: bool
) -> Tables:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("Run attention on this same layout, forward and backward, before capturing it in a graph.")
    spans: list[_Span] = []
    by_work = []
    for first, end, own in segments:
        met = sum(stop - start for start, stop, _ in own)
        for row in range(first, end, rows):
            hidden_by_the_mask = row - first if of_keys else end - row
            by_work.append((hidden_by_the_mask - met, row, min(row + rows, end), len(spans), len(spans) + len(own)))
        spans += own
    # The longest programs start first.
    tiles = [number for tile in sorted(by_work) for number in tile[1:]]
    most_runs, most_ranges = layout.size_class
    tiles += [0] * (4 * (segments[-1].end // rows + most_runs) - len(tiles))
    spans += [(0, 0, 0)] * (most_ranges - len(spans))
    both = send_to(torch.tensor([*tiles, *itertools.chain(*spans)], dtype=torch.int32, device="cpu"), device)
    return Tables(both[: len(tiles)].view(-1, 4), both[len(tiles) :])
