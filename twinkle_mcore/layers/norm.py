"""RMSNorm that works under sequence parallelism, which Megatron's own torch norm refuses."""

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from twinkle_kernels import rms_norm, rms_norm_with_skip
from twinkle_mcore.layers.context import TokenContext


class RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self.eps = eps

    def normalize(self, x: Tensor, context: TokenContext) -> Tensor:
        return rms_norm(x, context.adapter.tensor(self, "weight"), self.eps)

    def normalize_with_skip(self, x: Tensor, context: TokenContext) -> tuple[Tensor, Tensor]:
        return rms_norm_with_skip(x, context.adapter.tensor(self, "weight"), self.eps)


class FinalNorm(RMSNorm):
    """Lets the stack's output through: the head normalizes only the rows that it scores."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states
