"""CUDA C++ from csrc/cuda."""

import importlib.util

import torch

from twinkle_kernels.backends.cuda_support import why_not_cuda

PRIORITY = 5
CHECK_FIRST = True
LIBRARY = "twinkle_kernels._cuda"


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if reason := why_not_cuda(device):
        return reason
    return None if importlib.util.find_spec(LIBRARY) else "is not built; install again with nvcc on the PATH"
