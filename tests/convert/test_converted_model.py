"""A converted folder as a model to train."""

import os

import pytest
import torch

from tests.convert.helpers import assert_same_bits, converted, json_in, tensors_in
from tests.support.commands import SAMPLE, logged
from tests.support.layouts import mesh_of
from tests.support.models import FAMILIES, assert_same_tensors, build, chat_model_folder, model_folder
from tests.support.ranks import run_ranks
from twinkle_mcore.bridge.raw_reads import Extent, read_box
from twinkle_mcore.bridge.tiles import Box
from twinkle_mcore.cli import main
from twinkle_mcore.convert import convert


def _load_on_meshes(cases):
    """For each case, the share of the files that this rank read."""
    sizes, read, shares = [], os.preadv, []
    os.preadv = lambda *arguments: (sizes.append(read(*arguments)), sizes[-1])[1]
    for layout, source, folder in cases:
        sizes.clear()
        model = build(folder, device_mesh=mesh_of(layout))
        shares.append(sum(sizes) / (source / "model.safetensors").stat().st_size)
        assert_same_tensors(model.get_state_dict(), build(source, device_mesh=mesh_of(layout)).get_state_dict())
    return shares


def test_it_loads_on_any_mesh_and_each_rank_reads_its_share():
    cases = [("pp2", "llama"), ("fsdp2", "llama"), ("dp2 x ep2", "mixtral"), ("tp2 x etp2", "deepseek_v3")]
    cases += [("tp2", family) for family in FAMILIES]
    for shares in run_ranks(2, _load_on_meshes, [(mesh, model_folder(name), converted(name)) for mesh, name in cases]):
        assert max(shares[:2]) < 0.52 and shares[2] < 0.7


def test_only_a_ranks_columns_of_wide_rows_are_read(tmp_path, monkeypatch):
    values, sizes, read = torch.randn(5, 4096), [], os.preadv
    (tmp_path / "file").write_bytes(b"opening" + values.numpy().tobytes())
    monkeypatch.setattr(os, "preadv", lambda *arguments: (sizes.append(read(*arguments)), sizes[-1])[1])
    for out in (torch.empty(3, 1024), torch.empty(1024, 3, dtype=torch.float64).T):
        read_box(Extent(tmp_path / "file", 7, torch.float32), Box(10, 8, 5, 4096), Box(11, 2056, 3, 1024), out)
        assert out.float().equal(values[1:4, 2048:3072])
    assert sum(sizes) == 2 * 3 * 1024 * 4


@pytest.mark.parametrize("family", ["gemma3", "granitemoe"])
def test_its_export_is_the_original(family, tmp_path):
    build(converted(family)).save(str(tmp_path))
    assert_same_bits(tensors_in(tmp_path), tensors_in(model_folder(family)))


def test_train_takes_it_and_names_the_original_as_the_base(tmp_path):
    models = {"original": chat_model_folder(), "converted": convert(chat_model_folder(), tmp_path / "m", to="megatron")}
    for name, model in models.items():
        main(["train", "--model", str(model), "--data", str(SAMPLE), "--output", str(tmp_path / name), "--steps", "2"])
    assert logged(tmp_path / "converted") == logged(tmp_path / "original")
    assert json_in(tmp_path / "converted", "adapter_config.json")["base_model_name_or_path"] == str(chat_model_folder())
