"""The `race` workload: LoRA on a model with random weights, on random tokens. It needs no download."""

import argparse
import sys
import tempfile
from typing import Any, NamedTuple

import torch

from benchmarks.runner import compare, parse_arguments
from benchmarks.workload import DEVICE, WARM_UP_STEPS, Sample, Workload
from twinkle_kernels.bench.sizes import SIZES, Size
from twinkle_mcore.data_format import IGNORE_INDEX

SAMPLES_PER_STEP = 8


class Shape(NamedTuple):
    model_type: str
    size: Size
    layers: int
    tied: bool
    sample_length: int
    peer_batch: int
    """Chosen to fit in 80 GB without recomputing, or for a CPU's shape to be the peer's fastest."""
    delta_heads: int = 0
    """Of 128 channels each, in the gated delta layers that are three of every four."""


SHAPES = {
    "tiny": Shape("qwen3", SIZES["tiny"], layers=2, tied=True, sample_length=16, peer_batch=4),
    "qwen3-0.6b": Shape("qwen3", SIZES["medium"], layers=28, tied=True, sample_length=2048, peer_batch=8),
    "qwen3-0.6b-short": Shape("qwen3", SIZES["medium"], layers=28, tied=True, sample_length=256, peer_batch=8),
    "llama-3-8b": Shape("llama", SIZES["large"], layers=32, tied=False, sample_length=2048, peer_batch=4),
    "qwen3.5-100m": Shape("qwen3_5_text", Size(0, 512, 1792, 4, 1, 256, 49_152), 16, True, 256, 1, delta_heads=8),
    "qwen3.5-0.8b": Shape("qwen3_5_text", Size(0, 1024, 3584, 8, 2, 256, 248_320), 24, True, 2048, 2, delta_heads=16),
}


def save_random_model(shape: Shape, folder: str) -> None:
    """Drawn once and on the device: that is quick, and the contenders' losses can then be compared."""
    from transformers import AutoConfig, AutoModelForCausalLM

    size = shape.size
    delta = dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), shape.delta_heads)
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
        **(delta if shape.delta_heads else {}),
    )
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")


def random_sample(shape: Shape) -> Sample:
    """All have one length, so that the peers lose nothing to padding. The first quarter is a prompt."""
    ids = torch.randint(shape.size.vocabulary, (shape.sample_length,)).tolist()
    prompt = len(ids) // 4
    return {"input_ids": ids, "labels": [IGNORE_INDEX] * (prompt - 1) + ids[prompt:] + [IGNORE_INDEX]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    baseline = "liger-peer" if DEVICE.type == "cuda" else "tuned-peer"
    arguments = parse_arguments(parser, ["twinkle-mcore", baseline], steps=4)
    shape = SHAPES[arguments.shape]
    torch.manual_seed(0)
    steps = [[random_sample(shape) for _ in range(SAMPLES_PER_STEP)] for _ in range(WARM_UP_STEPS + arguments.steps)]
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(shape, folder)
        torch.cuda.empty_cache()
        workload = Workload(f"race, {arguments.shape}", folder, steps, peer_batch=shape.peer_batch)
        finished = compare(workload, arguments.only, arguments.json, baseline)
    sys.exit(0 if finished else 1)


if __name__ == "__main__":
    main()
