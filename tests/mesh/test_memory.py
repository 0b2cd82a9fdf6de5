"""Sharding really divides memory, and loading and saving do not undo that."""

import ctypes
import sys

import pytest

from benchmarks import mesh_memory
from tests.support.layouts import mesh_of
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33"
)


def measure(folder, layout, lora):
    return run_ranks(mesh_of(layout).world_size, mesh_memory.measure, folder, mesh_of(layout), lora)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    run_ranks(1, mesh_memory.write_models, folder)
    return folder


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_memory_per_rank(folder, lora):
    model_mib = (folder / "large/model.safetensors").stat().st_size / 2**20
    alone = measure(folder, "", lora)
    for layout in ("tp2", "pp2", "fsdp2"):
        memory = measure(folder, layout, lora)
        assert memory.held == pytest.approx(alone.held / 2, rel=0.15), layout
        assert max(memory.loading, memory.saving, alone.loading, alone.saving) < model_mib / 2, layout
