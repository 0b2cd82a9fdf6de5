import datetime
import importlib
import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F

from tests.kernels.accuracy import (
    GRADIENT_STRIDES,
    STRIDES,
    WorkCounter,
    assert_accurate,
    at_least_fp32,
    outputs_and_gradients,
    randn,
)
from tests.kernels.interpreter import interpret_triton_without_a_gpu
from twinkle_kernels import linear_logprobs, linear_token_scores, use_backend
from twinkle_kernels.dispatch import available_backends, has_op
from twinkle_kernels.ops import linear_logprobs as op

TOKENS, HIDDEN, VOCAB = 150, 24, 1009
frozen_or_trained = pytest.mark.parametrize("train_head", [False, True], ids=["frozen", "trained"])


def backends_on(device):
    return [name for name in available_backends(torch.device(device), torch.float32) if has_op(name, "linear_logprobs")]


def set_tile(monkeypatch, shape):
    for name in backends_on("cpu") + (backends_on("cuda:0") if torch.cuda.is_available() else []):
        module = importlib.import_module(f"twinkle_kernels.backends.{name}.linear_logprobs")
        monkeypatch.setattr(module, "tile_shape", lambda _: shape)


@pytest.fixture(autouse=True)
def _several_tiles(monkeypatch):
    set_tile(monkeypatch, (100, 400))


def make_inputs(dtype, train_head=False, tokens=TOKENS, std=0.5):
    labels = torch.randint(VOCAB, (tokens,))
    labels[1::5], labels[2:3], labels[3:4] = -100, 0, VOCAB - 1
    return [randn(tokens, HIDDEN, dtype=dtype), randn(VOCAB, HIDDEN, dtype=dtype, std=std, grad=train_head)], labels


def plain(hidden, weight, *low_rank, labels, temperature=1.0, softcap=None, entropy=False, vocab_size=None):
    logits = hidden @ weight.T + low_rank[0] @ low_rank[1].T if low_rank else hidden @ weight.T
    logits = at_least_fp32(logits[:, :vocab_size])
    logits = (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature
    logprobs = -F.cross_entropy(logits, labels, reduction="none")
    entropies = -(logits.softmax(1) * logits.log_softmax(1)).sum(1) * (labels != -100)
    return (logprobs, entropies) if entropy else (logprobs,)


def ours(hidden, weight, *low_rank, labels, **options):
    scores = linear_token_scores(hidden, weight, labels, low_rank=low_rank or None, **options)
    return scores[:1] if scores.entropy is None else scores[:2]


def check(inputs, labels, strides=torch.Tensor.contiguous, grad_strides=torch.Tensor.contiguous, **options):
    functions = (partial(function, labels=labels, **options) for function in (ours, plain))
    assert_accurate(*functions, inputs, strides, grad_strides)


@frozen_or_trained
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.7, "softcap": 3.0}, {"softcap": 50.0}, {"entropy": True, "temperature": 1.3}]
)
def test_matches_plain_pytorch(dtype, threads, train_head, options):
    check(*make_inputs(dtype, train_head), **options)


@frozen_or_trained
@pytest.mark.parametrize("columns", [2500, 17000])
def test_wide_tiles(monkeypatch, dtype, train_head, columns):
    set_tile(monkeypatch, (100, columns))
    hidden, weight = randn(5, 8, dtype=dtype), randn(2 * columns - 7, 8, dtype=dtype, std=0.5, grad=train_head)
    labels = torch.tensor([0, columns - 1, columns, len(weight) - 1, 1234])
    check([hidden, weight], labels, entropy=train_head)
    logits = (hidden @ weight.T).detach()
    argmax = linear_token_scores(hidden.detach(), weight, labels, argmax=True).argmax
    torch.testing.assert_close(logits.gather(1, argmax[:, None]), logits.amax(1, keepdim=True))


@frozen_or_trained
def test_low_rank_term(dtype, train_head):
    inputs, labels = make_inputs(dtype, train_head)
    low_rank = [randn(TOKENS, 3, dtype=dtype), randn(VOCAB, 3, dtype=dtype)]
    check(inputs + low_rank, labels, entropy=True, softcap=4.0, temperature=0.8)


@frozen_or_trained
def test_confident_predictions(dtype, train_head):
    (_, weight), labels = make_inputs(dtype, train_head)
    hidden = F.normalize(weight.detach()[labels.clamp(0)].float()) * 6
    check([hidden.to(dtype).requires_grad_(), weight], labels)


@frozen_or_trained
def test_large_logits(dtype, train_head):
    check(*make_inputs(dtype, train_head, std=10))


@frozen_or_trained
@pytest.mark.parametrize("grad_strides", GRADIENT_STRIDES)
def test_any_strides(fp32, train_head, grad_strides):
    inputs, labels = make_inputs(fp32, train_head, tokens=9)
    for strides in STRIDES:
        check(inputs, labels.abs().repeat_interleave(2)[::2], strides, grad_strides)


@frozen_or_trained
@pytest.mark.parametrize("tokens", [0, 4])
def test_no_labelled_token(dtype, train_head, tokens):
    check(make_inputs(dtype, train_head, tokens)[0], torch.full((tokens,), -100))


