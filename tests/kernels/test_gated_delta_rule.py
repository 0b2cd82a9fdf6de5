import pickle

import pytest
import torch
from hypothesis import given, settings

from tests.kernels.accuracy import (
    GRADIENT_STRIDES,
    STRIDES,
    assert_accurate,
    outputs_and_gradients,
    randn,
    saved_tensors,
    seeded,
)
from tests.kernels.trees import FOREST, token_by_token, trees
from twinkle_kernels import SegmentTree, gated_delta_rule, gated_delta_rule_with_states


def make_inputs(tree, dtype, key_heads=2, heads=4, width=10, value_width=19, forgetting=0.3):
    tokens = tree.token_count
    q, k = (randn(tokens, key_heads, width, dtype=dtype) for _ in range(2))
    gates = [-forgetting * torch.rand(tokens, heads), torch.rand(tokens, heads).to(dtype)]
    return [q, k, randn(tokens, heads, value_width, dtype=dtype), *(gate.requires_grad_() for gate in gates)]


def check(tree, inputs, *strides):
    assert_accurate(lambda *x: gated_delta_rule(*x, tree), lambda *x: token_by_token(*x, tree)[0], inputs, *strides)


@pytest.mark.parametrize("shape", [(2, 4, 10, 19), (1, 1, 80, 48)], ids=["grouped", "wide"])
def test_matches_the_recurrence_on_a_forest(dtype, threads, shape):
    check(FOREST, make_inputs(FOREST, dtype, *shape))


@settings(seeded, max_examples=8)
@given(trees())
def test_random_trees(fp32, tree):
    check(tree, make_inputs(tree, fp32, 1, 2, 4, 3))


def test_any_strides(dtype):
    tree = SegmentTree([5, 3], [None, 0])
    for strides, grad_strides in zip(STRIDES * 2, GRADIENT_STRIDES, strict=False):
        check(tree, make_inputs(tree, dtype), strides, grad_strides)


@pytest.mark.parametrize("forgetting", [0, 40, 1e4])
def test_no_decay_and_total_decay(fp32, forgetting):
    tree = SegmentTree([70])
    inputs = make_inputs(tree, fp32, forgetting=forgetting)
    inputs[3].data[::3] *= 1e-4
    check(tree, inputs)


def test_a_repeated_key(fp32):
    """The chunk's triangular system is then furthest from diagonal."""
    tree = SegmentTree([70])
    inputs = make_inputs(tree, fp32, forgetting=0.01)
    inputs[1].data[:] = inputs[1].data[0]
    check(tree, inputs)


def test_states_go_in_and_come_out(dtype):
    inputs, initial = make_inputs(FOREST, dtype), torch.randn(len(FOREST), 4, 10, 19)
    given_states = initial.clone()
    assert_accurate(
        lambda *x: gated_delta_rule_with_states(*x, FOREST, initial)[0],
        lambda *x: token_by_token(*x, FOREST, initial)[0],
        inputs,
    )
    final = gated_delta_rule_with_states(*inputs, FOREST, initial)[1]
    exact = token_by_token(*(x.detach().double() for x in inputs), FOREST, initial)[1]
    assert final.dtype == torch.float32 and not final.requires_grad and torch.equal(initial, given_states)
    assert (final - exact).norm() <= (1e-5 if dtype == torch.float32 else 1e-2) * exact.norm()


def test_decoding_continues_a_prefill(fp32):
    inputs = make_inputs(SegmentTree([23]), fp32)
    outputs, state = [], None
    with torch.inference_mode():
        for piece in zip(*(x.split([20, 1, 1, 1]) for x in inputs), strict=True):
            out, state = gated_delta_rule_with_states(*piece, SegmentTree([len(piece[0])]), state)
            outputs.append(out)
    torch.testing.assert_close(torch.cat(outputs), gated_delta_rule(*inputs, SegmentTree([23])))


@pytest.mark.parametrize("spoiled", range(5))
def test_a_nan_stays_in_its_sample(dtype, spoiled):
    tree = SegmentTree([5, 20, 3])
    inputs = make_inputs(tree, dtype)
    clean = outputs_and_gradients(lambda *x: gated_delta_rule(*x, tree), inputs, dtype)
    inputs[spoiled].data[5:25] = torch.nan
    results = outputs_and_gradients(lambda *x: gated_delta_rule(*x, tree), inputs, dtype)
    assert results[0][5:25].isnan().all()
    for actual, expected in zip(results, clean, strict=True):
        assert torch.equal(actual[:5], expected[:5]) and torch.equal(actual[25:], expected[25:])


def test_no_tokens(dtype):
    tree = SegmentTree([])
    inputs = make_inputs(tree, dtype)
    results = outputs_and_gradients(lambda *x: gated_delta_rule(*x, tree), inputs, dtype)
    assert [x.shape for x in results] == [x.shape for x in (inputs[2], *inputs)]


def test_little_more_than_the_inputs_is_kept(fp32):
    inputs = make_inputs(FOREST, fp32)
    kept = saved_tensors(lambda: gated_delta_rule(*inputs, FOREST))
    assert sum(x.numel() for x in kept) <= 2 * sum(x.numel() for x in inputs)


def test_reads_no_value_from_the_device():
    with torch.device("meta"):
        inputs = make_inputs(FOREST, torch.bfloat16)
        gated_delta_rule_with_states(*inputs, FOREST)[0].sum().backward()
    assert all(x.grad.shape == x.shape for x in inputs)


def test_a_tree_is_pickled_without_what_was_derived():
    FOREST.derived(lambda tree: None)
    assert repr(pickle.loads(pickle.dumps(FOREST))) == repr(FOREST)


def test_bad_arguments():
    for arguments, message in [
        (([2, 0],), "segment 1 must have at least one token"),
        (([2, 2], [None]), "2 segments but 1 parents"),
        (([2, 2], [None, 1]), "must be an earlier segment"),
        (([2, 2], [-1, 0]), "must be an earlier segment"),
    ]:
        with pytest.raises(ValueError, match=message):
            SegmentTree(*arguments)
    tree = SegmentTree([3])
    with pytest.raises(ValueError, match=r"q must have shape \[4, key_heads, d\]"):
        gated_delta_rule(*make_inputs(tree, torch.float32), SegmentTree([4]))
    with pytest.raises(ValueError, match="3 value heads cannot be grouped over 2"):
        gated_delta_rule(*make_inputs(tree, torch.float32, heads=3), tree)
    with pytest.raises(ValueError, match=r"initial must have shape \[1, 4, 10, 19\]"):
        gated_delta_rule_with_states(*make_inputs(tree, torch.float32), tree, torch.zeros(1, 4, 19, 10))
