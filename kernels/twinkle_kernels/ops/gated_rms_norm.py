"""RMS normalisation of each head, fused with a SiLU gate."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from twinkle_kernels.ops.checks import check_rows, check_tensor
from twinkle_kernels.ops.custom_op import Pass, differentiable, empty_if

_forward = Pass(
    "gated_rms_norm",
    "gated_rms_norm(Tensor x, Tensor gate, Tensor weight, float eps) -> Tensor",
    lambda backend, *args: backend.forward(*args),
    lambda x, gate, weight, eps: x.new_empty(x.shape),
)
_backward = Pass(
    "gated_rms_norm",
    "gated_rms_norm_backward(Tensor grad, Tensor x, Tensor gate, Tensor weight, float eps, bool needs_weight)"
    " -> (Tensor, Tensor, Tensor)",
    lambda backend, *args: backend.backward(*args),
    lambda grad, x, gate, weight, eps, needed: (x.new_empty(x.shape), x.new_empty(x.shape), empty_if(needed, weight)),
)


def _save(ctx: Any, inputs: Sequence[Any], _: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(ctx.backend, grad, *ctx.saved_tensors, ctx.eps, ctx.needs_input_grad[2]), None


_apply = differentiable(_forward, _save, _gradients)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Returns `rms_norm(x, weight, eps) * silu(gate)` for x and gate [..., width]."""
    check_rows("x", x)
    check_tensor("gate", gate, x.shape, x.device, x.dtype)
    check_tensor("weight", weight, x.shape[-1:], x.device)
    return _apply(x, gate, weight, eps)
