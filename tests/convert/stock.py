"""Models made of nothing but megatron-core's own modules, saved and loaded by its own code."""

import argparse
import contextlib
import dataclasses

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.ssm.gated_delta_net import common as gated_delta_common
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from transformers import AutoConfig

from twinkle_mcore.runtime.groups import join_job
from twinkle_mcore.runtime.megatron_shim import _Overlay, point_megatron_at

PADDED_VOCABULARY = 256


def join(**sizes):
    torch.compiler.set_stance("force_eager")
    join_job(torch.device("cpu"))
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)
    point_megatron_at(torch.device("cpu"))
    rotary_pos_embedding.torch = _Overlay(rotary_pos_embedding.torch, device=lambda *_cuda: torch.device("cpu"))
    tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext  # for a dropout of zero


def _settings(hf, **more):
    experts = getattr(hf, "num_local_experts", None) or getattr(hf, "num_experts", None)
    return TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=getattr(hf, "intermediate_size", None),
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=hf.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=getattr(hf, "mlp_bias", False),
        add_qkv_bias=hf.model_type == "qwen2",
        qk_layernorm=hf.model_type.startswith("qwen3"),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        num_moe_experts=experts,
        moe_ffn_hidden_size=experts and (getattr(hf, "moe_intermediate_size", None) or hf.intermediate_size),
        moe_router_topk=getattr(hf, "num_experts_per_tok", 2),
        moe_router_pre_softmax=not getattr(hf, "norm_topk_prob", True),
        moe_layer_freq=[0, 1] if getattr(hf, "decoder_sparse_step", 1) == 2 else 1,
        moe_token_dispatcher_type="alltoall",
        transformer_impl="local",
        use_cpu_initialization=True,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
        **more,
    )


def _shared_options(hf):
    return {
        "vocab_size": PADDED_VOCABULARY,
        "max_sequence_length": hf.max_position_embeddings,
        "position_embedding_type": "rope",
        "rotary_base": hf.rope_parameters["rope_theta"],
        "rotary_percent": hf.rope_parameters.get("partial_rotary_factor", 1.0),
        "share_embeddings_and_output_weights": hf.tie_word_embeddings,
        "parallel_output": False,
    }


class _ZeroCentredNorm(torch.nn.RMSNorm):
    """Transformer Engine's with `layernorm_zero_centered_gamma`, which the local spec lacks."""

    def __init__(self, config, hidden_size, eps, **_options):
        super().__init__(hidden_size, eps)

    def forward(self, x):
        return F.rms_norm(x, self.normalized_shape, self.weight + 1, self.eps)


def _qwen3_5(hf):
    """The stock spec for gated delta layers is Transformer Engine's, so this is made of the same parts."""
    gated_delta_common.HAVE_FLA = True  # Its torch path does not use it.
    delta_sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    config = _settings(
        hf,
        **{f"linear_{name}": getattr(hf, f"linear_{name}") for name in delta_sizes},
        experimental_attention_variant="gated_delta_net",
        linear_attention_freq=[int(kind == "linear_attention") for kind in hf.layer_types],
        gdn_kernel_backend="torch",
        deterministic_mode=True,
        attention_output_gate=True,
        moe_shared_expert_intermediate_size=hf.shared_expert_intermediate_size,
        moe_shared_expert_gate=True,
    )
    linears = {"in_proj": tensor_parallel.ColumnParallelLinear, "out_proj": tensor_parallel.RowParallelLinear}
    layers = [get_gpt_layer_local_spec(config.num_moe_experts, qk_layernorm=True) for _ in hf.layer_types]
    for own, is_delta in zip((layer.submodules for layer in layers), config.linear_attention_freq, strict=True):
        attention = own.self_attention.submodules
        own.input_layernorm = own.pre_mlp_layernorm = attention.q_layernorm = attention.k_layernorm = _ZeroCentredNorm
        if is_delta:
            parts = gated_delta_common.GatedDeltaNetSubmodules(out_norm=_ZeroCentredNorm, **linears)
            own.self_attention = ModuleSpec(GatedDeltaNet, submodules=parts)
            own.sharded_state_dict_keys_map = {"input_layernorm.": "self_attention.in_proj.layer_norm_"}
    return config, TransformerBlockSubmodules(layers, _ZeroCentredNorm)


def load_gpt(folder):
    hf = AutoConfig.from_pretrained(folder)
    if hf.model_type.startswith("qwen3_5"):
        config, spec = _qwen3_5(hf)
    else:
        config = _settings(hf)
        spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
    model = GPTModel(config, spec, **_shared_options(hf))
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder)))
    return model.eval()


def as_hybrid(gpt, folder):
    """With the same weights, and norms that are not named as if they were fused."""
    hf = AutoConfig.from_pretrained(folder)
    config = dataclasses.replace(_settings(hf), num_layers=2 * hf.num_hidden_layers, is_hybrid_model=True)
    whole = get_gpt_layer_local_spec(config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm")

    def half(*names):
        own = TransformerLayerSubmodules(**{name: getattr(whole.submodules, name) for name in names})
        return ModuleSpec(TransformerLayer, submodules=own)

    mlp = half("pre_mlp_layernorm", "mlp", "mlp_bda")
    layers = HybridStackSubmodules(
        attention_layer=half("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=mlp,
        moe_layer=mlp,
        final_norm=whole.submodules.input_layernorm,
    )
    pattern = ("*E" if config.num_moe_experts else "*-") * hf.num_hidden_layers
    model = HybridModel(
        config, ModuleSpec(HybridStack, submodules=layers), hybrid_layer_pattern=pattern, **_shared_options(hf)
    )
    for own, source in zip(model.parameters(), gpt.parameters(), strict=True):
        own.data.copy_(source)
    return model


def logits_of(model, ids):
    with torch.no_grad():
        return model(ids, torch.arange(ids.shape[1])[None], None)


def save_as_megatron_lm(model, folder, metadata=None, **arguments):
    """Under `iter_…`, with the flags, optimizer state and random state that it keeps beside the weights."""
    iteration, rank = folder / "iter_0000007", dist.get_rank()
    iteration.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    moment = "optimizer.state.exp_avg.embedding.word_embeddings.weight"
    state = {
        "args": argparse.Namespace(
            params_dtype=torch.float32, attention_backend=model.config.attention_backend, **arguments
        ),
        "model": model.sharded_state_dict(metadata=dict(metadata or {})),
        "optimizer": ShardedTensor.from_rank_offsets(moment, torch.ones(3), replica_id=rank),
        "rng_state": ShardedObject("rng_state", [torch.get_rng_state()], (1,), (0,), replica_id=rank),
    }
    dist_checkpointing.save(state, str(iteration))
    (folder / "latest_checkpointed_iteration.txt").write_text("7\n")
