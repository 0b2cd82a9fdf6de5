"""What the FlashAttention back ends share."""

from collections.abc import Callable

import torch
from torch import Tensor

from twinkle_kernels.backends.varlen import Kernel, Limits, Sequences, attend_with, common_width
from twinkle_kernels.dispatch import pick_backend
from twinkle_kernels.layout import AttentionLayout

MAX_WIDTH = 256

type Attend = Callable[[Tensor, Tensor, Tensor, AttentionLayout, float, int | None], Tensor]


def flash_attend(kernel: Kernel) -> Attend:
    """The `attend` of a FlashAttention. Heads that are too wide for it go to the best `wide_attention`."""

    def attend(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout, scale: float, window: int | None) -> Tensor:
        width = common_width(q, v)
        if width > MAX_WIDTH:
            return pick_backend("wide_attention", q).attend(q, k, v, layout, scale, window)
        # On sm_86 and sm_89 there is no backward pass for some widths between these two.
        return attend_with(kernel, Limits(), MAX_WIDTH if width > 192 else width, q, k, v, layout, scale, window)

    return attend


def flash_attn_attend(varlen_func: Callable[..., Tensor]) -> Attend:
    """The `attend` of the `flash_attn_varlen_func` of flash-attn 2 or 3, which differ from the eighth argument on."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, call: Sequences, scale: float, window: int | None) -> Tensor:
        lengths = (call.query_boundaries, call.key_boundaries, call.max_queries, call.max_keys)
        options = {"window_size": flash_window(window), "deterministic": torch.are_deterministic_algorithms_enabled()}
        return varlen_func(q, k, v, *lengths, softmax_scale=scale, causal=True, **options)

    return flash_attend(kernel)


def flash_window(window: int | None) -> tuple[int, int]:
    """How many keys before and after its own a query sees; -1 leaves it to the causal flag."""
    return (-1, -1) if window is None else (window - 1, 0)