@frozen_or_trained
def test_padding_rows_are_never_read(fp32, train_head):
    (hidden, weight), labels = make_inputs(fp32, train_head)
    labels = labels.clamp(max=899)
    check([hidden, weight], labels, vocab_size=900)
    weight.data[900:] = torch.nan
    results = outputs_and_gradients(partial(ours, labels=labels, vocab_size=900), [hidden, weight], fp32)
    assert all(result.isfinite().all() for result in results)


def test_entropy_alone_has_a_gradient(fp32):
    inputs, labels = make_inputs(fp32)
    assert_accurate(
        lambda *inputs: linear_logprobs(*inputs, labels, return_entropy=True)[1],
        lambda *inputs: plain(*inputs, labels=labels, entropy=True)[1],
        inputs,
    )


def test_argmax_takes_the_first_of_equals(dtype):
    labels = make_inputs(dtype)[1]
    hidden, weight = (torch.randint(-1, 2, (rows, 8)).to(dtype) for rows in (TOKENS, VOCAB))
    expected = (hidden @ weight.T).argmax(1).masked_fill(labels == -100, -1)
    assert torch.equal(linear_token_scores(hidden, weight, labels, argmax=True).argmax, expected)


@frozen_or_trained
def test_the_path_without_syncs(monkeypatch, train_head):
    monkeypatch.setattr(op, "_is_free_to_read", lambda _: False)
    inputs, labels = make_inputs(torch.float32, train_head)
    check(inputs, labels)
    check(inputs, labels, entropy=True)
    inputs[0].data[labels == -100] = torch.nan
    results = outputs_and_gradients(partial(ours, labels=labels), inputs, torch.float32)
    assert all(result.isfinite().all() for result in results)
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        linear_logprobs(*inputs, labels + 1)


@pytest.mark.parametrize(
    ("train_head", "entropy", "grad", "matmuls"),
    [(False, False, True, 2), (False, True, True, 3), (True, False, True, 4), (False, False, False, 1)],
)
def test_work_and_working_set(fp32, train_head, entropy, grad, matmuls):
    inputs, labels = make_inputs(fp32, train_head)
    with WorkCounter() as work, torch.set_grad_enabled(grad):
        total = sum(ours(*inputs, labels=labels, entropy=entropy)).sum()
        if grad:
            total.backward()
    rows = (labels != -100).sum() if labels.is_cpu else TOKENS
    assert work.multiply_adds == matmuls * rows * HIDDEN * VOCAB
    assert work.largest <= 100 * 400


@frozen_or_trained
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_reaches_its_own_token_only(dtype, train_head, bad):
    inputs, labels = make_inputs(dtype, train_head, tokens=4)
    inputs[0].data[2, 0] = bad
    logprobs, grad, *_ = outputs_and_gradients(partial(ours, labels=labels), inputs, dtype)
    assert logprobs.isfinite().tolist() == grad.isfinite().all(1).tolist() == [True, True, False, True]


def test_bad_arguments():
    (hidden, weight), labels = make_inputs(torch.float32)
    for label, vocab_size in [(-1, None), (VOCAB, None), (900, 900)]:
        with pytest.raises(ValueError, match=f"label {label} is outside the vocabulary"):
            linear_logprobs(hidden, weight, torch.full_like(labels, label), vocab_size=vocab_size)
    with pytest.raises(ValueError, match="labels must have shape"):
        linear_logprobs(hidden, weight, labels[1:])
    with pytest.raises(ValueError, match="must be positive"):
        linear_logprobs(hidden, weight, labels, temperature=0)


def check_shard(rank, train_head, with_extras, vocab_size):
    torch.manual_seed(0)
    inputs, labels = make_inputs(torch.float32, train_head)
    if with_extras:
        inputs += [randn(TOKENS, 3, dtype=torch.float32), randn(VOCAB, 3, dtype=torch.float32)]
    labels, rows = labels.clamp(max=vocab_size - 1), slice(505 * rank, 505 * (rank + 1))
    shard = {"group": dist.group.WORLD, "vocab_start": rows.start, "vocab_size": vocab_size}
    options = {"labels": labels, "entropy": with_extras, "softcap": 6.0, "temperature": 0.9}

    def sharded(*whole):
        return ours(*(x[rows] if len(x) == VOCAB else x for x in whole), **options, **shard)

    actual = outputs_and_gradients(sharded, inputs, torch.float32)
    exact = partial(plain, **options, vocab_size=vocab_size)
    expected = outputs_and_gradients(exact, [x.double() for x in inputs], torch.float32)
    for result, wanted in zip(actual, expected, strict=True):
        if len(result) == VOCAB:
            dist.all_reduce(result)
        assert (result - wanted).norm() <= 1e-5 * wanted.norm()

    hidden, weight = inputs[:2]
    argmax = linear_token_scores(hidden, weight[rows], labels, argmax=True, **shard).argmax
    assert torch.equal(argmax, (hidden @ weight[:vocab_size].T).argmax(1).masked_fill(labels == -100, -1))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        linear_logprobs(hidden, weight[rows], torch.full_like(labels, vocab_size), **shard)


def run_rank(rank, store):
    interpret_triton_without_a_gpu()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), world_size=2, rank=rank)
    # With 300 ids, the second shard is all padding.
    for backend, *case in itertools.product(backends_on("cpu"), [False, True], [False, True], [1000, 300]):
        with use_backend(backend):
            check_shard(rank, *case)
    dist.destroy_process_group()


def test_vocabulary_shards(tmp_path):
    mp.spawn(run_rank, (tmp_path / "store",), nprocs=2)
