import torch
from torch import Tensor


def forward(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the normalised stream and the stream: `x + residual` rounded to x's dtype, or x itself."""
    stream = x if residual is None else x + residual
    values = stream.float()
    return (values * _inverse_rms(values, eps)).mul_(weight).to(x.dtype), stream


def backward(
    grad_normed: Tensor, grad_stream: Tensor | None, stream: Tensor, weight: Tensor, eps: float, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the stream's whole gradient, `grad_stream` included, and the weight's if it is needed."""
    values, grad = stream.float(), grad_normed.float()
    inverse_rms = _inverse_rms(values, eps)
    unit = values * inverse_rms
    grad_weight = (grad * unit).reshape(-1, len(weight)).sum(0).to(weight.dtype) if needs_weight else None
    grad = grad * weight
    grad.addcmul_(unit, (grad * unit).mean(-1, keepdim=True), value=-1).mul_(inverse_rms)
    if grad_stream is not None:
        grad += grad_stream
    return grad.to(stream.dtype), grad_weight


def _inverse_rms(values: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
