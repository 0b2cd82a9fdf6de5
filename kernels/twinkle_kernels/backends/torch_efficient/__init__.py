"""PyTorch's memory-efficient attention kernels, which also serve fp32, wide heads and cards before Ampere."""

import torch

from twinkle_kernels.backends.cuda_support import why_not_cuda

PRIORITY = 6
CHECK_FIRST = True


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if reason := why_not_cuda(device):
        return reason
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] < 8:
        return "needs compute capability 8.0 or higher for bf16"
    return None
