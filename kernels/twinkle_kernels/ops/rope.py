"""Rotary position embedding from per-token tables."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from twinkle_kernels.ops.checks import check_rows, check_tensor
from twinkle_kernels.ops.custom_op import Pass, differentiable

_rotate = Pass(
    "rope",
    "rope(Tensor x, Tensor cos, Tensor sin, float direction) -> Tensor",
    lambda backend, *args: backend.rotate(*args),
    lambda x, *_: x.new_empty(x.shape),
)


def _save(ctx: Any, inputs: Sequence[Any], _: Tensor) -> None:
    _, cos, sin, ctx.direction = inputs
    ctx.save_for_backward(cos, sin)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return _rotate(ctx.backend, grad, *ctx.saved_tensors, -ctx.direction), None, None, None


_apply = differentiable(_rotate, _save, _gradients)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the first `rot` channels of x [T, ..., d] by fp32 cos and sin [T, rot / 2]; the result is contiguous.

    Channel i is paired with channel i + rot / 2, as in Hugging Face's `rotate_half`.
    """
    check_rows("x", x)
    if x.dim() < 2:
        raise ValueError(f"x must have shape [tokens, ..., d], got {list(x.shape)}")
    check_tables(x, cos, sin)
    return _apply(x, cos, sin, 1.0)


def check_tables(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_tensor("cos", cos, (x.shape[0], "rot / 2"), x.device, torch.float32)
    check_tensor("sin", sin, cos.shape, x.device, torch.float32)
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"cos and sin rotate {2 * cos.shape[1]} channels, but x has only {x.shape[-1]}")
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("rope has no gradient for cos and sin; detach them")
