import torch
from torch import Tensor

from twinkle_kernels.backends.reference import rms_norm as reference


def forward(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    if x.numel() == 0:
        return reference.forward(x, weight, eps, residual)
    stream = x if residual is None else x + residual
    normed, _ = torch.ops.npu.npu_rms_norm(*_operands(stream, weight), eps)
    return normed.view(x.shape), stream


def backward(
    grad_normed: Tensor, grad_stream: Tensor | None, stream: Tensor, weight: Tensor, eps: float, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    if stream.numel() == 0:
        return reference.backward(grad_normed, grad_stream, stream, weight, eps, needs_weight)
    rows, gamma = _operands(stream, weight)
    _, inverse_rms = torch.ops.npu.npu_rms_norm(rows, gamma, eps)
    grad, grad_weight = torch.ops.npu.npu_rms_norm_backward(grad_normed.reshape(rows.shape), rows, gamma, inverse_rms)
    grad = grad.view(stream.shape)
    return grad if grad_stream is None else grad + grad_stream, grad_weight.to(weight.dtype) if needs_weight else None


def _operands(stream: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The op takes two dimensions or more, and a weight in the input's dtype or in fp32."""
    return stream.reshape(-1, len(weight)), weight if weight.dtype == stream.dtype else weight.float()
