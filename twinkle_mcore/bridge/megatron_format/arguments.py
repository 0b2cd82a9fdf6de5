"""Compare a config with the flags that Megatron-LM trained with, where the tensors' shapes would not tell."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.layers.rotary import rope_settings


def check_arguments(arguments: Mapping[str, Any], architecture: Architecture, folder: Path) -> None:
    config, options = architecture.config, architecture.options
    expected: dict[str, float] = {
        "num_attention_heads": config.num_attention_heads,
        "untie_embeddings_and_output_weights": not architecture.tied,
        **dict.fromkeys(("apply_layernorm_1p", "layernorm_zero_centered_gamma"), options.norm == "rms_plus_one"),
        **dict.fromkeys(("norm_epsilon", "layernorm_epsilon"), options.norm_eps or config.rms_norm_eps),
    }
    if len(ropes := list(rope_settings(config, options).values())) == 1:
        expected["rotary_base"] = ropes[0]["rope_theta"]
    if not arguments.get("multi_latent_attention"):
        expected["rotary_interleaved"] = False
    if options.experts:
        expected["moe_router_topk"] = options.experts.per_token
    for name, value in expected.items():
        if isinstance(found := arguments.get(name), int | float) and not math.isclose(found, value):
            raise ValueError(
                f"{folder} was trained with {name}={found}, but the Hugging Face config stands for {name}={value}."
            )
