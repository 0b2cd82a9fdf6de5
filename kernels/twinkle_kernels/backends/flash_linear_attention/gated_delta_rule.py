"""One call for each level of the tree. The library differentiates the states that pass from one to the next."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from twinkle_kernels.backends.reference import gated_delta_rule as reference
from twinkle_kernels.backends.varlen import send_to
from twinkle_kernels.segments import SegmentTree

MAX_WIDTH = 256
CHUNK = 64


class _Level(NamedTuple):
    tokens: int
    origins: Tensor  # each segment's parent in the level above, or for a root its index in the tree
    host_boundaries: Tensor
    boundaries: Tensor
    chunks: Tensor  # [chunks, 2]: the segment, and the chunk's index in it. The library would wait to build this.


class _Plan(NamedTuple):
    levels: list[_Level]
    rows: Tensor | None  # the tokens in the order of the levels; None if they are in it already
    token_places: Tensor | None
    segment_places: Tensor | None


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
    if q.shape[2] > MAX_WIDTH:
        return reference.scan(q, k, v, log_decay, beta, tree, initial, keep_final)
    plan = tree.derived(_plan, q.device)
    sizes = [level.tokens for level in plan.levels]
    inputs = [_take(x, plan.rows) for x in (q, k, v, log_decay, beta)]
    by_level = zip(*(x.split(sizes) for x in inputs), strict=True) if len(sizes) > 1 else [tuple(inputs)]
    outputs, finals, states = [], [], initial
    for level, tensors in zip(plan.levels, by_level, strict=True):
        out, states = chunk_gated_delta_rule(
            *(x[None] for x in tensors),
            initial_state=None if states is None else states.index_select(0, level.origins),
            output_final_state=keep_final or level is not plan.levels[-1],
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=level.boundaries,
            cu_seqlens_cpu=level.host_boundaries,
            chunk_indices=level.chunks,
        )
        outputs.append(out.squeeze(0))
        finals.append(states)
    return _joined(outputs, plan.token_places), _joined(finals, plan.segment_places) if keep_final else None


def _take(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)


def _joined(parts: list[Tensor], places: Tensor | None) -> Tensor:
    return _take(parts[0] if len(parts) == 1 else torch.cat(parts), places)


def _plan(tree: SegmentTree, device: torch.device) -> _Plan:
    def send(values: object) -> Tensor:
        return send_to(torch.tensor(values, device="cpu"), device)

    members: list[list[tuple[int, int]]] = []  # segment, origin
    places: list[tuple[int, int]] = []  # each segment's level, and its index there
    for segment, parent in enumerate(tree.parents):
        above, origin = (-1, segment) if parent is None else places[parent]
        if above + 1 == len(members):
            members.append([])
        places.append((above + 1, len(members[above + 1])))
        members[above + 1].append((segment, origin))

    levels = []
    for level in members:
        lengths = [tree.lengths[segment] for segment, _ in level]
        bounds = list(accumulate(lengths, initial=0))
        chunks = [(index, chunk) for index, length in enumerate(lengths) for chunk in range(-(-length // CHUNK))]
        origins = send([origin for _, origin in level])
        levels.append(_Level(bounds[-1], origins, torch.tensor(bounds, device="cpu"), send(bounds), send(chunks)))
    order = [segment for level in members for segment, _ in level]
    if order == sorted(order):
        return _Plan(levels, None, None, None)
    rows = np.concatenate([tree.starts[segment] + np.arange(tree.lengths[segment]) for segment in order])
    return _Plan(levels, send(rows), send(np.argsort(rows)), send(np.argsort(order)))
