"""`merge`, against PEFT with the adapter unmerged."""

import json
import os

import pytest
import torch
from transformers import AutoTokenizer

from tests.convert.helpers import converted, edited_copy, json_in, tensors_in
from tests.support.models import FAMILIES, ROWS, adapter_folder, chat_model_folder, everywhere, model_folder
from twinkle_mcore.bridge import tiles
from twinkle_mcore.cli import main
from twinkle_mcore.convert import merge
from twinkle_mcore.verify import compare, oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_merges(base, adapter, result):
    with torch.no_grad():
        actual, wanted = (
            oracle.row_logps(oracle.load_reference(*own), ROWS[0]) for own in ((result,), (base, adapter))
        )
    torch.testing.assert_close(actual, wanted, rtol=compare.FP32_TOLERANCE, atol=compare.FP32_TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_merged_model_is_the_adapted_one(family, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "BAND_BYTES", 5000)
    base = model_folder(family)
    adapter = adapter_folder(base, **everywhere(base))
    result = merge(base, adapter, tmp_path / "merged")
    assert_merges(base, adapter, result)
    assert tensors_in(result).keys() == tensors_in(base).keys()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "v_proj"], "use_rslora": True, "rank_pattern": {"v_proj": 5}},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
    ],
)
def test_an_adapter_on_one_use_of_a_tied_weight_unties_it(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "BAND_BYTES", 5000)
    adapter = adapter_folder(model_folder("qwen3"), **settings)
    main(["merge", str(converted("qwen3")), str(adapter), str(tmp_path)])
    assert json_in(tmp_path)["tie_word_embeddings"] is False
    assert_merges(model_folder("qwen3"), adapter, tmp_path)


def test_dtype_sets_the_results_type(tmp_path):
    merge(model_folder("qwen3"), adapter_folder(model_folder("qwen3")), tmp_path, dtype=torch.bfloat16)
    assert {values.dtype for values in tensors_in(tmp_path).values()} == {torch.bfloat16}
    assert json_in(tmp_path)["dtype"] == "bfloat16"


@pytest.mark.parametrize("template", ["{{ messages }}", None])
def test_the_adapters_chat_template_wins_if_it_has_one(template, tmp_path):
    base = chat_model_folder()
    adapter = adapter_folder(base)
    settings = json_in(base, "tokenizer_config.json") | {"chat_template": template}
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    wanted = template or AutoTokenizer.from_pretrained(base).chat_template
    assert AutoTokenizer.from_pretrained(merge(base, adapter, tmp_path)).chat_template == wanted


def test_an_adapter_of_another_model_is_refused(tmp_path):
    base, tensors = model_folder("qwen3"), tensors_in(model_folder("qwen3"))
    tensors["model.embed_tokens.weight"][-1] += 1
    for other, adapter, message in (
        (model_folder("qwen3", num_hidden_layers=1), adapter_folder(base), "nothing in this model maps"),
        (edited_copy(base, tmp_path / "b", tensors), adapter_folder(base, target_modules=["embed_tokens"]), "differs"),
        (base, base, "not a PEFT adapter"),
    ):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            merge(other, adapter, tmp_path / "merged")
    assert os.listdir(tmp_path) == ["b"]
