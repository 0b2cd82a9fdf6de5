"""SwiGLU and GeGLU on the output of a fused gate and up projection."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_kernels.dispatch import pick_backend
from twinkle_kernels.ops.checks import check_rows

KINDS = ("silu", "gelu", "gelu_tanh")


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str) -> Tensor:
        ctx.backend, ctx.kind = pick_backend("gated_activation", x), kind
        ctx.save_for_backward(x)
        return ctx.backend.forward(x, kind)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.backend.backward(grad, *ctx.saved_tensors, ctx.kind), None


def gated_activation(x: Tensor, kind: str = "silu") -> Tensor:
    """Returns `activation(gate) * up`, where x [..., 2F] is gate then up."""
    check_rows("x", x)
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even last dimension (gate then up), got shape {list(x.shape)}")
    if kind not in KINDS:
        raise ValueError(f"unknown activation {kind!r}; choose from {', '.join(KINDS)}")
    return _GatedActivation.apply(x, kind)
