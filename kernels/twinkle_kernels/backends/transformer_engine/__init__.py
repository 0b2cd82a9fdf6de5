"""NVIDIA's Transformer Engine."""

import importlib.util

import torch

from twinkle_kernels.backends.cuda_support import why_not_cuda

# Ahead of FlashAttention 2, which it calls itself unless it prefers cuDNN. Behind FlashAttention 3, which it would
# only wrap, and behind Triton's norm, which fuses the residual stream.
PRIORITY = 8.5
CHECK_FIRST = True


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if not importlib.util.find_spec("transformer_engine"):
        return "transformer_engine is not installed"
    if reason := why_not_cuda(device):
        return reason
    return None if dtype in (torch.bfloat16, torch.float16) else "needs bf16 or fp16"
