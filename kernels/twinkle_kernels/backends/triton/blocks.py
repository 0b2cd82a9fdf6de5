# Triton takes a kernel's annotations as types to compile for.
# mypy: allow-untyped-defs, allow-incomplete-defs
"""How kernels divide a matrix among programs, and how they are launched.

No block shape depends on the number of rows, and options are run-time flags, so that each kernel compiles few times.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Block(NamedTuple):
    """It has at least 16 bytes for each thread: warps that shared elements would race in the in-place kernels."""

    rows: int
    columns: int
    warps: int
    stages: int = 3

    def count(self, rows: int, columns: int = 1) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)


ELEMENTWISE = Block(16, 256, 8)
NARROW_ROWS, MEDIUM_ROWS, WIDE_ROWS = Block(32, 128, 8), Block(4, 1024, 8), Block(1, 4096, 16)


def row_block(width: int) -> Block:
    """For kernels in which a program loops along whole rows."""
    return NARROW_ROWS if width <= 512 else MEDIUM_ROWS if width <= 3072 else WIDE_ROWS


def launch(kernel: Any, grid: tuple[int, ...], block: Block, first: Tensor, *args: object, **constants: int) -> None:
    if 0 in grid:
        return
    # Triton launches on the current device, wherever the tensors are. A negative index changes nothing.
    with torch.cuda.device(first.get_device()):
        kernel[grid](
            first,
            *args,
            ROWS=block.rows,
            COLUMNS=block.columns,
            **constants,
            num_warps=block.warps,
            num_stages=block.stages,
            enable_fp_fusion=True,
        )


def matrix(x: Tensor) -> tuple[Tensor, int]:
    """x [..., width] as rows of adjacent elements, and the stride between them. Copies only if it must."""
    if x.is_contiguous():
        return x, x.shape[-1]
    x = x.reshape(-1, x.shape[-1])
    return (x, x.stride(0)) if x.stride(1) == 1 else (x.contiguous(), x.shape[1])


def grouped_rows(x: Tensor, group: int) -> tuple[Tensor, int, int, int]:
    """Like `matrix`, with strides between and within groups of rows: heads cut from a fused QKV need no copy."""
    width = x.shape[-1]
    if not x.is_contiguous():
        x = x.reshape(-1, group, width)
        if x.stride(2) == 1:
            return x, group, x.stride(0), x.stride(1)
    return x.contiguous(), group, group * width, width


@triton.jit
def row_indices(program, ROWS: tl.constexpr):
    """In 64 bits, as is then every offset made from them."""
    return program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def block_indices(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows, columns and bounds mask. Neighbouring programs get neighbouring memory."""
    across = (width + COLUMNS - 1) // COLUMNS
    row = row_indices(tl.program_id(0) // across, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit
def load_fp32(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def dot(left, right, total):
    if _INTERPRETED:  # The interpreter would multiply bf16's bits as integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")
