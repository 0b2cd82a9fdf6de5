"""Awkward little models: a prime vocabulary, grouped heads, head_dim unlike hidden/heads, odd layer counts."""

import functools
import tempfile
from pathlib import Path

from peft import LoraConfig
from transformers import AutoConfig
from transformers.utils import logging

from twinkle_mcore.model import MegatronModel
from twinkle_mcore.verify import compare, fixtures, oracle

logging.disable_progress_bar()

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = fixtures.PRIME_VOCABULARY
CALLS = fixtures.uneven_calls(VOCAB)
ROWS = [row for call in CALLS for row in call]
ADAM = {"lr": 1e-2, "eps": 1e-3}

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 128,
}
_FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 0},
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True, "pad_token_id": 2},
}
_scratch = tempfile.TemporaryDirectory()


def config_of(family, **changes):
    return AutoConfig.for_model(family, **_SIZES | _FAMILIES[family] | changes)


def _new_folder():
    return Path(tempfile.mkdtemp(dir=_scratch.name))


@functools.cache
def model_folder(family, **changes):
    """Seeded, so every process writes the same weights."""
    return fixtures.write_random_model(config_of(family, **changes), _new_folder())


def adapter_folder(model, seed=0, **settings):
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    return fixtures.write_random_adapter(model, config, _new_folder(), seed)


def build(model, adapter=None, **options):
    built = MegatronModel(model, **{"mixed_precision": "no"} | options)
    if adapter is not None:
        built.add_adapter_to_model("default", adapter)
    return built


def expected(model, adapter=None, rows=ROWS, **options):
    return oracle.reference_outcome(oracle.load_reference(model, adapter), rows, **options)


def assert_within(errors, tolerance=compare.FP32_TOLERANCE):
    assert max(errors.values()) <= tolerance, compare.worst(errors)


def assert_matches_oracle(model, adapter=None, calls=CALLS, **options):
    actual = compare.model_outcome(build(model, adapter, **options), calls)
    assert_within(compare.outcome_errors(actual, expected(model, adapter, [row for call in calls for row in call])))


def assert_same_tensors(actual, wanted):
    assert actual.keys() == wanted.keys()
    assert not [name for name in wanted if not actual[name].equal(wanted[name])]


def train(model, calls, **options):
    losses = []
    for rows in calls:
        losses.append(model.forward_backward(inputs=compare.own_share(model, rows), **options)["loss"])
        model.clip_grad_and_step(**options)
    return losses
