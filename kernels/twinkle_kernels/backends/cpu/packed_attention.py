from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_kernels._cpu import AttentionProblem
from twinkle_kernels.backends.cpu.native import dense_rows, launch
from twinkle_kernels.layout import AttentionLayout


def _forward(q: Tensor, k: Tensor, v: Tensor, problem: AttentionProblem, softmax: Tensor | None) -> Tensor:
    out = q.new_empty(*q.shape[:2], v.shape[2])
    launch("attention_forward", problem, *map(dense_rows, (q, k, v)), out, softmax)
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, problem: AttentionProblem) -> Tensor:
        softmax = q.new_empty(q.shape[0] * q.shape[1], 2, dtype=torch.float32)
        out = _forward(q, k, v, problem, softmax)
        ctx.save_for_backward(q, k, v, out, softmax)
        ctx.problem = problem
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grads = [x.new_empty(x.shape) for x in saved[:3]]
        launch("attention_backward", ctx.problem, *map(dense_rows, (*saved, grad_out)), *grads)
        return *grads, None


def _problem(layout: AttentionLayout, heads: int, kv_heads: int, scale: float, window: int | None) -> AttentionProblem:
    return AttentionProblem(layout.runs, heads, kv_heads, scale, window)


def attend(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout, scale: float, window: int | None) -> Tensor:
    problem = layout.derived(_problem, q.shape[1], k.shape[1], scale, window)
    return _Attention.apply(q, k, v, problem) if torch.is_grad_enabled() else _forward(q, k, v, problem, None)
