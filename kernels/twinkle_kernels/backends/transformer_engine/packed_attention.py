import functools
import importlib
import logging
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformer_engine.pytorch import DotProductAttention

from twinkle_kernels.backends.flash import Attend, flash_attend
from twinkle_kernels.backends.varlen import Sequences
from twinkle_kernels.dispatch import REFERENCE, available_backends, has_op
from twinkle_kernels.layout import AttentionLayout
from twinkle_kernels.self_check import why_wrong

_OP = "packed_attention"
_LENGTH_STEP = 64  # cuDNN may build a graph for each longest length that it is told.
_NO_KERNEL = "No dot product attention backend is available"  # how the library's own error begins


def _refuse_unfused(*_call: Any) -> NoReturn:
    raise ValueError(_NO_KERNEL)


@functools.cache
def _layer(heads: int, kv_heads: int, width: int, scale: float) -> nn.Module:
    """It has no weights and no state, so every layer of a model shares it."""
    layer = DotProductAttention(heads, width, num_gqa_groups=kv_heads, qkv_format="thd", softmax_scale=scale)
    # The library's last resort pads every sequence to the longest and forms all the scores.
    layer.unfused_attention.register_forward_pre_hook(_refuse_unfused)
    return layer


def _dense(x: Tensor) -> Tensor:
    """The library infers a layout from offsets and strides, even those of an axis of size 1."""
    return (x.clone() if x.storage_offset() else x).contiguous().view(-1).view(x.shape)


def _kernel(q: Tensor, k: Tensor, v: Tensor, call: Sequences, scale: float, window: int | None) -> Tensor:
    out = _layer(q.shape[1], k.shape[1], q.shape[2], scale)(
        *map(_dense, (q, k, v)),
        cu_seqlens_q=call.query_boundaries,
        cu_seqlens_kv=call.key_boundaries,
        max_seqlen_q=call.max_queries + -call.max_queries % _LENGTH_STEP,
        max_seqlen_kv=call.max_keys + -call.max_keys % _LENGTH_STEP,
        # The two agree on equal lengths, and more cuDNN versions have the first.
        attn_mask_type="padding_causal" if call.query_ends == call.key_ends else "padding_causal_bottom_right",
        window_size=(-1 if window is None else window - 1, 0),
    )
    return out.view(q.shape)


_attend_fused = flash_attend(_kernel)


@functools.cache
def _next_best(device: torch.device, dtype: torch.dtype) -> Attend:
    names = available_backends(device, dtype)
    later = (name for name in names[names.index("transformer_engine") + 1 :] if has_op(name, _OP))
    name = next(name for name in later if name == REFERENCE or why_wrong(_OP, name, device, dtype) is None)
    logging.getLogger("twinkle_kernels").warning(
        "Transformer Engine has no fused kernel for some attention calls here, so the %s back end runs those", name
    )
    return importlib.import_module(f"twinkle_kernels.backends.{name}.{_OP}").attend


def attend(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout, scale: float, window: int | None) -> Tensor:
    try:
        return _attend_fused(q, k, v, layout, scale, window)
    except ValueError as error:
        if not str(error).startswith(_NO_KERNEL):
            raise
    return _next_best(q.device, q.dtype)(q, k, v, layout, scale, window)
