"""Mistral and Mixtral: Llama with one optional sliding window for all layers."""

from dataclasses import replace

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.families import llama, qwen3
from twinkle_mcore.bridge.family import Family
from twinkle_mcore.bridge.stored_names import StoredNames
from twinkle_mcore.layers.options import ExpertOptions, LayerOptions


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    return LayerOptions(windows=(config.sliding_window,) * config.num_hidden_layers)


def experts_in_every_layer(config: PreTrainedConfig) -> ExpertOptions:
    return ExpertOptions(
        count=config.num_local_experts,
        per_token=config.num_experts_per_tok,
        width=config.intermediate_size,
        layers=frozenset(range(config.num_hidden_layers)),
    )


def moe_layer_options(config: PreTrainedConfig) -> LayerOptions:
    return replace(layer_options(config), experts=experts_in_every_layer(config))


FAMILIES = (
    # With `layer_types`, transformers loads such a config as another model, Ministral.
    Family("mistral", layer_options, llama.MAPPINGS, must_be_unset=("layer_types",)),
    Family(
        "mixtral",
        moe_layer_options,
        (*llama.MAPPINGS, *qwen3.EXPERTS),
        stored=StoredNames(renames=((r"\.mlp\.", ".block_sparse_moe."),), per_expert=("w1", "w3", "w2")),
        must_be_unset=("router_jitter_noise",),
    ),
)
