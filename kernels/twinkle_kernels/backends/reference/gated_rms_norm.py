import torch
import torch.nn.functional as F
from torch import Tensor

from twinkle_kernels.backends.reference import rms_norm


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed, _ = rms_norm.forward(x.float(), weight, eps, None)
    return normed.mul_(F.silu(gate.float())).to(x.dtype)


def backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, needs_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of x, the gate and, if it is needed, the weight."""
    gate = gate.float()
    normed, _ = rms_norm.forward(x.float(), weight, eps, None)
    grad_gate = torch.ops.aten.silu_backward(normed.mul_(grad), gate)
    grad_x, grad_weight = rms_norm.backward(F.silu(gate).mul_(grad), None, x, weight, eps, needs_weight)
    return grad_x, grad_gate.to(x.dtype), grad_weight
