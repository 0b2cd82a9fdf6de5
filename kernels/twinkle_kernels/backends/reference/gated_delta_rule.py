"""The rule a chunk at a time. Only the hand-over between chunks is a loop, and each step of it serves all segments."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from twinkle_kernels.backends.varlen import send_to
from twinkle_kernels.segments import SegmentTree

CHUNK = 64
NORM_EPS = 1e-6


class _Schedule(NamedTuple):
    """Chunks are ordered by step: the number of chunks between them and the start of their root."""

    step_sizes: list[int]
    handovers: list[Tensor | None]  # for each step, its chunks' predecessors in the step before; None if in order
    rows: Tensor  # [chunks * CHUNK]: the token in each place, or the token count for padding
    places: Tensor  # each token's place
    roots: Tensor  # the segment of each chunk of the first step
    last_chunks: Tensor  # of each segment


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    tree: SegmentTree,
    initial: Tensor | None,
    keep_final: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and the final states if they are kept. Differentiable, as libraries bring their own autograd.

    There is at least one token. `log_decay`, `beta` and the states are fp32.
    """
    arguments = (q, k, v, log_decay, beta, tree.derived(_schedule, q.device), initial, keep_final)
    # Kept for the backward pass, the fp32 intermediates would be over ten times the size of the inputs.
    return checkpoint(_scan, *arguments, use_reentrant=False, preserve_rng_state=False)


def _scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    schedule: _Schedule,
    initial: Tensor | None,
    keep_final: bool,
) -> tuple[Tensor, Tensor | None]:
    dtype, (_, key_heads, width), (_, heads, value_width) = v.dtype, q.shape, v.shape
    # All are [chunks, key_heads, heads in the group or 1, CHUNK, width or 1].
    q, k, v, log_decay, beta = (
        _in_chunks(x.unflatten(1, (key_heads, -1)), schedule.rows)
        for x in (q, k, v, log_decay[..., None], beta[..., None])
    )
    q, k = _unit(q) * width**-0.5, _unit(k)
    # Each span is summed by itself, as a difference of running sums would cancel.
    decay = log_decay.expand(-1, -1, -1, -1, CHUNK).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = log_decay.cumsum(-2).exp(), decay[..., -1, :, None]

    # What a chunk writes to the state is `fresh - recalled @ state`.
    overlap, sides = (k @ k.mT) * decay * beta, torch.cat([v * beta, k * (from_start * beta)], -1)
    solved = torch.linalg.solve_triangular(overlap, sides, upper=False, unitriangular=True)
    fresh, recalled = solved.split([value_width, width], -1)
    state = v.new_zeros(len(schedule.roots), heads, width, value_width) if initial is None else initial[schedule.roots]
    by_step = (
        x.flatten(1, 2).split(schedule.step_sizes) for x in (fresh, recalled, k * to_end, from_start[..., -1:, :])
    )
    before, written, after = [], [], []
    for handover, step_fresh, step_recalled, keys, kept in zip(schedule.handovers, *by_step, strict=True):
        before.append(state if handover is None else state.index_select(0, handover))
        written.append(step_fresh - step_recalled @ before[-1])
        state = torch.addcmul(keys.mT @ written[-1], before[-1], kept)
        if keep_final:
            after.append(state.detach())

    states, writes = (torch.cat(x).unflatten(1, (key_heads, -1)) for x in (before, written))
    out = (q * from_start) @ states + ((q @ k.mT) * decay) @ writes
    out = out.to(dtype).movedim(3, 1).reshape(-1, heads, value_width).index_select(0, schedule.places)
    return out, torch.cat(after)[schedule.last_chunks] if keep_final else None


def _in_chunks(x: Tensor, rows: Tensor) -> Tensor:
    padded = F.pad(x, (0, 0, 0, 0, 0, 0, 0, 1)).index_select(0, rows)
    return padded.unflatten(0, (-1, CHUNK)).movedim(1, 3).float().contiguous()


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS)


def _schedule(tree: SegmentTree, device: torch.device) -> _Schedule:
    steps: list[list[tuple[int, int, int]]] = []  # first token, end of its segment, predecessor
    tails: list[tuple[int, int]] = []  # the step of each segment's last chunk, and its index there
    for start, length, parent in zip(tree.starts, tree.lengths, tree.parents, strict=True):
        step, index = (-1, len(steps[0]) if steps else 0) if parent is None else tails[parent]
        for first in range(start, start + length, CHUNK):
            step += 1
            if step == len(steps):
                steps.append([])
            steps[step].append((first, start + length, index))
            index = len(steps[step]) - 1
        tails.append((step, index))

    sizes = [len(step) for step in steps]
    offsets = list(accumulate(sizes, initial=0))
    firsts, ends, predecessors = np.array([chunk for step in steps for chunk in step]).T
    rows = firsts[:, None] + np.arange(CHUNK)
    rows = np.where(rows < ends[:, None], rows, tree.token_count).flatten()
    places = np.empty(tree.token_count + 1, dtype=np.int64)
    places[rows] = np.arange(len(rows))
    roots = [segment for segment, parent in enumerate(tree.parents) if parent is None]
    tables = predecessors, rows, places[:-1], roots, [offsets[step] + index for step, index in tails]
    handovers, *others = (send_to(torch.tensor(table, device="cpu"), device) for table in tables)
    in_order = [
        [index for *_, index in step] == list(range(size)) for step, size in zip(steps, sizes[:1] + sizes, strict=False)
    ]
    needed = [None if same else part for same, part in zip(in_order, handovers.split(sizes), strict=True)]
    return _Schedule(sizes, needed, *others)
