import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.accuracy import (
    GRADIENT_STRIDES,
    STRIDES,
    assert_accurate,
    at_least_fp32,
    outputs_and_gradients,
    randn,
    saved_tensors,
    seeded,
)
from twinkle_kernels import AttentionLayout, QueryRun, packed_attention
from twinkle_kernels.backends.reference import packed_attention as reference

SAMPLES = AttentionLayout.from_lengths([1, 33, 0, 150, 8])
SHARED_PREFIX = AttentionLayout(
    [QueryRun(0, 70, ((0, 70),)), QueryRun(70, 21, ((0, 70), (70, 21))), QueryRun(91, 45, ((0, 70), (95, 45)))]
)


@pytest.fixture(autouse=True)
def _several_masked_chunks(monkeypatch):
    monkeypatch.setattr(reference, "MASKED_QUERY_CHUNK", 40)


def plain(q, k, v, layout, scale=None, window=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    outputs = []
    for start, length, ranges in layout.runs:
        rows = [row for first, count in ranges for row in range(first, first + count)]
        distance = torch.arange(len(rows) - length, len(rows))[:, None] - torch.arange(len(rows))
        scores = torch.einsum("qhd,khd->hqk", q[start : start + length], k[rows]) * (scale or q.shape[2] ** -0.5)
        scores = scores.masked_fill((distance < 0) | (distance >= (window or len(rows))), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", at_least_fp32(scores).softmax(-1).to(q.dtype), v[rows]))
    return torch.cat(outputs)


def make_inputs(layout, dtype, heads=6, kv_heads=2, width=24, value_width=24, std=1.0):
    keys = layout.min_key_count + 2
    return [
        randn(layout.query_count, heads, width, dtype=dtype, std=std),
        randn(keys, kv_heads, width, dtype=dtype),
        randn(keys, kv_heads, value_width, dtype=dtype),
    ]


def check(inputs, layout, scale=None, window=None, **strides):
    options = {"layout": layout, "scale": scale, "window": window}
    assert_accurate(partial(packed_attention, **options), partial(plain, **options), inputs, **strides)


@pytest.mark.parametrize("window", [None, 2, 37])
@pytest.mark.parametrize("layout", [SAMPLES, SHARED_PREFIX], ids=["samples", "prefix"])
def test_matches_plain_pytorch(dtype, threads, layout, window):
    check(make_inputs(layout, dtype), layout, window=window)


@pytest.mark.parametrize("shape", [(9, 3, 64, 64), (2, 2, 128, 128), (5, 1, 7, 113), (37, 1, 33, 1)])
def test_head_shapes(dtype, shape):
    check(make_inputs(SHARED_PREFIX, dtype, *shape), SHARED_PREFIX, scale=0.2)


@pytest.mark.parametrize(("shape", "window"), [((9, 3, 64, 64), None), ((8, 1, 7, 83), 19)])
def test_single_tokens_after_scattered_keys(dtype, shape, window):
    ranges = [((0, 1),), ((0, 30), (50, 2)), ((0, 30), (60, 17), (40, 3))]
    layout = AttentionLayout(QueryRun(row, 1, own) for row, own in enumerate(ranges))
    check(make_inputs(layout, dtype, *shape, std=4), layout, window=window)


def test_one_long_run_with_peaked_scores(dtype, threads):
    layout = AttentionLayout.from_lengths([601])
    check(make_inputs(layout, dtype, 2, 1, std=8), layout)


def test_large_scores_that_differ_little(fp32, request):
    """As in Pythia, whose queries and keys share a large offset."""
    if request.node.callspec.params["fp32"][1] != "cpu":
        pytest.skip("torch's own attention rounds its log-sum-exp")
    layout = AttentionLayout.from_lengths([1, 40])
    inputs = make_inputs(layout, fp32)
    inputs[0].data[..., :4], inputs[1].data[..., :4] = 150, 170
    ours, unfused, exact = (
        outputs_and_gradients(
            partial(attend, layout=layout), [x.detach().to(dtype).requires_grad_() for x in inputs], fp32
        )
        for attend, dtype in ((packed_attention, fp32), (plain, fp32), (plain, torch.float64))
    )
    for actual, baseline, truth in zip(ours, unfused, exact, strict=True):
        assert (actual - truth).norm() <= 2 * (baseline - truth).norm()


@pytest.mark.parametrize("grad_strides", GRADIENT_STRIDES)
def test_any_strides(dtype, grad_strides):
    layout = AttentionLayout.from_lengths([5, 19])
    for strides in STRIDES:
        check(make_inputs(layout, dtype), layout, strides=strides, grad_strides=grad_strides)


@st.composite
def layouts(draw):
    key_ranges = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 70)), max_size=3)
    runs, start = [], 0
    for ranges in draw(st.lists(key_ranges, min_size=1, max_size=4)):
        length = draw(st.integers(0, sum(count for _, count in ranges)))
        runs.append(QueryRun(start, length, tuple(ranges)))
        start += length
    return AttentionLayout(runs)


