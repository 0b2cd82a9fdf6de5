"""Megatron's parallel linear layers, with the micro-batch's adapter fused in.

LoRA adds no communication: under TP one factor is cut like the base weight, and the other is
whole on every rank and gets a partial gradient, which the engine sums once per step.
"""

from megatron.core import tensor_parallel as tp
from torch import Tensor, nn

from twinkle_kernels import lora_linear
from twinkle_mcore.layers.context import TokenContext


def _adapted_matmul(
    module: nn.Module, x: Tensor, bias: Tensor | None, residual: Tensor | None, context: TokenContext, shard: int = 0
) -> Tensor:
    weight = context.adapter.tensor(module, "weight")
    site = context.adapter.lora.get(module)
    if site is None:
        return lora_linear(x, weight, bias, None, None, residual=residual)
    a, b, scale = site.stacked()
    dropout, seed = context.dropout(module, shard)
    return lora_linear(
        x, weight, bias, a, b, scale=scale, residual=residual, dropout=dropout, seed=seed, ranks=site.ranks
    )


class ColumnLinear(tp.ColumnParallelLinear):
    def forward(self, x: Tensor, context: TokenContext) -> Tensor:
        if self.tp_group.size() > 1 and self.weight.requires_grad:
            # Megatron overlaps the weight gradient with the communication, and does not keep the gathered input.
            return super().forward(x)[0]
        if self.sequence_parallel:
            x = tp.gather_from_sequence_parallel_region(x, group=self.tp_group)
        elif self.tp_group.size() > 1:
            x = tp.copy_to_tensor_model_parallel_region(x, group=self.tp_group)
        return _adapted_matmul(self, x, context.adapter.tensor(self, "bias"), None, context)


class RowLinear(tp.RowParallelLinear):
    def forward(self, x: Tensor, context: TokenContext, residual: Tensor) -> Tensor:
        bias = context.adapter.tensor(self, "bias")
        if self.tp_group.size() == 1:
            return _adapted_matmul(self, x, bias, residual, context)
        partial = _adapted_matmul(self, x, None, None, context, shard=self.tp_group.rank())
        if self.sequence_parallel:
            total = tp.reduce_scatter_to_sequence_parallel_region(partial, group=self.tp_group)
        else:
            total = tp.reduce_from_tensor_model_parallel_region(partial, group=self.tp_group)
        return residual + total if bias is None else residual + total + bias
