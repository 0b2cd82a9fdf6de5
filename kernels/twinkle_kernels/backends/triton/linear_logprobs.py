# Triton takes a kernel's annotations as types to compile for.
# mypy: allow-untyped-defs, allow-incomplete-defs
"""cuBLAS makes each tile of logits and multiplies it back; between the two, one kernel rewrites it in place.

A kernel that kept the logits on chip could not also hold a token block's fp32 gradient, which is as wide as the hidden
state, so it would pay for a third matmul. A tile's trip through memory is far cheaper than that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinkle_kernels.backends.triton.blocks import (
    ELEMENTWISE,
    WIDE_ROWS,
    block_indices,
    launch,
    load_fp32,
    row_block,
    row_indices,
)
from twinkle_kernels.softmax_state import LogitTransform, ScoreGradient, SoftmaxState

# Tall enough for both matmuls to fill a GPU many times over. Wide, because each span of columns costs a pass over the
# fp32 gradient, but no wider than lets the rows in flight stay in L2 between the two sweeps of `_fold_kernel`.
TILE_TOKENS = 4096
TILE_ROW_BYTES = 65536

# The first sweep waits for memory and needs few registers, so it loads this many blocks at once.
_READ_AHEAD = tl.constexpr(4)


@triton.jit
def _tanh(x):
    """The series covers small x, where the closed form cancels."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _score_and_slope(logits, inverse_temperature, softcap):
    slope = tl.full(logits.shape, 1, tl.float32)
    if softcap > 0:
        squashed = _tanh(logits * (1 / softcap))
        logits = squashed * softcap
        slope -= squashed * squashed
    return logits * inverse_temperature, slope * inverse_temperature


