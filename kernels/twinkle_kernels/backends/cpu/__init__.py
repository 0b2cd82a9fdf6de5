"""Vectorised, threaded C++ from csrc/cpu."""

import importlib.util
import warnings

import torch

PRIORITY = 10


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu" or dtype not in (torch.float32, torch.bfloat16):
        return "needs fp32 or bf16 on a CPU"
    if importlib.util.find_spec("twinkle_kernels._cpu") is None:
        reason = "the C++ kernels are not built; run `python setup.py build_ext --inplace`"
        warnings.warn(reason, stacklevel=1)
        return reason
    return None
