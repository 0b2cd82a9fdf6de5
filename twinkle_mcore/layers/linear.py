"""Megatron's parallel linear layers, with the micro-batch's adapter fused in.

LoRA adds no communication: under TP one factor is cut like the base weight, and the other is
whole on every rank and gets a partial gradient, which the engine sums once per step.
"""

from collections.abc import Iterable

import torch
from megatron.core import tensor_parallel as tp
from torch import Tensor, nn

from twinkle_kernels import lora_linear
from twinkle_mcore.layers.adapter import LoraSite
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.fp8 import FP8_ALIGNMENT, fp8_linear, why_no_fp8
from twinkle_mcore.layers.fused_weight_gradient import accumulates_in_place


def _adapted_matmul(
    module: nn.Module, x: Tensor, bias: Tensor | None, residual: Tensor | None, context: TokenContext, shard: int = 0
) -> Tensor:
    weight = context.adapter.tensor(module, "weight")
    site = context.adapter.lora.get(module)
    if module.in_fp8:
        out = _plus(fp8_linear(x, weight), bias, residual)
        return out if site is None else _plus_lora(out, x, site, *context.dropout(module, shard))
    if accumulates_in_place(weight):
        out = tp.linear_with_grad_accumulation_and_async_allreduce(
            x,
            weight,
            bias,
            gradient_accumulation_fusion=True,
            allreduce_dgrad=False,
            sequence_parallel=False,
            tp_group=module.tp_group,
        )
        return _plus(out, residual)
    if site is None:
        return lora_linear(x, weight, bias, None, None, residual=residual)
    a, b, scale = site.stacked()
    dropout, seed = context.dropout(module, shard)
    return lora_linear(
        x, weight, bias, a, b, scale=scale, residual=residual, dropout=dropout, seed=seed, ranks=site.ranks
    )


def _plus(total: Tensor, *terms: Tensor | None) -> Tensor:
    return sum((term for term in terms if term is not None), total)


def _plus_lora(out: Tensor, x: Tensor, site: LoraSite, dropout: float, seed: int) -> Tensor:
    a, b, scale = site.stacked()
    a, b = a.to(x.dtype), b.to(x.dtype)
    if dropout:
        # With a zero base and an identity for B, the op gives dropout(x) @ a.T under its usual masks.
        identity = torch.eye(len(a), dtype=x.dtype, device=x.device)
        low = lora_linear(x, torch.zeros_like(a), None, a, identity, dropout=dropout, seed=seed, ranks=site.ranks)
    else:
        low = x @ a.T
    return out.addmm(low, b.T, alpha=scale)


class ColumnLinear(tp.ColumnParallelLinear):
    in_fp8 = False

    def forward(self, x: Tensor, context: TokenContext) -> Tensor:
        if self.tp_group.size() > 1 and self.weight.requires_grad and not self.in_fp8:
            # Megatron overlaps the weight gradient with the communication, and does not keep the gathered input.
            self.gradient_accumulation_fusion = accumulates_in_place(self.weight)
            return super().forward(x)[0]
        if self.sequence_parallel:
            x = tp.gather_from_sequence_parallel_region(x, group=self.tp_group)
        elif self.tp_group.size() > 1:
            x = tp.copy_to_tensor_model_parallel_region(x, group=self.tp_group)
        return _adapted_matmul(self, x, context.adapter.tensor(self, "bias"), None, context)


class RowLinear(tp.RowParallelLinear):
    in_fp8 = False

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


def use_fp8(chunks: Iterable[nn.Module], device: torch.device) -> None:
    """Run the base matmuls of the layers in FP8. The head is Megatron's own class, so it is left out."""
    if reason := why_no_fp8(device):
        raise ValueError(f"fp8 through Transformer Engine cannot run here: {reason}. Use bf16.")
    linears = [module for chunk in chunks for module in chunk.modules() if isinstance(module, ColumnLinear | RowLinear)]
    for linear in linears:
        if any(side % FP8_ALIGNMENT for side in linear.weight.shape):
            raise ValueError(
                f"fp8 needs widths that are multiples of {FP8_ALIGNMENT}, but each TP rank's weight at "
                f"{linear.site_name} is {list(linear.weight.shape)}. Use bf16, or a smaller tp_size."
            )
    for linear in linears:
        linear.in_fp8 = True
