"""The Triton kernels of the flash-linear-attention package."""

import torch

from twinkle_kernels.backends.cuda_support import why_no_flash

PRIORITY = 8
CHECK_FIRST = True


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    # In fp32 its products would run in TF32.
    return why_no_flash(device, dtype, "fla")
