"""Models with random weights and samples of random tokens, which need no download."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from benchmarks.workload import DEVICE, Sample
from twinkle_kernels.bench.sizes import SIZES, Size
from twinkle_mcore.data_format import IGNORE_INDEX


class Shape(NamedTuple):
    model_type: str
    size: Size
    layers: int
    tied: bool = True
    settings: Mapping[str, Any] = MappingProxyType({})

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.settings


def _hybrid(size: Size, layers: int, delta_heads: int) -> Shape:
    heads = dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), delta_heads)
    return Shape("qwen3_5_text", size, layers, settings=heads)


def _mixture(size: Size, layers: int, experts: int, tied: bool) -> Shape:
    settings = {"num_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": size.ffn}
    return Shape("qwen3_moe", size, layers, tied, {**settings, "norm_topk_prob": True})


SHAPES = {
    "tiny": Shape("qwen3", SIZES["tiny"], 2),
    "qwen3-0.6b": Shape("qwen3", SIZES["medium"], 28),
    "llama-3-8b": Shape("llama", SIZES["large"], 32, tied=False),
    "qwen3.5-0.8b": _hybrid(Size(0, 1024, 3584, 8, 2, 256, 248_320), 24, delta_heads=16),
    "qwen3-moe-4b": _mixture(Size(0, 2048, 768, 32, 4, 128, 151_936), 6, 128, tied=False),  # of Qwen3-30B-A3B's 48
    # Small enough for a CPU:
    "smollm2-6-layers": Shape("llama", SIZES["small"], 6),
    "qwen3.5-100m": _hybrid(Size(0, 512, 1792, 4, 1, 256, 49_152), 16, delta_heads=8),
    "qwen3-moe-370m": _mixture(Size(0, 1024, 512, 16, 8, 64, 49_152), 6, 32, tied=True),
}


def save_random_model(shape: Shape, folder: Path) -> None:
    """Drawn once and on the device: that is quick, and the contenders' losses can then be compared."""
    from transformers import AutoConfig, AutoModelForCausalLM

    size = shape.size
    config: Any = AutoConfig.for_model(
        shape.model_type,
        vocab_size=size.vocabulary,
        hidden_size=size.hidden,
        intermediate_size=size.ffn,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        head_dim=size.head_dim,
        num_hidden_layers=shape.layers,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=8192,
        **shape.settings,
    )
    torch.manual_seed(0)
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="4GB")
    torch.cuda.empty_cache()


def random_group(vocabulary: int, length: int, prompt: int, samples: int = 1) -> list[Sample]:
    """Samples that share their first `prompt` tokens and are labelled from there on."""
    start = torch.randint(vocabulary, (prompt,)).tolist()
    answers = torch.randint(vocabulary, (samples, length - prompt)).tolist()
    return [
        {"input_ids": start + answer, "labels": [IGNORE_INDEX] * (prompt - 1) + answer + [IGNORE_INDEX]}
        for answer in answers
    ]


def random_samples(vocabulary: int, lengths: list[int]) -> list[Sample]:
    """The first quarter of each is a prompt."""
    return [sample for length in lengths for sample in random_group(vocabulary, length, max(1, length // 4))]
