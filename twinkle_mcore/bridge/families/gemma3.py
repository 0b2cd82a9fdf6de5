"""Gemma 3: norms on both sides of each branch, and local layers with a window and a RoPE of their own."""

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.families import llama, qwen3
from twinkle_mcore.bridge.families.qwen2 import sliding_windows
from twinkle_mcore.bridge.family import Family
from twinkle_mcore.bridge.mappings import Norm, renamed
from twinkle_mcore.bridge.stored_names import StoredNames
from twinkle_mcore.layers.options import LayerOptions

MAPPINGS = (
    *llama.ENDS,
    *llama.PROJECTIONS,
    *qwen3.HEAD_NORMS,
    *llama.DENSE_MLP,
    Norm("input_layernorm", f"{llama.LAYER}.input_layernorm"),
    Norm("post_self_attn_layernorm", f"{llama.LAYER}.post_attention_layernorm"),
    Norm("pre_mlp_layernorm", f"{llama.LAYER}.pre_feedforward_layernorm"),
    Norm("post_mlp_layernorm", f"{llama.LAYER}.post_feedforward_layernorm"),
)
UNIMPLEMENTED = ("attn_logit_softcapping", "use_bidirectional_attention")
VISION = ("vision_tower.", "multi_modal_projector.")


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    return LayerOptions(
        qkv_bias=config.attention_bias,
        projection_bias=config.attention_bias,
        qk_norm=True,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        windows=sliding_windows(config),
        rotary_kinds=tuple(config.layer_types),
        activation=config.hidden_activation,
        norm="rms_plus_one",
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )


FAMILIES = (
    Family("gemma3_text", layer_options, MAPPINGS, must_be_unset=UNIMPLEMENTED),
    Family(
        "gemma3",
        layer_options,
        renamed("model.", "model.language_model.", *MAPPINGS),
        stored=StoredNames(
            renames=((r"^model\.language_model\.", "language_model.model."), (r"^lm_head", "language_model.lm_head")),
            carried=(*VISION, *(f"model.{name}" for name in VISION)),
        ),
        # transformers' multimodal class does not apply the text model's cap.
        must_be_unset=(*UNIMPLEMENTED, "final_logit_softcapping"),
        other_modules=("model.vision_tower", "model.multi_modal_projector"),
    ),
)
