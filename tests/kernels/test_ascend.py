"""Our calls into torch_npu, against a double. Attention is in test_varlen_attention.py."""

import pytest
import torch
import torch.nn.functional as F

from tests.kernels import doubles
from tests.kernels.accuracy import STRIDES, assert_accurate, at_least_fp32, broadcast, randn
from twinkle_kernels import gated_activation, rms_norm, rope, use_backend
from twinkle_kernels.self_check import why_wrong

precisions = pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True)
def called():
    with doubles.available_on_any_device("ascend") as patch, use_backend("ascend"):
        yield doubles.install_torch_npu(patch)


def check(ours, plain, inputs):
    for strides in STRIDES:
        assert_accurate(ours, plain, inputs, strides, broadcast)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", ["gated_activation", "packed_attention", "rms_norm", "rope"])
def test_passes_the_start_up_check(called, op, precision):
    assert why_wrong(op, "ascend", "cpu", precision) is None
    assert called


@pytest.mark.parametrize("left_out", ["scale", "atten_mask", "pre_tockens", "next_tockens"])
def test_the_start_up_check_notices_a_default_left_in_place(monkeypatch, left_out):
    def forgetful(*args, **options):
        return doubles.npu_fusion_attention(*args, **{key: options[key] for key in options.keys() - {left_out}})

    with monkeypatch.context() as patch:
        patch.setattr(torch.ops.npu, "npu_fusion_attention", forgetful)
        assert "differs from the reference" in why_wrong("packed_attention", "ascend", "cpu", torch.bfloat16)


@precisions
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(40,), (7, 3, 40), (0, 40)])
def test_rms_norm(called, precision, weight_dtype, shape):
    def plain(x, residual, weight):
        stream = at_least_fp32(x + residual)
        unit = stream * torch.rsqrt(stream.square().mean(-1, keepdim=True) + 0.1)
        return (unit.to(x.dtype) * weight).to(x.dtype), x + residual

    weight = randn(40, dtype=weight_dtype, grad=weight_dtype == precision)
    inputs = [randn(*shape, dtype=precision), randn(*shape, dtype=precision), weight]
    check(lambda x, residual, weight: rms_norm(x, weight, 0.1, residual=residual), plain, inputs)
    assert set(called) == ({"npu_rms_norm", "npu_rms_norm_backward"} if all(shape) else set())


@precisions
@pytest.mark.parametrize("kind", ["silu", "gelu"])
@pytest.mark.parametrize("shape", [(40,), (7, 3, 40), (0, 40)])
def test_gated_activation(called, precision, kind, shape):
    def plain(x):
        return getattr(F, kind)(x[..., :20]) * x[..., 20:]

    check(lambda x: gated_activation(x, kind), plain, [randn(*shape, dtype=precision)])
    assert set(called) == ({"npu_swiglu", "npu_swiglu_backward"} if kind == "silu" and all(shape) else set())


@precisions
@pytest.mark.parametrize(
    ("shape", "half", "is_fused"),
    [
        ((9, 3, 16), 8, True),
        ((9, 2, 3, 17), 5, True),
        ((9, 16), 8, True),
        ((9, 3, 16), 0, False),
        ((0, 3, 16), 8, False),
        ((2, 1000, 4), 2, False),
        ((2, 1, 896), 448, False),
    ],
)
def test_rope(called, precision, shape, half, is_fused):
    angles = torch.randn(shape[0], half)

    def plain(x):
        tables = (t.to(x.dtype).view(len(x), *[1] * (x.dim() - 2), half) for t in (angles.cos(), angles.sin()))
        (cos, sin), first, second = tables, x[..., :half], x[..., half : 2 * half]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., 2 * half :]], -1)

    check(lambda x: rope(x, angles.cos(), angles.sin()), plain, [randn(*shape, dtype=precision)])
    assert bool(called) == is_fused
