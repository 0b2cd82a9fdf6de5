import torch
from torch import Tensor

from twinkle_kernels.backends.flash import flash_attend, flash_window
from twinkle_kernels.backends.varlen import Sequences


def _kernel(q: Tensor, k: Tensor, v: Tensor, call: Sequences, scale: float, window: int | None) -> Tensor:
    # The op under torch's `varlen_attn`. That function's arguments differ between versions, and it may send long
    # sequences to cuDNN, which the start-up check would then not have covered.
    left, right = flash_window(window)
    return torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        call.query_boundaries,
        call.key_boundaries,
        call.max_queries,
        call.max_keys,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=left,
        window_size_right=right,
    )[0]


attend = flash_attend(_kernel)
