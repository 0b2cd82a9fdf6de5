"""The shapes at which ops are measured."""

from typing import NamedTuple


class Size(NamedTuple):
    tokens: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int


SIZES = {
    "tiny": Size(64, 32, 64, 4, 2, 16, 251),
    "small": Size(512, 576, 1536, 9, 3, 64, 49_152),  # SmolLM2-135M
    "medium": Size(4096, 1024, 3072, 16, 8, 128, 151_936),  # Qwen3-0.6B
    "large": Size(8192, 4096, 14_336, 32, 8, 128, 128_256),  # Llama-3-8B
}
