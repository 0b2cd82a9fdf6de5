"""Norms that work under sequence parallelism, which Megatron's own torch norm refuses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twinkle_kernels import rms_norm_with_skip
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.options import StackConfig


class Norm(nn.Module):
    """Of the kind that the family names."""

    def __init__(self, config: StackConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.kind, self.eps = config.options.norm, eps
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        if self.kind == "layer":
            self.bias = nn.Parameter(torch.empty_like(self.weight))

    def normalize(self, x: Tensor, context: TokenContext) -> Tensor:
        return self.normalize_with_skip(x, context)[0]

    def normalize_with_skip(self, x: Tensor, context: TokenContext) -> tuple[Tensor, Tensor]:
        weight = self.gain(context)
        if self.kind == "layer":
            return F.layer_norm(x, weight.shape, weight, context.adapter.tensor(self, "bias"), self.eps), x
        return rms_norm_with_skip(x, weight, self.eps)

    def gain(self, context: TokenContext) -> Tensor:
        weight = context.adapter.tensor(self, "weight")
        return weight.float() + 1 if self.kind == "rms_plus_one" else weight


class FinalNorm(Norm):
    """Lets the stack's output through: the head normalizes only the rows that it scores."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states