@seeded
@given(layouts(), st.none() | st.integers(1, 100), st.integers(1, 3), st.integers(1, 2), st.integers(1, 3))
def test_any_layout(fp32, layout, window, group, kv_heads, thread_count):
    torch.manual_seed(0)
    torch.set_num_threads(thread_count)
    check(make_inputs(layout, fp32, group * kv_heads, kv_heads, 10, 18), layout, window=window)


def test_no_runs(dtype):
    inputs = make_inputs(AttentionLayout([]), dtype)
    out, *grads = outputs_and_gradients(partial(packed_attention, layout=AttentionLayout([])), inputs, dtype)
    assert out.shape == (0, 6, 24)
    assert not any(grad.any() for grad in grads)


def test_repeats_bit_for_bit(dtype, threads):
    if torch.get_default_device().type != "cpu":
        pytest.skip("the GPU libraries sum gradients with atomics")
    inputs, attend = make_inputs(SHARED_PREFIX, dtype), partial(packed_attention, layout=SHARED_PREFIX)
    first, second = (outputs_and_gradients(attend, inputs, dtype) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_reaches_its_own_run_only(dtype, bad):
    layout = AttentionLayout.from_lengths([5, 11, 6])
    attend, others = partial(packed_attention, layout=layout), [*range(5), *range(16, 22)]
    for poisoned in range(3):
        inputs = make_inputs(layout, dtype)
        clean = outputs_and_gradients(attend, inputs, dtype)
        inputs[poisoned].data[[5, 15]] = bad
        results = outputs_and_gradients(attend, inputs, dtype)
        assert not results[0][15].isfinite().any()
        assert not results[1][15].isfinite().any()
        assert all(torch.equal(result[others], good[others]) for result, good in zip(results, clean, strict=True))


@pytest.mark.parametrize("window", [None, 300])
def test_saves_nothing_quadratic(fp32, window):
    layout = AttentionLayout([QueryRun(0, 400, ((0, 400),)), QueryRun(400, 400, ((0, 800),))])
    inputs = make_inputs(layout, fp32, 2, 1, 4, 6)
    saved = saved_tensors(lambda: packed_attention(*inputs, layout, window=window))
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    assert sum(storages.values()) < 400 * 400 * fp32.itemsize


def test_a_used_layout_can_be_pickled(fp32):
    packed_attention(*make_inputs(SAMPLES, fp32), SAMPLES)
    assert pickle.loads(pickle.dumps(SAMPLES)).runs == SAMPLES.runs


def test_bad_arguments():
    with pytest.raises(ValueError, match="tile the query rows"):
        AttentionLayout([QueryRun(1, 2, ((0, 2),))])
    with pytest.raises(ValueError, match="more queries than keys"):
        AttentionLayout([QueryRun(0, 3, ((0, 2),))])
    with pytest.raises(ValueError, match="negative"):
        AttentionLayout([QueryRun(0, 1, ((-1, 2),))])
    q, k, v = make_inputs(SAMPLES, torch.float32)
    with pytest.raises(ValueError, match="q must have shape"):
        packed_attention(q[1:], k, v, SAMPLES)
    with pytest.raises(ValueError, match="layout reads 192 keys"):
        packed_attention(q, k[:9], v[:9], SAMPLES)
    with pytest.raises(ValueError, match="cannot be grouped"):
        packed_attention(q[:, :5], k, v, SAMPLES)
    with pytest.raises(ValueError, match="window"):
        packed_attention(q, k, v, SAMPLES, window=0)
    with pytest.raises(ValueError, match="scale"):
        packed_attention(q, k, v, SAMPLES, scale=0)
