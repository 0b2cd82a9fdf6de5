"""Qwen3: Llama with a norm on each query and key head."""

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.families import llama
from twinkle_mcore.bridge.families.qwen2 import sliding_windows
from twinkle_mcore.bridge.family import Family, LayerOptions
from twinkle_mcore.bridge.mappings import HeadNorm

MAPPINGS = (
    *llama.MAPPINGS,
    HeadNorm("self_attention.q_layernorm", f"{llama.ATTENTION}.q_norm"),
    HeadNorm("self_attention.k_layernorm", f"{llama.ATTENTION}.k_norm"),
)


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    bias = config.attention_bias
    return LayerOptions(qkv_bias=bias, projection_bias=bias, qk_norm=True, windows=sliding_windows(config))


QWEN3 = Family("qwen3", layer_options, MAPPINGS)