@triton.jit(do_not_specialize=["rows", "first_id"])
def _fold_kernel(
    logits, labels, peaks, masses, label_scores, moments, argmaxes, decays, rows, width, first_id, inverse_temperature,
    softcap, has_moment, has_argmax, keep_weights, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = row_indices(tl.program_id(0), ROWS)
    live = row < rows
    logits += row * width
    label = tl.load(labels + row, live, other=-1) - first_id
    has_label = live & (label >= 0) & (label < width)
    label_score, _ = _score_and_slope(load_fp32(logits + label, has_label), inverse_temperature, softcap)
    label_column = tl.where(has_label, label, -1).to(tl.int32)
    old_peak, old_mass = load_fp32(peaks + row, live), load_fp32(masses + row, live)
    old_moment = load_fp32(moments + row, live & has_moment)

    # Scores rise with the logits, so only the highest logit is transformed.
    highest = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    for start in range(0, width, _READ_AHEAD * COLUMNS):
        for step in tl.static_range(_READ_AHEAD):
            column = start + step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            ahead = tl.load(logits + column, live & (column < width), other=float("-inf"))
            highest = tl.maximum(highest, ahead.to(tl.float32))
    top = tl.max(highest, 1)[:, None]
    tile_peak, _ = _score_and_slope(top, inverse_temperature, softcap)
    peak = tl.maximum(old_peak, tile_peak)
    if has_argmax:
        best = tl.full((ROWS, COLUMNS), 0, tl.int32) + (width - 1)
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            is_top = load_fp32(logits + column, live & (column < width)) == top
            best = tl.where(is_top, tl.minimum(best, column), best)
        tl.store(argmaxes + row, tl.min(best, 1)[:, None].to(tl.int64) + first_id, live & (tile_peak > old_peak))
    # Every thread has read what it needs of the state and the label's logit before any is overwritten.
    tl.debug_barrier()
    tl.store(peaks + row, peak, live)
    tl.store(label_scores + row, label_score, has_label)
    shift = old_peak - peak
    decay = tl.exp(shift)
    tl.store(decays + row, decay, live)
    old_mass *= decay
    old_moment = old_moment * decay + old_mass * shift

    mass = tl.full((ROWS, COLUMNS), 0, tl.float32)
    moment = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = live & (column < width)
        scores, slope = _score_and_slope(load_fp32(logits + column, inside), inverse_temperature, softcap)
        shifted = scores - peak
        weights = tl.where(inside, tl.exp(shifted), 0.0)
        mass += weights
        moment += weights * shifted
        tl.store(logits + column, tl.where(column == label_column, 0.0, weights * slope), inside & keep_weights)

    tl.store(masses + row, old_mass + tl.sum(mass, 1)[:, None], live)
    if has_moment:
        tl.store(moments + row, old_moment + tl.sum(moment, 1)[:, None], live)


@triton.jit(do_not_specialize=["rows", "first_id"])
def _differentiate_kernel(
    logits, labels, peaks, constants, linears, at_labels, rows, width, first_id, inverse_temperature, softcap,
    has_linear, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, inside = block_indices(rows, width, ROWS, COLUMNS)
    live = row < rows
    logits += row * width + column
    scores, slope = _score_and_slope(load_fp32(logits, inside), inverse_temperature, softcap)
    shifted = scores - load_fp32(peaks + row, live)
    factor = load_fp32(constants + row, live) + shifted * load_fp32(linears + row, live & has_linear)
    is_label = column == tl.load(labels + row, live, other=-1) - first_id
    grad = tl.exp(shifted) * factor + tl.where(is_label, load_fp32(at_labels + row, live), 0.0)
    tl.store(logits, grad * slope, inside)


@triton.jit(do_not_specialize=["rows"])
def _accumulate_kernel(total, part, decays, rows, width, has_decay, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, inside = block_indices(rows, width, ROWS, COLUMNS)
    offset = row * width + column
    decay = tl.load(decays + row, (row < rows) & has_decay, other=1.0)
    tl.store(total + offset, load_fp32(total + offset, inside) * decay + load_fp32(part + offset, inside), inside)


def tile_shape(hidden: Tensor) -> tuple[int, int]:
    return TILE_TOKENS, TILE_ROW_BYTES // hidden.element_size()


def fold_tile(
    logits: Tensor, labels: Tensor, first_id: int, transform: LogitTransform, state: SoftmaxState, keep_weights: bool
) -> Tensor:
    peak, mass, label_score, moment, argmax = state
    block, decay = row_block(logits.shape[1]), torch.empty_like(peak)
    # An absent tensor's place is taken by one of its type, which the kernel leaves alone.
    optional = (mass if moment is None else moment, labels if argmax is None else argmax)
    flags = (moment is not None, argmax is not None, keep_weights)
    operands = (labels, peak, mass, label_score, *optional, decay, *logits.shape, first_id, *_scalars(transform))
    # Two programs then fit on a multiprocessor, and one computes while the other waits for memory.
    limits = {"maxnreg": 64} if block is WIDE_ROWS else {}
    launch(_fold_kernel, (block.count(len(logits)),), block, logits, *operands, *flags, **limits)
    return decay


def differentiate_tile(
    logits: Tensor, labels: Tensor, first_id: int, transform: LogitTransform, gradient: ScoreGradient
) -> None:
    peak, constant, linear, at_label = gradient
    terms = (peak, constant, constant if linear is None else linear, at_label)
    operands = (labels, *terms, *logits.shape, first_id, *_scalars(transform), linear is not None)
    launch(_differentiate_kernel, (ELEMENTWISE.count(*logits.shape),), ELEMENTWISE, logits, *operands)


def accumulate(total: Tensor, part: Tensor, decay: Tensor | None) -> None:
    operands = (part, total if decay is None else decay, *total.shape, decay is not None)
    launch(_accumulate_kernel, (ELEMENTWISE.count(*total.shape),), ELEMENTWISE, total, *operands)


def _scalars(transform: LogitTransform) -> tuple[float, float]:
    return 1 / transform.temperature, float(transform.softcap or 0)
