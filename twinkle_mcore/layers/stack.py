"""The layer specs of a HybridModel. A Hugging Face layer is two of its layers: attention, then MLP."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from twinkle_mcore.layers.attention import CoreAttention, PackedSelfAttention
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.linear import ColumnLinear, RowLinear
from twinkle_mcore.layers.mlp import GatedMLP
from twinkle_mcore.layers.norm import FinalNorm, RMSNorm
from twinkle_mcore.layers.recompute import recompute_if_selected

LAYER_PATTERN = "*-"


@dataclass
class StackConfig(TransformerConfig):
    """Megatron's config, with the settings that only our layers read."""

    gate_activation: str = "silu"
    attention_windows: tuple[int | None, ...] = ()  # one entry per Megatron layer
    padding_token: int | None = None
    unpadded_vocab_size: int = 0
    recomputed_regions: tuple[str, ...] = ()


def _with_batch_axis(hidden: Tensor) -> Tensor:
    """Megatron's [tokens, 1, hidden]. Not a tracked view, on which FSDP could lose its backward hook."""
    return torch.ops.aten._unsafe_view(hidden, (hidden.shape[0], 1, hidden.shape[1]))


class AttentionLayer(TransformerLayer):
    def forward(self, hidden: Tensor, /, *, packed_seq_params: TokenContext, **_unused: Any) -> tuple[Tensor, None]:
        normed, skip = self.input_layernorm.normalize_with_skip(hidden.squeeze(1), packed_seq_params)
        return _with_batch_axis(self.self_attention(normed, packed_seq_params, skip)), None


class MLPLayer(TransformerLayer):
    def forward(self, hidden: Tensor, /, *, packed_seq_params: TokenContext, **_unused: Any) -> tuple[Tensor, None]:
        return recompute_if_selected(self.config, "mlp", self._apply_mlp, hidden, packed_seq_params), None

    def _apply_mlp(self, hidden: Tensor, context: TokenContext) -> Tensor:
        normed, skip = self.pre_mlp_layernorm.normalize_with_skip(hidden.squeeze(1), context)
        return _with_batch_axis(self.mlp(normed, context, skip))


def _with_bias(layer: type, bias: bool) -> Any:
    # Megatron has one switch for all biases, where Hugging Face has one for attention and one for the MLP.
    return lambda *sizes, **options: layer(*sizes, **{**options, "bias": bias, "skip_bias_add": False})


def stack_spec(*, qkv_bias: bool, projection_bias: bool, mlp_bias: bool, qk_norm: bool) -> ModuleSpec:
    head_norm = RMSNorm if qk_norm else None
    attention = ModuleSpec(
        PackedSelfAttention,
        params={"attn_mask_type": AttnMaskType.causal},
        submodules=SelfAttentionSubmodules(
            linear_qkv=_with_bias(ColumnLinear, qkv_bias),
            core_attention=CoreAttention,
            linear_proj=_with_bias(RowLinear, projection_bias),
            q_layernorm=head_norm,
            k_layernorm=head_norm,
        ),
    )
    linears = MLPSubmodules(linear_fc1=_with_bias(ColumnLinear, mlp_bias), linear_fc2=_with_bias(RowLinear, mlp_bias))

    def mlp(config: StackConfig, **options: Any) -> GatedMLP:
        return GatedMLP.as_mlp_submodule(linears, config, ffn_hidden_size=config.ffn_hidden_size, **options)

    return ModuleSpec(
        HybridStack,
        submodules=HybridStackSubmodules(
            attention_layer=ModuleSpec(
                AttentionLayer, submodules=TransformerLayerSubmodules(input_layernorm=RMSNorm, self_attention=attention)
            ),
            mlp_layer=ModuleSpec(MLPLayer, submodules=TransformerLayerSubmodules(pre_mlp_layernorm=RMSNorm, mlp=mlp)),
            final_norm=FinalNorm,
        ),
    )
