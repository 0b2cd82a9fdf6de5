"""A linear layer, its LoRA update and the residual add as one autograd node."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_kernels.dispatch import pick_backend
from twinkle_kernels.ops.checks import check_tensor


class _Dropout(NamedTuple):
    """Everything needed to draw the stacked adapters' masks again."""

    backend: ModuleType
    probability: float
    ranks: tuple[int, ...]
    seeds: tuple[int, ...]


def _adapter_seeds(seed: int, count: int) -> tuple[int, ...]:
    """SplitMix64, so that neighbouring seeds and adapters get unrelated masks."""
    seeds = []
    for index in range(count):
        state = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        seeds.append((state ^ state >> 31) >> 1)
    return tuple(seeds)


def _base_output(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    if bias is not None and residual is not None:
        return (residual + bias).addmm_(x, weight.T)
    addend = bias if residual is None else residual
    return x @ weight.T if addend is None else torch.addmm(addend, x, weight.T)


def _project_down(x: Tensor, a: Tensor, dropout: _Dropout | None) -> Tensor:
    if dropout is None:
        return x @ a.T
    adapters = zip(a.split(dropout.ranks), dropout.seeds, strict=True)
    parts = [dropout.backend.drop(x, dropout.probability, seed) @ rows.T for rows, seed in adapters]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _grad_of_a(grad_low: Tensor, x: Tensor, dropout: _Dropout | None) -> Tensor:
    if dropout is None:
        return grad_low.T @ x
    adapters = zip(grad_low.split(dropout.ranks, 1), dropout.seeds, strict=True)
    return torch.cat([grad.T @ dropout.backend.drop(x, dropout.probability, seed) for grad, seed in adapters])


def _add_grad_of_x(grad_x: Tensor, grad_low: Tensor, a: Tensor, dropout: _Dropout | None) -> None:
    if dropout is None:
        grad_x.addmm_(grad_low, a)
        return
    for grad, rows, seed in zip(grad_low.split(dropout.ranks, 1), a.split(dropout.ranks), dropout.seeds, strict=True):
        dropout.backend.add_dropped(grad_x, grad @ rows, dropout.probability, seed)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        residual: Tensor | None,
        scale: float,
        dropout: _Dropout | None,
    ) -> Tensor:
        _, needs_weight, _, needs_a, needs_b, *_ = ctx.needs_input_grad
        out = _base_output(x, weight, bias, residual)
        low = None
        if a is not None and b is not None:
            # The scale goes on the thin [T, R] tensor, where it costs least.
            low = _project_down(x, a, dropout).mul_(scale)
            out.addmm_(low, b.T)
        ctx.save_for_backward(x if needs_weight or needs_a else None, weight, a, b, low if needs_b else None)
        ctx.scale, ctx.dropout = scale, dropout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_a, needs_b, needs_residual, *_ = ctx.needs_input_grad
        if 1 not in grad.stride():
            grad = grad.contiguous()  # Otherwise each matmul below would make its own copy.
        grad_x = grad @ weight if needs_x else None
        grad_a = None
        if a is not None and (needs_x or needs_a):
            grad_low = (grad @ b).mul_(ctx.scale)
            if grad_x is not None:
                _add_grad_of_x(grad_x, grad_low, a, ctx.dropout)
            if needs_a:
                grad_a = _grad_of_a(grad_low, x, ctx.dropout)
        grad_weight = grad.T @ x if needs_weight else None
        grad_bias = grad.sum(0) if needs_bias else None
        grad_b = grad.T @ low if needs_b else None
        return grad_x, grad_weight, grad_bias, grad_a, grad_b, grad if needs_residual else None, None, None


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    *,
    scale: float = 1.0,
    residual: Tensor | None = None,
    dropout: float = 0.0,
    seed: int = 0,
    ranks: tuple[int, ...] | None = None,
) -> Tensor:
    """Returns `residual + x @ weight.T + bias + scale * (dropout(x) @ a.T) @ b.T` for x [T, in].

    a [R, in] and b [out, R] are cast to x's dtype. `ranks` splits a's rows into stacked adapters, each with its own
    dropout mask. On one back end the masks depend only on `seed` and x's shape.
    """
    check_tensor("x", x, ("tokens", "in"), x.device)
    check_tensor("weight", weight, ("out", x.shape[1]), x.device, x.dtype)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], x.device, x.dtype)
    if residual is not None:
        check_tensor("residual", residual, (x.shape[0], weight.shape[0]), x.device, x.dtype)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be in [0, 1), got {dropout}")
    if a is None and b is None:
        return _LoraLinear.apply(x, weight, bias, None, None, residual, scale, None)
    if a is None or b is None:
        raise ValueError("a and b must both be tensors or both be None")

    check_tensor("a", a, ("rank", x.shape[1]), x.device)
    rank = a.shape[0]
    check_tensor("b", b, (weight.shape[0], rank), x.device)
    if ranks is not None and (sum(ranks) != rank or min(ranks, default=0) < 1):
        raise ValueError(f"ranks must be positive and sum to a's {rank} rows, got {ranks}")
    masks = None
    if dropout:
        ranks = ranks or (rank,)
        masks = _Dropout(pick_backend("dropout", x), dropout, ranks, _adapter_seeds(seed, len(ranks)))
    return _LoraLinear.apply(x, weight, bias, a.to(x.dtype), b.to(x.dtype), residual, scale / (1 - dropout), masks)
