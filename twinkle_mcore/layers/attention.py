"""Self-attention over packed samples."""

from typing import Any

import torch
from megatron.core import tensor_parallel as tp
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from twinkle_kernels import packed_attention, rotated_heads
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.linear import ColumnLinear, RowLinear, with_bias
from twinkle_mcore.layers.norm import Norm
from twinkle_mcore.layers.options import StackConfig
from twinkle_mcore.layers.recompute import recompute_if_selected


class CoreAttention(nn.Module):
    """Under context parallelism each rank's queries attend to the keys and values of all ranks."""

    def __init__(self, config: StackConfig, layer_number: int, pg_collection: Any, **_megatron_only: Any) -> None:
        super().__init__()
        options = config.options
        self.cp_group, self.scale = pg_collection.cp, options.attention_scale
        self.window = options.windows[options.layer_of(layer_number)] if options.windows else None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, context: TokenContext) -> Tensor:
        if context.cache is not None:
            key, value = context.cache.extend(self, key, value)
        elif self.cp_group.size() > 1:
            both = tp.gather_from_sequence_parallel_region(torch.cat([key, value], dim=2), group=self.cp_group)
            key, value = both.split([key.shape[2], value.shape[2]], dim=2)
        return packed_attention(query, key, value, context.layout, scale=self.scale, window=self.window)


class PackedSelfAttention(SelfAttention):
    def __init__(self, config: StackConfig, layer_number: int, pg_collection: Any, **megatron_only: Any) -> None:
        options = config.options
        head_norm = Norm if options.qk_norm else None
        submodules = SelfAttentionSubmodules(
            linear_qkv=with_bias(ColumnLinear, options.qkv_bias),
            core_attention=CoreAttention,
            linear_proj=with_bias(RowLinear, options.projection_bias),
            q_layernorm=head_norm,
            k_layernorm=head_norm,
        )
        super().__init__(
            config, submodules, layer_number, AttnMaskType.causal, pg_collection=pg_collection, **megatron_only
        )
        self.rotary_kind = options.rotary_kinds[options.layer_of(layer_number)] if options.rotary_kinds else None

    def forward(self, hidden: Tensor, context: TokenContext, residual: Tensor | None) -> Tensor:
        mixed = self.linear_qkv(hidden, context)
        attended = recompute_if_selected(self.config, "core_attn", self._attend, mixed, context)
        return self.linear_proj(attended, context, residual)

    def _attend(self, mixed: Tensor, context: TokenContext) -> Tensor:
        gains = self.q_layernorm and (self.q_layernorm.gain(context), self.k_layernorm.gain(context))
        cos, sin = context.rotary[self.rotary_kind]
        query, key, value, *gate = rotated_heads(
            *self._own_heads(mixed), cos, sin, gains, self.config.layernorm_epsilon
        )
        attended = self.core_attention(query, key, value, context).flatten(1)
        return attended * gate[0].sigmoid().flatten(1) if gate else attended

    def _own_heads(self, mixed: Tensor) -> tuple[Tensor, int]:
        """[tokens, groups, slots, head_dim] with queries, any gates, a key and a value; and how many are queries."""
        groups, head_dim = self.config.num_query_groups, self.config.kv_channels
        queries = self.config.num_attention_heads // groups
        slots = [queries, queries, 2] if self.config.attention_output_gate else [queries, 2]
        ranks_per_group = self.tp_group.size() // groups
        if ranks_per_group <= 1:
            return mixed.unflatten(1, (-1, sum(slots), head_dim)), queries
        # Megatron cuts the fused rows evenly even when several ranks share a KV head.
        group, share = divmod(self.tp_group.rank(), ranks_per_group)
        whole = tp.all_gather_last_dim_from_tensor_parallel_region(mixed, group=self.tp_group)
        *shared_out, key_value = whole.unflatten(1, (groups, sum(slots), head_dim))[:, group, None].split(slots, dim=2)
        own = [part.chunk(ranks_per_group, dim=2)[share] for part in shared_out]
        return torch.cat([*own, key_value], dim=2), own[0].shape[2]
