"""Reading checkpoints as they are published, and refusing those that cannot be read right."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from peft import IA3Config, LoraConfig
from safetensors.torch import load_file, save_file

from tests.support.models import (
    adapter_folder,
    assert_matches_oracle,
    assert_same_tensors,
    build,
    config_of,
    model_folder,
)
from twinkle_mcore.runtime.megatron_shim import import_megatron
from twinkle_mcore.verify import fixtures


def altered(folder, family="llama", tensors=lambda weights: None, **settings):
    shutil.copytree(model_folder(family), folder, dirs_exist_ok=True)
    weights = load_file(model_folder(family) / "model.safetensors")
    tensors(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_every_tensor_comes_back_from_a_checkpoint_in_many_files(family, tmp_path):
    source = fixtures.write_random_model(config_of(family), tmp_path / "source", max_shard_size="20KB")
    assert len(list(source.glob("*.safetensors"))) > 2
    build(source).save("saved", tmp_path)
    assert_same_tensors(
        load_file(tmp_path / "saved/model.safetensors"), load_file(model_folder(family) / "model.safetensors")
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights.update({"lm_head.weight": weights["model.embed_tokens.weight"].clone()}),
        lambda weights: weights.update({"lm_head.weight": weights.pop("model.embed_tokens.weight")}),
        lambda weights: weights.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}),
    ],
    ids=["stored head", "head only", "stored frequencies"],
)
def test_tied_and_old_checkpoints(change, tmp_path):
    assert_matches_oracle(altered(tmp_path, "qwen3", change))


def test_configs_as_older_transformers_and_editors_write_them(tmp_path):
    old = {"rope_parameters": None, "rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    folder = altered(tmp_path, torch_dtype="float32", **old)
    assert_matches_oracle(folder)
    weights = build(folder).get_state_dict()
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\r\n", encoding="utf-8-sig")
    assert_same_tensors(build(folder).get_state_dict(), weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda weights: weights.update({"model.mtp.weight": torch.ones(2)}),
            "nothing in this model maps: model.mtp.weight",
        ),
        (
            lambda weights: weights.pop("model.layers.1.self_attn.k_norm.weight"),
            "lacks the tensors model.layers.1.self_attn.k_norm",
        ),
        (
            lambda weights: weights.update({"model.norm.weight": torch.ones(3)}),
            r"model.norm.weight .* has shape \(3,\)",
        ),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(40).to(torch.float8_e4m3fn)}), "quantized"),
        (lambda weights: weights.update({"lm_head.weight": torch.ones(211, 40)}), "lm_head.weight differs"),
    ],
)
def test_wrong_tensors_are_named(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(altered(tmp_path, "qwen3", change))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"attention_dropout": 0.1}, "attention_dropout.* set it to 0"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}},
            "partial_rotary",
        ),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_unimplemented_settings_are_named(settings, name, tmp_path):
    with pytest.raises(ValueError, match=name):
        build(altered(tmp_path, **settings))


def test_damaged_and_missing_files_are_named(tmp_path):
    weights = altered(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        build(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only safetensors"):
        build(tmp_path)
    with pytest.raises(FileNotFoundError, match="holds an adapter"):
        build(adapter_folder(model_folder("llama")))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (LoraConfig(use_dora=True), "use_dora"),
        (LoraConfig(bias="all"), "bias"),
        (LoraConfig(init_lora_weights="pissa"), "init_lora_weights"),
        (LoraConfig(task_type="SEQ_CLS"), "task_type"),
        (LoraConfig(target_modules=["query"]), "matches nothing.*q_proj"),
        (LoraConfig(target_modules=["input_layernorm"]), "input_layernorm"),
        (LoraConfig(target_modules=["mlp"]), r"layers\.0\.mlp"),
        (LoraConfig(target_modules="(q"), "not a regular expression"),
        (LoraConfig(modules_to_save=["score"]), "score"),
        (LoraConfig(r=0), "rank"),
        ({"rank": 4}, "rank"),
        (IA3Config(), "IA3Config"),
    ],
)
def test_unimplemented_lora_options_are_named(config, name):
    model = build(model_folder("llama"))
    with pytest.raises((ValueError, TypeError), match=name):
        model.add_adapter_to_model("default", config)
    model.add_adapter_to_model("default", LoraConfig())


def test_importing_megatron_leaves_torch_as_it_was():
    build(model_folder("llama"))
    assert pickle.loads(pickle.dumps(torch.arange(3))).tolist() == [0, 1, 2]
    assert torch.cuda.current_device.__module__ == "torch.cuda"


def test_tensors_unpickle_even_if_the_user_imported_megatron_first(monkeypatch):
    from megatron.core.safe_globals import safe_load_from_bytes

    monkeypatch.setattr(torch.storage, "_load_from_bytes", safe_load_from_bytes)
    import_megatron()
    data = pickle.dumps(torch.arange(3))
    assert pickle.loads(data).tolist() == [0, 1, 2] and b"mcore" not in data


def test_imports_are_light_and_quiet():
    program = """
import sys, twinkle_mcore, twinkle_mcore.cli, twinkle_mcore.cli.training
assert "torch" not in sys.modules
import twinkle_mcore.dataloader, twinkle_mcore.dataset, twinkle_mcore.template
assert "megatron" not in sys.modules
twinkle_mcore.initialize()
from twinkle_mcore.model import MegatronModel
MegatronModel(sys.argv[1], recompute_granularity="selective", recompute_modules=["core_attn"])
"""
    ended = subprocess.run([sys.executable, "-c", program, model_folder("llama")], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
