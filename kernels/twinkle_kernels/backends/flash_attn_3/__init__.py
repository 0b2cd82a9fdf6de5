"""FlashAttention 3, from the hopper folder of flash-attn's repository."""

import torch

from twinkle_kernels.backends.cuda_support import why_no_flash

PRIORITY = 9
CHECK_FIRST = True


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if reason := why_no_flash(device, dtype, "flash_attn_interface"):
        return reason
    return None if torch.cuda.get_device_capability(device)[0] == 9 else "needs compute capability 9.0"
