"""What the op tests cannot show of the Triton back end."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import twinkle_kernels as kernels
from twinkle_kernels.backends import triton as backend
from twinkle_kernels.backends import triton_hopper
from twinkle_kernels.dispatch import pick_backend

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The most that one block may ask for, from the CUDA programming guide.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def launched_kernels(*packages):
    return {
        f"{package.__name__}.{path.stem}.{name}"
        for package in packages
        for path in Path(package.__file__).parent.glob("*.py")
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
    }


@pytest.mark.parametrize("capability", SHARED_MEMORY, ids="sm_{}".format)
def test_compiles_within_shared_memory_and_once_for_all_lengths(capability):
    command = [sys.executable, "-m", "tests.kernels.compile_triton", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    records = [json.loads(line) for line in run.stdout.splitlines()]
    assert {record["kernel"] for record in records} == launched_kernels(backend, *[triton_hopper] * (capability == 90))
    assert not [record for record in records if record["shared"] > SHARED_MEMORY[capability] or record["tf32"]]
    assert not [record for record in records if record["tokens"] != records[0]["tokens"]]


def test_the_interpreter_is_never_the_default(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with kernels.use_backend(None):
        assert ("triton", False, "runs on cpu only when forced") in kernels.explain("rope", "cpu", torch.float16)


@pytest.mark.parametrize(("capability", "usable"), [((7, 0), False), ((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_older_cards_take_another_back_end(monkeypatch, capability, usable):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert (backend.unavailable(torch.device("cuda", 0), torch.float16) is None) == usable


def test_offsets_past_32_bits_on_a_gpu_or_interpreted():
    """The last row starts 2 ** 31 elements in. On a CPU the pages in between are never touched."""
    with torch.device(DEVICE), kernels.use_backend("triton"):
        dense = torch.randn(3, 32, dtype=torch.float16)
        spread = dense.new_empty(2**31 + 32).as_strided((3, 32), (2**30, 1)).copy_(dense)
        if pick_backend("rope", dense).__package__ != backend.__name__:
            pytest.skip("this GPU is too old for Triton")
        gain, table, low = dense[0], torch.randn(3, 8), dense[:, :4]
        calls = {
            "rope": lambda op, x: [op.rotate(x, table, table, 1.0)],
            "gated_activation": lambda op, x: [op.forward(x, "silu"), op.backward(x[:, :16], x, "silu")],
            "rms_norm": lambda op, x: [*op.forward(x, gain, 1e-5, x), *op.backward(x, x, x, gain, 1e-5, True)],
            "lora_linear": lambda op, x: [op.project(x, x, 1.0, (0.5, 1)), op.correlate(low, x, (0.5, 1))],
        }
        for name, call in calls.items():
            torch.testing.assert_close(call(pick_backend(name, dense), spread), call(pick_backend(name, dense), dense))
