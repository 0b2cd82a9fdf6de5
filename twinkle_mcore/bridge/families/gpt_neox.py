"""GPT-NeoX and pythia: LayerNorm, a plain MLP beside the attention, and a part of each head rotated."""

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.family import Family
from twinkle_mcore.bridge.mappings import ColumnParallel, Embedding, Head, Norm, OutputNorm, RowParallel
from twinkle_mcore.bridge.stored_names import StoredNames
from twinkle_mcore.layers.options import LayerOptions

LAYER = "gpt_neox.layers.{}"

MAPPINGS = (
    Embedding("embedding.word_embeddings", "gpt_neox.embed_in"),
    Norm("input_layernorm", f"{LAYER}.input_layernorm"),
    # Its rows already run q, k, v within each head, as Megatron's do.
    ColumnParallel("self_attention.linear_qkv", f"{LAYER}.attention.query_key_value"),
    RowParallel("self_attention.linear_proj", f"{LAYER}.attention.dense"),
    Norm("pre_mlp_layernorm", f"{LAYER}.post_attention_layernorm"),
    ColumnParallel("mlp.linear_fc1", f"{LAYER}.mlp.dense_h_to_4h"),
    RowParallel("mlp.linear_fc2", f"{LAYER}.mlp.dense_4h_to_h"),
    OutputNorm("decoder.final_norm", "gpt_neox.final_layer_norm"),
    Head("output_layer", "lm_head"),
)
STORED = StoredNames(
    renames=((r"^lm_head\.", "embed_out."),),
    derived=("rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias"),
)


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    return LayerOptions(
        qkv_bias=config.attention_bias,
        projection_bias=config.attention_bias,
        partial_rotary=True,
        gated_mlp=False,
        mlp_bias=True,
        norm="layer",
        norm_eps=config.layer_norm_eps,
        parallel_residual=config.use_parallel_residual,
        embedding_has_padding=False,
    )


FAMILIES = (Family("gpt_neox", layer_options, MAPPINGS, stored=STORED, must_be_unset=("hidden_dropout",)),)
