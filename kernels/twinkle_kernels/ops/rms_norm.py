"""RMS normalisation, fused with the residual stream's add in either direction."""

from collections.abc import Sequence
from typing import Any, overload

from torch import Tensor

from twinkle_kernels.ops.checks import check_rows, check_tensor
from twinkle_kernels.ops.custom_op import Pass, differentiable, empty_if

_forward = Pass(
    "rms_norm",
    "rms_norm(Tensor x, Tensor weight, float eps, Tensor? residual) -> (Tensor, Tensor)",
    lambda backend, *args: backend.forward(*args),
    lambda x, weight, eps, residual: (x.new_empty(x.shape), empty_if(residual is not None, x)),
)
_backward = Pass(
    "rms_norm",
    "rms_norm_backward(Tensor grad_normed, Tensor? grad_stream, Tensor stream, Tensor weight, float eps,"
    " bool needs_weight) -> (Tensor, Tensor)",
    lambda backend, *args: backend.backward(*args),
    lambda grad, _, stream, weight, eps, needs_weight: (stream.new_empty(stream.shape), empty_if(needs_weight, weight)),
)


def _save(ctx: Any, inputs: Sequence[Any], outputs: tuple[Tensor, Tensor | None]) -> None:
    (x, weight, ctx.eps, _), (_, stream) = inputs, outputs
    ctx.save_for_backward(x if stream is None else stream, weight)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_normed: Tensor | None, grad_stream: Tensor | None) -> tuple[Tensor | None, ...]:
    _, needs_weight, _, needs_residual = ctx.needs_input_grad
    grad_weight = None
    if grad_normed is not None:
        grad_stream, grad_weight = _backward(
            ctx.backend, grad_normed, grad_stream, *ctx.saved_tensors, ctx.eps, needs_weight
        )
    return grad_stream, grad_weight, None, grad_stream if needs_residual else None


_apply = differentiable(_forward, _save, _gradients)


def _normalize(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    check_rows("x", x)
    check_tensor("weight", weight, x.shape[-1:], x.device)
    if residual is not None:
        check_tensor("residual", residual, x.shape, x.device, x.dtype)
    normed, stream = _apply(x, weight, eps, residual)
    return normed, x if stream is None else stream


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
