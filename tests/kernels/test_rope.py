import pytest
import torch

from tests.kernels.accuracy import GRADIENT_STRIDES, STRIDES, assert_accurate, randn
from twinkle_kernels import rope


def check(x, half, strides=torch.Tensor.contiguous, grad_strides=torch.Tensor.contiguous):
    angles = torch.randn(len(x), half) * 3
    cos, sin = angles.cos() * 1.1, angles.sin() * 1.1

    def plain(x):
        shape = (len(x), *[1] * (x.dim() - 2), 2 * half)
        wide_cos, wide_sin = (table.repeat(1, 2).view(shape).to(x.dtype) for table in (cos, sin))
        rotated_half = torch.cat([-x[..., half : 2 * half], x[..., :half]], -1)
        return torch.cat([x[..., : 2 * half] * wide_cos + rotated_half * wide_sin, x[..., 2 * half :]], -1)

    def ours(x):
        out = rope(x, strides(cos), strides(sin))
        assert out.is_contiguous()
        return out

    assert_accurate(ours, plain, [x], strides, grad_strides)


@pytest.mark.parametrize(
    ("shape", "half"),
    [((0, 2, 8), 4), ((30, 2), 1), ((7, 3, 5), 0), ((7, 3, 2, 45), 19), ((101, 9, 64), 32), ((3, 2, 300), 80)],
)
def test_matches_plain_pytorch(dtype, threads, shape, half):
    check(randn(*shape, dtype=dtype), half)


@pytest.mark.parametrize("grad_strides", GRADIENT_STRIDES)
def test_any_strides(dtype, grad_strides):
    for strides in STRIDES:
        check(randn(7, 3, 2, 45, dtype=dtype), 19, strides, grad_strides)


def test_bad_arguments():
    x, table = torch.ones(3, 2, 8), torch.ones(3, 4)
    with pytest.raises(ValueError, match="cos must have shape"):
        rope(x, table[:2], table[:2])
    with pytest.raises(ValueError, match="rotate 8 channels"):
        rope(x[..., :6], table, table)
    with pytest.raises(TypeError, match=r"sin must be torch\.float32"):
        rope(x, table, table.bfloat16())
