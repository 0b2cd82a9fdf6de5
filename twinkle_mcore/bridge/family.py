"""What a model family declares."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedConfig

from twinkle_mcore.bridge.mappings import Mapping


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    """How a family's layers differ from plain Llama's."""

    qkv_bias: bool = False
    projection_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int | None, ...] | None = None  # the sliding window of each layer


@dataclass(frozen=True)
class Family:
    model_type: str
    layer_options: Callable[[PreTrainedConfig], LayerOptions]
    mappings: tuple[Mapping, ...]
    # Old checkpoints store these, though they follow from the config.
    derived_suffixes: tuple[str, ...] = ("rotary_emb.inv_freq",)
