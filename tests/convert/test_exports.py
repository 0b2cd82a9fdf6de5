"""What an export says about itself: its card, its base model, its stop token, and whether vLLM can serve it."""

import logging
import re
import shutil
from unittest.mock import Mock

import pytest
from huggingface_hub import ModelCard
from peft import LoraConfig
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tests.convert.helpers import edited_copy, json_in
from tests.support.models import adapter_folder, build, chat_model_folder, config_of, model_folder
from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.bridge.lora_config import LoraPlan
from twinkle_mcore.checkpoint.serving import Serving
from twinkle_mcore.convert import convert, merge
from twinkle_mcore.model import slots

LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
TURN_END = 256  # the tokenizer's `<end>`


@pytest.fixture
def cached_model(tmp_path):
    """As a base model is: its config stops at another token than the one with which its template ends a turn."""
    folder = shutil.copytree(chat_model_folder(), tmp_path / "models--owner--base" / "snapshots" / ("a" * 40))
    GenerationConfig(eos_token_id=5, do_sample=True, temperature=0.6).save_pretrained(folder)
    return folder


def test_every_kind_of_export_has_a_card_the_hub_id_and_the_stop_token(cached_model, tmp_path):
    model = build(convert(cached_model, tmp_path / "megatron", to="megatron"))
    model.save("whole", tmp_path)
    model.add_adapter_to_model("default", LORA)
    model.save("adapter", tmp_path)
    model.save("saved_merged", tmp_path, merge_lora=True)
    merge(cached_model, tmp_path / "adapter", tmp_path / "merged")
    assert json_in(tmp_path / "adapter", "adapter_config.json")["base_model_name_or_path"] == "owner/base"
    for name in ("whole", "adapter", "saved_merged", "merged"):
        card, generation = (
            ModelCard.load(tmp_path / name / "README.md"),
            GenerationConfig.from_pretrained(tmp_path / name),
        )
        assert card.data.base_model == "owner/base"
        assert card.data.library_name == ("peft" if name == "adapter" else "transformers")
        assert ("`q_proj`, `v_proj`" in card.text) == (name != "whole")
        assert (generation.eos_token_id, generation.temperature) == ([5, TURN_END], 0.6)
        assert AutoTokenizer.from_pretrained(tmp_path / name).chat_template


def test_a_card_names_no_local_path_and_a_missing_generation_config_is_made(tmp_path):
    base = shutil.copytree(chat_model_folder(), tmp_path / "secret-project")
    (base / "generation_config.json").unlink()
    (base / "preprocessor_config.json").write_text("{}")
    build(base, LORA).save("merged", tmp_path, merge_lora=True)
    assert "secret" not in (tmp_path / "merged" / "README.md").read_text()
    assert json_in(tmp_path / "merged", "generation_config.json")["eos_token_id"] == [TURN_END]
    assert (tmp_path / "merged" / "preprocessor_config.json").exists()


def test_a_config_names_no_code_that_stayed_behind(tmp_path):
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    source = edited_copy(model_folder("deepseek_v3"), tmp_path / "source", auto_map=code)
    build(source).save("saved", tmp_path)
    for folder in (tmp_path / "saved", convert(source, tmp_path / "converted", to="hf")):
        assert AutoConfig.from_pretrained(folder, trust_remote_code=True).model_type == "deepseek_v3"


def test_a_readme_that_the_user_wrote_or_edited_stays(tmp_path):
    model, card = build(model_folder("qwen3"), LORA), tmp_path / "README.md"
    card.write_text("mine")
    model.save(str(tmp_path))
    assert card.read_text() == "mine"
    card.unlink()
    model.save(str(tmp_path))
    model.save(str(tmp_path), merge_lora=True)
    card.write_text(edited := card.read_text().replace("merged into", "folded into"))
    model.save(str(tmp_path))
    assert card.read_text() == edited and "folded into" in edited


_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("qwen3", {"r": 16}, None),
        ("qwen3", {"rank_pattern": {"v_proj": 40}}, "needs `--enable-lora --max-lora-rank 64`"),
        ("qwen3", {"r": 513}, "cannot serve .* highest rank is 512"),
        ("qwen3", {"modules_to_save": ["norm"]}, "cannot serve .* modules_to_save"),
        ("qwen3", {"target_modules": ["lm_head"]}, "needs .*--enable-lora-embedding-modules"),
        ("mistral", {"target_modules": ["lm_head"]}, "cannot serve .* the head of mistral"),
        ("qwen3_moe", {"target_parameters": _EXPERTS}, "needs .*mixed-moe-lora-format`, and `is_3d_lora_weight`"),
        ("qwen3_moe", {"target_parameters": _EXPERTS[1:]}, "cannot serve .* only together"),
        ("mixtral", {"target_parameters": _EXPERTS}, "cannot serve .* does not find model.layers.0.mlp"),
        ("granitemoe", {"target_parameters": ["router.weight"]}, "cannot serve .*router"),
    ],
)
def test_what_vllm_needs(family, settings, words):
    advice = Serving.of(LoraPlan(LoraConfig(**LORA | settings), Architecture.of(config_of(family))), family).advice()
    assert advice is None if words is None else re.search(words, advice)


def test_the_user_is_told_when_the_adapter_is_added(monkeypatch, tmp_path):
    monkeypatch.setattr(slots, "get_logger", Mock(return_value=(logger := Mock())))
    base = model_folder("qwen3")
    build(base, adapter_folder(base, modules_to_save=["norm"])).save(str(tmp_path))
    (level, message), _ = logger.log.call_args
    assert level == logging.WARNING and "twinkle-mcore merge" in message
    assert message in (tmp_path / "README.md").read_text()
