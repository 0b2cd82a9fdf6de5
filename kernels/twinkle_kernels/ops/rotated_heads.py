"""From a fused QKV projection to attention's inputs, as one autograd node."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from twinkle_kernels.ops.checks import check_rows, check_tensor
from twinkle_kernels.ops.custom_op import Pass, differentiable, empty_if
from twinkle_kernels.ops.rope import check_tables


def _fake_forward(mixed: Tensor, query_gain: Any, key_gain: Any, cos: Any, sin: Any, queries: int, eps: float) -> Any:
    tokens, groups, slots, width = mixed.shape
    shapes = (groups * queries,), (groups,), (groups,), (groups, slots - queries - 2)
    return tuple(mixed.new_empty(tokens, *heads, width) for heads in shapes)


def _run_forward(backend: Any, mixed: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *backend.forward(mixed, *rest), mixed[:, :, -1], mixed[:, :, rest[4] : -2]


def _fake_backward(grad_q: Tensor, grad_k: Any, grad_v: Any, grad_others: Tensor, *rest: Any) -> Any:
    (tokens, groups, others, width), (_, query_gain, key_gain, _, _, queries, _, needs_gains) = grad_others.shape, rest
    grad = grad_q.new_empty(tokens, groups, queries + others + 2, width)
    return grad, empty_if(needs_gains, query_gain), empty_if(needs_gains, key_gain)


_REST = "Tensor? query_gain, Tensor? key_gain, Tensor cos, Tensor sin, SymInt queries, float eps"
_forward = Pass(
    "rotated_heads",
    f"rotated_heads(Tensor mixed, {_REST}) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_forward,
    _fake_forward,
)
_backward = Pass(
    "rotated_heads",
    f"rotated_heads_backward(Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_others, Tensor? mixed, {_REST},"
    " bool needs_gains) -> (Tensor, Tensor, Tensor)",
    lambda backend, *args: backend.backward(*args),
    _fake_backward,
)


def _save(ctx: Any, inputs: Sequence[Any], _: Any) -> None:
    mixed, query_gain, key_gain, cos, sin, *ctx.options = inputs
    ctx.save_for_backward(None if query_gain is None else mixed, query_gain, key_gain, cos, sin)


def _gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    needs_gains = any(ctx.needs_input_grad[1:3])
    return *_backward(ctx.backend, *grads, *ctx.saved_tensors, *ctx.options, needs_gains), None, None, None, None


_apply = differentiable(_forward, _save, _gradients)


def rotated_heads(
    mixed: Tensor, queries: int, cos: Tensor, sin: Tensor, gains: tuple[Tensor, Tensor] | None = None, eps: float = 0.0
) -> tuple[Tensor, ...]:
    """Splits mixed [T, groups, slots, d], where a group's slots are its queries, any others, its key and its value.

    Queries and keys go through `rms_norm` with their `gains`, if there are any, and then `rope`. Returns q
    [T, groups * queries, d], k and v [T, groups, d], and the others [T, groups, count, d] if there are any.
    """
    check_tensor("mixed", mixed, ("tokens", "groups", "slots", "d"), mixed.device)
    check_rows("mixed", mixed)
    check_tables(mixed, cos, sin)
    if not 1 <= queries <= mixed.shape[2] - 2:
        raise ValueError(f"{mixed.shape[2]} slots cannot hold {queries} queries, a key and a value")
    for gain in gains or ():
        check_tensor("a gain", gain, mixed.shape[3:], mixed.device)
    outputs = _apply(mixed, *(gains or (None, None)), cos, sin, queries, eps)
    return outputs if queries < mixed.shape[2] - 2 else outputs[:3]
