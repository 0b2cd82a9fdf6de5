"""Rotary position embedding from per-token tables."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_kernels.dispatch import pick_backend
from twinkle_kernels.ops.checks import check_rows, check_tensor


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.backend = pick_backend("rope", x)
        ctx.save_for_backward(cos, sin)
        return ctx.backend.rotate(x, cos, sin, 1.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backend.rotate(grad, *ctx.saved_tensors, -1.0), None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the first `rot` channels of x [T, ..., d] by fp32 cos and sin [T, rot / 2]; the result is contiguous.

    Channel i is paired with channel i + rot / 2, as in Hugging Face's `rotate_half`.
    """
    check_rows("x", x)
    if x.dim() < 2:
        raise ValueError(f"x must have shape [tokens, ..., d], got {list(x.shape)}")
    check_tensor("cos", cos, (x.shape[0], "rot / 2"), x.device, torch.float32)
    check_tensor("sin", sin, cos.shape, x.device, torch.float32)
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"cos and sin rotate {2 * cos.shape[1]} channels, but x has only {x.shape[-1]}")
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("rope has no gradient for cos and sin; detach them")
    return _Rope.apply(x, cos, sin)
