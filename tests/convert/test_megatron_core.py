"""Checkpoints that pass between the converter and stock megatron-core, which runs on two ranks."""

import argparse
import os
import pickle
import shutil

import pytest
import torch

from tests.convert.helpers import assert_same_bits, converted, edited_copy, json_in, tensors_in
from tests.support.models import ROWS, VOCAB, assert_within, build, expected, model_folder
from tests.support.ranks import run_ranks
from twinkle_mcore.convert import convert
from twinkle_mcore.verify import compare, fixtures

IDS = torch.tensor([ROWS[0]["input_ids"][:7]])  # within every sliding window, which the stock attention lacks
DENSE = ["llama", "qwen2", "qwen3", "mistral"]
MOE = {name: {} for name in ("mixtral", "qwen3_moe", "qwen3_5_moe_text")}
MOE["qwen3_moe, with a dense layer"] = {"decoder_sparse_step": 2}
RESAVED = {
    "llama": ["stacked", "numbered", "singleton", "hybrid"],
    "qwen3": ["stacked"],
    "mixtral": ["stacked", "singleton", "hybrid"],
}
_METADATA = {"numbered": {"non_homogeneous_layers": True}, "singleton": {"singleton_local_shards": True}}


def _family(case):
    return case.partition(",")[0]


def _use_stock_models(folders, output):
    from tests.convert import stock

    logits = {}
    for sizes, cases in (({"tensor_model_parallel_size": 2}, DENSE), ({"expert_model_parallel_size": 2}, MOE)):
        stock.join(**sizes)
        for case in cases:
            model = stock.load_gpt(folders[case])
            logits[case] = stock.logits_of(model, IDS)
            for form in RESAVED.get(case, ["numbered"] * (case == "qwen3_5_moe_text")):
                saved = stock.as_hybrid(model, folders[case]) if form == "hybrid" else model
                stock.save_as_megatron_lm(saved, output / case / form, _METADATA.get(form), num_attention_heads=8)
    return logits


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    output = tmp_path_factory.mktemp("stock")
    folders = {case: converted(_family(case), **MOE.get(case, {})) for case in (*DENSE, *MOE)}
    return run_ranks(2, _use_stock_models, folders, output)[0], output


@pytest.mark.parametrize("case", [*DENSE, *MOE])
def test_a_stock_gpt_model_loads_it_and_gives_the_same_logits(case, stock_run):
    reference = fixtures.load_model(model_folder(_family(case), **MOE.get(case, {})), torch.float32)
    torch.testing.assert_close(stock_run[0][case][..., :VOCAB], reference(IDS).logits, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("family", "form"), [(family, form) for family in RESAVED for form in RESAVED[family]])
def test_what_megatron_core_saved_converts_bit_for_bit(family, form, stock_run, tmp_path):
    source = model_folder(family)
    back = convert(stock_run[1] / family / form, tmp_path / "back", to="hf", hf_config=source / "config.json")
    assert_same_bits(tensors_in(back), tensors_in(source))
    assert json_in(back) == json_in(source)


def test_a_norm_that_megatron_centres_on_zero_is_moved_back(stock_run, tmp_path):
    source = model_folder("qwen3_5_moe_text")
    convert(stock_run[1] / "qwen3_5_moe_text" / "numbered", tmp_path, to="hf", hf_config=source)
    actual, wanted = (fixtures.load_model(folder, torch.float32).state_dict() for folder in (tmp_path, source))
    name = "model.layers.0.linear_attn.norm.weight"
    torch.testing.assert_close(actual.pop(name), wanted.pop(name), rtol=0, atol=1e-7)
    assert_same_bits(actual, wanted)


def test_a_model_loads_what_megatron_core_saved(stock_run, tmp_path):
    folder = shutil.copytree(stock_run[1] / "mixtral" / "stacked", tmp_path / "saved")
    shutil.copy(model_folder("mixtral") / "config.json", folder)
    outcome = compare.model_outcome(build(folder), [ROWS])
    assert_within(compare.outcome_errors(outcome, expected(model_folder("mixtral"))))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"num_hidden_layers": 1}, r"has shape \(2, 40\), but its config calls for \(1, 40\)"),
        ("llama", {"mlp_bias": False}, "nothing in this model maps: decoder.layers.mlp.linear_fc1.bias"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight differs"),
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 24}, "num_attention_heads=8"),
        ("qwen3", {"tie_word_embeddings": False}, "lacks what its config calls for: output_layer.weight"),
    ],
)
def test_another_models_config_is_refused(family, settings, message, stock_run, tmp_path):
    config = edited_copy(model_folder(family), tmp_path / "config", **settings)
    with pytest.raises(ValueError, match=message):
        convert(stock_run[1] / family / "stacked", tmp_path / "back", to="hf", hf_config=config)


def test_it_asks_for_the_config(stock_run, tmp_path):
    with pytest.raises(FileNotFoundError, match="Pass --hf-config"):
        convert(stock_run[1] / "llama" / "stacked", tmp_path / "back", to="hf")


def test_a_language_model_alone_gets_the_vision_tower_of_its_config(tmp_path):
    source = model_folder("gemma3")
    alone = {name: values for name, values in tensors_in(source).items() if name.startswith("language_model")}
    saved = convert(edited_copy(source, tmp_path / "alone", alone), tmp_path / "saved", to="megatron")
    (saved / "hugging_face.json").unlink()
    assert_same_bits(tensors_in(convert(saved, tmp_path / "back", to="hf", hf_config=source)), tensors_in(source))


class _MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickles_are_read_without_running_them(tmp_path):
    folder, stranger = shutil.copytree(converted("llama"), tmp_path / "saved"), _MakesAFolder(tmp_path / "ran")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.planner_data = stranger
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    torch.save({"args": argparse.Namespace(hook=stranger, rotary_base=10000)}, folder / "common.pt")
    assert_same_bits(tensors_in(convert(folder, tmp_path / "back", to="hf")), tensors_in(model_folder("llama")))
    torch.save({"args": argparse.Namespace(hook=stranger, rotary_base=500)}, folder / "common.pt")
    with pytest.raises(ValueError, match="trained with rotary_base=500"):
        convert(folder, tmp_path / "other", to="hf")
    assert not (tmp_path / "ran").exists()


def _cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (".metadata", os.unlink, "lacks the hidden file .metadata"),
        (".metadata", _cut_short, r"\.metadata is damaged"),
        ("__0_0.distcp", os.unlink, "__0_0.distcp is missing"),
        ("__0_0.distcp", _cut_short, "__0_0.distcp is damaged"),
        ("metadata.json", lambda path: path.write_text('{"sharded_backend": "zarr"}'), "zarr format"),
        ("mp_rank_00", os.mkdir, "legacy torch format"),
        ("hugging_face.json", lambda path: path.write_text('{"format_version": 2}'), "format version 2"),
        ("latest_checkpointed_iteration.txt", lambda path: path.write_text("best"), "iteration's number"),
    ],
)
def test_damage_and_other_formats_are_named(name, damage, message, tmp_path):
    damage(shutil.copytree(converted("llama"), tmp_path / "saved") / name)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        convert(tmp_path / "saved", tmp_path / "back", to="hf")
