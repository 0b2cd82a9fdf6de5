"""A language-model head fused with its log-softmax, so that the logits never exist whole."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_kernels.ops.checks import check_tensor
from twinkle_kernels.ops.custom_op import eager_backend
from twinkle_kernels.ops.tiled_head import fold_head, head_gradients
from twinkle_kernels.softmax_state import LogitTransform, ScoreGradient, SoftmaxState

IGNORE_INDEX = -100
NO_ARGMAX = -1


class TokenScores(NamedTuple):
    """One value per token. Where the label is -100, the log-prob and entropy are 0 and the argmax is -1."""

    logprobs: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


class _Shard(NamedTuple):
    """This rank's part of the vocabulary, without padding."""

    first_id: int
    columns: int
    group: dist.ProcessGroup | None

    def holds(self, labels: Tensor) -> Tensor:
        return (labels >= self.first_id) & (labels < self.first_id + self.columns)

    def reduce(self, tensor: Tensor, op: str = "SUM") -> Tensor:
        # By name, because torch 2.11 cannot trace a `ReduceOp` that is passed around.
        if self.group is not None and tensor.numel():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, op), self.group)
        return tensor


def _is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python can branch on the values without waiting for a device or breaking a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def _check_labels(labels: Tensor, is_held: Tensor) -> None:
    valid = is_held | (labels == IGNORE_INDEX)
    if not _is_free_to_read(labels):
        torch._assert_async(valid.all(), "a label is outside the vocabulary")
    elif not valid.all():
        raise ValueError(f"label {labels[~valid][0].item()} is outside the vocabulary")


def _merge_shards(state: SoftmaxState, is_held: Tensor, shard: _Shard) -> tuple[Tensor, Tensor]:
    """Makes `state` global. Returns the factor by which this rank's sums shrank, and which labels any rank holds."""
    peak = shard.reduce(state.peak.clone(), "MAX")
    if state.argmax is not None:
        shard.reduce(state.argmax.masked_fill_(state.peak < peak, torch.iinfo(torch.int64).max), "MIN")
    decay = state.raise_peak(peak)
    holders = is_held.float()
    sums = [field for field in (state.mass, state.label_score, state.moment, holders) if field is not None]
    for field, total in zip(sums, shard.reduce(torch.stack(sums)), strict=True):
        field.copy_(total)
    return decay, holders > 0


def _add_label_rows(jacobian: Tensor, weight: Tensor, labels: Tensor, factor: Tensor, shard: _Shard) -> None:
    if shard.columns:
        rows = weight.index_select(0, (labels - shard.first_id).clamp_(0, shard.columns - 1))
        jacobian.addcmul_(rows, torch.where(shard.holds(labels), factor, 0)[:, None])


def _score_gradient(
    peak: Tensor, mass: Tensor, moment: Tensor | None, grad_logprobs: Tensor | None, grad_entropy: Tensor | None
) -> ScoreGradient:
    at_label = torch.zeros_like(mass) if grad_logprobs is None else grad_logprobs.contiguous()
    constant, linear = -at_label / mass, None
    if grad_entropy is not None and moment is not None:
        # d entropy / dz = -p * (z - mean z)
        linear = -grad_entropy / mass
        constant -= linear * moment / mass
    return ScoreGradient(peak, constant, linear, at_label)


