"""Qwen3 and Qwen3-MoE: Llama with a norm on each query and key head."""

from dataclasses import replace

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.expert_mappings import expert_mappings
from twinkle_mcore.bridge.families import llama
from twinkle_mcore.bridge.families.qwen2 import sliding_windows
from twinkle_mcore.bridge.family import Family
from twinkle_mcore.bridge.mappings import HeadNorm
from twinkle_mcore.bridge.stored_names import StoredNames
from twinkle_mcore.layers.options import ExpertOptions, LayerOptions

HEAD_NORMS = (
    HeadNorm("self_attention.q_layernorm", f"{llama.ATTENTION}.q_norm"),
    HeadNorm("self_attention.k_layernorm", f"{llama.ATTENTION}.k_norm"),
)
EXPERTS = expert_mappings(f"{llama.MLP}.gate", f"{llama.MLP}.experts")
PER_EXPERT = ("gate_proj", "up_proj", "down_proj")


def _attention_options(config: PreTrainedConfig) -> LayerOptions:
    return LayerOptions(qkv_bias=config.attention_bias, projection_bias=config.attention_bias, qk_norm=True)


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    return replace(_attention_options(config), windows=sliding_windows(config))


def moe_layer_options(config: PreTrainedConfig) -> LayerOptions:
    step, layers = config.decoder_sparse_step, config.num_hidden_layers
    experts = ExpertOptions(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        layers=frozenset(range(step - 1, layers, step)) - set(config.mlp_only_layers),
        normalize=config.norm_topk_prob,
    )
    windows = (config.sliding_window,) * layers
    return replace(
        _attention_options(config), windows=windows, experts=experts if experts.count and experts.layers else None
    )


MAPPINGS = (*llama.MAPPINGS, *HEAD_NORMS)
FAMILIES = (
    Family("qwen3", layer_options, MAPPINGS),
    Family("qwen3_moe", moe_layer_options, (*MAPPINGS, *EXPERTS), stored=StoredNames(per_expert=PER_EXPERT)),
)
