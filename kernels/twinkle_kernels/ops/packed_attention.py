"""Causal attention over a packed token stream."""

import torch
from torch import Tensor

from twinkle_kernels.dispatch import pick_backend
from twinkle_kernels.layout import AttentionLayout
from twinkle_kernels.ops.checks import check_rows, check_tensor


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout, *, scale: float | None = None, window: int | None = None
) -> Tensor:
    """Maps q [Tq, heads, d], k [Tk, kv_heads, d] and v [Tk, kv_heads, dv] to [Tq, heads, dv].

    A query sees its run's context up to itself; with `window`, only the last `window` of those positions.
    """
    # Traced, a layout's lengths would be constants, and every micro-batch would compile again.
    attend = torch.compiler.disable(_attend) if torch.compiler.is_compiling() else _attend
    return attend(q, k, v, layout, scale, window)


def attention_replays(width: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a CUDA graph of attention with heads this wide serves other layouts, by `AttentionLayout.refill`."""
    backend = pick_backend("replayable_attention", torch.empty(0, device=device, dtype=dtype))
    return width <= getattr(backend, "WIDEST_REPLAYED", 0)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout, scale: float | None, window: int | None
) -> Tensor:
    check_tensor("q", q, (layout.query_count, "heads", "d"), q.device)
    check_tensor("k", k, ("keys", "kv_heads", q.shape[2]), q.device, q.dtype)
    check_tensor("v", v, (*k.shape[:2], "dv"), q.device, q.dtype)
    check_rows("q", q)
    check_rows("v", v)
    heads, (keys, kv_heads, width) = q.shape[1], k.shape
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise ValueError(f"{heads} query heads cannot be grouped over {kv_heads} key heads")
    if keys < layout.min_key_count:
        raise ValueError(f"the layout reads {layout.min_key_count} keys, but k has {keys}")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, got {window}")
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, got {scale}")
    if layout.query_count == 0:
        # Empty sums keep all three inputs in the graph, with zero gradients.
        return q.new_zeros(0, heads, v.shape[2]) + (q.sum() + k[:0].sum() + v[:0].sum())
    backend = pick_backend("replayable_attention" if layout.replayable else "packed_attention", q)
    return backend.attend(q, k, v, layout, width**-0.5 if scale is None else scale, window)
