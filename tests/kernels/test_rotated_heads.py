import pytest
import torch

from tests.kernels.accuracy import GRADIENT_STRIDES, STRIDES, assert_accurate, at_least_fp32, randn
from twinkle_kernels import rotated_heads


def check(shape, queries, half, dtype, gains, **strides):
    angles = torch.randn(shape[0], half) * 3
    cos, sin = angles.cos(), angles.sin()

    def plain(mixed, *gains):
        def prepared(x, gain):
            if gain is not None:
                x = (at_least_fp32(x) * (at_least_fp32(x).square().mean(-1, keepdim=True) + 0.01).rsqrt()).to(x) * gain
            first, second, rest = x.tensor_split([half, 2 * half], -1)
            c, s = cos[:, None].to(x), sin[:, None].to(x)
            return torch.cat([first * c - second * s, second * c + first * s, rest], -1)

        heads = mixed[:, :, :queries].flatten(1, 2), mixed[:, :, -2]
        others = [mixed[:, :, queries:-2]] if shape[2] > queries + 2 else []
        return [*map(prepared, heads, gains or (None, None)), mixed[:, :, -1], *others]

    inputs = [randn(*shape, dtype=dtype), *(randn(shape[3], dtype=dtype, grad=trained) for trained in gains)]
    assert_accurate(lambda x, *own: rotated_heads(x, queries, cos, sin, own or None, 0.01), plain, inputs, **strides)


@pytest.mark.parametrize("gains", [(), (False, False), (True, False)], ids=["plain", "frozen", "trained"])
def test_matches_plain_pytorch(dtype, gains):
    check((35, 2, 4, 12), 2, 6, dtype, gains)
    check((9, 1, 3, 256), 1, 128, dtype, gains)


def test_gates_partial_rotation_and_no_tokens(dtype):
    check((7, 2, 6, 16), 2, 8, dtype, (False, False))
    check((7, 2, 4, 16), 2, 3, dtype, (True, True))
    check((0, 2, 4, 16), 2, 8, dtype, ())


def test_any_strides(fp32):
    for strides, grad_strides in zip(STRIDES * 2, GRADIENT_STRIDES, strict=False):
        check((5, 2, 4, 80), 2, 40, fp32, (False, False), strides=strides, grad_strides=grad_strides)


def test_bad_arguments():
    mixed, table = torch.ones(3, 2, 4, 8), torch.ones(3, 4)
    with pytest.raises(ValueError, match="4 slots cannot hold 3 queries"):
        rotated_heads(mixed, 3, table, table)
    with pytest.raises(ValueError, match="a gain must have shape"):
        rotated_heads(mixed, 2, table, table, (torch.ones(8), torch.ones(7)))
    with pytest.raises(ValueError, match="cos must have shape"):
        rotated_heads(mixed, 2, table[:2], table[:2])
