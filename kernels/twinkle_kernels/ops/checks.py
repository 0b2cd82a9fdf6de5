"""Argument checks that the ops share. Native back ends read raw pointers, so they rely on these."""

import torch
from torch import Tensor

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _fits(actual: tuple[int, ...], shape: tuple[int | str, ...]) -> bool:
    if len(actual) != len(shape):
        return False
    for axis, wanted in enumerate(shape):  # noqa: SIM110  (a generator would take several times as long)
        if not isinstance(wanted, str) and actual[axis] != wanted:
            return False
    return True


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...],
    device: torch.device,
    dtype: torch.dtype | None = None,
) -> None:
    """A string in `shape` names a dimension of any size. Without `dtype`, fp32, bf16 and fp16 all pass."""
    actual = tensor.shape
    if actual != shape and not _fits(actual, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(actual)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")
    allowed = _FLOAT_DTYPES if dtype is None else (dtype,)
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {tensor.dtype}")


def check_rows(name: str, tensor: Tensor) -> None:
    """Checks a floating-point tensor [..., width]."""
    if tensor.dim() == 0 or tensor.shape[-1] == 0:
        raise ValueError(f"{name} must have a non-empty last dimension, got shape {list(tensor.shape)}")
    if tensor.dtype not in _FLOAT_DTYPES:
        check_tensor(name, tensor, tensor.shape, tensor.device)
