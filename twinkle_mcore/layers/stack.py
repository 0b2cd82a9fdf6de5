"""The layer specs of a HybridModel. A Hugging Face layer is two of its layers: attention, then MLP."""

from typing import Any

import torch
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from twinkle_mcore.layers.attention import PackedSelfAttention
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.experts import PackedMoE
from twinkle_mcore.layers.mlp import PackedMLP
from twinkle_mcore.layers.norm import FinalNorm, Norm
from twinkle_mcore.layers.options import LayerOptions, StackConfig
from twinkle_mcore.layers.recompute import recompute_if_selected


def _with_batch_axis(hidden: Tensor) -> Tensor:
    """Megatron's [tokens, 1, hidden]. Not a tracked view, on which FSDP could lose its backward hook."""
    return torch.ops.aten._unsafe_view.default(hidden, (hidden.shape[0], 1, hidden.shape[1]))


class PackedLayer(TransformerLayer):
    """Has the attention, the MLP, or for a parallel residual both."""

    def __init__(self, config: StackConfig, submodules: TransformerLayerSubmodules, **options: Any) -> None:
        super().__init__(config, submodules, **options)
        self._attends, self._has_mlp = submodules.input_layernorm is Norm, submodules.pre_mlp_layernorm is Norm
        for name, wanted in (("post_self_attn_layernorm", self._attends), ("post_mlp_layernorm", self._has_mlp)):
            wanted = wanted and config.options.output_norms
            setattr(self, name, Norm(config, config.hidden_size, config.layernorm_epsilon) if wanted else None)

    def forward(self, hidden: Tensor, /, *, packed_seq_params: TokenContext, **_unused: Any) -> tuple[Tensor, None]:
        hidden, context, attended = hidden.squeeze(1), packed_seq_params, None
        if self._attends:
            normed, skip = self.input_layernorm.normalize_with_skip(hidden, context)
            attended = self._added(self.self_attention, self.post_self_attn_layernorm, normed, skip, context)
            if not self._has_mlp:
                return _with_batch_axis(attended), None
        return recompute_if_selected(self.config, "mlp", self._apply_mlp, hidden, attended, context), None

    def _apply_mlp(self, hidden: Tensor, attended: Tensor | None, context: TokenContext) -> Tensor:
        normed, skip = self.pre_mlp_layernorm.normalize_with_skip(hidden, context)
        residual = skip if attended is None else attended
        return _with_batch_axis(self._added(self.mlp, self.post_mlp_layernorm, normed, residual, context))

    def _added(
        self, branch: nn.Module, norm: Norm | None, x: Tensor, residual: Tensor, context: TokenContext
    ) -> Tensor:
        scale = self.config.options.residual_scale
        if norm is None and scale == 1:
            return branch(x, context, residual)
        out = branch(x, context, None)
        return torch.add(residual, out if norm is None else norm.normalize(out, context), alpha=scale)


class _ChosenMixer:
    """Builds the layer's own kind. It is a class because Megatron's `build_module` leaves functions uncalled."""

    def __new__(cls, config: StackConfig, layer_number: int, pg_collection: Any, **megatron_only: Any) -> Any:
        if mixer := config.options.mixer(config.options.layer_of(layer_number)):
            return mixer.build(config, layer_number, pg_collection)
        return PackedSelfAttention(config, layer_number, pg_collection, **megatron_only)


def stack_spec(options: LayerOptions) -> ModuleSpec:
    def layer(**submodules: Any) -> ModuleSpec:
        return ModuleSpec(PackedLayer, submodules=TransformerLayerSubmodules(**submodules))

    dense: dict[str, Any] = {"pre_mlp_layernorm": Norm, "mlp": PackedMLP}
    mixing = layer(input_layernorm=Norm, self_attention=_ChosenMixer, **(dense if options.parallel_residual else {}))
    layers = HybridStackSubmodules(
        attention_layer=mixing,
        gdn_layer=mixing,
        mlp_layer=layer(**dense),
        moe_layer=layer(pre_mlp_layernorm=Norm, mlp=PackedMoE),
        final_norm=FinalNorm,
    )
    return ModuleSpec(HybridStack, submodules=layers)
