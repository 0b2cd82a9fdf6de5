"""Self-attention over packed samples."""

from typing import Any

import torch
from megatron.core import tensor_parallel as tp
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor, nn

from twinkle_kernels import packed_attention, rope
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.recompute import recompute_if_selected


class CoreAttention(nn.Module):
    """Under context parallelism each rank's queries attend to the keys and values of all ranks."""

    def __init__(self, config: TransformerConfig, layer_number: int, pg_collection: Any, **_megatron_only: Any) -> None:
        super().__init__()
        self.cp_group = pg_collection.cp
        self.scale = config.softmax_scale
        self.window = config.attention_windows[layer_number - 1]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, context: TokenContext) -> Tensor:
        if self.cp_group.size() > 1:
            both = tp.gather_from_sequence_parallel_region(torch.cat([key, value], dim=1), group=self.cp_group)
            key, value = both.chunk(2, dim=1)
        return packed_attention(query, key, value, context.layout, scale=self.scale, window=self.window)


class PackedSelfAttention(SelfAttention):
    def forward(self, hidden: Tensor, context: TokenContext, residual: Tensor) -> Tensor:
        mixed = self.linear_qkv(hidden, context)
        attended = recompute_if_selected(self.config, "core_attn", self._attend, mixed, context)
        return self.linear_proj(attended, context, residual)

    def _attend(self, mixed: Tensor, context: TokenContext) -> Tensor:
        query, key, value = self._own_heads(mixed)
        if self.q_layernorm is not None:
            query, key = self.q_layernorm.normalize(query, context), self.k_layernorm.normalize(key, context)
        query, key = rope(query, context.cos, context.sin), rope(key, context.cos, context.sin)
        return self.core_attention(query.flatten(1, 2), key.squeeze(2), value.squeeze(2), context).flatten(1)

    def _own_heads(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of [tokens, groups, heads in the group, head_dim]."""
        groups, head_dim = self.config.num_query_groups, self.config.kv_channels
        queries = self.config.num_attention_heads // groups
        ranks_per_group = self.tp_group.size() // groups
        if ranks_per_group <= 1:
            query, key, value = mixed.unflatten(1, (-1, queries + 2, head_dim)).split([queries, 1, 1], dim=2)
            return query, key, value
        # Megatron cuts the fused rows evenly even when several ranks share a KV head.
        group, share = divmod(self.tp_group.rank(), ranks_per_group)
        whole = tp.all_gather_last_dim_from_tensor_parallel_region(mixed, group=self.tp_group)
        own = whole.unflatten(1, (groups, queries + 2, head_dim))[:, group : group + 1].clone()
        query, key, value = own.split([queries, 1, 1], dim=2)
        return query.chunk(ranks_per_group, dim=2)[share], key, value
