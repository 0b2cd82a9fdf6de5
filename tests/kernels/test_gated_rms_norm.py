import pytest
import torch
import torch.nn.functional as F

from tests.kernels.accuracy import GRADIENT_STRIDES, STRIDES, assert_accurate, at_least_fp32, randn
from twinkle_kernels import gated_rms_norm

EPS = 1e-3


def plain(x, gate, weight):
    normed = weight * F.rms_norm(at_least_fp32(x), x.shape[-1:], eps=EPS).to(x.dtype)
    return (normed * F.silu(at_least_fp32(gate))).to(x.dtype)


def ours(x, gate, weight):
    return gated_rms_norm(x, gate, weight, EPS)


def make_inputs(shape, dtype):
    return [randn(*shape, dtype=dtype, std=0.1), randn(*shape, dtype=dtype, std=2), randn(shape[-1], dtype=dtype)]


@pytest.mark.parametrize("shape", [(0, 8), (67,), (50, 3, 130)])
def test_matches_plain_pytorch(dtype, threads, shape):
    assert_accurate(ours, plain, make_inputs(shape, dtype))


def test_any_strides_and_a_frozen_weight(dtype):
    inputs = make_inputs((5, 3, 37), dtype)
    inputs[2].requires_grad_(False)
    for strides, grad_strides in zip(STRIDES * 2, GRADIENT_STRIDES, strict=False):
        assert_accurate(ours, plain, inputs, strides, grad_strides)


def test_compiles_to_one_graph():
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_accurate(compiled, plain, make_inputs((5, 3, 8), torch.float32))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"gate must have shape \[2, 8\]"):
        ours(torch.ones(2, 8), torch.ones(8), torch.ones(8))
