"""RMS normalisation, fused with the residual stream's add in either direction."""

from typing import Any, overload

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_kernels.dispatch import pick_backend
from twinkle_kernels.ops.checks import check_rows, check_tensor


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.backend, ctx.eps = pick_backend("rms_norm", x), eps
        normed, stream = ctx.backend.forward(x, weight, eps, residual)
        ctx.save_for_backward(stream, weight)
        ctx.set_materialize_grads(False)
        return normed, stream

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_normed: Tensor | None, grad_stream: Tensor | None) -> tuple[Tensor | None, ...]:
        _, needs_weight, _, needs_residual = ctx.needs_input_grad
        grad_weight = None
        if grad_normed is not None:
            stream, weight = ctx.saved_tensors
            grad_stream, grad_weight = ctx.backend.backward(
                grad_normed, grad_stream, stream, weight, ctx.eps, needs_weight
            )
        return grad_stream, grad_weight, None, grad_stream if needs_residual else None


def _normalize(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    check_rows("x", x)
    check_tensor("weight", weight, x.shape[-1:], x.device)
    if residual is not None:
        check_tensor("residual", residual, x.shape, x.device, x.dtype)
    return _RmsNorm.apply(x, weight, eps, residual)


@overload
def rms_norm(x: Tensor, weight: Tensor, eps: float, *, residual: None = None) -> Tensor: ...
@overload
def rms_norm(x: Tensor, weight: Tensor, eps: float, *, residual: Tensor) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """Normalises x [..., H] over H. With `residual`, returns `(norm(x + residual), x + residual)`."""
    normed, stream = _normalize(x, weight, eps, residual)
    return normed if residual is None else (normed, stream)


def rms_norm_with_skip(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns `(norm(x), x)`. Feed the second to the skip connection, and its gradient is added inside the kernel."""
    return _normalize(x, weight, eps, None)
