"""Llama 1 to 3, SmolLM2 and others saved as `llama`."""

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.family import Family, LayerOptions
from twinkle_mcore.bridge.mappings import QKV, ColumnParallel, Embedding, Head, Norm, OutputNorm, RowParallel

ATTENTION, MLP = "model.layers.{}.self_attn", "model.layers.{}.mlp"

MAPPINGS = (
    Embedding("embedding.word_embeddings", "model.embed_tokens"),
    Norm("input_layernorm", "model.layers.{}.input_layernorm"),
    QKV("self_attention.linear_qkv", f"{ATTENTION}.q_proj", f"{ATTENTION}.k_proj", f"{ATTENTION}.v_proj"),
    RowParallel("self_attention.linear_proj", f"{ATTENTION}.o_proj"),
    Norm("pre_mlp_layernorm", "model.layers.{}.post_attention_layernorm"),
    ColumnParallel("mlp.linear_fc1", f"{MLP}.gate_proj", f"{MLP}.up_proj"),
    RowParallel("mlp.linear_fc2", f"{MLP}.down_proj"),
    OutputNorm("decoder.final_norm", "model.norm"),
    Head("output_layer", "lm_head"),
)


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    return LayerOptions(qkv_bias=config.attention_bias, projection_bias=config.attention_bias, mlp_bias=config.mlp_bias)


LLAMA = Family("llama", layer_options, MAPPINGS)
