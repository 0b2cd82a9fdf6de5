# Triton takes a kernel's annotations as types to compile for.
# mypy: allow-untyped-defs, allow-incomplete-defs
"""Each tap gathers whole rows. Neighbouring tokens read the same ones, so all but one read come from cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinkle_kernels.backends.triton.blocks import (
    ELEMENTWISE,
    NARROW_ROWS,
    block_indices,
    launch,
    load_fp32,
    matrix,
    row_indices,
)
from twinkle_kernels.backends.triton.rms_norm import ROWS_PER_PART


@triton.jit
def _read(x, x_stride, sources, tap, tap_count, row, column, rows, width):
    source = tl.load(sources + row * tap_count + tap, row < rows, other=-1)
    return load_fp32(x + source * x_stride + column, (source >= 0) & (column < width))


@triton.jit(do_not_specialize=["tap_count", "rows"])
def _convolve_kernel(
    x, x_stride, grad, grad_stride, taps, sources, out, tap_count, rows, width, activate, has_grad,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, inside = block_indices(rows, width, ROWS, COLUMNS)
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for tap in range(tap_count):
        values = _read(x, x_stride, sources, tap, tap_count, row, column, rows, width)
        sums += values * load_fp32(taps + tap * width + column, column < width)
    if activate:
        opening = 1 / (1 + tl.exp(-sums))
        if has_grad:
            sums = load_fp32(grad + row * grad_stride + column, inside) * opening * (1 + sums * (1 - opening))
        else:
            sums *= opening
    tl.store(out + row * width + column, sums, inside)


@triton.jit(do_not_specialize=["tap_count", "rows"])
def _correlate_kernel(
    x, x_stride, grad, sources, parts, tap_count, rows, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for step in range(STEPS):
        row = row_indices(slot // tap_count * STEPS + step, ROWS)
        values = _read(x, x_stride, sources, slot % tap_count, tap_count, row, column, rows, width)
        sums += values * load_fp32(grad + row * width + column, (row < rows) & (column < width))
    tl.store(parts + slot * width + column, tl.sum(sums, 0)[None, :], column < width)


def convolve(rows: Tensor, taps: Tensor, sources: Tensor, activate: bool, grad: Tensor | None) -> Tensor:
    tokens, width = len(sources), rows.shape[1]
    out = rows.new_empty(tokens, width)
    tensors = (*matrix(rows), *matrix(out if grad is None else grad), taps, sources, out)
    grid = (ELEMENTWISE.count(tokens, width),)
    launch(_convolve_kernel, grid, ELEMENTWISE, *tensors, len(taps), tokens, width, activate, grad is not None)
    return out


def correlate(grad_sums: Tensor, rows: Tensor, sources: Tensor) -> Tensor:
    (tokens, tap_count), width, block = sources.shape, rows.shape[1], NARROW_ROWS
    parts = rows.new_empty(-(-tokens // ROWS_PER_PART), tap_count, width, dtype=torch.float32)
    grid, steps = (len(parts) * tap_count, block.count(1, width)), ROWS_PER_PART // block.rows
    operands = (grad_sums, sources, parts, tap_count, tokens, width)
    launch(_correlate_kernel, grid, block, *matrix(rows), *operands, STEPS=steps)
    return parts.sum(0)
