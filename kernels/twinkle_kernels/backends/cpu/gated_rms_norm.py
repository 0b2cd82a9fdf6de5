import torch
from torch import Tensor

from twinkle_kernels.backends.cpu.native import dense_rows, launch


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    launch("gated_norm_forward", *map(dense_rows, (x, gate, weight.float())), eps, out)
    return out


def backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, needs_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    grads = x.new_empty(x.shape), x.new_empty(x.shape)
    by_thread = x.new_zeros(torch.get_num_threads(), len(weight), dtype=torch.float32) if needs_weight else None
    launch("gated_norm_backward", *map(dense_rows, (grad, x, gate, weight.float())), eps, *grads, by_thread)
    return *grads, None if by_thread is None else by_thread.sum(0).to(weight.dtype)
