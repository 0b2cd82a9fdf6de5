import functools

import torch
from torch import Tensor

from twinkle_kernels.backends.reference import packed_attention as reference
from twinkle_kernels.backends.varlen import Limits, Sequences, attend_with, busy_runs, common_width
from twinkle_kernels.layout import AttentionLayout

LIMITS = Limits(runs=1024)
_MAX_WIDTH, _MAX_HEADS, _MAX_TOKENS = 768, 256, 1_000_000
_RIGHT_DOWN_CAUSAL, _BAND = 3, 4
_MASK_SIZE = 2048


def attend(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout, scale: float, window: int | None) -> Tensor:
    width = common_width(q, v)
    if width > _MAX_WIDTH or q.shape[1] > _MAX_HEADS or layout.derived(_context_tokens) > _MAX_TOKENS:
        return reference.attend(q, k, v, layout, scale, window)
    return attend_with(_kernel, LIMITS, width, q, k, v, layout, scale, window)


def _context_tokens(layout: AttentionLayout) -> int:
    return sum(run.context_length for run in busy_runs(layout))


def _kernel(q: Tensor, k: Tensor, v: Tensor, call: Sequences, scale: float, window: int | None) -> Tensor:
    band = {} if window is None else {"pre_tockens": window - 1, "next_tockens": 0}
    return torch.ops.npu.npu_fusion_attention(
        q,
        k,
        v,
        q.shape[1],
        "TND",
        atten_mask=_compressed_mask(q.device),
        scale=scale,
        actual_seq_qlen=call.query_ends,
        actual_seq_kvlen=call.key_ends,
        sparse_mode=_BAND if band else _RIGHT_DOWN_CAUSAL,
        **band,
    )[0]


@functools.cache
@torch.inference_mode(False)
def _compressed_mask(device: torch.device) -> Tensor:
    """True hides a key. It has this size for any lengths, and without it the op ignores `sparse_mode`."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu(1)
