"""Log-probs and every gradient against Hugging Face + PEFT, on one device."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig

from tests.support.models import (
    CALLS,
    REAL_MODEL,
    ROWS,
    VOCAB,
    adapter_folder,
    assert_matches_oracle,
    assert_within,
    build,
    config_of,
    expected,
    model_folder,
)
from twinkle_mcore.runtime.device import compute_dtype, select_device
from twinkle_mcore.template import Template
from twinkle_mcore.verify import compare, fixtures, oracle

FAMILIES = ["llama", "qwen2", "qwen3"]


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, lora):
    model = model_folder(family)
    assert_matches_oracle(model, adapter_folder(model) if lora else None)


def test_the_model_is_megatrons():
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    assert all(isinstance(chunk, HybridModel) for chunk in build(model_folder("llama")).model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": False, "tie_word_embeddings": True}),
        ("llama", {"mlp_bias": False, "num_key_value_heads": 8, "hidden_act": "gelu_pytorch_tanh"}),
        ("qwen2", {"tie_word_embeddings": False, "use_sliding_window": False, "num_key_value_heads": 1}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}),
    ],
)
def test_config_variants(family, changes):
    assert_matches_oracle(model_folder(family, **changes))


ORIGINAL = {"original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "yarn", "factor": 2.0, **ORIGINAL},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.5] * 6, "long_factor": [4.0] * 6, **ORIGINAL},
        {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scalings_are_chosen_per_sample(rope, tmp_path):
    config = config_of("qwen3", max_position_embeddings=32, rope_parameters={"rope_theta": 500.0, **rope})
    # Shortest first: transformers keeps the frequencies of the longest sample that it has seen.
    rows = sorted(ROWS, key=lambda row: len(row["input_ids"]))
    assert_matches_oracle(fixtures.write_random_model(config, tmp_path), calls=[rows])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[("llama", {"target_modules": [name]}) for name in ("q_proj", "k_proj", "v_proj", "up_proj", "gate_proj")],
        ("llama", {"target_modules": None}),
        ("llama", {"target_modules": r".*\.1\..*(v|down)_proj", "use_rslora": True}),
        ("llama", {"rank_pattern": {"k_proj": 5, "layers.1.mlp.up_proj": 1}, "alpha_pattern": {"q_proj": 11}}),
        ("llama", {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1]}),
        ("llama", {"exclude_modules": ["k_proj"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["k_proj", "mlp", "norm", "input_layernorm"]}),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen3", {"modules_to_save": ["lm_head", "q_norm"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_configs_and_their_exports(family, settings, tmp_path):
    base = model_folder(family)
    adapter = adapter_folder(base, **settings)
    model, reference = build(base, adapter), expected(base, adapter)
    assert_within(compare.outcome_errors(compare.model_outcome(model, CALLS), reference))
    saved = oracle.load_reference(base, model.save("adapter", tmp_path))
    merged = oracle.load_reference(model.save("merged", tmp_path, merge_lora=True))
    for exported in (saved, merged):
        logps = [oracle.row_logps(exported, row).detach() for row in ROWS]
        assert compare.logp_error(logps, reference.logps) < compare.FP32_TOLERANCE


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(
    "recompute",
    [
        {"recompute_granularity": "full"},
        {"recompute_granularity": "full", "recompute_method": "block"},
        {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]},
    ],
    ids=["full", "block", "selective"],
)
def test_recompute(recompute, lora):
    model = model_folder("qwen3")
    assert_matches_oracle(model, adapter_folder(model) if lora else None, **recompute)


@pytest.fixture(scope="module")
def adapted():
    base = model_folder("qwen2")
    adapter = adapter_folder(base)
    return base, adapter, oracle.load_reference(base, adapter)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    counts=st.lists(st.integers(0, 50), min_size=1, max_size=7).filter(any),
    cut=st.integers(0, 6),
    budget=st.integers(1, 200),
    micro_batch_size=st.none() | st.integers(1, 3),
)
def test_gradients_do_not_depend_on_how_the_batch_is_cut(adapted, counts, cut, budget, micro_batch_size):
    base, adapter, reference = adapted
    rows = fixtures.random_rows(counts, VOCAB)
    calls = [call for call in (rows[:cut], rows[cut:]) if call]
    actual = compare.model_outcome(build(base, adapter, token_budget=budget), calls, micro_batch_size=micro_batch_size)
    assert_within(compare.outcome_errors(actual, oracle.reference_outcome(reference, rows)))


def test_temperature(adapted):
    base, adapter, reference = adapted
    actual = compare.model_outcome(build(base, adapter), CALLS, temperature=0.7)
    assert_within(compare.outcome_errors(actual, oracle.reference_outcome(reference, ROWS, temperature=0.7)))


def assert_low_precision_bound(base, adapter, rows, exact, precision):
    model = build(base, adapter, mixed_precision=precision)
    peer = oracle.reference_outcome(oracle.load_reference(base, adapter, model.dtype), rows)
    error = compare.overall_gradient_error(compare.model_outcome(model, [rows]), exact)
    assert error <= compare.LOW_PRECISION_FACTOR * compare.overall_gradient_error(peer, exact)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_low_precision(family, lora, precision):
    base = model_folder(family)
    adapter = adapter_folder(base) if lora else None
    assert_low_precision_bound(base, adapter, ROWS, expected(base, adapter), precision)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_real_model(lora, tmp_path):
    chats = [
        ("What is 12 times 12?", "12 times 12 is 144."),
        ("Name two oceans, and say which is larger.", "The Pacific and the Atlantic. The Pacific is the larger. " * 6),
    ]
    trajectories = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in chats
    ]
    rows = Template(REAL_MODEL).batch_encode(trajectories)
    config = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
    adapter = fixtures.write_random_adapter(REAL_MODEL, config, tmp_path, gain=0.1) if lora else None
    exact = expected(REAL_MODEL, adapter, rows)
    assert_within(compare.outcome_errors(compare.model_outcome(build(REAL_MODEL, adapter), [rows]), exact))
    # Emulated, bf16 takes minutes at this size, and is not what such a machine trains in.
    if compute_dtype("auto", select_device(None)) == torch.bfloat16:
        assert_low_precision_bound(REAL_MODEL, adapter, rows, exact, "bf16")


def test_attention_never_crosses_a_sample():
    model = build(model_folder("llama"))
    first, second, other = fixtures.random_rows([9, 20, 30], VOCAB)
    alone = model.forward_only(inputs=[second])["logps"][0]
    for neighbour in (first, other):
        packed = {name: neighbour[name] + second[name] for name in second}
        packed["position_ids"] = [*range(len(neighbour["input_ids"])), *range(len(alone))]
        for row in (packed, packed | {"attention_mask": [1] * len(packed["labels"])}):
            torch.testing.assert_close(model.forward_only(inputs=row)["logps"][0][-len(alone) :], alone)
