"""Hugging Face to Megatron and back."""

import errno
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from huggingface_hub import constants

from tests.convert.helpers import assert_same_bits, converted, edited_copy, json_in, tensors_in
from tests.support.models import FAMILIES, chat_model_folder, model_folder
from twinkle_mcore.bridge import tiles
from twinkle_mcore.checkpoint import description, writer
from twinkle_mcore.cli import main
from twinkle_mcore.convert import chunk_writer, convert, destination
from twinkle_mcore.verify import fixtures


def there_and_back(source, tmp_path, **options):
    megatron = convert(source, tmp_path / "megatron", to="megatron", verify=True, **options)
    assert not list(megatron.glob("*.safetensors"))
    return convert(megatron, tmp_path / "back", to="hf")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_comes_back_bit_for_bit(family, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "BAND_BYTES", 9000)  # several chunks to a tensor, whose ends fall inside heads
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", 100_000)
    source = model_folder(family)
    back = there_and_back(source, tmp_path)
    assert_same_bits(tensors_in(back), tensors_in(source))
    assert (back / "config.json").read_bytes() == (source / "config.json").read_bytes()
    assert json_in(back, "model.safetensors.index.json")["weight_map"].keys() == tensors_in(source).keys()


def test_mixed_types_odd_values_and_derived_tensors_come_back(tmp_path):
    tensors = {name: values.bfloat16() for name, values in tensors_in(model_folder("gpt_neox")).items()}
    for name, dtype in (("0.mlp.dense_h_to_4h.weight", torch.float16), ("1.input_layernorm.bias", torch.float32)):
        tensors[f"gpt_neox.layers.{name}"] = torch.randn(tensors[f"gpt_neox.layers.{name}"].shape).to(dtype)
    tensors["embed_out.weight"][0, :4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-40])
    tensors["gpt_neox.layers.0.attention.bias"] = torch.ones(1, 1, 9, 9).tril().bool()
    tensors["gpt_neox.layers.0.attention.masked_bias"] = torch.tensor(-1e9)
    source = edited_copy(model_folder("gpt_neox"), tmp_path / "source", tensors)
    assert_same_bits(tensors_in(there_and_back(source, tmp_path)), tensors)


@pytest.mark.parametrize(("family", "name"), [("granite", "attention_dropout"), ("mixtral", "router_jitter_noise")])
def test_noise_that_only_training_would_add_is_no_obstacle(family, name, tmp_path):
    source = edited_copy(model_folder(family), tmp_path / "source", **{name: 0.1})
    assert json_in(there_and_back(source, tmp_path))[name] == 0.1


def test_extra_prediction_layers_come_back(tmp_path):
    tensors = tensors_in(model_folder("deepseek_v3")) | {"model.layers.2.eh_proj.weight": torch.randn(40, 80)}
    source = edited_copy(model_folder("deepseek_v3"), tmp_path / "source", tensors)
    assert_same_bits(tensors_in(there_and_back(source, tmp_path)), tensors)


