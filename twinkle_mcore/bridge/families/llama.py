"""Llama 1 to 3, SmolLM2 and others saved as `llama`. Most other families start from its mappings."""

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.family import Family
from twinkle_mcore.bridge.mappings import (
    QKV,
    ColumnParallel,
    Embedding,
    Head,
    Mapping,
    Norm,
    OutputNorm,
    RowParallel,
    when,
)
from twinkle_mcore.layers.options import LayerOptions

LAYER = "model.layers.{}"
ATTENTION, MLP = f"{LAYER}.self_attn", f"{LAYER}.mlp"


def gated_mlp(megatron: str, hugging_face: str) -> tuple[Mapping, ...]:
    return (
        ColumnParallel(f"{megatron}.linear_fc1", f"{hugging_face}.gate_proj", f"{hugging_face}.up_proj"),
        RowParallel(f"{megatron}.linear_fc2", f"{hugging_face}.down_proj"),
    )


ENDS = (
    Embedding("embedding.word_embeddings", "model.embed_tokens"),
    OutputNorm("decoder.final_norm", "model.norm"),
    Head("output_layer", "lm_head"),
)
NORMS = (
    Norm("input_layernorm", f"{LAYER}.input_layernorm"),
    Norm("pre_mlp_layernorm", f"{LAYER}.post_attention_layernorm"),
)
PROJECTIONS = (
    QKV("self_attention.linear_qkv", f"{ATTENTION}.q_proj", f"{ATTENTION}.k_proj", f"{ATTENTION}.v_proj"),
    RowParallel("self_attention.linear_proj", f"{ATTENTION}.o_proj"),
)
DENSE_MLP = when(lambda options, layer: not options.has_experts(layer), *gated_mlp("mlp", MLP))
MAPPINGS = (*ENDS, *NORMS, *PROJECTIONS, *DENSE_MLP)


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    return LayerOptions(qkv_bias=config.attention_bias, projection_bias=config.attention_bias, mlp_bias=config.mlp_bias)


FAMILIES = (Family("llama", layer_options, MAPPINGS),)
