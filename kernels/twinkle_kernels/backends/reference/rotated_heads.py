"""Each step on the back end that is best for it."""

from typing import Any

import torch
from torch import Tensor

from twinkle_kernels.dispatch import pick_backend


def forward(
    mixed: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    queries: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Returns the queries and keys, contiguous."""

    def rotated(heads: Tensor, gain: Tensor | None) -> Tensor:
        if gain is not None:
            heads, _ = pick_backend("rms_norm", heads).forward(heads, gain, eps, None)
        return pick_backend("rope", heads).rotate(heads, cos, sin, 1.0).flatten(1, 2)

    return rotated(mixed[:, :, :queries], query_gain), rotated(mixed[:, :, -2:-1], key_gain)


def backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_others: Tensor,
    mixed: Any,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    queries: int,
    eps: float,
    needs_gains: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`mixed` is None where there are no gains."""

    def unrotated(grad: Tensor, slots: slice, gain: Tensor | None) -> tuple[Tensor, Tensor | None]:
        grad = pick_backend("rope", grad).rotate(grad, cos, sin, -1.0)
        if gain is None:
            return grad, None
        return pick_backend("rms_norm", grad).backward(grad, None, mixed[:, :, slots], gain, eps, needs_gains)

    grad_q, grad_query_gain = unrotated(grad_q.unflatten(1, (grad_k.shape[1], queries)), slice(queries), query_gain)
    grad_k, grad_key_gain = unrotated(grad_k[:, :, None], slice(-2, -1), key_gain)
    return torch.cat([grad_q, grad_others, grad_k, grad_v[:, :, None]], 2), grad_query_gain, grad_key_gain
