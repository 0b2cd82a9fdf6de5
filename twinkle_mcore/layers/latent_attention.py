"""Multi-head latent attention, with the module names of Megatron's own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from twinkle_kernels import rope
from twinkle_mcore.layers.attention import CoreAttention
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.linear import ReplicatedLinear, column_linear, row_linear, to_every_tp_rank
from twinkle_mcore.layers.norm import Norm
from twinkle_mcore.layers.options import Mixer, StackConfig
from twinkle_mcore.layers.recompute import recompute_if_selected

_LATENT_NORM_EPS = 1e-6  # transformers does not give these norms the config's


@dataclass(frozen=True, kw_only=True)
class Latent(Mixer):
    query_rank: int | None
    kv_rank: int
    plain_width: int  # of a query or key head's channels that are not rotated
    rotary_width: int
    value_width: int
    interleaved: bool  # rotated pairs are neighbours, and not half a head apart

    def build(self, config: StackConfig, layer_number: int, pg_collection: Any) -> nn.Module:
        return LatentAttention(self, config, layer_number, pg_collection)


class LatentAttention(nn.Module):
    """The narrow down-projections are whole on every TP rank; the heads are cut between them."""

    def __init__(self, sizes: Latent, config: StackConfig, layer_number: int, pg_collection: Any) -> None:
        super().__init__()
        self.sizes, self.config, self.tp_group = sizes, config, pg_collection.tp
        hidden, heads, group, bias = (
            config.hidden_size,
            config.num_attention_heads,
            self.tp_group,
            config.options.qkv_bias,
        )
        queries = heads * (sizes.plain_width + sizes.rotary_width)
        if sizes.query_rank is None:
            self.linear_q_proj = column_linear(hidden, queries, config, group)
        else:
            self.linear_q_down_proj = ReplicatedLinear(hidden, sizes.query_rank, config, group, bias)
            self.q_layernorm = Norm(config, sizes.query_rank, _LATENT_NORM_EPS)
            self.linear_q_up_proj = column_linear(sizes.query_rank, queries, config, group)
        self.linear_kv_down_proj = ReplicatedLinear(hidden, sizes.kv_rank + sizes.rotary_width, config, group, bias)
        self.kv_layernorm = Norm(config, sizes.kv_rank, _LATENT_NORM_EPS)
        self.linear_kv_up_proj = column_linear(
            sizes.kv_rank, heads * (sizes.plain_width + sizes.value_width), config, group
        )
        self.core_attention = CoreAttention(config, layer_number, pg_collection)
        self.linear_proj = row_linear(heads * sizes.value_width, hidden, config, group, config.options.projection_bias)

    def forward(self, hidden: Tensor, context: TokenContext, residual: Tensor | None) -> Tensor:
        sizes = self.sizes
        if sizes.query_rank is None:
            query = self.linear_q_proj(hidden, context)
        else:
            narrow = self.q_layernorm.normalize(self.linear_q_down_proj(hidden, context), context)
            query = self.linear_q_up_proj(narrow, context)
        latent, shared_key = self.linear_kv_down_proj(hidden, context).split([sizes.kv_rank, sizes.rotary_width], dim=1)
        key_value = self.linear_kv_up_proj(self.kv_layernorm.normalize(latent, context), context)
        shared_key = to_every_tp_rank(shared_key.contiguous(), self.config, self.tp_group)
        attended = recompute_if_selected(self.config, "core_attn", self._attend, query, key_value, shared_key, context)
        return self.linear_proj(attended, context, residual)

    def _attend(self, query: Tensor, key_value: Tensor, shared_key: Tensor, context: TokenContext) -> Tensor:
        plain, rotary, value_width = self.sizes.plain_width, self.sizes.rotary_width, self.sizes.value_width
        plain_query, rotary_query = query.unflatten(1, (-1, plain + rotary)).split([plain, rotary], dim=2)
        plain_key, value = key_value.unflatten(1, (-1, plain + value_width)).split([plain, value_width], dim=2)
        query = torch.cat([plain_query, self._rotated(rotary_query, context)], dim=2)
        key = torch.cat([plain_key, self._rotated(shared_key[:, None], context).expand_as(rotary_query)], dim=2)
        return self.core_attention(query, key, value, context).flatten(1)

    def _rotated(self, x: Tensor, context: TokenContext) -> Tensor:
        if self.sizes.interleaved:
            x = x.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
        return rope(x, *context.rotary[None])