def test_experts_come_back_in_the_form_in_which_they_came(tmp_path):
    model = fixtures.load_model(model_folder("mixtral"), torch.float32)
    model.save_pretrained(tmp_path / "source", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors_in(tmp_path / "source")
    assert_same_bits(tensors_in(there_and_back(tmp_path / "source", tmp_path)), tensors_in(tmp_path / "source"))


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_stored_tied_head_comes_back(keeps_embedding, tmp_path):
    tensors = tensors_in(model_folder("qwen3"))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if not keeps_embedding:
        del tensors["model.embed_tokens.weight"]
    source = edited_copy(model_folder("qwen3"), tmp_path / "source", tensors)
    assert_same_bits(tensors_in(there_and_back(source, tmp_path)), tensors)


def test_dtype_casts_the_weights_and_the_config_but_not_a_routers_bias(tmp_path):
    source = model_folder("deepseek_v3")
    back = there_and_back(source, tmp_path, dtype="bf16")
    wanted = {name: values if "e_score" in name else values.bfloat16() for name, values in tensors_in(source).items()}
    assert_same_bits(tensors_in(back), wanted)
    assert json_in(back) == json_in(source) | {"dtype": "bfloat16"}


def test_the_command_carries_the_small_files_and_nothing_else(tmp_path, capsys, monkeypatch):
    source = edited_copy(chat_model_folder(), tmp_path / "source")
    for name in ("LICENSE", "README.md", "preprocessor_config.json"):
        (source / name).write_text("{}")
    small = {path.name: path.read_bytes() for path in source.iterdir() if path.suffix != ".safetensors"}
    assert {"tokenizer.json", "chat_template.jinja", "generation_config.json"} < small.keys()
    (source / "optimizer.pt").write_text("")
    (tmp_path / "[back]").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    main(["convert", "source", "new/megatron", "--to", "megatron"])
    main(["convert", "new/megatron", "[back]", "--to", "hf", "--verify"])
    printed = capsys.readouterr()
    assert "[back], and verified" in printed.out and "Converting" in printed.err and "Verifying" in printed.err
    assert set(os.listdir("[back]")) == {*small, "model.safetensors", "twinkle_mcore.json"}
    assert {name: (tmp_path / "[back]" / name).read_bytes() for name in small} == small
    assert os.listdir("new") == ["megatron"]


def test_the_licence_and_the_card_come_from_a_hub_too(tmp_path, monkeypatch):
    repository, snapshot = edited_copy(model_folder("llama"), tmp_path / "repository"), tmp_path / "snapshot"
    for name in ("LICENSE.txt", "README.md"):
        (repository / name).write_text(name)

    def download(name, allow_patterns, **_):
        description.copy_files(repository, snapshot, allow_patterns)
        return snapshot

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=download))
    result = convert("ms://owner/licensed", tmp_path / "result", to="hf")
    assert {"LICENSE.txt", "README.md"} < set(os.listdir(result))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), {}, "lacks the tensors model.norm.weight"),
        (lambda tensors: tensors.update(score=torch.ones(2)), {}, "nothing in this model maps: score"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(211, 40)}), {}, "lm_head.weight differs"),
        (lambda tensors: tensors["model.norm.weight"].fill_(1e5), {"dtype": "fp16"}, "beyond the range of fp16"),
        (lambda tensors: None, {"dtype": "int8"}, "dtype"),
        (lambda tensors: None, {"to": "gguf"}, "gguf"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(change, options, message, tmp_path):
    change(tensors := tensors_in(model_folder("qwen3")))
    source = edited_copy(model_folder("qwen3"), tmp_path / "source", tensors)
    with pytest.raises(ValueError, match=message):
        convert(source, tmp_path / "new", **{"to": "megatron"} | options)
    assert os.listdir(tmp_path) == ["source"]


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes.txt", converted("qwen3")):
        with pytest.raises(FileExistsError, match="not an empty folder"):
            convert(converted("qwen3"), taken, to="hf")
    with FileLock(tmp_path / ".new.lock"), pytest.raises(FileExistsError, match="Another process"):
        convert(converted("qwen3"), tmp_path / "new", to="hf")


@pytest.mark.parametrize("to", ["megatron", "hf"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_nothing(to, failure, tmp_path, monkeypatch):
    write = writer.RecordedFile.write

    def fail_later(file, data):
        assert not (tmp_path / "new").exists()
        if file.record.size + len(data) > 50_000:
            raise failure
        write(file, data)

    monkeypatch.setattr(writer.RecordedFile, "write", fail_later)
    with pytest.raises(type(failure)):
        convert(model_folder("qwen3"), tmp_path / "new", to=to)
    assert not os.listdir(tmp_path)


def test_a_small_disk_is_refused_at_once_and_a_killed_runs_files_are_cleared(tmp_path, monkeypatch):
    (tmp_path / ".new.incomplete").mkdir()
    (tmp_path / ".new.incomplete" / "__0_9.distcp").write_text("")
    assert not (convert(model_folder("qwen3"), tmp_path / "new", to="megatron") / "__0_9.distcp").exists()
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(destination.shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="GB free"):
        convert(model_folder("qwen3"), tmp_path / "other", to="megatron")
    assert os.listdir(tmp_path) == ["new"]


def test_verify_finds_a_wrong_write_and_a_damaged_source(tmp_path, monkeypatch):
    damaged = shutil.copytree(converted("qwen3"), tmp_path / "damaged")
    with (damaged / "__0_0.distcp").open("r+b") as file:
        file.seek(5000)
        file.write(b"flipped")
    with pytest.raises(ValueError, match=r"__0_0\.distcp is not as it was saved"):
        convert(damaged, tmp_path / "new", to="hf", verify=True)
    add = chunk_writer.ChunkWriter.add_chunk
    monkeypatch.setattr(
        chunk_writer.ChunkWriter,
        "add_chunk",
        lambda self, key, shape, offsets, values: add(self, key, shape, offsets, values + ("final" in key)),
    )
    with pytest.raises(ValueError, match=r"Verification failed: model\.norm\.weight did"):
        convert(model_folder("qwen3"), tmp_path / "new", to="megatron", verify=True)
    assert os.listdir(tmp_path) == ["damaged"]
