from torch import Tensor
from transformer_engine.pytorch.constants import TE_DType
from transformer_engine.pytorch.cpp_extensions import rmsnorm_bwd, rmsnorm_fwd

from twinkle_kernels.backends.reference import rms_norm as reference

_RESERVED_SMS, _ZERO_CENTERED_WEIGHT = 0, False


def forward(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    if not _fits(x, weight):
        return reference.forward(x, weight, eps, residual)
    stream = x if residual is None else x + residual
    return _normalize(_rows(stream), weight, eps)[0].view(x.shape), stream


def backward(
    grad_normed: Tensor, grad_stream: Tensor | None, stream: Tensor, weight: Tensor, eps: float, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    if not _fits(stream, weight):
        return reference.backward(grad_normed, grad_stream, stream, weight, eps, needs_weight)
    rows = _rows(stream)
    _, inverse_rms = _normalize(rows, weight, eps)  # The op saves only its inputs.
    grad, grad_weight = rmsnorm_bwd(_rows(grad_normed), rows, inverse_rms, weight, _RESERVED_SMS, _ZERO_CENTERED_WEIGHT)
    grad = grad.view(stream.shape)
    return grad if grad_stream is None else grad.add_(grad_stream), grad_weight if needs_weight else None


def _fits(x: Tensor, weight: Tensor) -> bool:
    """The kernels are built for one dtype throughout, and refuse an empty input."""
    return x.numel() > 0 and x.dtype == weight.dtype


def _rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])


def _normalize(rows: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, _, inverse_rms = rmsnorm_fwd(
        rows, weight.contiguous(), eps, None, None, TE_DType[rows.dtype], _RESERVED_SMS, _ZERO_CENTERED_WEIGHT
    )
    return normed, inverse_rms
