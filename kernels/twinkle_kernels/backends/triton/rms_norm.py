# Triton takes a kernel's annotations as types to compile for.
# mypy: allow-untyped-defs, allow-incomplete-defs
"""Each kernel sweeps its rows twice, the second time from cache, so that three block shapes serve every width."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinkle_kernels.backends.triton.blocks import (
    NARROW_ROWS,
    grouped_rows,
    launch,
    load_fp32,
    matrix,
    row_block,
    row_indices,
)

# The weight's gradient is summed in parts of this many rows. Unlike atomics, that repeats bit for bit.
ROWS_PER_PART = 256


@triton.jit
def _load_stream(x, residual, column, inside, has_residual):
    values = load_fp32(x + column, inside)
    if has_residual:
        values = (values + load_fp32(residual + column, inside)).to(x.dtype.element_ty).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["group", "rows"])
def _forward_kernel(
    x, group, group_stride, x_stride, residual, residual_stride, weight, normed, stream, rows, width, eps, has_residual,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = row_indices(tl.program_id(0), ROWS)
    x += row // group * group_stride + row % group * x_stride
    residual += row * residual_stride
    squares = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = _load_stream(x, residual, column, (row < rows) & (column < width), has_residual)
        squares += values * values
    inverse_rms = tl.rsqrt(tl.sum(squares, 1)[:, None] / width + eps)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        values = _load_stream(x, residual, column, inside, has_residual)
        gain = load_fp32(weight + column, column < width)
        tl.store(normed + row * width + column, values * inverse_rms * gain, inside)
        tl.store(stream + row * width + column, values, inside & has_residual)


@triton.jit(do_not_specialize=["group", "rows"])
def _backward_kernel(
    stream, group, group_stride, stream_stride, grad, grad_stride, skip, skip_stride, weight, total, inverse_rms_out,
    rows, width, eps, has_skip, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = row_indices(tl.program_id(0), ROWS)
    stream += row // group * group_stride + row % group * stream_stride
    grad += row * grad_stride
    squares = tl.full((ROWS, COLUMNS), 0, tl.float32)
    products = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        values = load_fp32(stream + column, inside)
        squares += values * values
        products += values * load_fp32(grad + column, inside) * load_fp32(weight + column, column < width)
    inverse_rms = tl.rsqrt(tl.sum(squares, 1)[:, None] / width + eps)
    along_stream = tl.sum(products, 1)[:, None] / width * inverse_rms * inverse_rms
    tl.store(inverse_rms_out + row, inverse_rms, row < rows)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        weighted = load_fp32(grad + column, inside) * load_fp32(weight + column, column < width)
        result = (weighted - load_fp32(stream + column, inside) * along_stream) * inverse_rms
        result += load_fp32(skip + row * skip_stride + column, inside & has_skip)
        tl.store(total + row * width + column, result, inside)


@triton.jit(do_not_specialize=["group", "rows"])
def _weight_gradient_kernel(
    stream, group, group_stride, stream_stride, grad, grad_stride, inverse_rms, parts, rows, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    part = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for step in range(STEPS):
        row = row_indices(part * STEPS + step, ROWS)
        inside = (row < rows) & (column < width)
        values = load_fp32(stream + row // group * group_stride + row % group * stream_stride + column, inside)
        unit = values * load_fp32(inverse_rms + row, row < rows)
        sums += unit * load_fp32(grad + row * grad_stride + column, inside)
    tl.store(parts + part * width + column, tl.sum(sums, 0)[None, :], column < width)


def forward(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    block, normed = row_block(width), x.new_empty(x.shape)
    # An absent tensor's place is taken by one of its type, which the kernel leaves alone.
    addend, stream = (normed, normed) if residual is None else (residual, x.new_empty(x.shape))
    operands = (*matrix(addend), _gain(weight, x), normed, stream, rows, width, float(eps), residual is not None)
    launch(_forward_kernel, (block.count(rows),), block, *_heads(x), *operands)
    return normed, x if residual is None else stream


def backward(
    grad_normed: Tensor, grad_stream: Tensor | None, stream: Tensor, weight: Tensor, eps: float, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    rows, width = stream.shape[:-1].numel(), stream.shape[-1]
    total, inverse_rms = stream.new_empty(stream.shape), stream.new_empty(rows, dtype=torch.float32)
    block, heads, grad = row_block(width), _heads(stream), matrix(grad_normed)
    skip = grad if grad_stream is None else matrix(grad_stream)
    operands = (_gain(weight, stream), total, inverse_rms, rows, width, float(eps), grad_stream is not None)
    launch(_backward_kernel, (block.count(rows),), block, *heads, *grad, *skip, *operands)
    if not needs_weight:
        return total, None
    block, steps = NARROW_ROWS, ROWS_PER_PART // NARROW_ROWS.rows
    parts = inverse_rms.new_empty(-(-rows // ROWS_PER_PART), width)
    grid = (len(parts), block.count(1, width))
    launch(_weight_gradient_kernel, grid, block, *heads, *grad, inverse_rms, parts, rows, width, STEPS=steps)
    return total, parts.sum(0).to(weight.dtype)


def _heads(x: Tensor) -> tuple[Tensor, int, int, int]:
    return grouped_rows(x, x.shape[-2] if x.dim() > 2 else 1)


def _gain(weight: Tensor, x: Tensor) -> Tensor:
    return (weight if weight.dtype == x.dtype else weight.float()).contiguous()
