"""The gated MLP."""

from megatron.core.transformer.mlp import MLP
from torch import Tensor

from twinkle_kernels import gated_activation
from twinkle_mcore.layers.context import TokenContext


class GatedMLP(MLP):
    def forward(self, hidden: Tensor, context: TokenContext, residual: Tensor) -> Tensor:
        activated = gated_activation(self.linear_fc1(hidden, context), self.config.gate_activation)
        return self.linear_fc2(activated, context, residual)
