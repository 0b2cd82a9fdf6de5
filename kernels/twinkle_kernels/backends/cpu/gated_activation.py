from torch import Tensor

from twinkle_kernels._cpu import Activation
from twinkle_kernels.backends.cpu.native import dense_rows, launch


def forward(x: Tensor, kind: str) -> Tensor:
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    launch("gated_forward", dense_rows(x), getattr(Activation, kind), out)
    return out


def backward(grad: Tensor, x: Tensor, kind: str) -> Tensor:
    grad_x = x.new_empty(x.shape)
    launch("gated_backward", dense_rows(grad), dense_rows(x), getattr(Activation, kind), grad_x)
    return grad_x
