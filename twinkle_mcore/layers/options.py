"""What a family says about its layers, and the Megatron config that carries it to them."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from megatron.core.transformer import TransformerConfig
from torch import nn


class Mixer:
    """What a layer has in place of grouped-query attention. Subclass it as a frozen dataclass of its sizes."""

    symbol: ClassVar[str] = "*"  # in Megatron's layer pattern

    def build(self, config: "StackConfig", layer_number: int, pg_collection: Any) -> nn.Module:
        """A module whose `forward(hidden, context, residual)` adds the residual unless that is None."""
        raise NotImplementedError

    def tp_widths(self) -> dict[str, int]:
        """The sizes that `tp_size` must divide, by the words that an error uses for them."""
        return {}

    def kept_channels(self) -> int | None:
        """How many values a token keeps here for the backward pass, over all TP ranks. None where it attends."""
        return None


@dataclass(frozen=True, kw_only=True)
class GroupedChoice:
    """DeepSeek's routing: sigmoid scores, a stored bias that only picks, and experts from the best groups alone."""

    groups: int
    chosen_groups: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class ExpertOptions:
    count: int
    per_token: int
    width: int
    layers: frozenset[int]  # the others have a dense MLP
    normalize: bool = True  # the chosen experts' weights sum to 1
    grouped: GroupedChoice | None = None
    shared_width: int = 0
    shared_gate: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    """How a family's layers differ from plain Llama's. A tuple has one entry per Hugging Face layer."""

    qkv_bias: bool = False
    projection_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False  # a sigmoid on each head's output, projected beside its query
    attention_scale: float | None = None
    windows: tuple[int | None, ...] = ()
    rotary_kinds: tuple[str, ...] = ()  # keys of `rope_parameters`, where it has a set for each kind of layer
    partial_rotary: bool = False  # whether `partial_rotary_factor` applies
    mixers: tuple[Mixer | None, ...] = ()

    activation: str | None = None  # by default the config's `hidden_act`
    gated_mlp: bool = True
    mlp_bias: bool = False
    experts: ExpertOptions | None = None

    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    norm_eps: float | None = None  # by default the config's `rms_norm_eps`
    output_norms: bool = False  # after the attention and the MLP, as well as before them
    parallel_residual: bool = False

    embedding_has_padding: bool = True  # the row of `pad_token_id` gets no gradient from being looked up

    # Applied to activations. Folded into the weights, they would change an export's bits.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_softcap: float | None = None

    def __post_init__(self) -> None:
        if self.qk_norm and self.norm == "layer":
            raise ValueError("qk_norm is implemented for RMS norms only, not for norm='layer'.")

    @property
    def blocks_per_layer(self) -> int:
        """How many of Megatron's layers make one of Hugging Face's."""
        return 1 if self.parallel_residual else 2

    def layer_of(self, layer_number: int) -> int:
        """The Hugging Face layer of a Megatron layer, which are numbered from 1."""
        return (layer_number - 1) // self.blocks_per_layer

    def mixer(self, layer: int) -> Mixer | None:
        return self.mixers[layer] if self.mixers else None

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def pattern(self, layer: int) -> str:
        mixer = self.mixer(layer)
        return ((mixer or Mixer).symbol + ("E" if self.has_experts(layer) else "-"))[: self.blocks_per_layer]


@dataclass
class StackConfig(TransformerConfig):
    """Megatron's config, with the settings that only our layers read."""

    options: LayerOptions = field(default_factory=LayerOptions)
    activation: str = "silu"
    padding_token: int | None = None
    unpadded_vocab_size: int = 0
    recomputed_regions: tuple[str, ...] = ()
