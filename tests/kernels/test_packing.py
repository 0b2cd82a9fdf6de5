import contextlib
import itertools
from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.kernels.accuracy import GRADIENT_STRIDES, STRIDES, assert_accurate, randn
from tests.kernels.emulated_cuda import emulated_cuda
from twinkle_kernels import (
    gather_rows,
    pack_padded,
    pad_packed,
    scatter_rows,
    segment_boundaries,
    token_positions,
    use_backend,
)
from twinkle_kernels.dispatch import why_unavailable
from twinkle_kernels.self_check import why_wrong

LENGTHS, FILLER = [0, 5, 0, 0, 9, 1, 0], 3
TOKENS = sum(LENGTHS) + FILLER
ON_GPU = torch.cuda.is_available() and why_unavailable("cuda", torch.device("cuda", 0), torch.float32) is None
precisions = pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16])
row_shapes = pytest.mark.parametrize("row", [(), (3,), (2, 12), (2056,), (0,)], ids=str)


@pytest.fixture(params=["reference", "emulated", *(["gpu-cuda"] if ON_GPU else [])])
def backend(request):
    name = request.param.removeprefix("gpu-")
    with (
        emulated_cuda() if name == "emulated" else use_backend(name),
        torch.device("cuda", 0) if name == "cuda" else contextlib.nullcontext(),
    ):
        yield "reference" if name == "reference" else "cuda"


def boundaries_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def strided(index):
    return index.repeat_interleave(2)[::2]


def plain_pack(padded):
    rows = [sample[:length] for sample, length in zip(padded, LENGTHS, strict=True)]
    return torch.cat([*rows, padded.new_zeros(FILLER, *padded.shape[2:])])


def plain_pad(packed, fill):
    return pad_sequence(packed.split([*LENGTHS, FILLER])[:-1], batch_first=True, padding_value=fill)


def check(ours, plain, x):
    for strides, grad_strides in zip(itertools.cycle(STRIDES), GRADIENT_STRIDES):
        assert_accurate(ours, plain, [x], strides, grad_strides)


@pytest.mark.parametrize("lengths", [[], [0], LENGTHS, [index % 4 for index in range(777)]], ids=len)
def test_boundaries_and_positions(backend, lengths):
    boundaries = segment_boundaries(strided(torch.tensor(lengths, dtype=torch.int64)))
    torch.testing.assert_close(boundaries, boundaries_of(lengths))
    places = [(position, segment) for segment, length in enumerate(lengths) for position in range(length)]
    for filler in (0, 2):
        positions, segments = token_positions(strided(boundaries), len(places) + filler)
        assert list(zip(positions.tolist(), segments.tolist(), strict=True)) == places + [(0, -1)] * filler


@precisions
@row_shapes
def test_pack_and_pad(backend, precision, row):
    boundaries = strided(boundaries_of(LENGTHS))
    check(lambda x: pack_padded(x, boundaries, TOKENS), plain_pack, randn(len(LENGTHS), 9, *row, dtype=precision))
    packed = randn(TOKENS, *row, dtype=precision)
    check(lambda x: pad_packed(x, boundaries, 9, fill=-1.5), partial(plain_pad, fill=-1.5), packed)


@pytest.mark.parametrize("row", [(), (16,)], ids=str)
@pytest.mark.parametrize(
    ("whole", "fill"), [(torch.int64, -100), (torch.int32, -1), (torch.uint8, 255), (torch.bool, 1)]
)
def test_whole_numbers(backend, whole, fill, row):
    ids = (torch.randint(2**62, (TOKENS, *row)) * torch.randint(2, (TOKENS, *row))).to(whole)
    padded = pad_packed(ids, boundaries_of(LENGTHS), 9, fill=fill)
    assert torch.equal(padded, plain_pad(ids, fill))
    assert torch.equal(pack_padded(padded, boundaries_of(LENGTHS), TOKENS), plain_pack(padded))
    assert torch.equal(gather_rows(ids, torch.tensor([4, 0, 4])), ids[[4, 0, 4]])


