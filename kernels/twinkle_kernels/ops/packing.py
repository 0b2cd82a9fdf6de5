"""Moves rows between padded, packed and selected order.

Sizes of results are arguments, so nothing waits for a device. A bad index is a `ValueError` on the CPU and a
device-side assert elsewhere.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_kernels.dispatch import pick_backend
from twinkle_kernels.ops.checks import check_tensor

_WHOLE_DTYPES = (torch.int64, torch.int32, torch.uint8, torch.bool)
_OPPOSITE = {"pack": "pad", "pad": "pack", "gather": "scatter", "scatter": "gather"}


class _Move(torch.autograd.Function):
    """A linear map of rows, whose gradient is the opposite map."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, move: str, sizes: tuple[float, ...]) -> Tensor:
        backend = pick_backend("packing", x)
        ctx.save_for_backward(index)
        ctx.move_back = getattr(backend, _OPPOSITE[move])
        ctx.sizes = () if move == "scatter" else (x.shape[-2],)  # A gather's size is its index's.
        return getattr(backend, move)(x, index, *sizes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.move_back(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None


def _move(move: str, x: Tensor, index: Tensor, *sizes: float) -> Tensor:
    row_dims = 2 if move == "pack" else 1
    row_shape = x.shape[row_dims:]
    out = _Move.apply(x.reshape(*x.shape[:row_dims], row_shape.numel()), index, move, sizes)
    return out.view(out.shape[:-1] + row_shape)


def _check_values(name: str, x: Tensor, *leading: int | str) -> None:
    shape = (*leading, *x.shape[len(leading) :])
    check_tensor(name, x, shape, x.device, x.dtype if x.dtype in _WHOLE_DTYPES else None)


def _require(holds: Tensor, message: str) -> None:
    if not holds.is_cpu:
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def _check_boundaries(boundaries: Tensor, device: torch.device, tokens: int, longest: int | None = None) -> None:
    check_tensor("boundaries", boundaries, ("segments + 1",), device, torch.int32)
    if len(boundaries) == 0 or tokens < 0 or (longest is not None and longest < 0):
        raise ValueError(f"need a boundary and sizes of at least 0, got {len(boundaries)}, {tokens} and {longest}")
    lengths = boundaries.diff()
    rises = (boundaries[0] == 0) & (boundaries[-1] <= tokens) & (lengths >= 0).all()
    _require(rises, f"boundaries must rise from 0 to at most the {tokens} packed tokens")
    if longest is not None:
        _require(lengths <= longest, f"a segment is longer than the padded length of {longest}")


def segment_boundaries(lengths: Tensor) -> Tensor:
    """Maps int64 lengths [B] to their int32 running sums [B + 1], from 0: what attention libraries call cu_seqlens."""
    check_tensor("lengths", lengths, ("segments",), lengths.device, torch.int64)
    _require((lengths >= 0).all() & (lengths.sum() < 2**31), "lengths must be at least 0 and sum to under 2**31")
    return pick_backend("packing", lengths).boundaries(lengths)


def token_positions(boundaries: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's int64 position in its segment, and that segment. Past the last boundary they are 0 and -1."""
    _check_boundaries(boundaries, boundaries.device, tokens)
    return pick_backend("packing", boundaries).positions(boundaries, tokens)


def pack_padded(padded: Tensor, boundaries: Tensor, tokens: int) -> Tensor:
    """Maps right-padded [B, longest, ...] to [tokens, ...]. Rows past the last boundary are 0."""
    _check_values("padded", padded, "segments", "longest")
    check_tensor("boundaries", boundaries, (len(padded) + 1,), padded.device, torch.int32)
    _check_boundaries(boundaries, padded.device, tokens, padded.shape[1])
    return _move("pack", padded, boundaries, tokens)


def pad_packed(packed: Tensor, boundaries: Tensor, longest: int, *, fill: float = 0) -> Tensor:
    """Maps [tokens, ...] to [B, longest, ...], right-padded with `fill`."""
    _check_values("packed", packed, "tokens")
    _check_boundaries(boundaries, packed.device, len(packed), longest)
    return _move("pad", packed, boundaries, longest, fill)


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]` for int64 rows [M], with 0 for a negative one. The gradients of a repeated row are summed in fp32."""
    _check_values("x", x, "count")
    check_tensor("rows", rows, ("rows",), x.device, torch.int64)
    _require(rows < len(x), f"a row is past the {len(x)} rows of x")
    return gather_valid_rows(x, rows)


def gather_valid_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`gather_rows` without its checks, for an index that was checked on the host."""
    return _move("gather", x, rows)


def scatter_rows(x: Tensor, rows: Tensor, count: int) -> Tensor:
    """Adds floating-point x [M, ...] into zeros [count, ...] at `rows`, in fp32. A negative row is left out."""
    check_tensor("x", x, ("rows", *x.shape[1:]), x.device)
    check_tensor("rows", rows, x.shape[:1], x.device, torch.int64)
    if count < 0:
        raise ValueError(f"count must be at least 0, got {count}")
    _require(rows < count, f"a row is past the {count} rows of the result")
    return _move("scatter", x, rows, count)
