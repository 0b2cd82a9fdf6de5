"""SwiGLU and GeGLU on the output of a fused gate and up projection."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from twinkle_kernels.ops.checks import check_rows
from twinkle_kernels.ops.custom_op import Pass, differentiable

KINDS = ("silu", "gelu", "gelu_tanh")

_forward = Pass(
    "gated_activation",
    "gated_activation(Tensor x, str kind) -> Tensor",
    lambda backend, x, kind: backend.forward(x, kind),
    lambda x, kind: x.new_empty(*x.shape[:-1], x.shape[-1] // 2),
)
_backward = Pass(
    "gated_activation",
    "gated_activation_backward(Tensor grad, Tensor x, str kind) -> Tensor",
    lambda backend, *args: backend.backward(*args),
    lambda grad, x, kind: x.new_empty(x.shape),
)


def _save(ctx: Any, inputs: Sequence[Any], _: Tensor) -> None:
    x, ctx.kind = inputs
    ctx.save_for_backward(x)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _backward(ctx.backend, grad, *ctx.saved_tensors, ctx.kind), None


_apply = differentiable(_forward, _save, _gradients)


def gated_activation(x: Tensor, kind: str = "silu") -> Tensor:
    """Returns `activation(gate) * up`, where x [..., 2F] is gate then up."""
    check_rows("x", x)
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even last dimension (gate then up), got shape {list(x.shape)}")
    if kind not in KINDS:
        raise ValueError(f"unknown activation {kind!r}; choose from {', '.join(KINDS)}")
    return _apply(x, kind)
