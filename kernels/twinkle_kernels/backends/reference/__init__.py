"""Plain PyTorch for any device. Its docstrings are the contract of every other back end."""

import torch

PRIORITY = 0


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    return None
