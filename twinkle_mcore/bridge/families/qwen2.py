"""Qwen2 and Qwen2.5: Llama with QKV biases and optional sliding windows."""

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.families import llama
from twinkle_mcore.bridge.family import Family
from twinkle_mcore.layers.options import LayerOptions
from twinkle_mcore.runtime.checks import one_of


def sliding_windows(config: PreTrainedConfig) -> tuple[int | None, ...]:
    for layer_type in config.layer_types:
        one_of("layer_types", layer_type, ("full_attention", "sliding_attention"))
    return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    return LayerOptions(qkv_bias=True, windows=sliding_windows(config))


FAMILIES = (Family("qwen2", layer_options, llama.MAPPINGS),)
