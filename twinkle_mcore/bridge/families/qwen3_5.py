"""Qwen3.5, dense and MoE: gated delta layers mixed with attention that has an output gate."""

from dataclasses import replace

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.delta_mappings import GatedQKV, gated_delta_mappings, is_gated_delta
from twinkle_mcore.bridge.families import llama, qwen3
from twinkle_mcore.bridge.families.llama import ATTENTION, LAYER, MLP
from twinkle_mcore.bridge.family import Family
from twinkle_mcore.bridge.mappings import Replicated, RowParallel, renamed, when
from twinkle_mcore.bridge.stored_names import StoredNames
from twinkle_mcore.layers.gated_delta import GatedDelta
from twinkle_mcore.layers.options import ExpertOptions, LayerOptions
from twinkle_mcore.runtime.checks import one_of, positive_int

MAPPINGS = (
    *llama.ENDS,
    *llama.NORMS,
    *gated_delta_mappings(f"{LAYER}.linear_attn"),
    *when(
        lambda options, layer: not is_gated_delta(options, layer),
        GatedQKV("self_attention.linear_qkv", *(f"{ATTENTION}.{name}_proj" for name in "qkv")),
        RowParallel("self_attention.linear_proj", f"{ATTENTION}.o_proj"),
        *qwen3.HEAD_NORMS,
    ),
    *llama.DENSE_MLP,
    *qwen3.EXPERTS,
    *when(
        LayerOptions.has_experts,
        *llama.gated_mlp("mlp.shared_experts", f"{MLP}.shared_expert"),
        Replicated("mlp.shared_experts.gate", f"{MLP}.shared_expert_gate"),
    ),
)
_DELTA_SIZES = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_width": "linear_key_head_dim",
    "value_width": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    one_of("hidden_act", config.hidden_act, ("silu", "swish"))  # the convolution takes it too
    # Published configs have these. transformers reads neither, but servers do.
    one_of("output_gate_type", getattr(config, "output_gate_type", "silu"), ("silu", "swish"))
    one_of("attn_output_gate", getattr(config, "attn_output_gate", True), (True,))
    for name in _DELTA_SIZES.values():
        positive_int(name, getattr(config, name))
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError(f"linear_num_key_heads={config.linear_num_key_heads} must divide linear_num_value_heads.")
    delta = GatedDelta(**{own: getattr(config, name) for own, name in _DELTA_SIZES.items()})
    mixers = {"linear_attention": delta, "full_attention": None}
    for kind in config.layer_types:
        one_of("layer_types", kind, tuple(mixers))
    # On text, the three axes of its multimodal RoPE hold the same positions, which makes it the plain one.
    return LayerOptions(
        qkv_bias=config.attention_bias,
        projection_bias=config.attention_bias,
        qk_norm=True,
        attention_gate=True,
        partial_rotary=True,
        mixers=tuple(mixers[kind] for kind in config.layer_types),
        norm="rms_plus_one",
    )


def moe_layer_options(config: PreTrainedConfig) -> LayerOptions:
    experts = ExpertOptions(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        layers=frozenset(range(config.num_hidden_layers)),
        shared_width=config.shared_expert_intermediate_size,
        shared_gate=True,
    )
    return replace(layer_options(config), experts=experts)


STORED = StoredNames(per_expert=qwen3.PER_EXPERT, stacked_when_published=True, carried=("model.visual.", "mtp."))
# A language model that was loaded from a multimodal checkpoint is saved under that one's names.
TEXT_STORED = replace(STORED, other_renames=((r"^model\.", "model.language_model."),))
TEXT = Family("qwen3_5_text", layer_options, MAPPINGS, stored=TEXT_STORED)
MULTIMODAL = Family(
    "qwen3_5",
    layer_options,
    renamed("model.", "model.language_model.", *MAPPINGS),
    stored=STORED,
    auto_class="AutoModelForImageTextToText",
    # The second is in AutoModelForCausalLM's model alone. There PEFT would skip an adapter's tensors with only a
    # warning; with these excluded, it raises an error.
    other_modules=("model.visual", "model.layers"),
)
FAMILIES = (
    TEXT,
    MULTIMODAL,
    replace(TEXT, model_type="qwen3_5_moe_text", layer_options=moe_layer_options),
    replace(MULTIMODAL, model_type="qwen3_5_moe", layer_options=moe_layer_options),
)
