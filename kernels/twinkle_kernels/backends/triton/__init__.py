"""Triton kernels around cuBLAS, for Ampere and later GPUs. On a CPU they run only under Triton's interpreter."""

import importlib.util
import os

import torch

PRIORITY = 30
CHECK_FIRST = True
ONLY_IF_FORCED_ON = ("cpu",)
OLDEST_CAPABILITY = (8, 0)


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return "needs a CUDA device"
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return "needs fp32, bf16 or fp16"
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        return "Triton needs compute capability 8.0 or later"
    return None
