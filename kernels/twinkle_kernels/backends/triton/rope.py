# Triton takes a kernel's annotations as types to compile for.
# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl
from torch import Tensor

from twinkle_kernels.backends.triton.blocks import Block, grouped_rows, launch, load_fp32, matrix, row_indices

BLOCK = Block(32, 64, 8)


@triton.jit(do_not_specialize=["rows", "heads"])
def _rotate_kernel(
    x, heads, token_stride, head_stride, cos, cos_stride, sin, sin_stride, out, rows, width, half, direction,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = row_indices(tl.program_id(0), ROWS)
    token = row // heads
    x += token * token_stride + row % heads * head_stride
    out += row * width
    for start in range(0, half, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < half)
        cosine = load_fp32(cos + token * cos_stride + column, inside)
        sine = load_fp32(sin + token * sin_stride + column, inside) * direction
        first, second = load_fp32(x + column, inside), load_fp32(x + half + column, inside)
        tl.store(out + column, first * cosine - second * sine, inside)
        tl.store(out + half + column, second * cosine + first * sine, inside)
    for start in range(2 * half, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        tl.store(out + column, tl.load(x + column, inside), inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    out = x.new_empty(x.shape)
    rows, heads = x.shape[:-1].numel(), x.shape[1:-1].numel()
    operands = (*matrix(cos), *matrix(sin), out, rows, x.shape[-1], cos.shape[1], direction)
    launch(_rotate_kernel, (BLOCK.count(rows),), BLOCK, *grouped_rows(x, heads), *operands)
    return out
