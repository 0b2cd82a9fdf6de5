"""Read a Hugging Face config, refuse what is not implemented, and translate the rest for Megatron."""

from dataclasses import dataclass
from pathlib import Path

import torch
from megatron.core.transformer import ModuleSpec
from transformers import AutoConfig, PreTrainedConfig

from twinkle_mcore.bridge.families import FAMILIES
from twinkle_mcore.bridge.family import Family, LayerOptions
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.layers.rotary import ROPE_TYPES
from twinkle_mcore.layers.stack import LAYER_PATTERN, StackConfig, stack_spec
from twinkle_mcore.runtime.checks import one_of
from twinkle_mcore.runtime.files import read_json
from twinkle_mcore.runtime.mesh import DeviceMesh

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MUST_BE_UNSET = ("quantization_config", "attention_dropout", "per_layer_config", "dual_chunk_attention_config")


def read_config(folder: Path) -> PreTrainedConfig:
    if not (folder / "config.json").is_file():
        hint = " It holds an adapter: name its base model instead." if (folder / "adapter_config.json").exists() else ""
        raise FileNotFoundError(f"{folder} has no config.json, so it is not a Hugging Face model.{hint}")
    settings = read_json(folder / "config.json")
    one_of("model_type", settings.get("model_type"), tuple(FAMILIES))
    try:
        return AutoConfig.for_model(**settings)
    except Exception as error:  # transformers' validators raise types of their own
        raise ValueError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from None


@dataclass(frozen=True)
class Architecture:
    config: PreTrainedConfig
    family: Family
    options: LayerOptions

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Architecture":
        one_of("model_type", config.model_type, tuple(FAMILIES))
        _refuse_unimplemented(config)
        family = FAMILIES[config.model_type]
        return cls(config, family, family.layer_options(config))

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def modules(self) -> dict[str, Kind]:
        """Every Hugging Face module that has weights."""
        return {
            name.format(layer): mapping.kind
            for mapping in self.family.mappings
            for name in mapping.hugging_face
            for layer in range(self.config.num_hidden_layers)
        }

    def weight_name(self, kind: Kind) -> str:
        return next(f"{mapping.hugging_face[0]}.weight" for mapping in self.family.mappings if mapping.kind is kind)

    def check_mesh(self, mesh: DeviceMesh) -> None:
        """Refuse a mesh that this model cannot be cut for, naming sizes that would work."""
        config = self.config
        if mesh.ep_world_size > 1 or mesh.etp_world_size > 1:
            raise ValueError(f"This {config.model_type} model has no experts, so ep_size and etp_size must be 1.")
        tp_sizes = [size for size in range(1, config.num_attention_heads + 1) if self._divides_for_tp(size)]
        if mesh.tp_world_size not in tp_sizes:
            raise ValueError(
                f"tp_size={mesh.tp_world_size} does not divide this model's {config.num_attention_heads} heads, "
                f"{config.num_key_value_heads} KV heads and MLP width {config.intermediate_size}. "
                f"Sizes that work: {', '.join(map(str, tp_sizes))}. cp_size and fsdp_size work for any model."
            )
        if mesh.pp_world_size * mesh.vpp_size > config.num_hidden_layers:
            raise ValueError(
                f"pp_size x vpp_size = {mesh.pp_world_size * mesh.vpp_size}, but each chunk needs a layer. "
                f"Sizes that work: any product from 1 to {config.num_hidden_layers}."
            )

    def _divides_for_tp(self, size: int) -> bool:
        heads, groups = self.config.num_attention_heads, self.config.num_key_value_heads
        widths = (heads, self.config.intermediate_size, (heads + 2 * groups) * self.head_dim)
        return all(width % size == 0 for width in widths) and (groups % size == 0 or size % groups == 0)

    def layer_pattern(self, mesh: DeviceMesh) -> str:
        """Layers that do not divide go to the earlier chunks, as the last one also has the head."""
        chunks = mesh.pp_world_size * mesh.vpp_size
        share, extra = divmod(self.config.num_hidden_layers, chunks)
        return "|".join(LAYER_PATTERN * (share + (chunk < extra)) for chunk in range(chunks))

    def spec(self) -> ModuleSpec:
        return stack_spec(
            qkv_bias=self.options.qkv_bias,
            projection_bias=self.options.projection_bias,
            mlp_bias=self.options.mlp_bias,
            qk_norm=self.options.qk_norm,
        )

    def megatron_config(self, mesh: DeviceMesh, dtype: torch.dtype, recomputed_regions: tuple[str, ...]) -> StackConfig:
        config = self.config
        windows = self.options.windows or (None,) * config.num_hidden_layers
        return StackConfig(
            num_layers=len(LAYER_PATTERN) * config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_hidden_size=config.intermediate_size,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=config.num_key_value_heads,
            kv_channels=self.head_dim,
            normalization="RMSNorm",
            layernorm_epsilon=config.rms_norm_eps,
            qk_layernorm=self.options.qk_norm,
            gated_linear_unit=True,
            gate_activation=_ACTIVATIONS[config.hidden_act],
            attention_windows=tuple(window for window in windows for _ in LAYER_PATTERN),
            padding_token=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
            unpadded_vocab_size=config.vocab_size,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            transformer_impl="local",
            is_hybrid_model=True,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            # Built without memory and filled from the checkpoint.
            use_cpu_initialization=True,
            perform_initialization=False,
            tensor_model_parallel_size=mesh.tp_world_size,
            sequence_parallel=mesh.sequence_parallel and mesh.tp_world_size > 1,
            context_parallel_size=mesh.cp_world_size,
            pipeline_model_parallel_size=mesh.pp_world_size,
            virtual_pipeline_model_parallel_size=mesh.vpp_size if mesh.vpp_size > 1 else None,
            variable_seq_lengths=True,
            moe_token_dispatcher_type="alltoall",
            batch_p2p_sync=False,
            cuda_graph_modules=[],
            # Megatron must only sum: the engine divides once, by the whole window's count.
            calculate_per_token_loss=True,
            recomputed_regions=recomputed_regions,
        )


def _refuse_unimplemented(config: PreTrainedConfig) -> None:
    settings = config.to_dict()
    for name in _MUST_BE_UNSET:
        if settings.get(name):
            raise ValueError(f"The config sets {name}={settings[name]!r}, which is not implemented.")
    if settings.get("is_causal") is False:
        raise ValueError("The config sets is_causal=False, but only causal attention is implemented.")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError(f"num_key_value_heads={config.num_key_value_heads} must divide num_attention_heads.")
    one_of("hidden_act", config.hidden_act, tuple(_ACTIVATIONS))
    rope = config.rope_parameters
    one_of("rope_type", rope.get("rope_type"), ROPE_TYPES)
    if rope["rope_type"] != "proportional":
        one_of("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), (1.0,))
