from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "silu": (F.silu, torch.ops.aten.silu_backward),
    "gelu": (F.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")),
}


def forward(x: Tensor, kind: str) -> Tensor:
    """Maps x [..., 2F] to `activation(gate) * up`, [..., F]."""
    activation, _ = _ACTIVATIONS[kind]
    gate, up = x.chunk(2, -1)
    return activation(gate).mul_(up)


def backward(grad: Tensor, x: Tensor, kind: str) -> Tensor:
    """Returns x's gradient."""
    activation, activation_backward = _ACTIVATIONS[kind]
    gate, up = x.chunk(2, -1)
    return torch.cat([activation_backward(grad * up, gate), activation(gate).mul_(grad)], -1)
