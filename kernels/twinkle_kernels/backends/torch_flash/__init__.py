"""The FlashAttention kernels that ship with PyTorch."""

import torch

from twinkle_kernels.backends.cuda_support import why_no_flash

PRIORITY = 7
CHECK_FIRST = True


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    return why_no_flash(device, dtype)
