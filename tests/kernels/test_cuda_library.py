"""csrc/cuda's softmax kernels, run on the host, and the library's build."""

import ctypes
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests.kernels.accuracy import sliced
from tests.kernels.emulated_cuda import ROOT, SOURCE, emulated_cuda
from tests.kernels.test_linear_logprobs import check, make_inputs
from twinkle_kernels import gather_rows, linear_token_scores
from twinkle_kernels.backends.cuda import linear_logprobs as cuda
from twinkle_kernels.backends.cuda import native
from twinkle_kernels.backends.reference import linear_logprobs as reference
from twinkle_kernels.self_check import why_wrong
from twinkle_kernels.softmax_state import LogitTransform, SoftmaxState

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


@pytest.fixture
def emulated():
    with emulated_cuda():
        yield


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("train_head", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "softcap": 3}, {"entropy": True, "temperature": 1.3}])
def test_token_scores_match_plain_pytorch(emulated, monkeypatch, precision, train_head, options):
    monkeypatch.setattr(cuda, "TILE", (25, 400))  # Two tiles of whole vectors, then one of an odd width.
    check(*make_inputs(precision, train_head, tokens=40), **options)


@pytest.mark.parametrize("train_head", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize(("tokens", "std"), [(0, 1), (40, 10)])
def test_no_tokens_and_large_logits(emulated, train_head, tokens, std):
    check(*make_inputs(torch.float32, train_head, tokens, std))


@pytest.mark.parametrize("strides", [torch.Tensor.contiguous, sliced])
def test_a_shards_statistics_match_the_reference(emulated, strides):
    # Few distinct values, so that the argmax has ties within a thread, across threads and across tiles.
    logits, labels = torch.randint(-300, 300, (6, 2, 2400)) / 64, torch.tensor([-100, 0, 5000, 7399, 7400, 9800])
    logits[1, 0, 7] = -torch.inf
    results = []
    for backend in (cuda, reference):
        state, transform = SoftmaxState.empty(6, torch.device("cpu"), False, True), LogitTransform(0.9, None)
        tiles = [strides(logits[:, part].clone()) for part in range(2)]
        decays = [backend.fold_tile(tiles[i], labels, 5000 + 2400 * i, transform, state, True) for i in range(2)]
        results.append([*state, *tiles, *decays])
    torch.testing.assert_close(*results)


def test_a_nan_reaches_its_own_token_only(emulated):
    (hidden, weight), labels = make_inputs(torch.float32, tokens=5)
    hidden.data[2, 0] = torch.nan
    assert linear_token_scores(hidden, weight, labels).logprobs.isnan().tolist() == [False, False, True, False, False]


def test_passes_the_start_up_check(emulated):
    assert why_wrong("linear_logprobs", "cuda", "cpu", torch.bfloat16) is None


def test_more_rows_than_a_grid_has_blocks(emulated):
    x, rows = torch.randn(3, 129), torch.randint(3, (2**16 + 5,))
    assert torch.equal(gather_rows(x, rows), x[rows])


def test_a_failed_launch_is_an_error(emulated):
    whole, rows = torch.ones(2, 2, dtype=torch.int64), torch.arange(2)
    with pytest.raises(RuntimeError, match="scatter did not start: invalid argument"):
        native.launch("scatter", whole, rows, rows, whole)


def build(folder, **variables):
    """Runs setup.py's build of the CUDA library alone. Returns the libraries made, and the log."""
    script = (
        "import runpy, setuptools; setup = setuptools.setup\n"
        "only_cuda = lambda modules: [module for module in modules if module.name.endswith('_cuda')]\n"
        "setuptools.setup = lambda ext_modules, **rest: setup(ext_modules=only_cuda(ext_modules), **rest)\n"
        "runpy.run_path('setup.py')"
    )
    inherited = {key: value for key, value in os.environ.items() if not re.search("SKIP_CUDA|ARCH_LIST|CUDA_HOME", key)}
    command = [sys.executable, "-c", script, "build_ext", "-b", folder, "-t", folder]
    done = subprocess.run(command, cwd=ROOT, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return list(folder.glob("twinkle_kernels/_cuda*")), done.stdout + done.stderr


@needs_nvcc
def test_nvcc_builds_a_library_that_loads_without_a_driver(tmp_path):
    (path,), log = build(tmp_path, TORCH_CUDA_ARCH_LIST="7.5;8.0 8.6;9.0+PTX", NVCC_APPEND_FLAGS="-Xptxas=-v")
    assert set(re.findall(r"for '(sm_\d+)'", log)) == {"sm_75", "sm_80", "sm_86", "sm_90"}
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    library = ctypes.CDLL(path)
    functions = re.findall(r"twinkle_\w+(?=\()", SOURCE.read_text())
    assert functions and all(hasattr(library, name) for name in functions)


@pytest.fixture
def broken_toolkit(tmp_path):
    """Its nvcc knows three architectures, and fails after printing its arguments."""
    nvcc = tmp_path / "toolkit/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(
        '#!/bin/sh\n[ "$1" = --list-gpu-arch ] && exec echo compute_70 compute_80 compute_90\necho "$@"; exit 1\n'
    )
    nvcc.chmod(0o755)
    return str(nvcc.parents[1])


@pytest.mark.parametrize(
    ("listed", "targets"),
    [
        ("", ["sm_70", "sm_80", "sm_90", "compute_90"]),
        ("Ampere;9.0a;12.0", ["sm_80", "sm_90a", "compute_80"]),
        ("3.5", []),
    ],
)
def test_a_failed_cuda_build_only_warns(tmp_path, broken_toolkit, listed, targets):
    libraries, log = build(tmp_path, CUDA_HOME=broken_toolkit, TORCH_CUDA_ARCH_LIST=listed)
    assert not libraries and 'building extension "twinkle_kernels._cuda" failed' in log
    assert list(dict.fromkeys(re.findall(r",code=(\w+)", log))) == targets


def test_the_cuda_build_can_be_skipped(tmp_path, broken_toolkit):
    libraries, log = build(tmp_path, CUDA_HOME=broken_toolkit, TWINKLE_KERNELS_SKIP_CUDA="1")
    assert not libraries and "gencode" not in log
