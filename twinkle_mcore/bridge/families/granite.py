"""Granite and Granite-MoE: Llama with multipliers on the embedding, the scores, the branches and the logits."""

from dataclasses import replace

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.expert_mappings import expert_mappings
from twinkle_mcore.bridge.families import llama
from twinkle_mcore.bridge.families.mistral import experts_in_every_layer
from twinkle_mcore.bridge.family import Family
from twinkle_mcore.bridge.stored_names import StoredNames
from twinkle_mcore.layers.options import LayerOptions

MOE = f"{llama.LAYER}.block_sparse_moe"
STORED = StoredNames(
    renames=(
        (r"experts\.gate_up_proj$", "input_linear.weight"),
        (r"experts\.down_proj$", "output_linear.weight"),
        (r"router\.weight$", "router.layer.weight"),
    )
)


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    return LayerOptions(
        qkv_bias=config.attention_bias,
        projection_bias=config.attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_divisor=config.logits_scaling,
    )


def moe_layer_options(config: PreTrainedConfig) -> LayerOptions:
    return replace(layer_options(config), experts=experts_in_every_layer(config))


MOE_MAPPINGS = (*llama.MAPPINGS, *expert_mappings(f"{MOE}.router", f"{MOE}.experts"))
FAMILIES = (
    Family("granite", layer_options, llama.MAPPINGS),
    Family("granitemoe", moe_layer_options, MOE_MAPPINGS, stored=STORED),
)
