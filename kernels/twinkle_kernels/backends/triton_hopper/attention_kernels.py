# Triton takes a kernel's annotations as types to compile for.
# mypy: allow-untyped-defs, allow-incomplete-defs
"""A program owns one tile of one head, and sweeps the other side's spans in blocks of COLUMNS rows.

Only the edge blocks, which the causal mask, the window or a span's end cuts, pay for masking. Queries and keys get
their gradients from separate kernels: that repeats two products, but needs no atomics and repeats bit for bit.
"""

import triton
import triton.language as tl

from twinkle_kernels.backends.triton.blocks import dot

_LOG2_E = tl.constexpr(1.4426950408889634)
_VARYING = ["tokens", "group", "window"]


@triton.jit
def _tile(tiles):
    tiles += 4 * tl.program_id(0)
    return tl.load(tiles), tl.load(tiles + 1), tl.load(tiles + 2), tl.load(tiles + 3)


@triton.jit
def _sweep(span, first, end, window, OF_KEYS: tl.constexpr, COLUMNS: tl.constexpr):
    """Own row r meets the rows from r + low on, `window` of them. `lead` edge blocks come before the `clean` ones."""
    shift = tl.load(span + 2)
    low = -shift if OF_KEYS else shift - window + 1
    start, stop = tl.maximum(tl.load(span), first + low), tl.minimum(tl.load(span + 1), end - 1 + low + window)
    blocks = (tl.maximum(stop - start, 0) + COLUMNS - 1) // COLUMNS
    lead = tl.minimum(blocks, (tl.maximum(end - 1 + low - start, 0) + COLUMNS - 1) // COLUMNS)
    clean = tl.maximum(tl.maximum(tl.minimum(stop, first + low + window) - start, 0) // COLUMNS - lead, 0)
    return start, stop, low, lead, clean, blocks - clean


@triton.jit
def _place(block, lead, clean, EDGE: tl.constexpr):
    return block + (tl.where(block < lead, 0, clean) if EDGE else lead)


@triton.jit
def _visible(lowest, count, window, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    own, other = lowest + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return (other >= own) & (other < tl.minimum(own + window, count))


@triton.jit
def _pointers(x, stride, start, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    return x + start.to(tl.int64) * stride + (tl.arange(0, COUNT)[:, None] * stride + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _load(x, stride, start, stop, EDGE: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """Rows of other samples are never read, so a NaN stays in its own."""
    pointers = _pointers(x, stride, start, COUNT, WIDTH)
    return tl.load(pointers, tl.arange(0, COUNT)[:, None] < stop - start, other=0.0) if EDGE else tl.load(pointers)


@triton.jit
def _store(x, stride, start, stop, values, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    tl.store(_pointers(x, stride, start, COUNT, WIDTH), values, tl.arange(0, COUNT)[:, None] < stop - start)


@triton.jit(do_not_specialize=_VARYING)
def _forward_kernel(
    q, q_stride, k, k_stride, v, v_stride, v_head_stride, out, log_masses, tiles, spans, tokens, group, scale, window,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    first, end, first_span, end_span = _tile(tiles)
    if first == end:
        return
    head = tl.program_id(1)
    k += head // group * WIDTH
    v += head // group * v_head_stride
    query = _load(q + head * WIDTH, q_stride, first, end, True, ROWS, WIDTH)
    # Finite, since a row may see nothing in its first block.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    mass, total = tl.full((ROWS,), 0, tl.float32), tl.full((ROWS, WIDTH), 0, tl.float32)
    scale *= _LOG2_E
    for span in range(first_span, end_span):
        start, stop, low, lead, clean, edges = _sweep(spans + 3 * span, first, end, window, False, COLUMNS)
        for EDGE in tl.static_range(2):
            for block in range(edges if EDGE else clean):
                at = start + COLUMNS * _place(block, lead, clean, EDGE)
                scores = dot(query, tl.trans(_load(k, k_stride, at, stop, EDGE, COLUMNS, WIDTH)), None)
                if EDGE:
                    visible = _visible(first + low - at, stop - at, window, ROWS, COLUMNS)
                    scores = tl.where(visible, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
                weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
                peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
                value = _load(v, v_stride, at, stop, EDGE, COLUMNS, WIDTH)
                total = dot(weights.to(value.dtype), value, total * decay[:, None])
    _store(out + head * WIDTH, tl.num_programs(1) * WIDTH, first, end, total * (1 / mass)[:, None], ROWS, WIDTH)
    row = first + tl.arange(0, ROWS)
    tl.store(log_masses + head.to(tl.int64) * tokens + row, peak + tl.log2(mass), row < end)


@triton.jit(do_not_specialize=_VARYING)
def _query_gradient_kernel(
    q, q_stride, k, k_stride, v, v_stride, v_head_stride, out, grad_out, grad_q, log_masses, means, tiles, spans,
    tokens, group, scale, window, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Also writes `means`: each row's mean, under its attention weights, of the gradients of those weights."""
    first, end, first_span, end_span = _tile(tiles)
    if first == end:
        return
    head, out_stride = tl.program_id(1), tl.num_programs(1) * WIDTH
    k += head // group * WIDTH
    v += head // group * v_head_stride
    query = _load(q + head * WIDTH, q_stride, first, end, True, ROWS, WIDTH)
    grad = _load(grad_out + head * WIDTH, out_stride, first, end, True, ROWS, WIDTH)
    result = _load(out + head * WIDTH, out_stride, first, end, True, ROWS, WIDTH)
    mean = tl.sum(grad.to(tl.float32) * result.to(tl.float32), 1)
    row = first + tl.arange(0, ROWS)
    tl.store(means + head.to(tl.int64) * tokens + row, mean, row < end)
    log_mass = tl.load(log_masses + head.to(tl.int64) * tokens + row, row < end, other=0.0)
    total = tl.full((ROWS, WIDTH), 0, tl.float32)
    for span in range(first_span, end_span):
        start, stop, low, lead, clean, edges = _sweep(spans + 3 * span, first, end, window, False, COLUMNS)
        for EDGE in tl.static_range(2):
            for block in range(edges if EDGE else clean):
                at = start + COLUMNS * _place(block, lead, clean, EDGE)
                key = _load(k, k_stride, at, stop, EDGE, COLUMNS, WIDTH)
                value = _load(v, v_stride, at, stop, EDGE, COLUMNS, WIDTH)
                scores, grad_weights = dot(query, tl.trans(key), None), dot(grad, tl.trans(value), None)
                weights = tl.exp2(scores * (scale * _LOG2_E) - log_mass[:, None])
                if EDGE:
                    weights = tl.where(_visible(first + low - at, stop - at, window, ROWS, COLUMNS), weights, 0.0)
                total = dot((weights * (grad_weights - mean[:, None])).to(key.dtype), key, total)
    _store(grad_q + head * WIDTH, out_stride, first, end, total * scale, ROWS, WIDTH)


@triton.jit(do_not_specialize=_VARYING)
def _key_gradient_kernel(
    q, q_stride, k, k_stride, v, v_stride, v_head_stride, grad_out, grad_k, grad_v, log_masses, means, tiles, spans,
    tokens, group, scale, window, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    first, end, first_span, end_span = _tile(tiles)
    if first == end:
        return
    kv_head, stride = tl.program_id(1), tl.num_programs(1) * WIDTH
    key = _load(k + kv_head * WIDTH, k_stride, first, end, True, ROWS, WIDTH)
    value = _load(v + kv_head * v_head_stride, v_stride, first, end, True, ROWS, WIDTH)
    key_total, value_total = tl.full((ROWS, WIDTH), 0, tl.float32), tl.full((ROWS, WIDTH), 0, tl.float32)
    for span in range(first_span, end_span):
        start, stop, low, lead, clean, edges = _sweep(spans + 3 * span, first, end, window, True, COLUMNS)
        for EDGE in tl.static_range(2):
            for step in range(group * (edges if EDGE else clean)):
                head = kv_head * group + step % group
                at = start + COLUMNS * _place(step // group, lead, clean, EDGE)
                query = _load(q + head * WIDTH, q_stride, at, stop, EDGE, COLUMNS, WIDTH)
                grad = _load(grad_out + head * WIDTH, stride * group, at, stop, EDGE, COLUMNS, WIDTH)
                row = at + tl.arange(0, COLUMNS)
                offset = head.to(tl.int64) * tokens + row
                log_mass = tl.load(log_masses + offset, row < stop, other=0.0) if EDGE else tl.load(log_masses + offset)
                mean = tl.load(means + offset, row < stop, other=0.0) if EDGE else tl.load(means + offset)
                scores, grad_weights = dot(key, tl.trans(query), None), dot(value, tl.trans(grad), None)
                weights = tl.exp2(scores * (scale * _LOG2_E) - log_mass[None, :])
                if EDGE:
                    weights = tl.where(_visible(first + low - at, stop - at, window, ROWS, COLUMNS), weights, 0.0)
                value_total = dot(weights.to(grad.dtype), grad, value_total)
                key_total = dot((weights * (grad_weights - mean[None, :])).to(query.dtype), query, key_total)
    _store(grad_k + kv_head * WIDTH, stride, first, end, key_total * scale, ROWS, WIDTH)
    _store(grad_v + kv_head * WIDTH, stride, first, end, value_total, ROWS, WIDTH)
