"""Reasons why a CUDA back end cannot run, for the packages' `unavailable`."""

import importlib.util

import torch


def why_not_cuda(device: torch.device) -> str | None:
    return None if device.type == "cuda" else "needs a CUDA device"


def why_no_flash(device: torch.device, dtype: torch.dtype, module: str | None = None) -> str | None:
    """What every FlashAttention needs, and the `module` of one that is installed apart from torch."""
    if reason := why_not_cuda(device):
        return reason
    if dtype not in (torch.bfloat16, torch.float16):
        return "needs bf16 or fp16"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "needs compute capability 8.0 or higher"
    return None if module is None or importlib.util.find_spec(module) else f"{module} is not installed"
