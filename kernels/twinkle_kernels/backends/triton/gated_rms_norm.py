# Triton takes a kernel's annotations as types to compile for.
# mypy: allow-untyped-defs, allow-incomplete-defs
"""Rows are heads, so they are narrow. The gate is read in place from the projection that it is a part of."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinkle_kernels.backends.triton.blocks import NARROW_ROWS, launch, load_fp32, matrix, row_indices
from twinkle_kernels.backends.triton.rms_norm import _gain, _heads


@triton.jit(do_not_specialize=["group", "rows"])
def _forward_kernel(
    gate, group, group_stride, gate_stride, x, x_stride, weight, out, rows, width, eps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = row_indices(tl.program_id(0), ROWS)
    gate += row // group * group_stride + row % group * gate_stride
    x += row * x_stride
    squares = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = load_fp32(x + column, (row < rows) & (column < width))
        squares += values * values
    inverse_rms = tl.rsqrt(tl.sum(squares, 1)[:, None] / width + eps)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        normed = load_fp32(x + column, inside) * inverse_rms * load_fp32(weight + column, column < width)
        logit = load_fp32(gate + column, inside)
        tl.store(out + row * width + column, normed * logit / (1 + tl.exp(-logit)), inside)


@triton.jit(do_not_specialize=["group", "rows"])
def _backward_kernel(
    gate, group, group_stride, gate_stride, x, x_stride, grad, grad_stride, weight, grad_x, grad_gate, parts,
    rows, width, eps, needs_weight, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = row_indices(tl.program_id(0), ROWS)
    gate += row // group * group_stride + row % group * gate_stride
    x += row * x_stride
    grad += row * grad_stride
    squares = tl.full((ROWS, COLUMNS), 0, tl.float32)
    products = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        values, logit = load_fp32(x + column, inside), load_fp32(gate + column, inside)
        weighted = load_fp32(grad + column, inside) * load_fp32(weight + column, column < width)
        squares += values * values
        products += values * weighted * logit / (1 + tl.exp(-logit))
    inverse_rms = tl.rsqrt(tl.sum(squares, 1)[:, None] / width + eps)
    along_unit = tl.sum(products, 1)[:, None] / width * inverse_rms
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        unit, logit = load_fp32(x + column, inside) * inverse_rms, load_fp32(gate + column, inside)
        incoming, gain = load_fp32(grad + column, inside), load_fp32(weight + column, column < width)
        opening = 1 / (1 + tl.exp(-logit))
        grad_normed, slope = incoming * logit * opening, opening * (1 + logit * (1 - opening))
        tl.store(grad_x + row * width + column, (grad_normed * gain - unit * along_unit) * inverse_rms, inside)
        tl.store(grad_gate + row * width + column, incoming * unit * gain * slope, inside)
        if needs_weight:
            part = tl.sum(tl.where(inside, grad_normed * unit, 0.0), 0)[None, :]
            tl.store(parts + tl.program_id(0).to(tl.int64) * width + column, part, column < width)


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, width, out = x.shape[:-1].numel(), x.shape[-1], x.new_empty(x.shape)
    operands = (*_heads(gate), *matrix(x), _gain(weight, x), out, rows, width, float(eps))
    launch(_forward_kernel, (NARROW_ROWS.count(rows),), NARROW_ROWS, *operands)
    return out


def backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, needs_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    grads = x.new_empty(x.shape), x.new_empty(x.shape)
    parts = x.new_empty(NARROW_ROWS.count(rows), width, dtype=torch.float32)
    tensors = (*_heads(gate), *matrix(x), *matrix(grad), _gain(weight, x), *grads, parts)
    launch(_backward_kernel, (len(parts),), NARROW_ROWS, *tensors, rows, width, float(eps), needs_weight)
    return *grads, parts.sum(0).to(weight.dtype) if needs_weight else None
