"""The output head: hidden states to one score per label, without forming the logits."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel as tp
from torch import Tensor

from twinkle_kernels import linear_token_scores
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.norm import FinalNorm
from twinkle_mcore.runtime.seeds import seeded_generator


@dataclass(frozen=True)
class HeadOptions:
    temperature: float = 1.0
    entropy: bool = False
    predictions: bool = False
    logits: bool = False


class Scores(NamedTuple):
    logprobs: Tensor  # per label, as are the next two
    entropy: Tensor | None
    predictions: Tensor | None
    logits: Tensor | None  # per token


def score_labels(
    hidden: Tensor,
    norm: FinalNorm,
    head: tp.ColumnParallelLinear,
    tied_weight: Tensor | None,
    rows: Tensor,
    targets: Tensor,
    context: TokenContext,
    options: HeadOptions,
) -> Scores:
    group, vocab_size = head.tp_group, head.config.unpadded_vocab_size
    weight = context.adapter.tensor(head, "weight", tied_weight)
    if head.sequence_parallel:
        # The op sums the hidden gradient over the group, so each rank only takes its share of it back.
        hidden = tp.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False, group=group)
    hidden = norm.normalize(hidden if options.logits else hidden.index_select(0, rows), context)
    low_rank = _low_rank_term(hidden, head, context)
    divisor, softcap = head.config.options.logit_divisor, head.config.options.logit_softcap
    # The op caps first and then divides, so a cap on divided logits is scaled up for it.
    temperature, softcap = options.temperature * divisor, softcap and softcap * divisor
    logits = None
    if options.logits:
        logits = _whole_logits(hidden, weight, low_rank, group)[:, :vocab_size]
        logits = (torch.tanh(logits / softcap) * softcap if softcap else logits) / temperature
        hidden, low_rank = hidden[rows], low_rank and (low_rank[0][rows], low_rank[1])
    scores = linear_token_scores(
        hidden,
        weight,
        targets,
        temperature=temperature,
        softcap=softcap,
        entropy=options.entropy,
        argmax=options.predictions,
        low_rank=low_rank,
        group=group if group.size() > 1 else None,
        vocab_start=group.rank() * weight.shape[0],
        vocab_size=vocab_size,
    )
    return Scores(scores.logprobs, scores.entropy, scores.argmax, logits)


def _low_rank_term(hidden: Tensor, head: Any, context: TokenContext) -> tuple[Tensor, Tensor] | None:
    if head not in context.adapter.lora:
        return None
    a, b, scale = context.adapter.lora[head].stacked()
    rate, seed = context.dropout(head)
    if rate:
        generator = seeded_generator(seed, device=hidden.device)
        hidden = hidden * (torch.rand(hidden.shape, generator=generator, device=hidden.device) >= rate) / (1 - rate)
    return hidden @ a.T * scale, b


def _whole_logits(hidden: Tensor, weight: Tensor, low_rank: tuple[Tensor, Tensor] | None, group: Any) -> Tensor:
    logits = tp.copy_to_tensor_model_parallel_region(hidden, group=group) @ weight.T
    if low_rank is not None:
        logits = logits.addmm(tp.copy_to_tensor_model_parallel_region(low_rank[0], group=group), low_rank[1].T)
    return tp.gather_from_tensor_model_parallel_region(logits, group=group).float()
