"""Plain PyTorch for any device. Its docstrings are the contract of every other back end."""

import torch

PRIORITY = 0


def supports(device: torch.device, dtype: torch.dtype) -> bool:
    return True
