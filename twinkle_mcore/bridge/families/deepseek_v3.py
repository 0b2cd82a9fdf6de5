"""DeepSeek-V3 and R1: latent attention, and after the first layers grouped experts beside shared ones."""

import math

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.families import llama, qwen3
from twinkle_mcore.bridge.families.llama import ATTENTION, MLP
from twinkle_mcore.bridge.family import Family
from twinkle_mcore.bridge.mappings import Buffer, ColumnParallel, Norm, Replicated, RowParallel, when
from twinkle_mcore.bridge.stored_names import StoredNames
from twinkle_mcore.layers.latent_attention import Latent
from twinkle_mcore.layers.options import ExpertOptions, GroupedChoice, LayerOptions


def _has_query_latent(options: LayerOptions, layer: int) -> bool:
    mixer = options.mixer(layer)
    return isinstance(mixer, Latent) and mixer.query_rank is not None


MAPPINGS = (
    *llama.ENDS,
    *llama.NORMS,
    *when(
        _has_query_latent,
        Replicated("self_attention.linear_q_down_proj", f"{ATTENTION}.q_a_proj"),
        Norm("self_attention.q_layernorm", f"{ATTENTION}.q_a_layernorm"),
        ColumnParallel("self_attention.linear_q_up_proj", f"{ATTENTION}.q_b_proj"),
    ),
    *when(
        lambda options, layer: not _has_query_latent(options, layer),
        ColumnParallel("self_attention.linear_q_proj", f"{ATTENTION}.q_proj"),
    ),
    Replicated("self_attention.linear_kv_down_proj", f"{ATTENTION}.kv_a_proj_with_mqa"),
    Norm("self_attention.kv_layernorm", f"{ATTENTION}.kv_a_layernorm"),
    ColumnParallel("self_attention.linear_kv_up_proj", f"{ATTENTION}.kv_b_proj"),
    RowParallel("self_attention.linear_proj", f"{ATTENTION}.o_proj"),
    *llama.DENSE_MLP,
    *qwen3.EXPERTS,
    *when(
        LayerOptions.has_experts,
        Buffer("mlp.router.expert_bias", f"{MLP}.gate.e_score_correction_bias"),
        *llama.gated_mlp("mlp.shared_experts", f"{MLP}.shared_experts"),
    ),
)


def _attention_scale(config: PreTrainedConfig) -> float:
    """A scaled RoPE also sharpens the scores of the channels that are not rotated."""
    rope, sharpening = config.rope_parameters, 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        sharpening += 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])
    return sharpening**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)


def layer_options(config: PreTrainedConfig) -> LayerOptions:
    if config.num_key_value_heads != config.num_attention_heads:
        raise ValueError("In latent attention, num_key_value_heads must equal num_attention_heads.")
    groups, chosen = config.n_group, config.topk_group
    if not 0 < chosen <= groups or config.n_routed_experts % groups or config.n_routed_experts < 2 * groups:
        raise ValueError(
            f"n_group={groups} must cut the experts into pairs or more, and be at least topk_group={chosen}."
        )
    latent = Latent(
        query_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        plain_width=config.qk_nope_head_dim,
        rotary_width=config.qk_rope_head_dim,
        value_width=config.v_head_dim,
        interleaved=config.rope_interleave,
    )
    experts = ExpertOptions(
        count=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        layers=frozenset(range(config.first_k_dense_replace, config.num_hidden_layers)),
        normalize=config.norm_topk_prob,
        grouped=GroupedChoice(groups=groups, chosen_groups=chosen, scale=config.routed_scaling_factor),
        shared_width=config.n_shared_experts * config.moe_intermediate_size,
    )
    return LayerOptions(
        qkv_bias=config.attention_bias,
        projection_bias=config.attention_bias,
        attention_scale=_attention_scale(config),
        mixers=(latent,) * config.num_hidden_layers,
        experts=experts if experts.layers else None,
    )


STORED = StoredNames(per_expert=qwen3.PER_EXPERT, carries_extra_layers=True)
FAMILIES = (Family("deepseek_v3", layer_options, MAPPINGS, stored=STORED),)
