"""PyTorch's grouped matmul: one launch for all experts, and from Hopper on no wait for their counts."""

import torch

from twinkle_kernels.backends.cuda_support import why_no_flash

PRIORITY = 7
CHECK_FIRST = True
# There it is a loop as well, but one whose activations leave the cache between the matmuls.
ONLY_IF_FORCED_ON = ("cpu",)


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if device.type == "cpu" else why_no_flash(device, dtype)