class _LinearTokenScores(torch.autograd.Function):
    """The collectives and the per-token arithmetic, around the two custom ops. `torch.compile` traces it."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        u: Tensor | None,
        b: Tensor | None,
        labels: Tensor,
        transform: LogitTransform,
        shard: _Shard,
        entropy: bool,
        argmax: bool,
        shortcut: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        backend, head = eager_backend("linear_logprobs", hidden), (shard.first_id, shard.columns, *transform)
        *statistics, jacobian = fold_head(backend, hidden, weight, u, b, *head, labels, entropy, argmax, shortcut)
        state = SoftmaxState(*statistics)
        decay: Tensor | float = 1.0
        is_held = shard.holds(labels)
        if shard.group is not None:
            decay, is_held = _merge_shards(state, is_held, shard)
        _check_labels(labels, is_held)
        log_mass = state.mass.log()
        logprobs = state.label_score - state.peak - log_mass

        if jacobian is None:
            ctx.save_for_backward(hidden, weight, u, b, labels, state.peak, state.mass, state.moment)
        else:
            # The label's row joins in fp32 as (1 - p) * w. Left in the tiles, it would cancel badly when p is near 1.
            jacobian.mul_((-decay / state.mass)[:, None])
            _add_label_rows(jacobian, weight, labels, -logprobs.expm1() * transform.slope(state.label_score), shard)
            ctx.save_for_backward(jacobian)
        ctx.backend, ctx.head, ctx.shard, ctx.shortcut = backend, head, shard, shortcut
        ctx.set_materialize_grads(False)
        return logprobs, None if state.moment is None else log_mass - state.moment / state.mass, state.argmax

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, _: None) -> tuple[Any, ...]:
        shard, needs = ctx.shard, ctx.needs_input_grad
        grads: list[Tensor | None] = []
        if not ctx.shortcut:
            *factors, labels, peak, mass, moment = ctx.saved_tensors
            gradient = _score_gradient(peak, mass, moment, grad_logprobs, grad_entropy)
            grads += head_gradients(ctx.backend, *factors, *ctx.head, labels, *gradient, needs[:4])
            for replicated in grads[::2]:
                if replicated is not None:
                    shard.reduce(replicated)
        elif grad_logprobs is not None:
            grads.append(shard.reduce(ctx.saved_tensors[0] * grad_logprobs[:, None]))
        # Autograd casts the fp32 gradients to their inputs' dtypes.
        return *grads, *[None] * (len(needs) - len(grads))


class _LabelledRows:
    """Leaves out the ignored rows where that needs no sync; elsewhere zeroes them, so that a NaN in one is harmless."""

    def __init__(self, labels: Tensor) -> None:
        self._ignored = labels == IGNORE_INDEX
        self._kept = (~self._ignored).nonzero().squeeze(1) if _is_free_to_read(labels) else None
        self.labels = (labels if self._kept is None else labels[self._kept]).contiguous()

    def select(self, x: Tensor) -> Tensor:
        if self._kept is None:
            return x.masked_fill(self._ignored[:, None], 0)
        return x if len(self._kept) == len(x) else x.index_select(0, self._kept)

    def restore(self, values: Tensor, fill: int) -> Tensor:
        if self._kept is None:
            return values.masked_fill(self._ignored, fill)
        return values.new_full(self._ignored.shape, fill).index_copy(0, self._kept, values)


def linear_token_scores(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    argmax: bool = False,
    low_rank: tuple[Tensor, Tensor] | None = None,
    group: dist.ProcessGroup | None = None,
    vocab_start: int = 0,
    vocab_size: int | None = None,
) -> TokenScores:
    """Scores int64 labels [T] under the softmax of `hidden @ weight.T`, soft-capped and then divided by `temperature`.

    `low_rank=(u [T, r], b [V, r])` adds `u @ b.T` to the logits. With `group`, weight and b hold the vocabulary from
    `vocab_start` on, hidden and u are replicated, and their gradients come back summed over the group. Rows at or past
    `vocab_size` are padding.
    """
    check_tensor("hidden", hidden, ("tokens", "hidden"), hidden.device)
    check_tensor("weight", weight, ("vocabulary", hidden.shape[1]), hidden.device, hidden.dtype)
    check_tensor("labels", labels, hidden.shape[:1], hidden.device, torch.int64)
    if not temperature > 0 or (softcap is not None and not softcap > 0):
        raise ValueError(f"temperature and softcap must be positive, got {temperature} and {softcap}")
    if vocab_start < 0 or (vocab_size is not None and vocab_size < 1):
        raise ValueError(f"need vocab_start >= 0 and vocab_size >= 1, got {vocab_start} and {vocab_size}")
    rows = _LabelledRows(labels)
    u = b = None
    if low_rank is not None:
        u, b = low_rank
        check_tensor("low_rank[0]", u, (len(hidden), "rank"), hidden.device)
        check_tensor("low_rank[1]", b, (len(weight), u.shape[1]), hidden.device)
        u, b = rows.select(u).to(hidden.dtype), b.to(hidden.dtype)

    columns = len(weight) if vocab_size is None else max(0, min(len(weight), vocab_size - vocab_start))
    shard, transform = _Shard(vocab_start, columns, group), LogitTransform(temperature, softcap)
    # With a frozen head, each log-prob's gradient is formed beside it and only scaled in the backward pass.
    shortcut = torch.is_grad_enabled() and hidden.requires_grad and not (weight.requires_grad or low_rank or entropy)
    logprobs, entropies, best_ids = _LinearTokenScores.apply(
        rows.select(hidden), weight, u, b, rows.labels, transform, shard, entropy, argmax, shortcut
    )
    return TokenScores(
        rows.restore(logprobs, 0),
        rows.restore(entropies, 0) if entropy else None,
        rows.restore(best_ids, NO_ARGMAX) if argmax else None,
    )


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    group: dist.ProcessGroup | None = None,
    vocab_start: int = 0,
    vocab_size: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The fp32 log-probs of `linear_token_scores`; with `return_entropy`, the pair (log-probs, entropy)."""
    scores = linear_token_scores(
        hidden,
        weight,
        labels,
        temperature=temperature,
        softcap=softcap,
        entropy=return_entropy,
        group=group,
        vocab_start=vocab_start,
        vocab_size=vocab_size,
    )
    return scores.logprobs if scores.entropy is None else (scores.logprobs, scores.entropy)
