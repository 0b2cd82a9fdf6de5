"""Vectorised, threaded C++ from csrc/cpu."""

import importlib.util
import warnings

import torch

PRIORITY = 10


def supports(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype not in (torch.float32, torch.bfloat16):
        return False
    is_built = importlib.util.find_spec("twinkle_kernels._cpu") is not None
    if not is_built:
        warnings.warn("the C++ kernels are not built; run `python setup.py build_ext --inplace`", stacklevel=1)
    return is_built
