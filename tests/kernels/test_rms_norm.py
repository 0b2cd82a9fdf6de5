import pytest
import torch

from tests.kernels.accuracy import GRADIENT_STRIDES, STRIDES, assert_accurate, at_least_fp32, randn
from twinkle_kernels import rms_norm, rms_norm_with_skip

EPS = 1e-3


def plain(x, weight):
    values = at_least_fp32(x)
    return (weight * (values / (values.pow(2).mean(-1, keepdim=True) + EPS).sqrt()).to(x.dtype)).to(x.dtype)


def ours(x, weight):
    return rms_norm(x, weight, EPS)


@pytest.mark.parametrize("shape", [(0, 8), (67,), (40, 3), (5, 3, 2, 37), (203, 576), (300, 130), (3, 4500)])
def test_matches_plain_pytorch(dtype, threads, shape):
    assert_accurate(ours, plain, [randn(*shape, dtype=dtype, std=0.1), randn(shape[-1], dtype=dtype)])


@pytest.mark.parametrize("grad_strides", GRADIENT_STRIDES)
def test_residual_and_skip_with_any_strides(dtype, grad_strides):
    x, weight, residual = randn(5, 3, 2, 37, dtype=dtype), randn(37, dtype=dtype), randn(5, 3, 2, 37, dtype=dtype)
    for strides in STRIDES:
        assert_accurate(
            lambda x, weight, residual: rms_norm(x, weight, EPS, residual=residual),
            lambda x, weight, residual: (plain(x + residual, weight), x + residual),
            [x, weight, residual],
            strides,
            grad_strides,
        )
        assert_accurate(
            lambda x, weight: rms_norm_with_skip(x, weight, EPS),
            lambda x, weight: (plain(x, weight), x),
            [x, weight],
            strides,
            grad_strides,
        )


def test_heads_cut_from_a_fused_projection(dtype):
    inputs = [randn(7, 5, 32, dtype=dtype), randn(32, dtype=dtype)]
    assert_accurate(lambda x, weight: ours(x[:, 1:4], weight), lambda x, weight: plain(x[:, 1:4], weight), inputs)


@pytest.mark.parametrize("train_x", [True, False])
def test_one_input_frozen_and_an_fp32_weight(dtype, train_x):
    inputs = [randn(9, 37, dtype=dtype, grad=train_x), randn(37, dtype=torch.float32, grad=not train_x)]
    assert_accurate(ours, plain, inputs)


def test_only_the_skip_is_used(dtype):
    x = randn(3, 8, dtype=dtype)
    rms_norm_with_skip(x, randn(8, dtype=dtype), EPS)[1].sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_reaches_its_own_row_only(dtype, bad):
    x = randn(3, 37, dtype=dtype, grad=False)
    x[1, 36] = bad
    assert ours(x, randn(37, dtype=dtype)).isfinite().all(1).tolist() == [True, False, True]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"weight must have shape \[8\], got \[7\]"):
        ours(torch.ones(2, 8), torch.ones(7))
    with pytest.raises(TypeError, match="residual must be"):
        rms_norm(torch.ones(2, 8), torch.ones(8), EPS, residual=torch.ones(2, 8).bfloat16())
    with pytest.raises(ValueError, match="weight must be on cpu"):
        ours(torch.ones(2, 8), torch.ones(8, device="meta"))
