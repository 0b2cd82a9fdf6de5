"""Read a Hugging Face config, refuse what is not implemented, and translate the rest for Megatron."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig

from twinkle_mcore.bridge.families import FAMILIES
from twinkle_mcore.bridge.family import Family
from twinkle_mcore.bridge.mappings import Kind, Mapping
from twinkle_mcore.layers.options import LayerOptions, StackConfig
from twinkle_mcore.layers.rotary import ROPE_TYPES, rope_settings
from twinkle_mcore.runtime.checks import non_negative, one_of, positive_int
from twinkle_mcore.runtime.files import read_json
from twinkle_mcore.runtime.mesh import DeviceMesh

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_MUST_BE_UNSET = ("quantization_config", "attention_dropout", "per_layer_config", "dual_chunk_attention_config")
_TRAINING_NOISE = ("attention_dropout", "hidden_dropout", "router_jitter_noise")
_REMEDIES = {
    "quantization_config": " `twinkle-mcore convert` dequantizes block-FP8.",
    **dict.fromkeys(
        _TRAINING_NOISE, " To do without it, set it to 0 in a copy of the model's folder, or in `config=`."
    ),
}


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
    whole_config: PreTrainedConfig
    config: PreTrainedConfig  # the language model's, which in a multimodal checkpoint is a part of the whole
    family: Family
    options: LayerOptions

    @classmethod
    def of(cls, config: PreTrainedConfig, *, for_training: bool = True) -> "Architecture":
        one_of("model_type", config.model_type, tuple(FAMILIES))
        family, text = FAMILIES[config.model_type], config.get_text_config()
        _check_numbers(text)
        unset = [
            name for name in (*_MUST_BE_UNSET, *family.must_be_unset) if for_training or name not in _TRAINING_NOISE
        ]
        for own in (config, text):
            _refuse_if_set(own, unset)
        architecture = cls(config, text, family, family.layer_options(text))
        architecture._refuse_unimplemented()
        return architecture

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.config.num_attention_heads

    @property
    def tied(self) -> bool:
        return bool(self.whole_config.tie_word_embeddings)

    @property
    def layers(self) -> range:
        return range(self.config.num_hidden_layers)

    @property
    def mlp_width(self) -> int | None:
        """None where every layer has experts."""
        return None if all(map(self.options.has_experts, self.layers)) else self.config.intermediate_size

    def modules(self) -> dict[str, Mapping]:
        """Every Hugging Face module that has weights, and every tensor that is mapped alone."""
        return {
            name.format(layer): mapping
            for layer in self.layers
            for mapping in self.family.mappings
            if mapping.applies(self.options, layer)
            for name in mapping.hugging_face
        }

    def weight_name(self, kind: Kind) -> str:
        return next(f"{mapping.hugging_face[0]}.weight" for mapping in self.family.mappings if mapping.kind is kind)

    def transformers_class(self) -> Any:
        return getattr(transformers, self.family.auto_class)

    def skeleton(self) -> torch.nn.Module:
        """The transformers model without memory, on which PEFT can say what it would adapt."""
        with torch.device("meta"):
            return self.transformers_class().from_config(
                copy.deepcopy(self.whole_config), attn_implementation="eager", trust_remote_code=False
            )

    def check_mesh(self, mesh: DeviceMesh) -> None:
        """Refuse a mesh that this model cannot be cut for, naming sizes that would work."""
        heads, experts = self.config.num_attention_heads, self.options.experts
        if experts is None and mesh.ep_world_size * mesh.etp_world_size > 1:
            raise ValueError(f"This {self.config.model_type} model has no experts, so ep_size and etp_size must be 1.")
        if experts is not None:
            _check_divides("ep_size", mesh.ep_world_size, experts.count, f"{experts.count} experts")
            _check_divides("etp_size", mesh.etp_world_size, experts.width, f"expert width {experts.width}")
        tp_sizes = [size for size in range(1, heads + 1) if self._divides_for_tp(size)]
        if mesh.tp_world_size not in tp_sizes:
            widths = ", ".join(f"{width} {name}" for name, width in self._tp_widths().items())
            raise ValueError(
                f"tp_size={mesh.tp_world_size} does not divide this model's {widths} and {self.kv_heads} KV heads. "
                f"Sizes that work: {', '.join(map(str, tp_sizes))}. cp_size and fsdp_size work for any model."
            )
        if mesh.pp_world_size * mesh.vpp_size > len(self.layers):
            raise ValueError(
                f"pp_size x vpp_size = {mesh.pp_world_size * mesh.vpp_size}, but each chunk needs a layer. "
                f"Sizes that work: any product from 1 to {len(self.layers)}."
            )

    def _tp_widths(self) -> dict[str, int]:
        experts = self.options.experts
        widths = {
            "heads": self.config.num_attention_heads,
            "MLP channels": self.mlp_width,
            "shared expert channels": experts.shared_width if experts else None,
        }
        for mixer in filter(None, set(self.options.mixers)):
            widths |= mixer.tp_widths()
        return {name: width for name, width in widths.items() if width}

    def _divides_for_tp(self, size: int) -> bool:
        groups = self.kv_heads
        widths = (*self._tp_widths().values(), (self.config.num_attention_heads + 2 * groups) * self.head_dim)
        return all(width % size == 0 for width in widths) and (groups % size == 0 or size % groups == 0)

    def chunk_layers(self, mesh: DeviceMesh) -> list[range]:
        """Layers that do not divide go to the earlier chunks, as the last one also has the head."""
        chunks = mesh.pp_world_size * mesh.vpp_size
        share, extra = divmod(len(self.layers), chunks)
        starts = [chunk * share + min(chunk, extra) for chunk in range(chunks + 1)]
        return list(map(range, starts, starts[1:]))

    def layer_pattern(self, mesh: DeviceMesh) -> str:
        return "|".join("".join(map(self.options.pattern, chunk)) for chunk in self.chunk_layers(mesh))

    def megatron_config(self, mesh: DeviceMesh, dtype: torch.dtype, recomputed_regions: tuple[str, ...]) -> StackConfig:
        config, options = self.config, self.options
        padding = getattr(config, "pad_token_id", None) if options.embedding_has_padding else None
        return StackConfig(
            options=options,
            num_layers=options.blocks_per_layer * len(self.layers),
            hidden_size=config.hidden_size,
            ffn_hidden_size=self.mlp_width,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=self.kv_heads,
            kv_channels=self.head_dim,
            normalization="LayerNorm" if options.norm == "layer" else "RMSNorm",
            layernorm_epsilon=config.rms_norm_eps if options.norm_eps is None else options.norm_eps,
            qk_layernorm=options.qk_norm,
            attention_output_gate=options.attention_gate,
            add_bias_linear=False,
            gated_linear_unit=options.gated_mlp,
            activation=_ACTIVATIONS[options.activation or config.hidden_act],
            padding_token=None if padding is None else padding % config.vocab_size,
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
            **self._expert_settings(mesh),
        )

    def _expert_settings(self, mesh: DeviceMesh) -> dict[str, Any]:
        if (experts := self.options.experts) is None:
            return {}
        return {
            "num_moe_experts": experts.count,
            "moe_router_topk": experts.per_token,
            "moe_ffn_hidden_size": experts.width,
            "moe_shared_expert_intermediate_size": experts.shared_width or None,
            "moe_shared_expert_gate": experts.shared_gate,
            "moe_router_score_function": "sigmoid" if experts.grouped else "softmax",
            "moe_router_enable_expert_bias": experts.grouped is not None,
            "moe_router_pre_softmax": not experts.normalize or experts.per_token == 1,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "expert_model_parallel_size": mesh.ep_world_size,
            "expert_tensor_parallel_size": mesh.etp_world_size,
        }

    def _refuse_unimplemented(self) -> None:
        config, options = self.config, self.options
        if getattr(config, "is_causal", True) is False:
            raise ValueError("The config sets is_causal=False, but only causal attention is implemented.")
        if config.num_attention_heads % self.kv_heads:
            raise ValueError(f"num_key_value_heads={self.kv_heads} must divide num_attention_heads.")
        one_of("hidden_act", options.activation or config.hidden_act, tuple(_ACTIVATIONS))
        if options.experts and not 0 < options.experts.per_token <= options.experts.count:
            raise ValueError(f"num_experts_per_tok must be from 1 to the {options.experts.count} experts.")
        for rope in rope_settings(config, options).values():
            one_of("rope_type", rope.get("rope_type"), ROPE_TYPES)
            if rope["rope_type"] != "proportional" and not options.partial_rotary:
                one_of("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), (1.0,))


def _check_numbers(config: PreTrainedConfig) -> None:
    for name in _SIZES:
        if (size := getattr(config, name, None)) is not None:
            positive_int(name, size)
    for name in ("rms_norm_eps", "layer_norm_eps"):
        non_negative(name, getattr(config, name, 0))
    padding = getattr(config, "pad_token_id", None)
    if padding is not None and not -config.vocab_size <= padding < config.vocab_size:
        raise ValueError(f"pad_token_id={padding} is outside the vocabulary of {config.vocab_size} tokens.")


def _refuse_if_set(config: PreTrainedConfig, names: list[str]) -> None:
    settings = config.to_dict()
    for name in names:
        if settings.get(name):
            hint = _REMEDIES.get(name, "")
            raise ValueError(f"The config sets {name}={settings[name]!r}, which is not implemented.{hint}")


def _check_divides(name: str, size: int, total: int, what: str) -> None:
    if total % size:
        sizes = ", ".join(str(divisor) for divisor in range(1, total + 1) if total % divisor == 0)
        raise ValueError(f"{name}={size} does not divide this model's {what}. Sizes that work: {sizes}.")
