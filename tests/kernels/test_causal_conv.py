import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings

from tests.kernels.accuracy import GRADIENT_STRIDES, STRIDES, assert_accurate, outputs_and_gradients, randn, seeded
from tests.kernels.trees import FOREST, trees
from twinkle_kernels import SegmentTree, causal_conv, causal_conv_with_states


def plain(x, weight, tree, initial=None):
    """Convolves each segment behind its whole history."""
    kept = weight.shape[1] - 1
    starts = x.new_zeros(len(tree), kept, x.shape[1]) if initial is None else initial.to(x.dtype)
    histories, outputs = [], []
    for own, parent, start in zip(x.split(tree.lengths), tree.parents, starts, strict=True):
        histories.append(torch.cat([start if parent is None else histories[parent], own]))
        outputs.append(F.silu((histories[-1].unfold(0, kept + 1, 1) * weight).sum(2))[-len(own) :])
    return torch.cat(outputs).to(x.dtype), torch.stack([rows[len(rows) - kept :] for rows in histories])


def make_inputs(tree, dtype, channels=37, taps=4):
    return [randn(tree.token_count, channels, dtype=dtype), randn(channels, taps, dtype=dtype, std=0.5)]


def check(tree, inputs, *strides):
    assert_accurate(lambda *x: causal_conv(*x, tree), lambda *x: plain(*x, tree)[0], inputs, *strides)


@pytest.mark.parametrize(
    ("tree", "channels", "taps"), [(FOREST, 37, 4), (FOREST, 5, 1), (SegmentTree([200, 1, 70]), 260, 2)]
)
def test_matches_plain_pytorch(dtype, threads, tree, channels, taps):
    check(tree, make_inputs(tree, dtype, channels, taps))


@settings(seeded, max_examples=10)
@given(trees(lengths=(1, 2, 3, 5)))
def test_random_trees(fp32, tree):
    check(tree, make_inputs(tree, fp32, 3))


def test_any_strides(dtype):
    tree = SegmentTree([5, 3], [None, 0])
    for strides, grad_strides in zip(STRIDES * 2, GRADIENT_STRIDES, strict=False):
        check(tree, make_inputs(tree, dtype), strides, grad_strides)


@pytest.mark.parametrize("frozen", range(2))
def test_states_go_in_and_come_out(dtype, frozen):
    tree = SegmentTree([1, 6, 1, 2], [None, None, 0, 1])
    inputs, initial = make_inputs(tree, dtype), randn(len(tree), 3, 37, dtype=dtype, grad=False)
    inputs[frozen].requires_grad_(False)
    assert_accurate(
        lambda *x: causal_conv_with_states(*x, tree, initial)[0], lambda *x: plain(*x, tree, initial)[0], inputs
    )
    for states in (initial, None):
        final = causal_conv_with_states(*inputs, tree, states)[1]
        assert torch.equal(final, plain(*inputs, tree, states)[1]) and not final.requires_grad


def test_a_nan_stays_in_its_sample(dtype):
    tree = SegmentTree([2, 2, 2])
    inputs = make_inputs(tree, dtype)
    inputs[0].data[2:4] = torch.nan
    for result in outputs_and_gradients(lambda *x: causal_conv(*x, tree), inputs, dtype)[:2]:
        assert result.isfinite().all(1).tolist() == [True, True, False, False, True, True]


def test_no_tokens(dtype):
    tree = SegmentTree([])
    out, grad_x, grad_weight = outputs_and_gradients(lambda *x: causal_conv(*x, tree), make_inputs(tree, dtype), dtype)
    assert out.shape == grad_x.shape == (0, 37) and not grad_weight.any()


def test_reads_no_value_from_the_device():
    with torch.device("meta"):
        inputs = make_inputs(FOREST, torch.bfloat16)
        causal_conv_with_states(*inputs, FOREST)[0].sum().backward()
    assert all(x.grad.shape == x.shape for x in inputs)


def test_bad_arguments():
    x, weight = make_inputs(FOREST, torch.float32)
    with pytest.raises(ValueError, match=r"x must have shape \[3, channels\]"):
        causal_conv(x, weight, SegmentTree([3]))
    with pytest.raises(ValueError, match=r"weight must have shape \[37, taps\]"):
        causal_conv(x, weight.T, FOREST)
    with pytest.raises(ValueError, match=r"initial must have shape \[7, 3, 37\]"):
        causal_conv_with_states(x, weight, FOREST, torch.zeros(7, 4, 37))
