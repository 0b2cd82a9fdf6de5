import torch
from torch import Tensor

from twinkle_kernels.backends.cpu.native import dense_rows, launch


def forward(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    normed = x.new_empty(x.shape)
    stream = None if residual is None else x.new_empty(x.shape)
    launch("rms_norm_forward", dense_rows(x), dense_rows(residual), dense_rows(weight.float()), eps, normed, stream)
    return normed, x if stream is None else stream


def backward(
    grad_normed: Tensor, grad_stream: Tensor | None, stream: Tensor, weight: Tensor, eps: float, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    grad_total = stream.new_empty(stream.shape)
    by_thread = weight.new_zeros(torch.get_num_threads(), len(weight), dtype=torch.float32) if needs_weight else None
    inputs = map(dense_rows, (grad_normed, grad_stream, stream, weight.float()))
    launch("rms_norm_backward", *inputs, eps, grad_total, by_thread)
    return grad_total, None if by_thread is None else by_thread.sum(0).to(weight.dtype)
