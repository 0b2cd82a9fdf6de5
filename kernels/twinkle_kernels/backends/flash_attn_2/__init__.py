"""FlashAttention 2, from the flash-attn package."""

import torch

from twinkle_kernels.backends.cuda_support import why_no_flash

PRIORITY = 8
CHECK_FIRST = True


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    return why_no_flash(device, dtype, "flash_attn")
