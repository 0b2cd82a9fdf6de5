# Triton takes a kernel's annotations as types to compile for.
# mypy: allow-untyped-defs, allow-incomplete-defs
"""One pass in each direction, for heads that are rotated whole and gains that are frozen. A program has one head."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from twinkle_kernels.backends.reference import rotated_heads as reference
from twinkle_kernels.backends.triton.blocks import Block, launch, load_fp32, row_indices

# The columns hold half a head.
BLOCKS = (Block(32, 32, 4), Block(16, 64, 4), Block(8, 128, 4))


@triton.jit
def _indices(tokens, heads, half, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Neighbouring programs share their tokens, and so the rotary tables."""
    token, column = row_indices(tl.program_id(0) // heads, ROWS), tl.arange(0, COLUMNS)[None, :]
    return token, tl.program_id(0) % heads, column, (token < tokens) & (column < half)


@triton.jit
def _halves(pointers, half, inside):
    return load_fp32(pointers, inside), load_fp32(pointers + half, inside)


@triton.jit
def _inverse_rms(first, second, half, eps):
    return tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * half) + eps)


@triton.jit(do_not_specialize=["tokens", "groups", "queries"])
def _forward_kernel(
    mixed, query_gain, key_gain, cos, sin, q, k, tokens, groups, queries, half, eps, has_gains,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, head, column, inside = _indices(tokens, groups * (queries + 1), half, ROWS, COLUMNS)
    group, slot = token * groups + head // (queries + 1), head % (queries + 1)
    first, second = _halves(mixed + (group * (queries + 2) + slot) * 2 * half + column, half, inside)
    if slot < queries:
        out, gain, row = q, query_gain, group * queries + slot
    else:
        out, gain, row = k, key_gain, group
    if has_gains:
        inverse_rms = _inverse_rms(first, second, half, eps)
        first_gain, second_gain = _halves(gain + column, half, column < half)
        first, second = first * inverse_rms * first_gain, second * inverse_rms * second_gain
    cosine, sine = load_fp32(cos + token * half + column, inside), load_fp32(sin + token * half + column, inside)
    tl.store(out + row * 2 * half + column, first * cosine - second * sine, inside)
    tl.store(out + row * 2 * half + half + column, second * cosine + first * sine, inside)


@triton.jit(do_not_specialize=["tokens", "groups", "queries"])
def _backward_kernel(
    mixed, query_gain, key_gain, cos, sin, grad_q, grad_k, grad_v, grad_mixed, tokens, groups, queries, half, eps,
    has_gains, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, head, column, inside = _indices(tokens, groups * (queries + 2), half, ROWS, COLUMNS)
    group, slot = token * groups + head // (queries + 2), head % (queries + 2)
    offset = (group * (queries + 2) + slot) * 2 * half + column
    if slot < queries:
        grad, gain, row = grad_q, query_gain, group * queries + slot
    elif slot == queries:
        grad, gain, row = grad_k, key_gain, group
    else:
        grad, gain, row = grad_v, key_gain, group
    first, second = _halves(grad + row * 2 * half + column, half, inside)
    if slot <= queries:
        cosine, sine = load_fp32(cos + token * half + column, inside), load_fp32(sin + token * half + column, inside)
        first, second = first * cosine + second * sine, second * cosine - first * sine
        if has_gains:
            first_input, second_input = _halves(mixed + offset, half, inside)
            first_gain, second_gain = _halves(gain + column, half, column < half)
            first, second = first * first_gain, second * second_gain
            inverse_rms = _inverse_rms(first_input, second_input, half, eps)
            along = tl.sum(first * first_input + second * second_input, 1)[:, None] / (2 * half)
            along *= inverse_rms * inverse_rms
            first, second = (first - first_input * along) * inverse_rms, (second - second_input * along) * inverse_rms
    tl.store(grad_mixed + offset, first, inside)
    tl.store(grad_mixed + offset + half, second, inside)


def forward(mixed: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    (tokens, groups, slots, width), (*tables, queries, eps) = mixed.shape, rest
    block = _block(width, tables[2], slots - queries - 2)
    if block is None:
        return reference.forward(mixed, *rest)
    q, k = mixed.new_empty(tokens, groups * queries, width), mixed.new_empty(tokens, groups, width)
    operands = (*_tables(q, *tables), q, k, tokens, groups, queries, width // 2, float(eps), tables[0] is not None)
    launch(_forward_kernel, (block.count(tokens) * groups * (queries + 1),), block, mixed.contiguous(), *operands)
    return q, k


def backward(
    grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, grad_others: Tensor, mixed: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (tokens, groups, others, width), (*tables, queries, eps, needs_gains) = grad_others.shape, rest
    block = _block(width, tables[2], others)
    if block is None or needs_gains:
        return reference.backward(grad_q, grad_k, grad_v, grad_others, mixed, *rest)
    grad_mixed = grad_q.new_empty(tokens, groups, queries + 2, width)
    grads = (grad_q.contiguous(), grad_k.contiguous(), grad_v.contiguous(), grad_mixed)
    operands = (*_tables(grad_q, *tables), *grads, tokens, groups, queries, width // 2, float(eps), mixed is not None)
    inputs = grad_mixed if mixed is None else mixed.contiguous()
    launch(_backward_kernel, (block.count(tokens) * groups * (queries + 2),), block, inputs, *operands)
    return grad_mixed, None, None


def _block(width: int, cos: Tensor, others: int) -> Block | None:
    fitting = (block for block in BLOCKS if 2 * block.columns >= width)
    return None if others or width != 2 * cos.shape[1] else next(fitting, None)


def _tables(like: Tensor, query_gain: Any, key_gain: Any, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    if query_gain is None:  # Their place is taken by a tensor that the kernel leaves alone.
        return like, like, cos.contiguous(), sin.contiguous()
    if not query_gain.dtype == key_gain.dtype == like.dtype:
        query_gain, key_gain = query_gain.float(), key_gain.float()
    return query_gain.contiguous(), key_gain.contiguous(), cos.contiguous(), sin.contiguous()