@precisions
@row_shapes
def test_gather_and_scatter(backend, precision, row):
    rows = strided(torch.tensor([7, -1, 0, 7, 3, 7, -100, 10]))
    kept = rows >= 0

    def plain_gather(x):
        return torch.stack([x[row] if row >= 0 else torch.zeros_like(x[0]) for row in rows.tolist()])

    check(lambda x: gather_rows(x, rows), plain_gather, randn(11, *row, dtype=precision))
    check(
        lambda x: scatter_rows(x, rows, 12),
        lambda x: x.new_zeros(12, *row).index_add(0, rows[kept], x[kept]),
        randn(8, *row, dtype=precision),
    )


def test_repeated_rows_are_summed_in_fp32(backend):
    total = scatter_rows(torch.ones(1024, 8, dtype=torch.bfloat16), torch.zeros(1024, dtype=torch.int64), 1)
    assert total.tolist() == [[1024] * 8]


def test_a_nan_that_is_left_out_reaches_nothing(backend):
    x = torch.tensor([torch.nan, 2.0])
    assert gather_rows(x, torch.tensor([-1, 1])).tolist() == [0, 2]
    assert scatter_rows(x, torch.tensor([-1, 1]), 2).tolist() == [0, 2]
    assert pack_padded(torch.stack([x, x.flip(0)]), boundaries_of([0, 1]), 2).tolist() == [2, 0]


def test_empty_inputs(backend):
    nothing, no_rows = randn(0, 4, dtype=torch.float32), torch.zeros(0, dtype=torch.int64)
    results = [
        (pad_packed(nothing, boundaries_of([]), 3), (0, 3, 4)),
        (pad_packed(nothing, boundaries_of([0, 0]), 0), (2, 0, 4)),
        (pad_packed(nothing, boundaries_of([0]), 2), (1, 2, 4)),
        (pack_padded(nothing.view(0, 5, 4), boundaries_of([]), 2), (2, 4)),
        (gather_rows(nothing, no_rows), (0, 4)),
        (gather_rows(nothing, torch.tensor([-1])), (1, 4)),
        (scatter_rows(nothing, no_rows, 3), (3, 4)),
    ]
    for out, shape in results:
        assert torch.equal(out, torch.zeros(shape))
        assert torch.autograd.grad(out.sum(), nothing)[0].shape == (0, 4)


def test_offsets_past_32_bits(backend):
    # Only the pages that are written take host memory.
    x = torch.empty(2**32 + 16, dtype=torch.uint8).as_strided((3, 16), (2**31, 1))
    x.copy_(torch.arange(48).view(3, 16))
    assert gather_rows(x, torch.tensor([2, 1])).tolist() == x[[2, 1]].tolist()


@pytest.mark.parametrize("values", [torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.bool])
def test_passes_the_start_up_check(backend, values):
    assert why_wrong("packing", backend, torch.empty(0).device, values) is None


def test_no_value_is_read_from_the_device():
    boundaries = segment_boundaries(torch.empty(4, dtype=torch.int64, device="meta"))
    positions, _ = token_positions(boundaries, 9)
    x = torch.empty(4, 5, 2, device="meta", requires_grad=True)
    rows = gather_rows(pack_padded(x, boundaries, 9), positions)
    pad_packed(scatter_rows(rows, positions, 9), boundaries, 5).sum().backward()
    assert x.grad.shape == x.shape


def test_bad_arguments():
    x, two = torch.ones(4, 3), boundaries_of([1, 3])
    calls = {
        "at least 0": lambda: segment_boundaries(torch.tensor([1, -1])),
        "under 2": lambda: segment_boundaries(torch.tensor([2**31])),
        "at most the 3 packed": lambda: token_positions(two, 3),
        "rise from 0": lambda: pad_packed(x, two + 1, 3),
        "must rise": lambda: pad_packed(x, boundaries_of([3, -1]), 3),
        "need a boundary": lambda: pad_packed(x, two[:0], 3),
        "longer than": lambda: pad_packed(x, two, 2),
        "boundaries must have shape": lambda: pack_padded(x, two, 4),
        "padded must have shape": lambda: pack_padded(x[0], two, 4),
        "past the 4 rows": lambda: gather_rows(x, torch.tensor([4])),
        "past the 3 rows": lambda: scatter_rows(x, torch.arange(4), 3),
        "count must": lambda: scatter_rows(x, torch.arange(4), -1),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="int32"):
        pad_packed(x, two.long(), 3)
