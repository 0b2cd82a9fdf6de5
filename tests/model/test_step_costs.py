"""What a LoRA step would cost a GPU, by the counts of `benchmarks.counts`."""

import pytest

from benchmarks.counts import measures, trainers
from tests.support.ranks import run_ranks
from twinkle_mcore.engine import gradients

pytest.importorskip("triton")


def _step(family="qwen3", layers=2, **changes):
    return trainers.ours(trainers.config_of(family, num_hidden_layers=layers, **changes))


def _counts_and_peaks():
    counts = [measures.step_counts(_step(layers=layers)) for layers in (2, 4)]
    # Both vocabularies fill a tile of logits, which is shrunk to match.
    from twinkle_kernels.backends.triton import linear_logprobs

    linear_logprobs.TILE_TOKENS, linear_logprobs.TILE_ROW_BYTES = 1024, 2048
    return counts, [measures.peak_bytes(_step(vocab_size=size), (1024, 2048, 4096)) for size in (2048, 4096)]


def test_launches_host_reads_and_memory():
    (((shallow, deep), (small, large)),) = run_ranks(1, _counts_and_peaks)
    # 32 matmuls, 4 norms, 3 for attention, and 2 each for RoPE and the activation.
    assert deep["launches_per_further_micro_batch"] - shallow["launches_per_further_micro_batch"] == 2 * 43
    assert deep["host_reads"] == 2 and deep["host_reads_per_further_micro_batch"] == 0
    assert large == pytest.approx(small, rel=0.01)
    assert large[4096] - large[2048] == pytest.approx(2 * (large[2048] - large[1024]), rel=0.02)


def _traffic():
    gradients._BUCKET_ELEMENTS = 1000
    return measures.traffic(_step("qwen3_moe"))["buffers"]


def test_lora_gradients_reduce_in_one_bucket():
    for buffers in run_ranks(2, _traffic):
        assert sum("reduce_scatter" in name for name, _ in buffers) == 1
