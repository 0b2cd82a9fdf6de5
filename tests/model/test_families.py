"""Each family against Hugging Face + PEFT, and its files as they are published."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

import twinkle_mcore
from tests.support.models import (
    CALLS,
    FAMILIES,
    ROWS,
    adapter_folder,
    assert_matches_oracle,
    assert_same_tensors,
    assert_within,
    build,
    config_of,
    everywhere,
    expected,
    model_folder,
)
from twinkle_mcore.bridge import families
from twinkle_mcore.runtime.hub import resolve_model
from twinkle_mcore.template import Template
from twinkle_mcore.verify import checks, compare, fixtures, oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_every_family_has_a_fixture():
    assert FAMILIES.keys() == families.FAMILIES.keys()


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_resume_and_exports(family, kind, tmp_path):
    base = model_folder(family, num_hidden_layers=3)
    subject = checks.Subject(base, adapter_folder(base, **everywhere(base)) if kind == "lora" else None, CALLS)
    model, exact = subject.build(), subject.reference()
    for check in (
        checks.check_exact(subject, model, exact),
        checks.check_low_precision(subject, "bf16", exact),
        checks.check_resume(subject, model, tmp_path),
        checks.check_export(subject, model, tmp_path),
    ):
        assert check.passed, check


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
        ("gpt_neox", {"rotary_pct": 1.0, "hidden_act": "gelu_fast"}),
        (
            "qwen3_moe",
            {"norm_topk_prob": True, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 5},
        ),
        ("mixtral", {"num_experts_per_tok": 1, "sliding_window": None}),
        (
            "deepseek_v3",
            {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_group": 1, "topk_group": 1},
        ),
    ],
    ids=str,
)
def test_other_settings(family, changes):
    assert_matches_oracle(model_folder(family, **changes))


@pytest.mark.parametrize("family", ["granite", "gemma3_text"])
def test_scaled_embeddings_and_capped_logits_with_an_adapter(family):
    base = model_folder(family)
    adapter = adapter_folder(base, target_modules=["embed_tokens", "lm_head"])
    for return_logits in (False, True):
        actual = compare.model_outcome(build(base, adapter), CALLS, temperature=0.7, return_logits=return_logits)
        assert_within(compare.outcome_errors(actual, expected(base, adapter, temperature=0.7)))
    (logits,) = build(base).forward_only(inputs=ROWS[0], return_logits=True)["logits"]
    wanted = fixtures.load_model(base, torch.float32)(torch.tensor([ROWS[0]["input_ids"]])).logits[0]
    assert_within(compare.tensor_errors({"": logits}, {"": wanted.detach()}))


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "gpt_neox", "gemma3", "deepseek_v3"])
def test_an_export_has_the_names_and_bits_of_its_source(family, as_published, tmp_path):
    base = fixtures.write_random_model(config_of(family), tmp_path / "base", save_original_format=as_published)
    build(base).save("copy", tmp_path)
    assert_same_tensors(load_file(tmp_path / "copy/model.safetensors"), load_file(base / "model.safetensors"))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_moe", "model.layers.0.mlp.experts.5.up_proj.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.0.w2.weight"),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("gpt_neox", "embed_out.weight"),
        ("gemma3", "language_model.model.norm.weight"),
    ],
)
def test_random_weights_are_saved_under_published_names_and_a_missing_one_is_named(family, name, tmp_path):
    build(tmp_path, config=config_of(family), load_weights=False).save("random", tmp_path)
    path = tmp_path / "random/model.safetensors"
    tensors = load_file(path)
    del tensors[name]
    save_file({key: values.clone() for key, values in tensors.items()}, path)
    with pytest.raises(ValueError, match=f"lacks the tensors {name}|nothing in this model maps"):
        build(path.parent)


def test_a_prediction_layer_and_the_routers_bias_reach_a_bf16_export_unchanged(tmp_path):
    base = shutil.copytree(model_folder("deepseek_v3"), tmp_path / "base")
    tensors = {name: values.clone() for name, values in load_file(base / "model.safetensors").items()}
    extra = {"model.layers.2.eh_proj.weight": torch.randn(3, 5).half(), "model.layers.2.count": torch.tensor(7)}
    save_file(tensors | extra, base / "model.safetensors")
    model = build(base, mixed_precision="bf16")
    model.forward_backward(inputs=ROWS)
    model.clip_grad_and_step()
    model.save("again", tmp_path)
    saved, bias = load_file(tmp_path / "again/model.safetensors"), "model.layers.1.mlp.gate.e_score_correction_bias"
    assert saved.keys() == tensors.keys() | extra.keys()
    assert_same_tensors({name: saved[name] for name in (*extra, bias)}, extra | {bias: tensors[bias]})


def test_an_adapter_leaves_the_vision_tower_out(tmp_path):
    model = build(model_folder("gemma3"))
    model.add_adapter_to_model(
        "default", {"r": 2, "target_modules": ["q_proj"], "exclude_modules": ["1.self_attn.q_proj"]}
    )
    adapter = model.save("adapter", tmp_path)
    names = expected(model_folder("gemma3"), adapter).gradients.keys()
    assert len(names) == 2 and names == load_file(f"{adapter}/adapter_model.safetensors").keys()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_neox", {"hidden_dropout": 0.1}),
        ("mixtral", {"router_jitter_noise": 0.1}),
        ("mixtral", {"num_experts_per_tok": 7}),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("deepseek_v3", {"n_group": 5}),
        ("llama", {"num_key_value_heads": 0}),
        ("llama", {"rms_norm_eps": -1e-6}),
        ("llama", {"pad_token_id": 211}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_named(family, changes, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of(family).to_dict() | changes, default=str))
    with pytest.raises(ValueError, match=next(iter(changes))):
        build(tmp_path, load_weights=False)


def test_a_family_from_outside(monkeypatch):
    """As docs/models.md has it."""
    from twinkle_mcore.bridge.families import llama
    from twinkle_mcore.bridge.families.qwen2 import sliding_windows
    from twinkle_mcore.bridge.family import Family
    from twinkle_mcore.layers.options import LayerOptions

    monkeypatch.setitem(
        FAMILIES, "ministral", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    )
    with pytest.raises(ValueError, match="model_type='ministral'"):
        build(".", config=config_of("ministral"), load_weights=False)
    family = Family("ministral", lambda config: LayerOptions(windows=sliding_windows(config)), llama.MAPPINGS)
    monkeypatch.setitem(families.FAMILIES, "ministral", family)  # so that it is taken out again
    twinkle_mcore.register_family(replace(family), replace=True)
    assert_matches_oracle(model_folder("ministral"), adapter_folder(model_folder("ministral")))
    with pytest.raises(ValueError, match="already"):
        twinkle_mcore.register_family(family)


def first_layers(source, count, folder):
    """The whole Granite needs 20 GB in the oracle; TWINKLE_WHOLE_MODELS=1 runs it."""
    if os.environ.get("TWINKLE_WHOLE_MODELS"):
        return source
    folder.mkdir()
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": count}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: values for path in source.glob("*.safetensors") for name, values in load_file(path).items()}
    kept = [name for name in tensors if ".layers." not in name or int(name.split(".")[2]) < count]
    save_file({name: tensors[name] for name in kept}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("model_id", "layers"), [("EleutherAI/pythia-160m", None), ("ibm-granite/granite-3.1-1b-a400m-instruct", 3)]
)
def test_real_checkpoints_match_and_train(model_id, layers, tmp_path):
    source = resolve_model(model_id)
    base = first_layers(source, layers, tmp_path / "cut") if layers else source
    settings = LoraConfig(r=2, target_modules="all-linear", **everywhere(base))
    adapter = fixtures.write_random_adapter(base, settings, tmp_path, gain=0.02)
    texts = ["Rivers run to the sea, and the sea is never full.", "Seven times eight is 56."]
    rows = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in Template(source).tokenizer(texts)["input_ids"]]
    exact, model = expected(base, adapter, rows), build(base, adapter)
    actual = compare.model_outcome(model, [rows])
    if "pythia" in model_id:
        # Its attention scores are so large that transformers' own fp32 gradients are 2e-3 from its fp64 ones.
        truth = oracle.reference_outcome(oracle.load_reference(base, adapter).double(), rows)
        assert compare.overall_gradient_error(actual, truth) <= 2 * compare.overall_gradient_error(exact, truth)
        assert compare.logp_error(actual.logps, exact.logps) <= compare.FP32_TOLERANCE
    else:
        assert_within(compare.outcome_errors(actual, exact))
    model.set_optimizer("AdamW", lr=1e-4)
    before = model.forward_only(inputs=rows)["loss"]
    model.clip_grad_and_step()
    assert model.forward_only(inputs=rows)["loss"] < before
