"""Sweeps over a head's logits, one tile of tokens x vocabulary at a time."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from twinkle_kernels.ops.custom_op import Pass, empty_if
from twinkle_kernels.softmax_state import LogitTransform, ScoreGradient, SoftmaxState

_TILE_ALIGNMENT = 64


def _spans(size: int, limit: int) -> list[slice]:
    """Near-equal spans, since a thin last tile would be a slow matmul."""
    if size == 0:
        return []
    step = -(-size // -(-size // limit))
    step = min(limit, step + -step % _TILE_ALIGNMENT)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


class _Product:
    """Matmuls into one buffer. Memory that is reused stays in cache and takes no page faults."""

    def __init__(self) -> None:
        self._buffer: Tensor | None = None

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        rows, columns = left.shape[0], right.shape[1]
        if self._buffer is None or len(self._buffer) < rows * columns:
            self._buffer = left.new_empty(rows * columns)
        return torch.mm(left, right, out=self._buffer[: rows * columns].view(rows, columns))


class _TiledHead:
    """The logits `hidden @ weight.T + u @ b.T` for the `columns` vocabulary ids from `first_id` on."""

    def __init__(
        self,
        backend: ModuleType,
        factors: Sequence[Any],
        first_id: int,
        columns: int,
        temperature: float,
        softcap: float | None,
    ) -> None:
        hidden, weight, u, b = factors
        self._terms = [(hidden, weight)] if u is None else [(hidden, weight), (u, b)]
        self._backend, self._first_id, self._transform = backend, first_id, LogitTransform(temperature, softcap)
        max_tokens, max_columns = self._backend.tile_shape(hidden)
        self._token_spans = _spans(len(hidden), max_tokens)
        self._column_spans = _spans(columns, max_columns)
        self._tile_product, self._part_product = _Product(), _Product()

    def fold(self, labels: Tensor, state: SoftmaxState, weighted_rows: Tensor | None) -> None:
        """Fills `state`, and `weighted_rows` with the sum of `exp(z - peak) * slope * w` over all but the label."""
        weight = self._terms[0][1]
        for tokens in self._token_spans:
            span_labels, span_state = labels[tokens], state.rows(tokens)
            for columns in self._column_spans:
                tile, first_id = self._logits(tokens, columns), self._first_id + columns.start
                decay = self._backend.fold_tile(
                    tile, span_labels, first_id, self._transform, span_state, weighted_rows is not None
                )
                if weighted_rows is not None:
                    self._backend.accumulate(weighted_rows[tokens], self._part_product(tile, weight[columns]), decay)

    def gradients(self, labels: Tensor, gradient: ScoreGradient, needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
        """Recomputes the tiles. Returns the factors' gradients where needed, hidden's and u's in fp32."""
        grads = [
            (x.new_zeros(x.shape, dtype=torch.float32) if needs_x else None, w.new_zeros(w.shape) if needs_w else None)
            for (x, w), needs_x, needs_w in zip(self._terms, needed[::2], needed[1::2], strict=False)
        ]
        for columns in self._column_spans:
            # A weight's gradient is summed in fp32 a span at a time; whole, that would triple its memory.
            sums = [None if grad_w is None else grad_w[columns].float() for _, grad_w in grads]
            for tokens in self._token_spans:
                tile, first_id = self._logits(tokens, columns), self._first_id + columns.start
                self._backend.differentiate_tile(tile, labels[tokens], first_id, self._transform, gradient.rows(tokens))
                for (x, w), (grad_x, _), total in zip(self._terms, grads, sums, strict=True):
                    if grad_x is not None:
                        self._backend.accumulate(grad_x[tokens], self._part_product(tile, w[columns]), None)
                    if total is not None:
                        self._backend.accumulate(total, self._part_product(tile.T, x[tokens]), None)
            for (_, grad_w), total in zip(grads, sums, strict=True):
                if grad_w is not None and total is not None:
                    grad_w[columns] = total
        return *grads[0], *(grads[1] if len(grads) > 1 else (None, None))

    def _logits(self, tokens: slice, columns: slice) -> Tensor:
        (hidden, weight), *others = self._terms
        tile = self._tile_product(hidden[tokens], weight[columns].T)
        for x, w in others:
            tile.addmm_(x[tokens], w[columns].T)
        return tile


def _empty_results(hidden: Tensor, entropy: bool, argmax: bool, weighted: bool) -> tuple[SoftmaxState, Tensor | None]:
    state = SoftmaxState.empty(hidden.shape[0], hidden.device, entropy, argmax)
    return state, hidden.new_zeros(hidden.shape, dtype=torch.float32) if weighted else None


def _run_fold(backend: ModuleType, *args: Any) -> tuple[Tensor | None, ...]:
    labels, *wanted = args[8:]
    state, weighted_rows = _empty_results(args[0], *wanted)
    _TiledHead(backend, args[:4], *args[4:8]).fold(labels, state, weighted_rows)
    return *state, weighted_rows


def _fake_fold(hidden: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    state, weighted_rows = _empty_results(hidden, *args[-3:])
    return *state, weighted_rows


def _run_gradients(backend: ModuleType, *args: Any) -> tuple[Tensor | None, ...]:
    labels, *gradient, needed = args[8:]
    return _TiledHead(backend, args[:4], *args[4:8]).gradients(labels, ScoreGradient(*gradient), needed)


def _fake_gradients(*args: Any) -> tuple[Tensor | None, ...]:
    return tuple(map(empty_if, args[-1], args[:4], (torch.float32, None, torch.float32, None)))


_HEAD = (
    "Tensor hidden, Tensor weight, Tensor? u, Tensor? b, SymInt first_id, SymInt columns, float temperature,"
    " float? softcap, Tensor labels"
)
# Returns the fields of a `SoftmaxState`, then the weighted rows.
fold_head = Pass(
    "linear_logprobs",
    f"fold_head({_HEAD}, bool entropy, bool argmax, bool weighted) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_fold,
    _fake_fold,
)
head_gradients = Pass(
    "linear_logprobs",
    f"head_gradients({_HEAD}, Tensor peak, Tensor constant, Tensor? linear, Tensor at_label, bool[] needed)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run_gradients,
    _fake_gradients,
)
