"""Selective activation recompute. Full recompute is Megatron's own."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.utils.checkpoint import checkpoint

SELECTABLE = ("core_attn", "mlp")


def recompute_if_selected(config: TransformerConfig, name: str, region: Callable[..., Tensor], *args: Any) -> Tensor:
    if name in config.recomputed_regions and torch.is_grad_enabled():
        # Dropout masks come from seeds in the arguments, so no generator state needs keeping.
        return checkpoint(region, *args, use_reentrant=False, preserve_rng_state=False)
    return region(*args)
