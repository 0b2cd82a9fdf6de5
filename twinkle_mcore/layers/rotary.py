"""Rotary angles for packed positions."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from twinkle_mcore.layers.options import LayerOptions

ROPE_TYPES = ("default", *ROPE_INIT_FUNCTIONS)
_LENGTH_DEPENDENT = ("dynamic", "longrope")

type RotaryTables = dict[str | None, tuple[Tensor, Tensor]]


def rope_settings(config: PreTrainedConfig, options: LayerOptions) -> dict[str | None, Mapping[str, Any]]:
    """By kind of layer, or under None where all layers share them."""
    return {kind: config.rope_parameters[kind] for kind in options.rotary_kinds} or {None: config.rope_parameters}


class Rotary:
    """Frequencies come from transformers. Those that depend on length are chosen for each sample alone."""

    def __init__(self, config: PreTrainedConfig, options: LayerOptions, head_dim: int, device: torch.device) -> None:
        self._config, self._head_dim, self._device = config, head_dim, device
        self._settings = rope_settings(config, options)
        self._frequencies = functools.lru_cache(maxsize=1024)(self._compute_frequencies)

    def _compute_frequencies(self, kind: str | None, length: int | None) -> tuple[Tensor, float]:
        settings = self._settings[kind]
        if settings["rope_type"] == "default":
            width = int(self._head_dim * settings.get("partial_rotary_factor", 1.0))
            exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
            return (1.0 / settings["rope_theta"] ** exponents).to(self._device), 1.0
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[settings["rope_type"]](
            self._config, seq_len=length, layer_type=kind
        )
        return frequencies.to(self._device, non_blocking=True), magnitude  # a new length must not wait for the device

    def frequency_class(self, extent: int) -> int:
        """Samples whose extents are of one class have the same frequencies."""
        kinds = {settings["rope_type"]: settings for settings in self._settings.values()}
        if "dynamic" in kinds and extent > self._config.max_position_embeddings:
            return extent
        return int("longrope" in kinds and extent > kinds["longrope"]["original_max_position_embeddings"])

    def tables(self, positions: Tensor, segments: Tensor, segment_extents: Sequence[int]) -> RotaryTables:
        """Cosines and sines, [tokens, rotated channels / 2]. A segment's extent is its last position plus one."""
        tables: RotaryTables = {}
        for kind, settings in self._settings.items():
            frequencies, magnitude = self._frequencies(kind, None)
            if settings["rope_type"] in _LENGTH_DEPENDENT:
                frequencies = torch.stack([self._frequencies(kind, extent)[0] for extent in segment_extents])[segments]
            angles = positions[:, None].float() * frequencies
            cos, sin = angles.cos(), angles.sin()
            tables[kind] = (cos, sin) if magnitude == 1.0 else (cos * magnitude, sin * magnitude)
        return tables
