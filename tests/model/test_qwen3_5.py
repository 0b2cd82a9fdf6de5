"""What is special in Qwen3.5: state along a sample, and checkpoints that hold more than a language model."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.models import (
    CALLS,
    ROWS,
    VOCAB,
    adapter_folder,
    assert_matches_oracle,
    assert_same_tensors,
    build,
    chat_model_folder,
    config_of,
    expected,
    model_folder,
    train,
)
from twinkle_mcore.verify import compare, fixtures, oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROCESSORS = {"preprocessor_config.json": '{"patch_size": 2}', "video_preprocessor_config.json": '{"fps": 2}'}


def published(family, folder):
    """In bf16 but for two fp32 vectors a layer, with stacked experts, a prediction layer and the hub's settings."""
    fixtures.write_random_model(config_of(family), folder, save_original_format=False)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: torch.randn(3, 5) for name in ("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight")}
    wide = ("A_log", "linear_attn.norm.weight")
    tensors = {name: values.clone() if name.endswith(wide) else values.bfloat16() for name, values in tensors.items()}
    (folder / "model.safetensors").unlink()
    shard = "model.safetensors-00001-of-00001.safetensors"
    save_file(tensors, folder / shard)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["model_type"] = family
    config["text_config"] |= {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "mlp_only_layers": []}
    config["text_config"]["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [1, 1, 0]}
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
    files = {"config.json": json.dumps(config), "model.safetensors.index.json": json.dumps(index), **PROCESSORS}
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder, tensors


def logps_of(model, rows):
    return model.forward_only(inputs=rows)["logps"]


def test_samples_of_several_chunks_match_the_oracle():
    assert_matches_oracle(model_folder("qwen3_5_text"), calls=[fixtures.random_rows([150, 1, 70], VOCAB)])


def test_no_state_crosses_from_one_packed_sample_into_the_next():
    model, second = build(model_folder("qwen3_5_text")), ROWS[1]

    def after(ids):
        fields = {"input_ids": ids, "labels": [-100] * len(ids), "position_ids": list(range(len(ids)))}
        own = second | {"position_ids": list(range(len(second["input_ids"])))}
        return logps_of(model, {name: values + own[name] for name, values in fields.items()})[0][len(ids) :]

    assert after([5] * 9).equal(after(list(range(9))))
    assert compare.logp_error([after([5] * 9)], logps_of(model, second)) < 1e-6


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["in_proj_z", "in_proj_a", "q_proj"], "rank_pattern": {"in_proj_a": 2}},
        {"target_modules": ["out_proj"], "modules_to_save": ["conv1d", "in_proj_b", "norm", "q_proj"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["linear_attn"]},
    ],
    ids=["some of a fused weight", "whole tensors", "a whole gated delta layer"],
)
def test_adapters_on_parts_of_a_layer(settings):
    base = model_folder("qwen3_5_text")
    assert_matches_oracle(base, adapter_folder(base, **settings), recompute_granularity="selective")


def test_lora_on_the_convolution_is_refused():
    with pytest.raises(ValueError, match=r"linear_attn\.conv1d"):
        build(model_folder("qwen3_5_text"), {"target_modules": ["conv1d"]})


@pytest.mark.parametrize("adapter", [None, {"target_modules": "all-linear"}], ids=["full", "merged"])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_tower_and_the_prediction_layer_reach_the_export_unchanged(family, adapter, tmp_path):
    base, tensors = published(family, tmp_path / "base")
    model = build(base, adapter, mixed_precision="bf16")
    model.set_optimizer("AdamW", lr=0.05)
    train(model, CALLS[1:])
    model.save("trained", tmp_path, merge_lora=True)
    saved = load_file(tmp_path / "trained/model.safetensors")
    assert saved.keys() == tensors.keys()
    carried = [name for name in tensors if name.startswith(("model.visual.", "mtp."))]
    assert len(carried) > 10
    assert_same_tensors({name: saved[name] for name in carried}, {name: tensors[name] for name in carried})
    trained = "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"
    assert not saved[trained].equal(tensors[trained])
    assert {name: (tmp_path / "trained" / name).read_text() for name in PROCESSORS} == PROCESSORS
    config = json.loads((tmp_path / "trained/config.json").read_text())
    assert config["model_type"] == family and config["text_config"]["mtp_num_hidden_layers"] == 1


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_published_checkpoint_and_its_language_model_saved_again(family, tmp_path):
    base, _ = published(family, tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).save_pretrained(tmp_path / "text")
    wanted = expected(base, rows=CALLS[1]).logps
    for folder in (base, tmp_path / "text"):
        assert compare.logp_error(logps_of(build(folder), CALLS[1]), wanted) < compare.FP32_TOLERANCE


def test_an_adapter_has_the_checkpoints_names_and_is_not_lost_on_the_language_model_alone(tmp_path):
    base = model_folder("qwen3_5")
    adapter = build(base, {"target_modules": "all-linear"}).save("adapter", tmp_path)
    names = load_file(f"{adapter}/adapter_model.safetensors").keys()
    assert names == oracle.trained_tensors(oracle.load_reference(base, adapter)).keys()
    assert all(name.startswith("base_model.model.model.language_model.layers.") for name in names)
    with pytest.raises(ValueError, match="No modules were targeted"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)


def test_an_adapter_that_was_made_on_the_language_model_alone_loads(tmp_path):
    base = model_folder("qwen3_5", num_hidden_layers=3)  # enough for PEFT to save its targets by their short names
    settings = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    reference = get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings).eval()
    reference.save_pretrained(tmp_path)
    logps = [oracle.row_logps(reference, row).detach() for row in CALLS[1]]
    assert compare.logp_error(logps_of(build(base, tmp_path), CALLS[1]), logps) < compare.FP32_TOLERANCE


def test_random_weights_leave_no_gated_delta_layer_silent(tmp_path):
    model = build(tmp_path, config=config_of("qwen3_5_text"), load_weights=False)
    gradients = compare.model_outcome(model, CALLS[1:]).gradients
    assert not [name for name, gradient in gradients.items() if not gradient.any()]


@pytest.mark.parametrize(
    "row",
    [
        ROWS[0] | {"pixel_values": torch.ones(4, 24), "image_grid_thw": [[1, 2, 2]]},
        ROWS[0] | {"pixel_values_videos": torch.ones(4, 24)},
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}]},
        {"messages": [{"role": "user", "content": "<image>What is it?"}], "images": ["cat.png"]},
    ],
)
def test_images_are_refused(row):
    with pytest.raises(ValueError, match="only text"):
        build(chat_model_folder("qwen3_5")).forward_only(inputs=[row])


@pytest.mark.parametrize(
    "changes",
    [
        {"linear_num_value_heads": 6},
        {"linear_num_key_heads": 0},
        {"linear_conv_kernel_dim": 0},
        {"hidden_act": "gelu"},
        {"output_gate_type": "sigmoid"},
        {"attn_output_gate": False},
        {"layer_types": ["linear_attention", "sliding_attention"]},
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_named(changes, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of("qwen3_5_text").to_dict() | changes, default=str))
    with pytest.raises(ValueError, match=next(iter(changes))):
        build(tmp_path, load_weights=False)
