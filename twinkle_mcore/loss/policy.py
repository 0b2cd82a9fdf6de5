"""Policy-gradient losses: GRPO and its relatives."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from twinkle_mcore.data_format import IGNORE_INDEX, LossOutput
from twinkle_mcore.loss.alignment import Layout, PerSample, numbers_by_label, on_grid
from twinkle_mcore.loss.base import Loss
from twinkle_mcore.runtime.checks import non_negative, one_of, positive, positive_int

POLICY_KEYWORDS = ("advantages", "old_logps", "ref_logps", "sampler_logps")
_LARGEST_EXPONENT = 20.0


def probability_ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp()


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """Of KL(p, q), from log(q / p) at tokens drawn from p. It is never negative."""
    return log_ratio.expm1() - log_ratio


class GRPOLoss(Loss):
    """The clipped objective, averaged within each sequence and then over the sequences."""

    require_keywords = True
    counts_tokens = False  # and not sequences

    def __init__(
        self,
        epsilon: float = 0.2,
        epsilon_high: float | None = None,
        beta: float = 0.0,
        entropy_coef: float = 0.0,
        ignore_index: int = IGNORE_INDEX,
        *,
        importance_cap: float | None = None,
    ) -> None:
        self.epsilon = non_negative("epsilon", epsilon)
        self.epsilon_high = self.epsilon if epsilon_high is None else non_negative("epsilon_high", epsilon_high)
        self.beta, self.entropy_coef = non_negative("beta", beta), non_negative("entropy_coef", entropy_coef)
        self.importance_cap = None if importance_cap is None else positive("importance_cap", importance_cap)
        self.ignore_index = ignore_index
        self.require_entropy = self.require_entropy or self.entropy_coef > 0

    @property
    def clip_range(self) -> tuple[float, float]:
        return 1 - self.epsilon, 1 + self.epsilon_high

    def sample_weights(self, label_counts: Any) -> Any:
        return label_counts if self.counts_tokens else label_counts > 0

    def read_keywords(self, keywords: Mapping[str, Any], layouts: Sequence[Layout]) -> Mapping[str, Any]:
        given = self._given(keywords)
        if not self.counts_tokens:
            self.refuse_packed_rows(layouts)
        by_label = {name: numbers_by_label(name, values, layouts) for name, values in given.items()}
        return {**keywords, **{name: PerSample.padded(values, layouts) for name, values in by_label.items()}}

    def _given(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        needed = {
            "advantages": "",
            "ref_logps": " with beta > 0" if self.beta else None,
            "sampler_logps": " with importance_cap" if self.importance_cap else None,
        }
        for name, condition in needed.items():
            if condition is not None and keywords.get(name) is None:
                raise ValueError(f"{type(self).__name__}{condition} needs the keyword `{name}`.")
        return {name: keywords[name] for name in POLICY_KEYWORDS if keywords.get(name) is not None}

    def __call__(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        *,
        advantages: Any = None,
        old_logps: Any = None,
        ref_logps: Any = None,
        sampler_logps: Any = None,
    ) -> LossOutput:
        given = self._given(dict(zip(POLICY_KEYWORDS, (advantages, old_logps, ref_logps, sampler_logps), strict=True)))
        grids = {name: on_grid(name, values, inputs, self.ignore_index) for name, values in given.items()}
        labelled = self.labelled(inputs)
        logps, counts = outputs["logps"].where(labelled, 0), labelled.sum(1)
        old = grids.get("old_logps", logps.detach())
        per_token = -self.objective(self.ratio(logps - old, counts), grids["advantages"], logps)
        if self.importance_cap:
            per_token = per_token * probability_ratio(old - grids["sampler_logps"]).clamp(max=self.importance_cap)
        if self.beta:
            per_token = per_token + self.beta * kl_estimate(grids["ref_logps"] - logps)
        if self.entropy_coef:
            per_token = per_token - self.entropy_coef * outputs["entropies"]
        total = self.total(per_token.where(labelled, 0).sum(1), counts)
        return {"loss": total, "num_tokens": self.sample_weights(counts).sum()}

    def ratio(self, log_ratios: Tensor, counts: Tensor) -> Tensor:
        """From [sequences, length] values of lp - old, which are 0 where there is no label."""
        return probability_ratio(log_ratios)

    def objective(self, ratio: Tensor, advantages: Tensor, logps: Tensor) -> Tensor:
        return torch.minimum(ratio * advantages, ratio.clamp(*self.clip_range) * advantages)

    def total(self, sums: Tensor, counts: Tensor) -> Tensor:
        """From each sequence's summed loss and number of labels."""
        return (sums if self.counts_tokens else sums / counts.clamp(min=1)).sum()


class GSPOLoss(GRPOLoss):
    """One ratio for each sequence: the geometric mean of its tokens'."""

    def ratio(self, log_ratios: Tensor, counts: Tensor) -> Tensor:
        return probability_ratio(log_ratios.sum(1) / counts.clamp(min=1))[:, None].expand_as(log_ratios)


class BNPOLoss(GRPOLoss):
    """A mean over all tokens."""

    counts_tokens = True


class PPOLoss(GRPOLoss):
    def __init__(self, loss_agg_mode: str = "token-mean", **options: Any) -> None:
        super().__init__(**options)
        one_of("loss_agg_mode", loss_agg_mode, ("token-mean", "seq-mean-token-mean"))
        self.loss_agg_mode, self.counts_tokens = loss_agg_mode, loss_agg_mode == "token-mean"


class DRGRPOLoss(GRPOLoss):
    """Every sequence is divided by the same length, so a long one is not favoured when it is wrong."""

    def __init__(self, max_completion_length: int = 1024, **options: Any) -> None:
        super().__init__(**options)
        self.max_completion_length = positive_int("max_completion_length", max_completion_length)

    def total(self, sums: Tensor, counts: Tensor) -> Tensor:
        return sums.sum() / self.max_completion_length


class CISPOLoss(GRPOLoss):
    """The ratio is only a capped weight, so every token keeps a gradient."""

    counts_tokens = True

    @property
    def clip_range(self) -> tuple[float, float]:
        return 0.0, 1 + self.epsilon_high

    def objective(self, ratio: Tensor, advantages: Tensor, logps: Tensor) -> Tensor:
        return ratio.detach().clamp(*self.clip_range) * advantages * logps


class SAPOLoss(GRPOLoss):
    """A sigmoid gate in place of the clip."""

    def __init__(self, tau_pos: float = 1.0, tau_neg: float = 1.0, **options: Any) -> None:
        if clips := sorted(options.keys() & {"epsilon", "epsilon_high"}):
            raise TypeError(f"SAPOLoss does not clip, so it takes no {clips[0]}: set tau_pos and tau_neg.")
        super().__init__(**options)
        self.tau_pos, self.tau_neg = positive("tau_pos", tau_pos), positive("tau_neg", tau_neg)

    @property
    def clip_range(self) -> tuple[float, float]:
        return 0.0, math.inf

    def objective(self, ratio: Tensor, advantages: Tensor, logps: Tensor) -> Tensor:
        tau = torch.where(advantages > 0, self.tau_pos, self.tau_neg)
        return 4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantages
