"""From logits to tokens and their log-probabilities."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from twinkle_mcore.data_format import TokenLogprobs
from twinkle_mcore.sampler.job import Completion, Job

_GREEDY_BELOW = 1e-5
_BLOCK = 128
_FIRST_CANDIDATES = 256  # for top_p, which then seldom has to sort the vocabulary

type Draw = tuple[Job, Completion]


def extend_completions(logits: Tensor, draws: Sequence[Draw]) -> None:
    """Give each completion a token from its row of fp32 logits, which are overwritten."""
    alike: dict[tuple[float, int, float, int], list[int]] = defaultdict(list)
    for row, (job, completion) in enumerate(draws):
        params = job.params
        if params.repetition_penalty != 1:
            _penalize(logits[row], job.prompt + completion.tokens, params.repetition_penalty)
        alike[params.temperature, params.top_k, params.top_p, job.best_count].append(row)
    for settings, rows in alike.items():
        _extend_alike(logits if len(alike) == 1 else logits[rows], [draws[row][1] for row in rows], *settings)


def score_prompt(logits: Tensor, job: Job) -> None:
    """The rows predict the prompt's next tokens that have no score yet."""
    done, logprobs = len(job.prompt_logprobs), logits.log_softmax(1)
    targets = torch.tensor(job.prompt[done : done + len(logits)], device=logits.device)
    job.prompt_logprobs += logprobs.gather(1, targets[:, None])[:, 0].tolist()
    if count := job.params.prompt_logprobs:
        job.topk_prompt_logprobs += _pairs(*logprobs.topk(min(count, logits.shape[1])))


def _penalize(logits: Tensor, seen: list[int], penalty: float) -> None:
    ids = torch.tensor(seen, device=logits.device)
    values = logits[ids]
    logits[ids] = torch.where(values > 0, values / penalty, values * penalty)


def _extend_alike(
    logits: Tensor, completions: Sequence[Completion], temperature: float, top_k: int, top_p: float, best_count: int
) -> None:
    weights = logits.sub_(logits.amax(1, keepdim=True))
    if temperature < _GREEDY_BELOW:
        tokens = weights.argmax(1, keepdim=True)
        totals = weights.exp_().sum(1, keepdim=True)
    else:
        (weights if temperature == 1 else weights.div_(temperature)).exp_()
        _truncate(weights, top_k, top_p)
        tokens, totals = _draw(weights, completions)
    logprobs = (weights.gather(1, tokens) / totals).log()[:, 0].tolist()
    best: Sequence[TokenLogprobs | None] = [None] * len(completions)
    if best_count:
        values, ids = weights.topk(min(best_count, weights.shape[1]))
        best = _pairs((values / totals).log(), ids)
    for completion, token, logprob, others in zip(completions, tokens[:, 0].tolist(), logprobs, best, strict=True):
        if math.isfinite(logprob):
            completion.append(token, logprob, others)
        else:
            completion.stop_reason = "error"


def _pairs(logprobs: Tensor, ids: Tensor) -> list[TokenLogprobs]:
    """Without the tokens that cannot be sampled."""
    rows = zip(ids.tolist(), logprobs.tolist(), strict=True)
    return [[pair for pair in zip(*row, strict=True) if pair[1] > -math.inf] for row in rows]


def _truncate(weights: Tensor, top_k: int, top_p: float) -> None:
    """Zero all but the `top_k` heaviest, and then all but the fewest that hold `top_p` of the rest. Ties stay."""
    width = weights.shape[1]
    if 0 < top_k < width:
        weights.masked_fill_(weights < weights.topk(top_k).values[:, -1:], 0)
    if top_p < 1:
        wanted, count = top_p * weights.sum(1, keepdim=True), _FIRST_CANDIDATES
        while True:
            heaviest = weights.topk(min(count, width)).values
            short = heaviest.cumsum(1) < wanted
            if count >= width or not short[:, -1].any():
                break
            count *= 16
        last = short.sum(1, keepdim=True).clamp(max=heaviest.shape[1] - 1)
        weights.masked_fill_(weights < heaviest.gather(1, last), 0)


def _draw(weights: Tensor, completions: Sequence[Completion]) -> tuple[Tensor, Tensor]:
    """Tokens and the rows' totals, by a race between blocks of the vocabulary and then one inside the winner.

    That takes few random numbers, and unlike a cumulative sum it seldom lets rounding in the logits change the token.
    """
    width = weights.shape[1]
    blocks = (F.pad(weights, (0, -width % _BLOCK)) if width % _BLOCK else weights).unflatten(1, (-1, _BLOCK))
    masses, count = blocks.sum(2), blocks.shape[1]
    times = np.stack([completion.generator.standard_exponential(count + _BLOCK) for completion in completions])
    between, inside = torch.from_numpy(times.clip(1e-30)).to(weights).split([count, _BLOCK], 1)
    block = (masses / between).argmax(1)
    place = (blocks[torch.arange(len(block), device=block.device), block] / inside).argmax(1)
    return (block * _BLOCK + place).clamp(max=width - 1)[:, None], masses.sum(1, keepdim=True)
