import torch
from torch import Tensor

from twinkle_kernels.backends.reference import gated_activation as reference


def forward(x: Tensor, kind: str) -> Tensor:
    if not _is_fused(x, kind):
        return reference.forward(x, kind)
    return torch.ops.npu.npu_swiglu(_dense_rows(x), -1).view(*x.shape[:-1], -1)


def backward(grad: Tensor, x: Tensor, kind: str) -> Tensor:
    if not _is_fused(x, kind):
        return reference.backward(grad, x, kind)
    return torch.ops.npu.npu_swiglu_backward(_dense_rows(grad), _dense_rows(x), -1).view(x.shape)


def _is_fused(x: Tensor, kind: str) -> bool:
    return kind == "silu" and x.numel() > 0


def _dense_rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])
