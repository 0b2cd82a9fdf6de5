from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.accuracy import GRADIENT_STRIDES, STRIDES, assert_accurate, randn, saved_tensors
from twinkle_kernels import gated_activation

ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
every_kind = pytest.mark.parametrize("kind", ACTIVATIONS)


def plain(x, kind):
    width = x.shape[-1] // 2
    return ACTIVATIONS[kind](x[..., :width]) * x[..., width:]


@every_kind
def test_matches_plain_pytorch(dtype, threads, kind):
    for shape, std in [((0, 6), 1), ((50, 2), 1), ((4, 3, 74), 0.02), ((67, 1024), 2), ((20, 38), 60)]:
        x = randn(*shape, dtype=dtype, std=std)
        assert_accurate(partial(gated_activation, kind=kind), partial(plain, kind=kind), [x])


@pytest.mark.parametrize("grad_strides", GRADIENT_STRIDES)
def test_any_strides(dtype, grad_strides):
    for strides in STRIDES:
        x = randn(5, 3, 74, dtype=dtype)
        assert_accurate(gated_activation, partial(plain, kind="silu"), [x], strides, grad_strides)


@every_kind
def test_bad_values_propagate(dtype, kind):
    x = torch.tensor([[torch.nan, 1], [torch.inf, 1], [-torch.inf, 1], [1, torch.inf], [1, torch.nan]], dtype=dtype)
    assert not gated_activation(x, kind).isfinite().any()


def test_saves_only_its_input(fp32):
    x = randn(3, 8, dtype=fp32)
    assert [saved.data_ptr() for saved in saved_tensors(lambda: gated_activation(x))] == [x.data_ptr()]


def test_bad_arguments():
    with pytest.raises(ValueError, match="even last dimension"):
        gated_activation(torch.ones(2, 7))
    with pytest.raises(ValueError, match="unknown activation 'relu'"):
        gated_activation(torch.ones(2, 8), "relu")
