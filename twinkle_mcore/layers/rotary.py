"""Rotary angles for packed positions."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ROPE_TYPES = ("default", *ROPE_INIT_FUNCTIONS)
_LENGTH_DEPENDENT = ("dynamic", "longrope")


class Rotary:
    """Frequencies come from transformers. Those that depend on length are chosen for each sample alone."""

    def __init__(self, config: PreTrainedConfig, head_dim: int, device: torch.device) -> None:
        self._config, self._head_dim, self._device = config, head_dim, device
        self._type = config.rope_parameters["rope_type"]
        self._frequencies = functools.lru_cache(maxsize=1024)(self._compute_frequencies)

    def _compute_frequencies(self, length: int | None) -> tuple[Tensor, float]:
        if self._type == "default":
            exponents = torch.arange(0, self._head_dim, 2, dtype=torch.float32) / self._head_dim
            return (1.0 / self._config.rope_parameters["rope_theta"] ** exponents).to(self._device), 1.0
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[self._type](self._config, seq_len=length)
        return frequencies.to(self._device), magnitude

    def tables(self, positions: Tensor, segments: Tensor, segment_extents: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [tokens, head_dim / 2]. A segment's extent is its last position plus one."""
        frequencies, magnitude = self._frequencies(None)
        if self._type in _LENGTH_DEPENDENT:
            frequencies = torch.stack([self._frequencies(extent)[0] for extent in segment_extents])[segments]
        angles = positions[:, None].float() * frequencies
        if magnitude == 1.0:
            return angles.cos(), angles.sin()
        return angles.cos() * magnitude, angles.sin() * magnitude
